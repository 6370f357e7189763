"""A checksum inside a generated text file, which shows later whether anyone has edited the file."""

import re
from pathlib import Path

from modelkiln.base.files import sha256_bytes

# A generated text holds this once, in a comment or a field. `sealed` fills it in.
SEAL = "modelkiln-checksum:"
_FILLED = re.compile(re.escape(SEAL).encode() + rb"([0-9a-f]{64})")
_LARGEST = 64 << 20


def sealed(text: str) -> bytes:
    return text.replace(SEAL, SEAL + _checksum(text.encode()), 1).encode()


def is_sealed(path: Path) -> bool:
    """Whether a file is as `sealed` gave it, line endings aside."""
    with open(path, "rb") as file:
        data = file.read(_LARGEST)
    found = _FILLED.search(data)
    return found is not None and found[1].decode() == _checksum(data[: found.start(1)] + data[found.end(1) :])


def _checksum(data: bytes) -> str:
    return sha256_bytes(data.replace(b"\r\n", b"\n"))
