"""Quantized operators. Products accumulate in int32, and weights stay at their stored width."""

from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings.casts import convert
from modelkiln.compiler.lowerings.convolution import conv
from modelkiln.compiler.lowerings.floats import clip, quotient, round_even, unfused
from modelkiln.compiler.lowerings.registry import Site, along, lowers
from modelkiln.onnx.arrays import is_float
from modelkiln.onnx.graph import BITS, dtype_name


def _spread(parameter: Tensor, like: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, whether one for the tensor, one for each slice along `axis`, or one for each block."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if not block_size:
        return along(parameter, axis, like.ndim)
    return parameter.repeat_interleave(block_size, axis).shrink([(0, size) for size in like.shape])


def saturated(steps: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    """A number of quantization steps, rounded and moved by the zero point into the range of an integer type."""
    low = 0 if dtype.startswith("u") else -(1 << BITS[dtype] - 1)
    rounded = round_even(steps) if zero is None else round_even(steps) + zero.float()
    limited = (rounded > low).where(clip(rounded, high=low + (1 << BITS[dtype]) - 1), low)  # NaN becomes the least
    return limited.cast(tensors.device_dtype(dtype)).contiguous()


def centred(x: Tensor, zero: Tensor | None, axis: int = -1) -> Tensor:
    if zero is None:
        return x.int()
    return x.int() - (zero if zero.ndim > 1 else _spread(zero, x, axis)).int()


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
    site: Site,
) -> Tensor:
    dtype = dtype_name(output_dtype) if output_dtype else "uint8" if zero is None else site.dtypes[2] or ""
    steps = quotient(x.float(), _spread(scale.float(), x, axis, block_size))
    steps = convert(steps, dtype_name(precision) if precision else tensors.dtype_of(scale)).float()
    if dtype == "float4_e2m1fn" and zero is not None:  # an 8-bit float's zero point is ignored
        steps = steps + _spread(zero, x, axis, block_size)
    if is_float(dtype):
        return convert(steps, dtype, bool(saturate))
    return saturated(steps, None if zero is None else _spread(zero, x, axis, block_size), dtype)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    site: Site,
) -> Tensor:
    if x.is_floating_point():
        steps = convert(x, "float32")
    else:
        steps = (x.int() if zero is None else x.int() - _spread(zero, x, axis, block_size).int()).float()
    dtype = dtype_name(output_dtype) if output_dtype else tensors.dtype_of(scale)
    values = steps * _spread(scale.float(), x, axis, block_size)
    return convert(unfused(values) if {"Add", "Sub", "Sum"} & {*site.read_by} else values, dtype)


@lowers("DynamicQuantizeLinear", reduces=True)
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    x = x.contiguous()
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = (high == low).where(1, quotient(high - low, 255)).contiguous()
    zero = saturated(quotient(-low, scale), None, "uint8")
    return [saturated(quotient(x, scale), zero, "uint8"), scale, zero]


@lowers("MatMulInteger", reduces=True)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return centred(a, a_zero, -2) @ centred(b, b_zero)


@lowers("ConvInteger", reduces=True)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **placement: Any
) -> Tensor:
    return conv(centred(x, x_zero, 1), centred(w, w_zero, 0), **placement)


@lowers("QLinearMatMul", reduces=True)
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    if a.is_floating_point() or b.is_floating_point() or zero.is_floating_point():
        raise NotImplementedError("8-bit floats are not supported here")
    rows = a_scale if a_scale.ndim > 1 else _spread(a_scale, a, -2)
    factor = rows.float() * b_scale.float() / scale.float()
    return saturated(matmul_integer(a, b, a_zero, b_zero).float() * factor, zero, tensors.dtype_of(zero))


@lowers("QLinearConv", reduces=True)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **placement: Any,
) -> Tensor:
    total = conv_integer(x, w, x_zero, w_zero, **placement)
    total = total if bias is None else total + along(bias, 1, total.ndim)
    factor = x_scale * _spread(w_scale, total, 1) / scale
    return saturated(total.cast(dtypes.float32) * factor, zero, tensors.dtype_of(zero))
