"""Conversions between types. 8-bit floats are encoded and decoded by hand, as most devices lack them."""

from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import images, integers
from modelkiln.compiler.lowerings.floats import absolute, round_even, with_sign_of
from modelkiln.compiler.lowerings.indexing import gather
from modelkiln.compiler.lowerings.registry import Site, lowers
from modelkiln.onnx.arrays import PACKED, numpy_dtype
from modelkiln.onnx.graph import BITS, dtype_name

# Mantissa bits, exponent bias, and the codes of the largest number, of overflow and of NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, 0x7E, 0x7F, 0x7F),
    "float8_e4m3fnuz": (3, 8, 0x7F, 0x80, 0x80),
    "float8_e5m2": (2, 15, 0x7B, 0x7C, 0x7E),
    "float8_e5m2fnuz": (2, 16, 0x7F, 0x80, 0x80),
}
# Casts, and what may stand between two.
_PASS_ON = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


@lowers("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up", site: Site) -> Tensor:
    if dtype_name(to) == "float8_e8m0fnu":
        return _power_of_two(x.float(), round_mode, bool(saturate))
    result = convert(x, dtype_name(to), bool(saturate))
    is_pair = "Cast" in site.read_by or (_PASS_ON & {*site.read_by} and not images.are_on())
    if is_pair and x.dtype == dtypes.float32 and result.dtype in (dtypes.float16, dtypes.bfloat16):
        # tinygrad cancels a narrowing against a widening, and the rounding with it. It cannot see through this.
        bits = result.bitcast(dtypes.uint16)
        return ((bits & 0x7FFF) | (bits & 0x8000)).bitcast(result.dtype)
    return result


@lowers("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    target = tensors.device_dtype(dtype_name(to))
    if dtypes.bool in (x.dtype, target):
        return x.cast(target)
    return x.bitcast(target)


def convert(x: Tensor, dtype: str, saturate: bool = True) -> Tensor:
    source = tensors.dtype_of(x)
    if source == dtype:
        return x
    if source in _FLOAT8:
        table: Any = np.arange(256, dtype=np.uint8).view(numpy_dtype(source)).astype(np.float32)
        x = gather(tensors.buffer(table), x.bitcast(dtypes.uint8))
    if dtype == "float8_e5m2" and not saturate:
        raise NotImplementedError("tinygrad stores float8_e5m2 saturated, so saturate=0 is not supported")
    if dtype in _FLOAT8:
        return _encode(x.float(), dtype, saturate).bitcast(tensors.device_dtype(dtype))
    if dtype == "float4_e2m1fn":
        size = absolute(x := x.float())
        step = (size < 2).where(tensors.filled_like(x, 0.5), (size < 4).where(tensors.filled_like(x, 1), 2))
        return with_sign_of(
            x, (size < 6).where(round_even(size / step) * step, x.isnan().where(0, tensors.filled_like(x, 6)))
        )
    if dtype in PACKED:
        sign = 0 if dtype.startswith("u") else 1 << BITS[dtype] - 1
        if x.is_floating_point():
            # The standard leaves a float out of range undefined. Its reference evaluator gives 0.
            x = ((x > -sign - 1) & (x < (1 << BITS[dtype]) - sign)).where(x, 0)
        return (((x.int() + sign) & (1 << BITS[dtype]) - 1) - sign).cast(tensors.device_dtype(dtype))
    target = tensors.device_dtype(dtype)
    if x.is_floating_point() and "int" in dtype:
        # Fused, the cast would be applied to an infinity or NaN that a `where` holds as a constant, and raise.
        return integers.from_float(x.contiguous(), target)
    if (
        "int" in source
        and "int" in dtype
        and (tensors.least(x.dtype) < tensors.least(target) or tensors.most(x.dtype) > tensors.most(target))
    ):
        return integers.low_bits(x, target)
    # OPENPILOT_HACKS takes whatever is cast to float16 for float32.
    if "bfloat16" in (source, dtype) or (dtype == "float16" and images.are_on()):
        x = x.float()
    return x.cast(target)


def _power_of_two(x: Tensor, round_mode: str, saturate: bool) -> Tensor:
    """The size of `x`, rounded to a value of float8_e8m0fnu."""
    bits = x.bitcast(dtypes.int32) & 0x7FFFFFFF
    carry = {"up": (bits <= 1 << 22).where(0, (1 << 23) - 1), "nearest": (bits < 3 << 21).where(0, 1 << 22), "down": 0}
    exponent = bits.minimum(255 << 23) + carry[round_mode] >> 23
    is_nan = bits > 255 << 23 if saturate else (exponent == 255) | (bits == 0)
    return is_nan.where(0x7FC00000, (exponent.minimum(254) << 23).maximum(1 << 22)).bitcast(dtypes.float32)


def _encode(x: Tensor, dtype: str, saturate: bool) -> Tensor:
    mantissa, bias, largest, overflow, nan = _FLOAT8[dtype]
    bits = x.bitcast(dtypes.int32)
    magnitude = absolute(x).minimum(2.0**20)
    exponent = ((magnitude.bitcast(dtypes.int32) >> 23 & 0xFF) - 127).maximum(1 - bias)
    steps_per_unit = ((127 + mantissa - exponent) << 23).bitcast(dtypes.float32)
    code = ((exponent + bias - 1) << mantissa) + round_even(magnitude * steps_per_unit).int()
    code = (code > largest).where(largest if saturate else overflow, code)
    code = x.isnan().where(nan, code)
    negative = (bits < 0) & (code != 0) if nan == 0x80 else bits < 0
    return negative.where(code | 0x80, code).cast(dtypes.uint8)
