"""A cache of small values that can be computed again: kernels, bytecode, hashes."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from modelkiln.base.files import replacing, sha256_bytes

# In each section, the folder of the files that are being written.
UNFINISHED = ".unfinished"
# In seconds. A process that was suspended in its turn must not stop the others.
LONGEST_WAIT = 3


@dataclass(frozen=True)
class BlobCache:
    """Checksummed files in the cache folder. With no folder, or one that fails, every read is a miss."""

    folder: Path | None
    writable: bool = True

    def get(self, section: str, name: str) -> bytes | None:
        if self.folder is None:
            return None
        path = self.folder / section / sha256_bytes(os.fsencode(name))
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == _checksum(name, stored[32:]):
                with contextlib.suppress(OSError):
                    os.utime(path)  # eviction goes by the time of last use
                return stored[32:]
            path.unlink()
        return None

    def put(self, section: str, name: str, value: bytes) -> None:
        if self.folder is None or not self.writable:
            return
        with contextlib.suppress(OSError), writing(self.folder / section, sha256_bytes(os.fsencode(name))) as file:
            file.write(_checksum(name, value) + value)

    def private(self, section: str) -> str:
        """The name of a section that only this user can read, even in a shared cache."""
        own = f"{section}-{os.getuid()}"
        if self.folder is not None and self.writable:
            with contextlib.suppress(OSError):
                (self.folder / own).mkdir(0o700, parents=True, exist_ok=True)
        return own

    def made_once(self, section: str, name: str, make: Callable[[], bytes]) -> bytes:
        """Get a value, or make and put it. Processes that miss together take turns, so that only the first makes it."""
        if (value := self.get(section, name)) is None:
            with _turn(self.folder / section) if self.folder and self.writable else contextlib.nullcontext():
                if (value := self.get(section, name)) is None:
                    self.put(section, name, value := make())
        return value


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Lock a folder, if that can be done soon."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            deadline = time.monotonic() + LONGEST_WAIT
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.005)
        yield


def writing(section: Path, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
    """Write a cache file. It is checked on every read, so it need not reach the disk."""
    return replacing(section / name, durable=False, temporary=section / UNFINISHED / os.urandom(8).hex())


def _checksum(name: str, value: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(name) + b"\0" + value).digest()
