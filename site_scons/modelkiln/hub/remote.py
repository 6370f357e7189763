"""Requests to the Hub. huggingface_hub finds the token, the endpoint and the download cache."""

import contextlib
import errno
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import is_inside
from modelkiln.hub.request import Request

_TIMEOUT = 30


class UnreachableError(KilnError):
    """The Hub gave no answer."""


@dataclass(frozen=True)
class Listed:
    """A file as the Hub lists it, with a SHA-256 if it is large and a git blob id if it is small."""

    size: int
    sha256: str | None
    blob_id: str


def resolve(request: Request) -> str:
    from huggingface_hub import HfApi

    with _explained(request):
        info = HfApi().repo_info(
            request.repo_id, revision=request.revision, repo_type=request.repo_type, timeout=_timeout()
        )
        return str(info.sha)


def listing(request: Request, commit: str) -> dict[str, Listed]:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    def ask() -> Iterable[object]:
        return HfApi().list_repo_tree(request.repo_id, revision=commit, recursive=True, repo_type=request.repo_type)

    with _explained(request):
        files = [entry for entry in _unless_silent(ask) if isinstance(entry, RepoFile) and is_inside(entry.path)]
    return {file.path: Listed(file.size, file.lfs.sha256 if file.lfs else None, file.blob_id) for file in files}


def _timeout() -> float:
    from huggingface_hub import constants

    return constants.HF_HUB_ETAG_TIMEOUT if os.environ.get("HF_HUB_ETAG_TIMEOUT") else _TIMEOUT


def _unless_silent(ask: Callable[[], Iterable[object]]) -> Iterator[object]:
    """The items of a listing, each within the timeout. huggingface_hub's own listing would wait for ever."""
    items: queue.SimpleQueue[object] = queue.SimpleQueue()

    def fetch() -> None:
        try:
            for item in ask():
                items.put(item)
            items.put(None)
        except Exception as error:
            items.put(error)

    threading.Thread(target=fetch, daemon=True).start()
    try:
        while (item := items.get(timeout=_timeout())) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    except queue.Empty:
        raise TimeoutError(errno.ETIMEDOUT, f"no answer in {_timeout():g} s") from None


def download(request: Request, commit: str, name: str, again: bool = False) -> Path:
    """The file in the Hub's cache. One that is there costs no request, unless `again`."""
    from huggingface_hub import hf_hub_download

    repo, kind = request.repo_id, request.repo_type
    with _explained(request, name):
        if not again and (cached := in_cache(request, commit, name)):
            return cached
        return Path(str(hf_hub_download(repo, name, revision=commit, repo_type=kind, force_download=again)))


def in_cache(request: Request, commit: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(request.repo_id, name, revision=commit, repo_type=request.repo_type)
    return Path(cached) if isinstance(cached, str) else None


def url(request: Request, commit: str, name: str) -> str:
    from huggingface_hub import constants, hf_hub_url

    with _explained(request, name):
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError
        return str(hf_hub_url(request.repo_id, name, revision=commit, repo_type=request.repo_type))


def token() -> str | None:
    from huggingface_hub import constants, get_token

    return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()


@contextlib.contextmanager
def _explained(request: Request, name: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP client, and so its exceptions, differ between versions of huggingface_hub.
        kind = KilnError if getattr(error, "response", None) is not None else UnreachableError
        raise kind(f"{request}: {f'cannot fetch {name}: ' if name else ''}{_cause(error)}") from None


def _cause(error: BaseException) -> str:
    """Describe a failure without the exception's text, which can hold a signed address or a header."""
    from huggingface_hub import constants, errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if constants.HF_HUB_OFFLINE:
        return "it is not on this machine in full, and HF_HUB_OFFLINE is set. Build once with the network"
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Accept its terms on the Hub, then {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "no such revision. Give a branch, a tag or a commit"
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
        return f"no such repository, or no access to it. Check the name; for a private one, {log_in}"
    if status:
        return f"the Hub answers {status}. " + ("Check the name" if status == 404 else "Try again later")
    if error.__cause__:
        return _cause(error.__cause__)
    detail = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return f"the download failed ({detail}). Check the network and the disk, and try again"
