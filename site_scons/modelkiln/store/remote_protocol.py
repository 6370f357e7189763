"""The index of a key's entries, as the Remote Execution API's `ActionResult` message.

Cache servers may insist that every value under /ac/ is such a message. Five fields do not justify needing protobuf.
Version 1 lists the entries as output files, and bazel-remote hides such a message once any of its files is evicted.
So version 2 lists them in the message's standard output, which no server looks into.
"""

from collections.abc import Iterator
from typing import NamedTuple

from modelkiln.base import wire
from modelkiln.base.files import SHA256

HEADER = "modelkiln index 2"
OUTPUT_FILES = 2  # ActionResult.output_files
STDOUT_RAW = 5  # ActionResult.stdout_raw
DIGEST = 2  # OutputFile.digest
HASH, SIZE_BYTES = 1, 2  # Digest.hash, Digest.size_bytes


class Unavailable(Exception):
    """The server is dead, slow or refuses."""


class WrongContent(Exception):
    """The server answered with something other than what was asked for."""


class Digest(NamedTuple):
    sha256: str
    size: int


def encode_index(digests: list[Digest]) -> bytes:
    return wire.encode_field(STDOUT_RAW, "\n".join([HEADER, *(f"{sha256} {size}" for sha256, size in digests)]))


def decode_index(message: bytes) -> list[Digest]:
    """Raises ValueError for anything but a well-formed message. Fields that a server added are skipped."""
    digests = []
    for number, value in _fields(message):
        if number == OUTPUT_FILES:
            digest = dict(_fields(dict(_fields(value)).get(DIGEST, b"")))
            digests.append(_digest(digest.get(HASH), digest.get(SIZE_BYTES, 0)))
        elif number == STDOUT_RAW and isinstance(value, bytes) and value.startswith(f"{HEADER}\n".encode()):
            digests += [_digest(sha256, int(size)) for sha256, size in map(bytes.split, value.splitlines()[1:])]
    return digests


def _digest(sha256: object, size: object) -> Digest:
    if not (isinstance(sha256, bytes) and SHA256.fullmatch(sha256.decode()) and isinstance(size, int) and size >= 0):
        raise ValueError("an entry has no SHA-256 digest")
    return Digest(sha256.decode(), size)


def _fields(message: bytes | int) -> Iterator[tuple[int, bytes | int]]:
    if isinstance(message, int):
        raise ValueError("a number stands in place of a message")
    try:
        for number, value in wire.fields(message, (0, len(message))):
            yield number, value if isinstance(value, int) else message[value[0] : value[1]]
    except (wire.CutShortError, wire.MalformedError):
        raise ValueError("a field is malformed") from None
