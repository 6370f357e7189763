"""How live sizes pass through arithmetic. Padding is computed along, and masked wherever elements are combined."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import sizes, tensors
from modelkiln.compiler.interpreter.dynamic_sizes.padding import (
    UNPADDING,
    Extent,
    PaddedNode,
    extent_of,
    fitted,
    masked,
    require_static,
    rule_for,
    spread,
)
from modelkiln.compiler.lowerings.floats import quotient
from modelkiln.compiler.sizes import Length, high, tensor_of
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.operators import OPERATORS


def _together(*extents: Extent) -> list[Length]:
    columns = itertools.zip_longest(*(extent[::-1] for extent in extents), fillvalue=1)
    return [functools.reduce(sizes.broadcast, column) for column in columns][::-1]


@rule_for(" ".join(kind for kind, operator in OPERATORS.items() if operator.is_elementwise))
def _elementwise(padded: PaddedNode) -> list[Traced]:
    extent = _together(*(extent_of(value) for value in padded.inputs if value))
    return [padded.result(result, extent) for result in padded.plain(*(v and spread(v, extent) for v in padded.inputs))]


_BY_ROW = """
    AveragePool BatchNormalization Conv ConvTranspose DequantizeLinear GlobalAveragePool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN MaxPool QuantizeLinear ai.onnx.ml.LinearRegressor ai.onnx.ml.Scaler
"""


@rule_for(_BY_ROW, UNPADDING)
def _by_row(padded: PaddedNode) -> tuple[list[Any], Extent]:
    """Operators that treat the first axis as a batch. Only that axis may be padded."""
    extent = extent_of(padded.inputs[0])
    require_static(extent, range(1, len(extent)))
    _require_static_weights(padded)
    if padded.node.attributes.get("training_mode"):
        raise NotImplementedError("in training mode it combines rows whose number depends on values")
    return padded.operands(), extent[:1]


def _require_static_weights(padded: PaddedNode) -> None:
    for value in filter(None, padded.inputs[1:]):
        require_static(extent_of(value), range(len(value.shape)))


@rule_for("LayerNormalization RMSNormalization", UNPADDING)
def _by_last_axes(padded: PaddedNode) -> tuple[list[Any], Extent]:
    extent = extent_of(padded.inputs[0])
    require_static(extent, range(padded.axis(-1), len(extent)))
    _require_static_weights(padded)
    return padded.operands(), extent


@rule_for("RoiAlign")
def _roi_align(padded: PaddedNode) -> list[Traced]:
    x, boxes, images = padded.inputs
    require_static(extent_of(x), range(1, len(x.shape)))
    rows = extent_of(boxes)[0]
    result = padded.plain(x, masked(boxes, 0), fitted(masked(images, 0), [rows]))[0]
    return [padded.result(result, [rows, *result.shape[1:]])]


@rule_for("GridSample")
def _grid_sample(padded: PaddedNode) -> list[Traced]:
    x, grid = padded.inputs
    images, *points, _ = extent_of(grid)
    require_static(extent_of(x), range(1, len(x.shape)))
    result = padded.plain(fitted(x.tensor, [images, *x.shape[1:]]), masked(grid, 0))[0]
    return [padded.result(result, [images, x.shape[1], *points])]


@rule_for("LpNormalization")
def _lp_normalization(padded: PaddedNode) -> list[Traced]:
    return [padded.result(padded.plain(masked(padded.inputs[0], 0, [padded.axis(-1)]))[0], extent_of(padded.inputs[0]))]


@rule_for("OneHot")
def _one_hot(padded: PaddedNode) -> list[Traced]:
    if padded.inputs[1].sources:
        raise NotImplementedError("its depth depends on values")
    result, extent = padded.plain()[0], extent_of(padded.inputs[0])
    axis = padded.node.attributes.get("axis", -1) % len(result.shape)
    return [padded.result(result, [*extent[:axis], result.shape[axis], *extent[axis:]])]


def _neutral(padded: PaddedNode, axes: list[int], kind: str) -> Tensor:
    dtype = padded.inputs[0].tensor.dtype
    return masked(
        padded.inputs[0],
        {"Max": tensors.least(dtype), "LogSumExp": tensors.least(dtype), "Min": tensors.most(dtype), "Prod": 1}.get(
            kind, 0
        ),
        axes,
    )


def _reduced(padded: PaddedNode, axes: list[int]) -> list[Length]:
    keeps, extent = padded.node.attributes.get("keepdims", 1), extent_of(padded.inputs[0])
    return [1 if axis in axes else size for axis, size in enumerate(extent) if keeps or axis not in axes]


@rule_for("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
""")
def _reduce(padded: PaddedNode) -> list[Traced]:
    x, kind = padded.inputs[0], padded.node.op.removeprefix("Reduce")
    every = [] if padded.node.attributes.get("noop_with_empty_axes") else range(len(x.shape))
    axes = [axis % len(x.shape) for axis in padded.numbers(1, "axes") or every]
    terms = _neutral(padded, axes, kind)
    if kind != "Mean":
        return [padded.result(padded.plain(terms)[0], _reduced(padded, axes))]
    is_float = terms.is_floating_point()
    terms = terms.float() if is_float and terms.dtype.itemsize < 4 else terms
    total = padded.plain(terms, node=replace(padded.node, op="ReduceSum"))[0].tensor
    count = tensor_of(math.prod(extent_of(x)[axis] for axis in axes)).maximum(1)
    mean = quotient(total, count.cast(total.dtype)) if is_float else total.div(count, rounding_mode="trunc")
    return [padded.result(mean.cast(x.tensor.dtype), _reduced(padded, axes))]


