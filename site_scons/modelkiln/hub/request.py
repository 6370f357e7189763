"""Which files of which repository are wanted."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from modelkiln.base.errors import KilnError
from modelkiln.base.files import SHA256
from modelkiln.base.paths import is_inside

_KINDS = ("datasets", "spaces")
_REPO = re.compile(r"((datasets|spaces)/)?\w[\w.-]*/\w[\w.-]*", re.ASCII)
# All that modelkiln can import, load or unpickle, and the scripts that a preflight command might run.
_CODE = re.compile(r"\.(py[cdw]?|so(\.\d+)*|dll|dylib|sh|pkl|pickle)$", re.IGNORECASE)
_LISTED_NAMES = 20


def is_code(name: str) -> bool:
    return bool(_CODE.search(name))


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[") or text.endswith("/")


@dataclass(frozen=True)
class Request:
    """Files wanted from a repository. `sha256` pins some by name, besides the lock file."""

    repo: str
    patterns: tuple[str, ...]
    revision: str = "main"
    sha256: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not _REPO.fullmatch(self.repo):
            raise KilnError(f'"{self.repo}" is not a Hub repository', "Write it as owner/name or datasets/owner/name")
        if not self.revision:
            raise KilnError("the revision is empty", "Give a branch, a tag or a commit", self.repo)
        if not self.patterns:
            raise KilnError("no file is named", 'Give a name or a pattern, such as "onnx/model.onnx"', self)
        for pattern in self.patterns:
            if not is_inside(pattern):
                raise KilnError(f'"{pattern}" is not a path in the repository', 'Write it as "onnx/model.onnx"', self)
        for name, digest in self.sha256.items():
            if not SHA256.fullmatch(digest):
                raise KilnError(f'the pin for {name} is "{digest}"', "Give the 64 hex digits of its SHA-256", self)

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}"

    @property
    def repo_id(self) -> str:
        """The repository as huggingface_hub names it, without its type."""
        return "/".join(self.repo.split("/")[-2:])

    @property
    def repo_type(self) -> str:
        return "model" if self.repo == self.repo_id else self.repo.partition("/")[0].removesuffix("s")

    @property
    def folder(self) -> str:
        """Where the files go by default, from the top of the project."""
        return f"hub/{self.repo}" + ("" if self.revision == "main" else f"@{quote(self.revision, safe='')}")

    def matches(self, pattern: str, names: Iterable[str]) -> list[str]:
        """Match a pattern as huggingface_hub does: `*` crosses folders, and a trailing slash is a folder."""
        names = sorted(names)
        whole = pattern + "*" * pattern.endswith("/")
        if found := [name for name in names if name == pattern or fnmatch.fnmatchcase(name, whole)]:
            return found
        names.sort(key=lambda name: PurePosixPath(name).suffix != PurePosixPath(pattern).suffix)
        more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
        raise KilnError(
            f'"{pattern}" matches no file', f"The files are: {', '.join(names[:_LISTED_NAMES])}{more}", self
        )


def read_address(text: str) -> Request:
    """Parse hf://[datasets/]OWNER/NAME[@REVISION]/PATH[#sha256=HEX]."""
    first, _, rest = (address := text.partition("://")[2]).partition("/")
    if first.lower() in ("buckets", "kernels"):
        raise KilnError(f"the Hub's {first.lower()} cannot be pinned", "Use a model, a dataset or a space", text)
    prefix = f"{first.lower()}/" if first.lower() in _KINDS else ""
    form = r"([^/]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?/([^#]+)(?:#sha256=(.*))?"
    match = re.fullmatch(form, rest if prefix or first.lower() == "models" else address)
    if not match:
        raise KilnError("not a Hub address", "Write hf://[datasets/]OWNER/NAME[@REVISION]/PATH[#sha256=HEX]", text)
    repo, revision, path, digest = match.groups()
    if revision == "refs":
        raise KilnError("a revision's slashes would be taken for the path's", "Write each as %2F", text)
    pins = {} if digest is None else {path: digest.lower()}
    return Request(prefix + repo, (path,), unquote(revision or "main"), pins)
