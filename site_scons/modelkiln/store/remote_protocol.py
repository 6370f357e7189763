"""The part of the Remote Execution API's `ActionResult` message that lists output files.

Cache servers may insist that every value under /ac/ is such a message. Four fields do not justify needing protobuf.
"""

from collections.abc import Iterator
from typing import NamedTuple

from modelkiln.base import wire
from modelkiln.base.files import SHA256

OUTPUT_FILES = 2  # ActionResult.output_files
PATH, DIGEST = 1, 2  # OutputFile.path, OutputFile.digest
HASH, SIZE_BYTES = 1, 2  # Digest.hash, Digest.size_bytes


class Unavailable(Exception):
    """The server is dead, slow or refuses."""


class WrongContent(Exception):
    """The server answered with something other than what was asked for."""


class Digest(NamedTuple):
    sha256: str
    size: int


def encode_outputs(digests: list[Digest]) -> bytes:
    message = b""
    for number, (sha256, size) in enumerate(digests):
        digest = wire.encode_field(HASH, sha256) + wire.encode_field(SIZE_BYTES, size)
        output = wire.encode_field(PATH, f"entry{number}.json") + wire.encode_field(DIGEST, digest)
        message += wire.encode_field(OUTPUT_FILES, output)
    return message


def decode_outputs(message: bytes) -> list[Digest]:
    """Raises ValueError for anything but a well-formed message. Fields that a server added are skipped."""
    digests = []
    for number, output in _fields(message):
        if number == OUTPUT_FILES:
            digest = dict(_fields(dict(_fields(output)).get(DIGEST, b"")))
            sha256, size = digest.get(HASH), digest.get(SIZE_BYTES, 0)
            if not (
                isinstance(sha256, bytes) and SHA256.fullmatch(sha256.decode()) and isinstance(size, int) and size >= 0
            ):
                raise ValueError("an output has no SHA-256 digest")
            digests.append(Digest(sha256.decode(), size))
    return digests


def _fields(message: bytes | int) -> Iterator[tuple[int, bytes | int]]:
    if isinstance(message, int):
        raise ValueError("a number stands in place of a message")
    try:
        for number, value in wire.fields(message, (0, len(message))):
            yield number, value if isinstance(value, int) else message[value[0] : value[1]]
    except (wire.CutShortError, wire.MalformedError):
        raise ValueError("a field is malformed") from None
