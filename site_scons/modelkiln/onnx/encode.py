"""Writes the few ONNX messages that a rewrite adds. The field numbers are those of onnx.proto."""

import struct
from collections.abc import Sequence

from modelkiln.base import wire
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Port


def varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def header(number: int, size: int) -> bytes:
    """What precedes a field of `size` bytes."""
    return varint(number << 3 | wire.BYTES) + varint(size)


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3 | wire.VARINT) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return header(number, len(data)) + data


def port(given: Port) -> bytes:
    """A ValueInfoProto."""
    if given.dtype == "unknown":
        return field(1, given.name)
    sizes = (b"" if size is None else field(1 if isinstance(size, int) else 2, size) for size in given.shape or ())
    shape = b"" if given.shape is None else field(2, b"".join(field(1, size) for size in sizes))
    return field(1, given.name) + field(2, field(1, field(1, ELEMENT_NUMBERS[given.dtype]) + shape))


def tensor(value: float | Sequence[int]) -> bytes:
    """A TensorProto of one float32, or of a vector of int64."""
    if isinstance(value, Sequence):
        return field(1, len(value)) + field(2, 7) + field(9, struct.pack(f"<{len(value)}q", *value))
    return field(2, 1) + field(9, struct.pack("<f", value))


def node(op: str, inputs: Sequence[str], output: str, **attributes: int | bytes) -> bytes:
    """A NodeProto. Each attribute is an integer or an encoded tensor."""
    parts = [*(field(1, name) for name in inputs), field(2, output), field(4, op)]
    for name, value in attributes.items():
        number, kind = (3, 2) if isinstance(value, int) else (5, 4)
        parts.append(field(5, field(1, name) + field(number, value) + field(20, kind)))
    return b"".join(parts)