@rule_for("ArgMax ArgMin")
def _arg(padded: PaddedNode) -> list[Traced]:
    axis = padded.axis(0)
    found = padded.plain(_neutral(padded, [axis], padded.node.op[3:]))[0].tensor
    return [
        padded.result(
            found.minimum(tensor_of(extent_of(padded.inputs[0])[axis] - 1).maximum(0)), _reduced(padded, [axis])
        )
    ]


@rule_for("Softmax LogSoftmax", UNPADDING)
def _softmax(padded: PaddedNode) -> tuple[list[Any], Extent]:
    extent = extent_of(padded.inputs[0])
    axes = [padded.axis(-1)] if padded.opset >= 13 else list(range(padded.axis(1), len(extent)))
    return padded.operands(_neutral(padded, axes, "Max")), extent


@rule_for("CumSum CumProd")
def _cumulative(padded: PaddedNode) -> list[Traced]:
    extent = extent_of(padded.inputs[0])
    return [
        padded.result(
            padded.plain(_neutral(padded, [padded.numbers(1)[0] % len(extent)], padded.node.op[3:]))[0], extent
        )
    ]


@rule_for("TopK")
def _top_k(padded: PaddedNode) -> list[Traced]:
    extent, axis, (count,) = extent_of(padded.inputs[0]), padded.axis(-1), padded.numbers(1, "k")
    # Of equal elements the first wins, so the padding never does.
    rows = _neutral(padded, [axis], "Max" if padded.node.attributes.get("largest", 1) else "Min")
    extent[axis] = count
    most = [Traced.of_array(np.array([min(high(count), rows.shape[axis])]))] if padded.given(1) else []
    return [padded.result(result, extent) for result in padded.plain(rows, *most)]


def _factors(padded: PaddedNode, inner: tuple[int, int]) -> list[Tensor | Traced]:
    """Both factors with zeros as the padding of the axis that is summed, and with one bound for that axis."""
    pairs = list(zip(padded.inputs, inner, strict=False))
    depth, factors = min(value.shape[axis] for value, axis in pairs), []
    for value, axis in pairs:
        bounds = list(value.shape)
        bounds[axis] = depth
        is_weight = not value.extent and value.shape[axis] == depth
        factors.append(value if is_weight else fitted(masked(value, 0, [axis % len(bounds)]), bounds))
    return factors


@rule_for("MatMul", UNPADDING)
def _matmul(padded: PaddedNode) -> tuple[list[Any], Extent]:
    a, b = map(extent_of, padded.inputs)
    if any(x != y and 1 not in (x, y) for x, y in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise NotImplementedError("its factors have different batch sizes that depend on values")
    extent = [*_together(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if b[1:] else [])]
    return padded.operands(*_factors(padded, (-1, -2 if b[1:] else 0))), extent


@rule_for("Gemm", UNPADDING)
def _gemm(padded: PaddedNode) -> tuple[list[Any], Extent]:
    flip_a, flip_b = (int(bool(padded.node.attributes.get(name))) for name in ("transA", "transB"))
    extent = [extent_of(padded.inputs[0])[flip_a], extent_of(padded.inputs[1])[1 - flip_b]]
    addends = [spread(value, extent) for value in padded.inputs[2:] if value]
    return padded.operands(*_factors(padded, (1 - flip_a, flip_b)), *addends), extent
