"""Puts arrays and stored weights on the device without scheduling a kernel or holding a second copy."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.base.errors import KilnError
from modelkiln.compiler import backend
from modelkiln.onnx.arrays import NUMPY_TYPES, PACKED, Array, is_float
from modelkiln.onnx.graph import BITS, byte_size

_RENAMED = {
    "float8_e4m3fn": "fp8e4m3", "float8_e4m3fnuz": "fp8e4m3fnuz", "float8_e5m2": "fp8e5m2",
    "float8_e5m2fnuz": "fp8e5m2fnuz",
}  # fmt: skip
_NAMES = {getattr(dtypes, _RENAMED.get(name, name), None): name for name in BITS}


def device_dtype(name: str) -> Any:
    dtype = getattr(dtypes, (_RENAMED | PACKED).get(name, name), None)
    if dtype is None:
        raise KilnError(f"tinygrad has no {name} type")
    return dtype


def dtype_of(tensor: Tensor) -> str:
    return _NAMES[getattr(tensor.dtype, "base", tensor.dtype)]  # in older trees an image has a type of its own


def least(dtype: Any) -> Any:
    """A type's least value, which for a float is minus infinity. Early in 2025 a type had no such attribute."""
    return dtype.min if hasattr(dtype, "min") else dtypes.min(dtype)


def most(dtype: Any) -> Any:
    return dtype.max if hasattr(dtype, "max") else dtypes.max(dtype)


def upload(shape: tuple[int, ...], dtype: str, blocks: Iterable[bytes | memoryview]) -> Tensor:
    return backend.current().upload(shape, device_dtype(dtype), blocks)


def buffer(array: Array) -> Tensor:
    """The array as data that kernels load, so that its values do not affect their code."""
    if array.dtype.name in PACKED:
        array = array.astype(PACKED[array.dtype.name])
    if not array.size:
        return filled(array.shape, 0, array.dtype.name)
    return upload(array.shape, array.dtype.name, [array.ravel().view(np.uint8).data])


def filled(shape: Iterable[int], value: Any, dtype: str) -> Tensor:
    """One value, written into the kernels that use it."""
    shape = tuple(shape)
    return Tensor(value, dtype=device_dtype(dtype)).reshape((1,) * len(shape)).expand(shape)


def filled_like(tensor: Tensor, value: Any) -> Tensor:
    try:
        return tensor.const_like(value)
    except (AttributeError, NotImplementedError):  # before tinygrad 0.13
        return filled(tensor.shape, value, dtype_of(tensor))


def literal(array: Array) -> Tensor:
    """An array that is part of the graph's structure: in the code if it is one value throughout, else a buffer."""
    if array.size and array.dtype.name in NUMPY_TYPES and array.tobytes() == array.flat[:1].tobytes() * array.size:
        return filled(array.shape, array.flat[0].item(), array.dtype.name)
    return buffer(array)


def weight(shape: tuple[int, ...], dtype: str, blocks: Iterable[bytes | memoryview]) -> Tensor:
    """A weight from its bytes in the ONNX file."""
    if 0 in shape:
        return filled(shape, 0, dtype)
    if dtype not in PACKED:
        return upload(shape, dtype, blocks)
    codes = unpack(upload((byte_size(dtype, shape),), "uint8", blocks), BITS[dtype])
    codes = codes[: int(np.prod(shape))].reshape(shape)
    if is_float(dtype):
        return _float_of(codes.int(), dtype)
    sign = 1 << BITS[dtype] - 1
    return codes if dtype.startswith("u") else (codes.cast(dtypes.int8) ^ sign) - sign


def _float_of(codes: Tensor, dtype: str) -> Tensor:
    if dtype == "float8_e8m0fnu":  # only an exponent, of which the least is subnormal in float32
        return (codes == 255).where(0x7FC00000, (codes == 0).where(1 << 22, codes << 23)).bitcast(dtypes.float32)
    size = ((codes & 6) == 0).where((codes & 1) * 0x3F000000, (codes & 7) + 252 << 22).bitcast(dtypes.float32)
    return (codes > 7).where(-size, size)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Splits each byte of the last axis into codes, low bits first."""
    return Tensor.stack(*((packed >> shift) & (1 << bits) - 1 for shift in range(0, 8, bits)), dim=-1).flatten(-2)
