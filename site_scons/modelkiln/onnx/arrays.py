"""Reads stored tensors as numpy arrays. For worker processes: the rest of this package needs no numpy."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelkiln.base import wire
from modelkiln.base.chunks import parts
from modelkiln.base.errors import KilnError
from modelkiln.onnx.graph import BITS, SparseTensor, StoredTensor

Array = NDArray[Any]

# Importing ml_dtypes adds its types to numpy's tables, so those cannot say which are numpy's own.
NUMPY_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}
# These types stay packed in an artifact's weights. Its arithmetic, inputs and outputs hold their values in wider ones.
PACKED = {"int2": "int8", "int4": "int8", "uint2": "uint8", "uint4": "uint8"}
PACKED |= {"float4_e2m1fn": "float32", "float8_e8m0fnu": "float32"}

_BLOCK = 16 << 20


def numpy_dtype(name: str) -> np.dtype[Any]:
    if not BITS.get(name):
        raise KilnError(f"{name} tensors are not supported")
    if name not in NUMPY_TYPES:
        import ml_dtypes  # noqa: F401  (teaches numpy the names of bfloat16 and the narrow types)
    return np.dtype(name)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def in_whole_bytes(array: Array) -> Array:
    """An array as an artifact passes it."""
    return array.astype(PACKED[array.dtype.name]) if array.dtype.name in PACKED else array


def blocks(tensor: StoredTensor, folder: Path) -> Iterator[bytes]:
    """The tensor's little-endian bytes, a few megabytes at a time."""
    if not tensor.nbytes:
        return
    if tensor.external:
        yield from _file_blocks(parts(folder / tensor.external.location), tensor.external.offset, tensor.nbytes)
    elif tensor.raw:
        start, end = tensor.raw
        for at in range(start, end, _BLOCK):
            yield tensor.data[at : min(at + _BLOCK, end)]
            wire.release(tensor.data, at, min(at + _BLOCK, end))
    else:
        yield _listed_bytes(tensor)


def read_array(tensor: StoredTensor | SparseTensor, folder: Path) -> Array:
    if isinstance(tensor, SparseTensor):
        values, indices = read_array(tensor.values, folder), read_array(tensor.indices, folder)
        dense = np.zeros(tensor.shape, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), tensor.shape)] = values
        return dense
    dtype, bits = numpy_dtype(tensor.dtype), BITS[tensor.dtype]
    flat: Array = np.frombuffer(bytearray().join(blocks(tensor, folder)), np.uint8)
    if bits < 8:
        flat = (flat[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).ravel()
        flat = flat[: math.prod(tensor.shape)]
    return flat.view(dtype).reshape(tensor.shape)


def _listed_bytes(tensor: StoredTensor) -> bytes:
    if tensor.varints:
        # Narrow types, half floats among them, are listed as their bit patterns.
        numbers = np.array(wire.integers(tensor.data, tensor.listed), np.int64)
        listed = numbers.astype(f"<u{max(BITS[tensor.dtype] // 8, 1)}").tobytes()
    else:
        listed = b"".join(tensor.data[span[0] : span[1]] for span in tensor.listed if isinstance(span, tuple))
    if len(listed) != tensor.nbytes:
        raise KilnError(f'tensor "{tensor.name}" does not hold the data its shape calls for', "Export the model again")
    return listed


def _file_blocks(files: list[Path], offset: int, length: int) -> Iterator[bytes]:
    for path in files:
        with path.open("rb") as file:
            file.seek(offset)
            while length and (block := file.read(min(length, _BLOCK))):
                length -= len(block)
                yield block
        offset = max(offset - path.stat().st_size, 0)
    if length:
        raise KilnError(f"{files[0].name} was cut short during the build", "Build again")
