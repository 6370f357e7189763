"""The cache folder that checkouts share.

Every file is named by the hash of its contents and hashed on every read, so neither a power cut nor two writers can
make a wrong entry: at worst a corrupt one, which is a miss and is removed. A file's mtime is its last use.
"""

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from modelkiln.base.blob_cache import UNFINISHED, writing
from modelkiln.base.errors import KilnError
from modelkiln.base.files import BLOCK, sha256_bytes, sha256_stream
from modelkiln.base.locks import WaitedTooLong, locked, remove_unlocked
from modelkiln.core import hidden
from modelkiln.core.receipt import Receipt

# All that we keep lies under this, so pruning never touches anything else in a folder that the user named.
LAYOUT = "modelkiln-1"
_SHARED = stat.S_ISGID | stat.S_IWGRP


@dataclass(frozen=True)
class Entry:
    section: str
    path: Path
    size: int
    last_used: float


class LocalStore:
    name = "cache"

    def __init__(self, folder: Path, capacity: int, writable: bool = True) -> None:
        self.root, self.capacity, self._writable = folder / LAYOUT, capacity, writable
        self._grown = self._has_warned = False
        if writable:
            self._restrict()

    def _restrict(self) -> None:
        """Close the cache to other users. A setgid folder that its group may write opens it to that group."""
        with contextlib.suppress(OSError):
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            is_shared = self.root.parent.stat().st_mode & _SHARED == _SHARED
            if stat.S_IMODE(self.root.stat().st_mode) != (mode := 0o2770 if is_shared else 0o700):
                self.root.chmod(mode)

    def candidates(self, base_key: str) -> Iterator[Receipt]:
        with contextlib.suppress(OSError):
            for path in sorted((self.root / "receipts" / base_key).iterdir(), key=_last_use, reverse=True):
                try:
                    data = path.read_bytes()
                    if sha256_bytes(data) != path.name:
                        raise KilnError("corrupt")
                    receipt = Receipt.from_bytes(data, path.name)
                except (KilnError, OSError):
                    _remove(path)
                else:
                    _touch(path)
                    yield receipt

    def fetch(self, sha256: str, destination: Path) -> bool:
        path = self.root / "artifacts" / sha256
        with contextlib.suppress(OSError):
            with open(path, "rb") as source, open(destination, "wb") as copy:
                whole = sha256_stream(source, copy) == sha256
            (_touch if whole else _remove)(path)
            return whole
        return False

    def put(self, base_key: str, receipt: Receipt, files: Mapping[str, Path]) -> None:
        self._grown = True
        if sum(blob.size for blob in receipt.files.values()) > self.capacity:
            return
        try:
            for sha256, path in files.items():
                with open(path, "rb") as source, writing(self.root / "artifacts", sha256) as copy:
                    shutil.copyfileobj(source, copy, BLOCK)
            data = receipt.to_bytes()
            (self.root / "receipts" / base_key).mkdir(parents=True, exist_ok=True)
            with writing(self.root / "receipts", f"{base_key}/{sha256_bytes(data)}") as copy:
                copy.write(data)
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            shared = " Users who share a cache need a common group, a setgid folder and umask 002."
            sys.stderr.write(
                f"modelkiln: warning: the cache {self.root.parent} cannot be written ({error.strerror}), so this "
                f"build is not stored.{shared if isinstance(error, PermissionError) else ''}\n"
            )

    @contextlib.contextmanager
    def claim(self, base_key: str, waiting: Callable[[str], None], patience: float) -> Iterator[None]:
        path = self.root / "locks" / base_key
        with contextlib.ExitStack() as held:
            # With a read-only cache, or a holder that never ends, the build goes on alone.
            with contextlib.suppress(OSError, WaitedTooLong):
                held.enter_context(locked(path, waiting=waiting, patience=patience))
                held.callback(_remove, path)
            yield

    def entries(self) -> list[Entry]:
        found = []
        for folder, _, names in os.walk(self.root):
            section = Path(folder).relative_to(self.root).parts
            for name in names if section and section[-1] not in ("locks", UNFINISHED) else ():
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((status := os.lstat(path := Path(folder, name))).st_mode):
                        found.append(Entry(section[0], path, status.st_size, status.st_mtime))
        return found

    def prune(self, capacity: int) -> list[Entry]:
        """Evict the least recently used files down to `capacity`, and those that a killed writer left."""
        self._sweep()
        # Scripts' arguments go last: they are tiny, and cannot be computed again.
        entries = sorted(self.entries(), key=lambda entry: (entry.section.startswith(hidden.SECTION), entry.last_used))
        excess, removed = sum(entry.size for entry in entries) - capacity, []
        for entry in entries:
            if excess > 0 and _remove(entry.path):
                excess -= entry.size
                removed.append(entry)
                if entry.section == "receipts":
                    with contextlib.suppress(OSError):
                        entry.path.parent.rmdir()
        return removed

    def close(self) -> None:
        if self._grown:
            self.prune(self.capacity)
            self._grown = False
        elif self._writable:
            self._sweep()

    def _sweep(self) -> None:
        with contextlib.suppress(OSError):
            for path in (*self.root.glob("locks/*"), *self.root.glob(f"*/{UNFINISHED}/*")):
                remove_unlocked(path)


def _last_use(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0  # another build has just evicted it


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
