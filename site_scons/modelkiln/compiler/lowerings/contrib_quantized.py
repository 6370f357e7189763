"""The com.microsoft operators that onnxruntime's quantizers write."""

from collections.abc import Callable
from typing import Any

from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings.convolution import average_pool
from modelkiln.compiler.lowerings.movement import concat
from modelkiln.compiler.lowerings.quantized import (
    centred,
    dynamic_quantize,
    matmul_integer,
    saturated,
)
from modelkiln.compiler.lowerings.recurrent import lstm
from modelkiln.compiler.lowerings.registry import lowers


@lowers("com.microsoft.MatMulIntegerToFloat", reduces=True)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = (matmul_integer(a, b, a_zero, b_zero).float() * (a_scale * b_scale)).cast(a_scale.dtype)
    return product if bias is None else product + bias


@lowers("com.microsoft.DynamicQuantizeMatMul", reduces=True)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    steps, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


@lowers("com.microsoft.MatMulNBits", widen=True, reduces=True)
def matmul_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if groups is not None or 8 % bits:
        raise NotImplementedError("g_idx, and widths that do not divide a byte, are not supported")
    codes = tensors.unpack(packed.reshape(N, -1), bits).reshape(N, -1, block_size).float()
    if zeros is not None and not zeros.is_floating_point():
        zeros = tensors.unpack(zeros.reshape(N, -1), bits)[:, : codes.shape[1]].float()
    centre = 1 << bits - 1 if zeros is None else zeros.reshape(N, -1, 1)
    product = a @ ((codes - centre) * scales.reshape(N, -1, 1)).reshape(N, -1)[:, :K].T
    return product if bias is None else product + bias


def _requantized(real: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return saturated(real / scale, zero, tensors.dtype_of(like if zero is None else zero))


def _binary(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def apply(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _requantized(combine(centred(a, a_zero) * a_scale, centred(b, b_zero) * b_scale), scale, zero, a)

    return apply


lowers("com.microsoft.QLinearAdd")(_binary(Tensor.add))
lowers("com.microsoft.QLinearMul")(_binary(Tensor.mul))


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(
        x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, **attributes: Any
    ) -> Tensor:
        return _requantized(function(centred(x, x_zero) * x_scale, **attributes), scale, zero, x)

    return apply


def _softmax(x: Tensor, opset: int, axis: int = -1) -> Tensor:
    return x.softmax(axis) if opset >= 13 else x.flatten(axis).softmax(-1).reshape(x.shape)


def _average_pool(x: Tensor, channels_last: int = 0, **placement: Any) -> Tensor:
    if not channels_last:
        return average_pool(x, **placement)
    return average_pool(x.permute(0, -1, *range(1, x.ndim - 1)), **placement).permute(0, *range(2, x.ndim), 1)


lowers("com.microsoft.QLinearSigmoid")(_unary(Tensor.sigmoid))
lowers("com.microsoft.QLinearLeakyRelu")(_unary(lambda x, alpha=0.01: x.leaky_relu(alpha)))
lowers("com.microsoft.QLinearSoftmax", reduces=True)(_unary(_softmax))
lowers("com.microsoft.QLinearAveragePool", reduces=True)(_unary(_average_pool))


@lowers("com.microsoft.QLinearConcat")
def qlinear_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = (centred(triples[i], triples[i + 2]) * triples[i + 1] for i in range(0, len(triples), 3))
    return _requantized(concat(*parts, axis=axis), scale, zero, zero)


@lowers("com.microsoft.DynamicQuantizeLSTM", reduces=True)
def dynamic_quantize_lstm(x: Tensor, w: Tensor, r: Tensor, *rest: Any, **attributes: Any) -> list[Tensor]:
    """An LSTM with quantized weights. As onnxruntime's does, it rounds all its inputs once, and each step's state."""

    def rounded(values: Tensor) -> Tensor:
        steps, scale, zero = dynamic_quantize(values)
        return centred(steps, zero) * scale

    def real(steps: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        shape = (steps.shape[0], 1, -1)
        return (centred(steps, zero.reshape(shape)) * scale.reshape(shape)).transpose(1, 2)

    return lstm(rounded(x), real(w, *rest[5:7]), real(r, *rest[7:9]), *rest[:5], rounded=rounded, **attributes)


@lowers("com.microsoft.QLinearGlobalAveragePool", reduces=True)
def qlinear_global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return _requantized(centred(x, x_zero).mean(axes, keepdim=True) * x_scale, scale, zero, x)


@lowers("com.microsoft.QGemm", reduces=True)
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    total = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    real = (total if c is None else total + c).float() * (a_scale * b_scale * alpha)
    return real if scale is None else _requantized(real, scale, zero, a)
