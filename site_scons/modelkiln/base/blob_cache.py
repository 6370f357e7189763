"""A cache of small values that can be computed again: kernels, bytecode, hashes."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from modelkiln.base.files import replacing, sha256_bytes

# In each section, the folder of the files that are being written.
UNFINISHED = ".unfinished"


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


def writing(section: Path, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
    """Write a cache file. It is checked on every read, so it need not reach the disk."""
    return replacing(section / name, durable=False, temporary=section / UNFINISHED / os.urandom(8).hex())


def _checksum(name: str, value: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(name) + b"\0" + value).digest()
