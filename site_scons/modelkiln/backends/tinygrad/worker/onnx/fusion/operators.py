"""The nodes that native kernels can do. Each function gives None for a form that it leaves to the plain lowering."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals.launch import has_tensor_cores
from modelkiln.backends.tinygrad.worker.kernels import product, rows, tensor_cores, transpose, window, winograd
from modelkiln.backends.tinygrad.worker.kernels.window import Window2d
from modelkiln.backends.tinygrad.worker.onnx.fusion.pending import Pending, channels_at, channels_last
from modelkiln.backends.tinygrad.worker.onnx.fusion.weights import Weights
from modelkiln.backends.tinygrad.worker.onnx.lowerings.convolution import Window
from modelkiln.backends.tinygrad.worker.onnx.lowerings.totals import DEEPEST_PLAIN_PRODUCT
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Node

_PLACEMENT = {"auto_pad", "dilations", "pads", "strides"}
# In elements: the copy of its input that a 3-D convolution may make.
_LARGEST_STACK = 1 << 27


def conv(
    weights: Weights,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = (),
    **placement: Any,
) -> Pending | None:
    if len(x.shape) not in (3, 4, 5) or len(w.shape) != len(x.shape) or placement.keys() - _PLACEMENT:
        return None
    if w.shape[1] * group != x.shape[1] or (bias and not (bias.is_on_host and bias.shape == w.shape[:1])):
        return None
    if len(x.shape) == 5:
        return _by_slices(weights, x, w, bias, group, Window.over(x.shape[2:], w.shape[2:], **placement))
    channels, order = w.shape[0], (*range(2, len(w.shape)), 1, 0)
    if not (found := slide(x, Window.over(x.shape[2:], w.shape[2:], **placement))):
        return None
    window2d, size = found
    launch: Callable[[Any], Tensor]
    convolve = tensor_cores.convolve if has_tensor_cores() else product.convolve
    shape, panel = (x.shape[0], channels, *size), math.gcd(channels // group, product.PANEL)
    may_transform = group == 1 and not has_tensor_cores() and winograd.pays(window2d, x.shape[1], shape)
    if may_transform and weights.can_arrange(w) and (matrices := weights.for_winograd(w)) is not None:
        images = as_images(x)
        launch = lambda finish: winograd.convolve(images, matrices, channels, window2d, finish)  # noqa: E731
    elif group == 1 and weights.fits_panels(w, channels):
        images, panels = as_images(x), weights.panels(w, order)
        launch = lambda finish: convolve(images, panels, channels, window2d, finish)  # noqa: E731
    elif (
        group == x.shape[1]
        and channels % group == 0
        and w.size <= channels * DEEPEST_PLAIN_PRODUCT
        and weights.can_arrange(w)
    ):
        images, taps = as_images(x), weights.arranged(w, order)
        launch = lambda finish: window.depthwise(images, taps, window2d, finish)  # noqa: E731
    elif channels % group == 0 and panel >= (8 if has_tensor_cores() else 4) and weights.can_arrange(w):
        images, panels = as_images(x), weights.panels(w, order, width=panel)
        launch = lambda finish: convolve(images, panels, channels, window2d, finish, group)  # noqa: E731
    else:
        return None
    return Pending(launch, shape, 1, bias=bias.array.astype(np.float64) if bias else None)


def _by_slices(weights: Weights, x: Value, w: Value, bias: Value | None, group: int, placed: Window) -> Pending | None:
    """A 3-D convolution as a 2-D one. Each image holds, in its channels, the slices that one window covers."""
    taps, stride, dilation, pads = placed.kernel[0], placed.strides[0], placed.dilations[0], placed.pads[0]
    if not w.is_on_host or not weights.can_arrange(w) or min(taps, stride, dilation) < 1 or min(pads) < 0:
        return None
    if (count := (x.shape[2] + sum(pads) - (taps - 1) * dilation - 1) // stride + 1) < 1:
        return None
    shape = (x.shape[0] * count, taps * x.shape[1], *x.shape[3:])
    if math.prod(shape) > _LARGEST_STACK:
        return None

    def stacked() -> Tensor:
        padded = channels_last(x.tensor).pad((None, pads, None, None, None))
        slices = [padded[:, tap * dilation :: stride][:, :count].unflatten(-1, (group, -1)) for tap in range(taps)]
        return channels_at(Tensor.cat(*slices, dim=-1).reshape(shape[0], *shape[2:], shape[1]))

    images, widths = Value(shape, x.dtype, stacked, sources=x.sources), np.ravel(placed.pads[1:], "F").tolist()
    placement = {"strides": placed.strides[1:], "dilations": placed.dilations[1:], "pads": widths}
    pending = conv(weights, images, weights.by_slices(w), bias, group=group, **placement)
    return pending and replace(pending, shape=(x.shape[0], w.shape[0], count, *pending.shape[2:]))


def max_pool(x: Value, *, kernel_shape: Sequence[int], **placement: Any) -> Tensor | None:
    if len(x.shape) != 4 or placement.keys() - _PLACEMENT - {"ceil_mode"}:
        return None
    found = slide(x, Window.over(x.shape[2:], kernel_shape, **placement))
    return window.max_pool(as_images(x), found[0]).permute(0, 3, 1, 2).cast(x.tensor.dtype) if found else None


def global_average(x: Value) -> Tensor:
    return window.mean(as_images(x)).reshape(*x.shape[:2], 1, 1).cast(x.tensor.dtype)


def matmul(weights: Weights, a: Value, b: Value) -> Pending | None:
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2] or b.shape[:-2] not in ((), a.shape[:-2]):
        return None
    pending = _product(weights, a.tensor, b, tuple(range(len(b.shape))))
    return replace(pending, operands=(a, b)) if pending else None


def gemm(
    weights: Weights,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    **others: Any,
) -> Pending | None:
    if (
        others
        or (len(a.shape), len(b.shape), alpha, beta) != (2, 2, 1, 1)
        or a.shape[not transA] != b.shape[bool(transB)]
    ):
        return None
    pending = _product(weights, a.tensor.T if transA else a.tensor, b, (1, 0) if transB else (0, 1))
    return pending.plus(c) if pending and c else pending


def _product(weights: Weights, a: Tensor, b: Value, order: tuple[int, ...]) -> Pending | None:
    channels = b.shape[order[-1]]
    if not weights.fits_panels(b, channels):
        return None
    panels = weights.panels(b, order, len(order) - 2)
    shape = (*map(int, a.shape[:-1]), channels)
    multiply = tensor_cores.multiply if has_tensor_cores() else product.multiply
    return Pending(lambda finish: multiply(_as_read(a), panels, channels, finish), shape, len(shape) - 1)


def as_images(x: Value) -> Tensor:
    """The input as channels-last images. A 1-D signal becomes one row."""
    return transpose.in_order(_as_read(channels_last(x.tensor))).reshape(x.shape[0], -1, x.shape[-1], x.shape[1])


def _as_read(x: Tensor) -> Tensor:
    return x if has_tensor_cores() else x.float()


def is_along_rows(node: Node, x: Value, opset: int) -> bool:
    axis = node.attributes.get("axis", 1 if node.kind == "Softmax" and opset < 13 else -1)
    return bool(x.shape) and axis in (-1, len(x.shape) - 1)


def along_rows(node: Node, inputs: Sequence[Value | None], opset: int) -> Tensor | None:
    """A softmax or a layer normalization over the last axis."""
    x, *parameters = filter(None, inputs)
    if not is_along_rows(node, x, opset) or x.shape[-1] > (
        rows.WIDEST_ON_GPU if has_tensor_cores() else rows.WIDEST_ON_CPU
    ):
        return None
    if node.kind == "Softmax":
        return None if node.attributes.keys() - {"axis"} else rows.softmax(x.tensor)
    if node.attributes.keys() - {"axis", "epsilon", "stash_type"} or len(parameters) != 2:
        return None
    if any(value.shape != x.shape[-1:] or value.dtype != x.dtype for value in parameters):
        return None
    scale, bias = (value.tensor if has_tensor_cores() else value.tensor.float() for value in parameters)
    return rows.layer_norm(x.tensor, scale, bias, node.attributes.get("epsilon", 1e-5))


def zero_pads(node: Node, inputs: Sequence[Value | None]) -> list[int] | None:
    """What a Pad adds, as a Conv's `pads`, if that is only zeros around the spatial axes."""
    x, widths, fill, axes = [*inputs, None, None, None][:4]
    if not x or not widths or axes or node.attributes not in ({}, {"mode": "constant"}):
        return None
    if fill and (not fill.is_on_host or fill.is_weight or fill.array.any()):
        return None
    pads, rank = widths.array.tolist(), len(x.shape)
    if rank < 3 or len(pads) != 2 * rank or min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        return None
    return [*pads[2:rank], *pads[rank + 2 :]]


def slide(x: Value, placed: Window) -> tuple[Window2d, tuple[int, ...]] | None:
    pads = [(before, after + extra) for (before, after), (_, extra) in zip(placed.pads, placed.overhang, strict=True)]
    parts: list[Any] = [placed.kernel, placed.strides, placed.dilations]
    if any(len(part) != len(pads) or min(part) < 1 for part in parts) or min(map(min, pads)) < 0:
        return None
    rank = len(pads)
    pairs: list[Any] = [(1, *part)[-2:] for part in parts] + [((0, 0), *pads)[-2:]]
    size = (window2d := Window2d(*pairs)).output_size(*(1, *x.shape[2:])[-2:])
    return (window2d, size[-rank:]) if min(size) > 0 else None


PRODUCTS: dict[str, Callable[..., Pending | None]] = {"Conv": conv, "Gemm": gemm, "MatMul": matmul}
