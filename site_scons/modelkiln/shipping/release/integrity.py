"""Whether the files of an artifact are the ones that were built."""

import os
from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.documents import read_small
from modelkiln.base.errors import KilnError
from modelkiln.base.files import refuse_lfs_pointer, sha256_bytes, sha256_file
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import SUFFIX, Blob, Receipt, as_built, read_receipt, receipt_path
from modelkiln.shipping.release.manifest import NAME as MANIFEST

AGAIN = "Copy or build it again."


def shipped_receipt(artifact: Path) -> Receipt | None:
    if not os.path.lexists(path := receipt_path(artifact)):
        return None
    refuse_pointer(path)
    return read_receipt(artifact)


def refuse_pointer(path: Path) -> None:
    if not path.is_file():
        raise KilnError(f"{'is not a file' if os.path.lexists(path) else 'is missing'}", AGAIN, path)
    with open(path, "rb") as file:
        refuse_lfs_pointer(file.read(64), display_path(path))


def check_integrity(artifact: Path, receipt: Receipt | None) -> None:
    """Raise the first fault in an artifact's files. With no receipt, only names and sizes are checked."""
    if os.path.lexists(chunks.manifest_path(artifact)):
        _check_chunks(artifact)
    elif not os.path.lexists(artifact) and chunks.chunks_beside(artifact):
        raise KilnError("is missing, so no loader finds the chunks", AGAIN, chunks.manifest_path(artifact))
    else:
        refuse_pointer(artifact)
    if not chunks.joined_size(artifact):
        raise KilnError("is empty", AGAIN, artifact)
    for suffix, blob in receipt.files.items() if receipt else ():
        check_blob(artifact.with_name(artifact.name + suffix), blob, "its receipt", may_be_chunked=not suffix)


def check_blob(path: Path, blob: Blob, witness: str, may_be_chunked: bool = False) -> None:
    if not chunks.manifest_path(path).exists():
        refuse_pointer(path)
    elif not may_be_chunked:  # its chunks would be hashed, and the whole file read
        raise KilnError("only an artifact can be in chunks", AGAIN, chunks.manifest_path(path))
    if (size := chunks.joined_size(path)) != blob.size:
        fault = "is cut short" if size < blob.size else "is too long"
        raise KilnError(f"{fault}: {size} bytes, where {witness} says {blob.size}", AGAIN, path)
    if chunks.joined_sha256(path) != blob.sha256:
        fault = "a chunk is swapped, altered or from another build" if len(chunks.parts(path)) > 1 else "was altered"
        raise KilnError(f"{fault}: the SHA-256 is not the one in {witness}", AGAIN, path)


def check_listed(path: Path, blob: Blob) -> None:
    """Check a file against a release's manifest."""
    if not (path.name.endswith(SUFFIX) and path.is_file() and was_verified_since(read_small(path), blob)):
        check_blob(path, blob, MANIFEST)


def was_verified_since(receipt: bytes, blob: Blob) -> bool:
    """Whether a receipt is the shipped one, but for the results that `modelkiln verify` has added to it."""
    try:
        return sha256_bytes(as_built(receipt)) == blob.sha256
    except (ValueError, TypeError, AttributeError, RecursionError):
        return False


def _check_chunks(artifact: Path) -> None:
    manifest = chunks.manifest_path(artifact)
    refuse_pointer(manifest)
    if artifact.is_file() and not _chunks_repeat(artifact):
        raise KilnError(
            f"this stale chunk manifest hides {artifact.name}, which loaders never read",
            "Delete the manifest and its chunks, or split the file again.",
            manifest,
        )
    parts = chunks.parts(artifact)
    for part in parts:
        refuse_pointer(part)
    if strays := sorted(set(chunks.chunks_beside(artifact)) - set(parts)):
        raise KilnError(f"is not among the {len(parts)} chunks of the manifest", "Delete the stale set.", strays[0])
    # Every chunk is full up to the last; openpilot's writer adds empty ones after it.
    sizes = [part.stat().st_size for part in parts]
    for part, size, following in zip(parts, sizes, sizes[1:], strict=False):
        if size < max(sizes) and following:
            raise KilnError(f"this chunk is swapped or cut short: {size} of {max(sizes)} bytes", AGAIN, part)


def _chunks_repeat(artifact: Path) -> bool:
    try:
        same_size = chunks.joined_size(artifact) == artifact.stat().st_size
    except KilnError:
        return False
    return same_size and chunks.joined_sha256(artifact) == sha256_file(artifact)
