"""The protobuf wire format. It is read in place from mapped files, so that skipped fields are never paged in."""

import bisect
import itertools
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5

Span = tuple[int, int]


class CutShortError(Exception):
    """A field runs past the end of the file."""


class MalformedError(Exception):
    """The bytes are not the protobuf message that was expected."""


class Joined:
    """The chunks of one file, indexed as if they were whole."""

    def __init__(self, maps: Sequence[mmap.mmap]) -> None:
        self._maps = maps
        self._starts = list(itertools.accumulate(map(len, maps), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, int):
            part = bisect.bisect_right(self._starts, at) - 1
            return self._maps[part][at - self._starts[part]]
        pieces = zip(self._maps, self._starts, strict=False)
        return b"".join(part[max(at.start - first, 0) : max(at.stop - first, 0)] for part, first in pieces)

    def release(self, start: int, end: int) -> None:
        for part, first in zip(self._maps, self._starts, strict=False):
            release(part, max(start - first, 0), min(end - first, len(part)))


Data = bytes | mmap.mmap | Joined


def map_files(parts: Sequence[Path]) -> Data:
    maps = []
    for part in parts:
        if part.stat().st_size:
            with part.open("rb") as file:
                maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return maps[0] if len(maps) == 1 else Joined(maps)


def release(data: Data, start: int, end: int) -> None:
    """Drops pages that have been copied out, which would otherwise count as this process's memory."""
    if isinstance(data, Joined):
        data.release(start, end)
    elif isinstance(data, mmap.mmap) and end - start >= mmap.PAGESIZE:
        first = start - start % mmap.PAGESIZE
        data.madvise(mmap.MADV_DONTNEED, first, end - first)


def varint(data: Data, at: int) -> tuple[int, int]:
    """The unsigned number at `at`, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        try:
            byte = data[at]
        except IndexError:
            raise CutShortError from None
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise MalformedError


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def fields(data: Data, span: Span) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its value if it is a varint and otherwise the span of its bytes."""
    at, end = span
    while at < end:
        tag, at = varint(data, at)
        kind = tag & 7
        if tag < 8 or kind not in (VARINT, FIXED64, BYTES, FIXED32):
            raise MalformedError
        if kind == VARINT:
            value, at = varint(data, at)
            yield tag >> 3, signed(value)
            continue
        size, at = varint(data, at) if kind == BYTES else (8 if kind == FIXED64 else 4, at)
        if at + size > end:
            raise CutShortError if end == len(data) else MalformedError
        yield tag >> 3, (at, at + size)
        at += size


def grouped(data: Data, span: Span) -> dict[int, list[Any]]:
    """A message's fields by number."""
    found: dict[int, list[Any]] = {}
    for number, value in fields(data, span):
        found.setdefault(number, []).append(value)
    return found


def integers(data: Data, values: Sequence[int | Span]) -> list[int]:
    """A repeated integer field, packed or not."""
    found = []
    for value in values:
        if isinstance(value, int):
            found.append(value)
            continue
        at, end = value
        while at < end:
            number, at = varint(data, at)
            found.append(signed(number))
    return found


def text(data: Data, span: Span) -> str:
    return bytes(data[span[0] : span[1]]).decode(errors="replace")


def encode_field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _encode_varint(number << 3 | VARINT) + _encode_varint(value)
    data = value.encode() if isinstance(value, str) else value
    return encode_header(number, len(data)) + data


def encode_header(number: int, size: int) -> bytes:
    """What precedes a field of `size` bytes."""
    return _encode_varint(number << 3 | BYTES) + _encode_varint(size)


def _encode_varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
