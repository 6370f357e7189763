"""Writes the few ONNX messages that a rewrite adds. The field numbers are those of onnx.proto."""

import struct
from collections.abc import Sequence

from modelkiln.base.wire import encode_field as field
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Port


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
