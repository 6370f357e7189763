"""Hashing, durable writes and locks."""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from modelkiln.base.errors import KilnError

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


def remove_unlocked(path: Path) -> None:
    """Delete a file unless a living process has locked it."""
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        if _try_lock(file.fileno()) and _is_same(path, file.fileno()):
            path.unlink()


@contextlib.contextmanager
def locked(
    path: Path, *, folder: bool = False, shared: bool = False, waiting: Callable[[], None] | None = None
) -> Iterator[None]:
    """Hold a lock that dies with the process. An exclusive holder may delete `path` before it lets go."""
    while True:
        (path if folder else path.parent).mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            continue
        try:
            while not _try_lock(descriptor, shared):
                if waiting is not None:
                    waiting()
                time.sleep(0.05)
            if _is_same(path, descriptor):
                yield
                return
        finally:
            os.close(descriptor)


def _is_same(path: Path, descriptor: int) -> bool:
    """Whether `path` is still the open file. A lock on a deleted file excludes nobody."""
    return (current := stamp(path)) is not None and current[3] == os.fstat(descriptor).st_ino


def _try_lock(descriptor: int, shared: bool = False) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some network and shared-folder file systems have no locks. A lone build needs none.
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            raise
    return True


LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(head: bytes, name: str) -> None:
    if head.removeprefix(b"\xef\xbb\xbf").startswith(LFS_POINTER):
        raise KilnError("this is a Git LFS pointer, not the artifact", "Fetch the real file: git lfs pull", name)
