"""Read one whole version of an artifact, the one that its receipt describes, even while a build replaces it."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from modelkiln.backends.tinygrad.internals.unpickle import layout_of
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import stamp
from modelkiln.core.publish import staged_artifact
from modelkiln.core.receipt import Receipt, read_receipt, receipt_path

T = TypeVar("T")
Stamps = dict[str, list[int] | None]

ATTEMPTS = 50
_ANYWAY = "verify=False loads it as it is"


def read_intact(artifact: Path, read: Callable[[Receipt | None], T], verify: bool) -> tuple[T, Stamps]:
    """`read(receipt)`, done again if a file changed meanwhile. Also returns the stamps of the files that it saw."""
    for _ in range(ATTEMPTS):
        before = _stamps(artifact)
        try:
            result = read(_checked_receipt(artifact) if verify else _any_receipt(artifact))
        except (KilnError, OSError) as error:
            if _stamps(artifact) == before:
                if isinstance(error, KilnError):
                    raise
                raise KilnError(f"cannot be read: {error.strerror}", "Check its permissions.", artifact) from None
        else:
            if _stamps(artifact) == before:
                return result, before
        time.sleep(0.02)
    raise KilnError(f"changed during each of {ATTEMPTS} reads", "Let the build or the copy finish.", artifact)


def _stamps(artifact: Path) -> Stamps:
    files = [artifact, chunks.manifest_path(artifact), receipt_path(artifact)]
    stamps = {os.fspath(file): stamp(file) for file in files}
    with contextlib.suppress(KilnError, OSError):
        stamps |= {os.fspath(part): stamp(part) for part in chunks.parts(artifact) if part != artifact}
    return stamps


def _any_receipt(artifact: Path) -> Receipt | None:
    with contextlib.suppress(KilnError):
        return read_receipt(artifact)
    return None


def _checked_receipt(artifact: Path) -> Receipt:
    """The receipt that vouches for the artifact's bytes."""
    # A build renames the receipt last. Until then, and after a kill, the new one is in its staging folder.
    staged = _any_receipt(staged_artifact(artifact))
    try:
        published = read_receipt(artifact) if os.path.lexists(receipt_path(artifact)) else None
    except KilnError as error:
        raise KilnError(error.cause, f"{error.fix.rstrip('.')}; {_ANYWAY}.", error.subject) from None
    digest = chunks.joined_sha256(artifact)
    receipt = next((each for each in (published, staged) if each and each.artifact.sha256 == digest), None)
    if receipt is None:
        layout_of(artifact)  # names a cut file or a Git LFS pointer
        if published is None:
            cause = "has no receipt, so damage to it cannot be seen"
            raise KilnError(cause, f"Copy {receipt_path(artifact).name} along with it; {_ANYWAY}.", artifact)
        is_hidden = artifact.is_file() and chunks.manifest_path(artifact).is_file()
        fault = "a stale chunk manifest hides the file" if is_hidden else "its SHA-256 differs"
        raise KilnError(f"does not match its receipt: {fault}", f"Build or copy it again; {_ANYWAY}.", artifact)
    for check in receipt.checks:
        if check.status == "failed":
            raise KilnError(f"failed a later check ({check.note})", f"Build it again; {_ANYWAY}.", artifact)
    return receipt
