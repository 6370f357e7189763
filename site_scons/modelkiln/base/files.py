"""Hashing and durable writes."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from modelkiln.base.errors import KilnError
from modelkiln.base.locks import locked

BLOCK = 1 << 20
SHA256 = re.compile(r"[0-9a-f]{64}")


def sha256_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def sha256_stream(source: BinaryIO, copy_to: BinaryIO | None = None) -> str:
    digest = hashlib.sha256()
    while block := source.read(BLOCK):
        digest.update(block)
        if copy_to is not None:
            copy_to.write(block)
    return digest.hexdigest()


def sha256_file(path: Path | str) -> str:
    with open(path, "rb") as file:
        return sha256_stream(file)


def stamp(path: Path | str) -> list[int] | None:
    """A path's ctime, mtime, size and inode. Unlike the mtime, the ctime cannot be set back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]


def start_writing_back(path: Path) -> None:
    """Start writing a file to disk, so that a later `fsync` has less to do. Errors are left for that."""
    import ctypes

    with contextlib.suppress(OSError, AttributeError), open(path, "rb") as file:
        whole, write = ctypes.c_int64(0), 2
        ctypes.CDLL(None).sync_file_range(file.fileno(), whole, whole, write)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refuse_special_file(path: Path) -> None:
    """Refuse to rename anything over a device, a pipe or a socket, such as /dev/null."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise KilnError("is not a regular file, and would be replaced", "Name a file to write.", path)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True, temporary: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well.

    The temporary file is locked and by default has a fixed name, so the next writer takes over what a kill left.
    """
    if temporary is None:
        refuse_special_file(path)
        temporary = path.with_name(f".{path.name}.tmp")
        os.stat(path.parent)  # the lock would create a mistyped folder
    with locked(temporary):
        try:
            with open(temporary, "wb") as file:
                yield file
            if durable:
                fsync(temporary)
            os.replace(temporary, path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise


LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(head: bytes, name: str) -> None:
    if head.removeprefix(b"\xef\xbb\xbf").startswith(LFS_POINTER):
        raise KilnError("this is a Git LFS pointer, not the artifact", "Fetch the real file: git lfs pull", name)
