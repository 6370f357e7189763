"""File locks that die with their process. A wait for one names the holder, and ends."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from modelkiln.base.errors import KilnError, printable

# In seconds.
LONGEST_WAIT, _FOR_ONE_WRITE = 3600.0, 120.0
POLL_SECONDS, _LOOK_UP_HOLDER = 0.05, 1.0


class WaitedTooLong(KilnError):
    """One holder kept a lock for longer than the waiter's patience."""


@contextlib.contextmanager
def locked(
    path: Path,
    *,
    folder: bool = False,
    shared: bool = False,
    waiting: Callable[[str], None] = lambda holder: None,
    patience: float = _FOR_ONE_WRITE,
) -> Iterator[None]:
    """Hold a lock. An exclusive holder may delete `path` before it lets go.

    `waiting(holder)` is called often meanwhile, and may raise. `patience` is in seconds, for each holder in turn.
    """
    while True:
        (path if folder else path.parent).mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            continue
        try:
            _wait_for(descriptor, shared, waiting, patience)
            if _is_same(path, descriptor):
                yield
                return
        finally:
            os.close(descriptor)


def remove_unlocked(path: Path) -> None:
    """Delete a file unless a living process has locked it."""
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        if _try_lock(file.fileno()) and _is_same(path, file.fileno()):
            path.unlink()


def _wait_for(descriptor: int, shared: bool, waiting: Callable[[str], None], patience: float) -> None:
    holder, since, looked_up = "", 0.0, -_LOOK_UP_HOLDER
    while not _try_lock(descriptor, shared):
        if (now := time.monotonic()) - looked_up >= _LOOK_UP_HOLDER:
            looked_up, found = now, _holder_of(descriptor)
            holder, since = found, since if found == holder else now
        if now - since >= patience:
            raise WaitedTooLong(f"waited {patience:g} s for {holder}", "Let that process finish, or end it.")
        waiting(holder)
        time.sleep(POLL_SECONDS)


def _holder_of(descriptor: int) -> str:
    """The process that has locked an open file, as far as Linux says."""
    inode = f":{os.fstat(descriptor).st_ino}"
    with contextlib.suppress(OSError):
        for row in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if row[1] == "FLOCK" and row[5].endswith(inode):
                process = Path("/proc", row[4])
                name = process.joinpath("comm").read_text(errors="replace").strip()
                place = ""
                with contextlib.suppress(OSError):  # another user's is hidden
                    place = f" in {os.readlink(process / 'cwd')}"
                return printable(f"process {row[4]} ({name}{place})")
    return "another process"


def _is_same(path: Path, descriptor: int) -> bool:
    """Whether `path` is still the open file. A lock on a deleted file excludes nobody."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except OSError:
        return False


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
