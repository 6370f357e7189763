"""A cache of small values that can be computed again: kernels, bytecode, hashes."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from modelkiln.base.files import replacing, sha256_bytes
from modelkiln.base.locks import WaitedTooLong, locked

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
            with contextlib.ExitStack() as turn:
                with contextlib.suppress(OSError, WaitedTooLong):
                    if self.folder and self.writable:
                        turn.enter_context(locked(self.folder / section, folder=True, patience=LONGEST_WAIT))
                if (value := self.get(section, name)) is None:
                    self.put(section, name, value := make())
        return value


def writing(section: Path, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
    """Write a cache file. It is checked on every read, so it need not reach the disk."""
    return replacing(section / name, durable=False, temporary=section / UNFINISHED / os.urandom(8).hex())


def _checksum(name: str, value: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(name) + b"\0" + value).digest()
