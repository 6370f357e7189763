"""How live sizes pass through arithmetic. Padding is computed along, and masked wherever elements are combined."""

import functools
import itertools
import math
from dataclasses import replace

import numpy as np
from tinygrad import Tensor

from modelkiln.backends.tinygrad.worker.onnx import sizes, tensors
from modelkiln.backends.tinygrad.worker.onnx.bounded.step import (
    Extent,
    Step,
    carries,
    extent_of,
    fitted,
    masked,
    require_static,
    spread,
)
from modelkiln.backends.tinygrad.worker.onnx.lowerings.floats import quotient
from modelkiln.backends.tinygrad.worker.onnx.sizes import Length, high, tensor_of
from modelkiln.backends.tinygrad.worker.onnx.values import Value


def _together(*extents: Extent) -> list[Length]:
    columns = itertools.zip_longest(*(extent[::-1] for extent in extents), fillvalue=1)
    return [functools.reduce(sizes.broadcast, column) for column in columns][::-1]


_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip
    Cos Cosh Div Dropout Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
    org.tinygrad.Contiguous
"""
BROADCASTING = _ELEMENTWISE.split()


@carries(_ELEMENTWISE)
def _elementwise(step: Step) -> list[Value]:
    extent = _together(*(extent_of(value) for value in step.inputs if value))
    return [step.result(result, extent) for result in step.plain(*(v and spread(v, extent) for v in step.inputs))]


@carries("""
    AveragePool BatchNormalization Conv ConvTranspose DequantizeLinear GlobalAveragePool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN MaxPool QuantizeLinear ai.onnx.ml.LinearRegressor ai.onnx.ml.Scaler
""")
def _by_row(step: Step) -> list[Value]:
    """The first axis is a batch."""
    extent = extent_of(step.inputs[0])
    require_static(extent, range(1, len(extent)))
    _require_static_weights(step)
    if step.node.attributes.get("training_mode"):
        raise NotImplementedError("in training mode it combines rows whose number depends on values")
    result = step.plain()[0]
    return [step.result(result, [extent[0], *result.shape[1:]])]


def _require_static_weights(step: Step) -> None:
    for value in filter(None, step.inputs[1:]):
        require_static(extent_of(value), range(len(value.shape)))


@carries("LayerNormalization RMSNormalization")
def _by_last_axes(step: Step) -> list[Value]:
    extent = extent_of(step.inputs[0])
    require_static(extent, range(step.axis(-1), len(extent)))
    _require_static_weights(step)
    return [step.result(step.plain()[0], extent)]


@carries("RoiAlign")
def _roi_align(step: Step) -> list[Value]:
    x, boxes, images = step.inputs
    require_static(extent_of(x), range(1, len(x.shape)))
    rows = extent_of(boxes)[0]
    result = step.plain(x, masked(boxes, 0), fitted(masked(images, 0), [rows]))[0]
    return [step.result(result, [rows, *result.shape[1:]])]


def _neutral(step: Step, axes: list[int], kind: str) -> Tensor:
    dtype = step.inputs[0].tensor.dtype
    return masked(
        step.inputs[0],
        {"Max": tensors.least(dtype), "LogSumExp": tensors.least(dtype), "Min": tensors.most(dtype), "Prod": 1}.get(
            kind, 0
        ),
        axes,
    )


def _reduced(step: Step, axes: list[int]) -> list[Length]:
    keeps, extent = step.node.attributes.get("keepdims", 1), extent_of(step.inputs[0])
    return [1 if axis in axes else size for axis, size in enumerate(extent) if keeps or axis not in axes]


@carries("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
""")
def _reduce(step: Step) -> list[Value]:
    x, kind = step.inputs[0], step.node.op.removeprefix("Reduce")
    every = [] if step.node.attributes.get("noop_with_empty_axes") else range(len(x.shape))
    axes = [axis % len(x.shape) for axis in step.numbers(1, "axes") or every]
    terms = _neutral(step, axes, kind)
    if kind != "Mean":
        return [step.result(step.plain(terms)[0], _reduced(step, axes))]
    is_float = terms.is_floating_point()
    terms = terms.float() if is_float and terms.dtype.itemsize < 4 else terms
    total = step.plain(terms, node=replace(step.node, op="ReduceSum"))[0].tensor
    count = tensor_of(math.prod(extent_of(x)[axis] for axis in axes)).maximum(1)
    mean = quotient(total, count.cast(total.dtype)) if is_float else total.div(count, rounding_mode="trunc")
    return [step.result(mean.cast(x.tensor.dtype), _reduced(step, axes))]


@carries("ArgMax ArgMin")
def _arg(step: Step) -> list[Value]:
    axis = step.axis(0)
    found = step.plain(_neutral(step, [axis], step.node.op[3:]))[0].tensor
    return [
        step.result(found.minimum(tensor_of(extent_of(step.inputs[0])[axis] - 1).maximum(0)), _reduced(step, [axis]))
    ]


@carries("Softmax LogSoftmax")
def _softmax(step: Step) -> list[Value]:
    extent = extent_of(step.inputs[0])
    axes = [step.axis(-1)] if step.opset >= 13 else list(range(step.axis(1), len(extent)))
    return [step.result(step.plain(_neutral(step, axes, "Max"))[0], extent)]


@carries("CumSum CumProd")
def _cumulative(step: Step) -> list[Value]:
    extent = extent_of(step.inputs[0])
    return [step.result(step.plain(_neutral(step, [step.numbers(1)[0] % len(extent)], step.node.op[3:]))[0], extent)]


@carries("TopK")
def _top_k(step: Step) -> list[Value]:
    extent, axis, (count,) = extent_of(step.inputs[0]), step.axis(-1), step.numbers(1, "k")
    # Of equal elements the first wins, so the padding never does.
    rows = _neutral(step, [axis], "Max" if step.node.attributes.get("largest", 1) else "Min")
    extent[axis] = count
    most = [Value.of_array(np.array([min(high(count), rows.shape[axis])]))] if step.given(1) else []
    return [step.result(result, extent) for result in step.plain(rows, *most)]


def _factors(step: Step, inner: tuple[int, int]) -> list[Tensor | Value]:
    """Both factors with zeros as the padding of the axis that is summed, and with one bound for that axis."""
    pairs = list(zip(step.inputs, inner, strict=False))
    depth, factors = min(value.shape[axis] for value, axis in pairs), []
    for value, axis in pairs:
        bounds = list(value.shape)
        bounds[axis] = depth
        is_weight = not value.extent and value.shape[axis] == depth
        factors.append(value if is_weight else fitted(masked(value, 0, [axis % len(bounds)]), bounds))
    return factors


@carries("MatMul")
def _matmul(step: Step) -> list[Value]:
    a, b = map(extent_of, step.inputs)
    if any(x != y and 1 not in (x, y) for x, y in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise NotImplementedError("its factors have different batch sizes that depend on values")
    extent = [*_together(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if b[1:] else [])]
    return [step.result(step.plain(*_factors(step, (-1, -2 if b[1:] else 0)))[0], extent)]


@carries("Gemm")
def _gemm(step: Step) -> list[Value]:
    flip_a, flip_b = (int(bool(step.node.attributes.get(name))) for name in ("transA", "transB"))
    extent = [extent_of(step.inputs[0])[flip_a], extent_of(step.inputs[1])[1 - flip_b]]
    addends = [spread(value, extent) for value in step.inputs[2:] if value]
    return [step.result(step.plain(*_factors(step, (1 - flip_a, flip_b)), *addends)[0], extent)]
