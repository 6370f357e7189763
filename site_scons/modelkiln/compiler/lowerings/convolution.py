"""Convolutions and pools, in any number of dimensions."""

import math
from collections.abc import Sequence
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.compiler import backend, tensors
from modelkiln.compiler.lowerings import images, own_kernels, totals
from modelkiln.compiler.lowerings.floats import quotient
from modelkiln.compiler.lowerings.registry import Ints, Site, lowers
from modelkiln.compiler.lowerings.scatter import scatter_rows
from modelkiln.compiler.shapes import split_padding, window_over
from modelkiln.kernels.cpu import planes
from modelkiln.kernels.window import Window


def patches(window: Window, x: Tensor, fill: Any = 0, overhang_fill: Any = None) -> Tensor:
    """`x` with the window's positions as its spatial axes, followed by the axes within a window."""
    leading = [(0, 0)] * (x.ndim - len(window.kernel))
    padded = x.pad([*leading, *window.pads], value=fill)
    overhang = [(0, extra) for extra in window.overhang]
    padded = padded.pad(leading + overhang, value=fill if overhang_fill is None else overhang_fill)
    return backend.current().windows(padded.cast(x.dtype), window.kernel, window.strides, window.dilations)


def _last_axis_first(pads: Sequence[tuple[int, int]]) -> list[int]:
    return [width for pair in reversed(pads) for width in pair]


@lowers("Conv", widen=True, reduces=True)
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Ints = (), **placement: Any
) -> Tensor:
    window = window_over(x.shape[2:], w.shape[2:], **placement)
    taps = window.taps(x.shape[2:])
    shape = (x.shape[0], w.shape[0], *map(len, taps))
    reached = (
        any(0 <= at < size for each in axis for at in each) for axis, size in zip(taps, x.shape[2:], strict=True)
    )
    if all(taps) and not all(reached):  # it reads only padding, on which tinygrad fails
        zeros = tensors.filled(shape, 0, tensors.dtype_of(x))
        return zeros if bias is None else zeros + bias.reshape(-1, *[1] * len(taps))
    if x.dtype.itemsize >= 4 and totals.is_deep(math.prod(w.shape[1:]), math.prod(shape)):
        columns = patches(window, x).reshape(shape[0], group, 1, w.shape[1], math.prod(shape[2:]), -1)
        terms = columns * w.reshape(group, -1, w.shape[1], 1, columns.shape[-1])
        sums = totals.total(terms, [3, 5]).reshape(shape)
        return sums if bias is None else sums + bias.reshape(-1, *[1] * len(taps))
    with images.enabled_for(x, w, if_shapes_suit=x.ndim in (3, 4)) as (x, w):
        if x.ndim != 3:
            return x.conv2d(w, bias, group, window.strides, window.dilations, _last_axis_first(window.pads))
        # Image kernels know only two dimensions.
        padding = [*window.pads[0], 0, 0]
        wide = x.unsqueeze(2).conv2d(w.unsqueeze(2), bias, group, (1, *window.strides), (1, *window.dilations), padding)
        return wide.squeeze(2)


@lowers("ConvTranspose", widen=True, reduces=True)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = x.ndim - 2
    window = window_over(x.shape[2:], w.shape[2:], dilations=dilations, pads=pads, strides=strides)
    extra, widths = tuple(output_padding or [0] * rank), list(window.pads)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [
            size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True)
        ]
        spans = zip(x.shape[2:], window.strides, window.kernel, window.dilations, extra, wanted, strict=True)
        totals = [s * (size - 1) + (k - 1) * d + 1 + more - out for size, s, k, d, more, out in spans]
        widths = [
            split_padding(total, auto_pad) if total >= 0 else (0, total if output_shape else 0) for total in totals
        ]
    with images.enabled_for(x, w, if_shapes_suit=rank == 2) as (x, w):
        return x.conv_transpose2d(w, bias, group, window.strides, window.dilations, _last_axis_first(widths), extra)


@lowers("MaxPool", reduces=True)
def max_pool(x: Tensor, *, storage_order: int = 0, site: Site, **placement: Any) -> list[Tensor]:
    window = window_over(x.shape[2:], slack=None, **placement)
    if not any(site.outputs[1:]):
        if own_kernels.suits(x) and planes.can_pool(x.shape, window):
            return [own_kernels.max_pool(x, window)]
        return [totals.largest(patches(window, x, tensors.least(x.dtype)), window.axes).flatten(x.ndim - 1)]
    cells, sizes = patches(window, x.contiguous(), tensors.least(x.dtype)), x.shape[2:]
    largest = totals.largest(cells, window.axes)
    hit = (cells == largest) | (cells != cells)
    index = hit.where(patches(window, Tensor.arange(x.numel()).reshape(x.shape), x.numel()), x.numel()).min(window.axes)
    if storage_order:
        plane = index // math.prod(sizes) * math.prod(sizes)
        steps = (index // math.prod(sizes[a + 1 :]) % size * math.prod(sizes[:a]) for a, size in enumerate(sizes))
        index = sum(steps, plane)
    return [largest.reshape(index.shape), index.cast(dtypes.int64)]


@lowers("AveragePool", widen=True, reduces=True)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **placement: Any) -> Tensor:
    window = window_over(x.shape[2:], slack=None, **placement)
    if count_include_pad and max(window.dilations) > 1 and any(window.overhang):
        raise NotImplementedError("with dilations, ceil_mode and count_include_pad, onnxruntime and ONNX disagree")
    total = totals.total(patches(window, x), window.axes).flatten(x.ndim - 1)
    if not (any(window.overhang) if count_include_pad else window.is_padded):
        return quotient(total, math.prod(window.kernel))
    ones = tensors.filled(x.shape[2:], 1, tensors.dtype_of(x))
    return quotient(total, patches(window, ones, count_include_pad, 0).sum(window.axes))


@lowers("LpPool", widen=True, reduces=True)
def lp_pool(x: Tensor, *, p: float = 2, **placement: Any) -> Tensor:
    window = window_over(x.shape[2:], slack=0, **placement)
    return totals.total(patches(window, x.abs() ** p), window.axes).flatten(x.ndim - 1) ** (1 / p)


@lowers("GlobalAveragePool", widen=True, reduces=True)
def global_average_pool(x: Tensor) -> Tensor:
    return totals.mean(x, range(2, x.ndim))


@lowers("GlobalMaxPool", reduces=True)
def global_max_pool(x: Tensor) -> Tensor:
    return totals.largest(x, tuple(range(2, x.ndim)))


@lowers("GlobalLpPool", widen=True, reduces=True)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return totals.total(x.abs() ** p, range(2, x.ndim)) ** (1 / p)


@lowers("MaxUnpool", reduces=True)
def max_unpool(x: Tensor, indices: Tensor, shape: Ints | None = None, **placement: Any) -> Tensor:
    window = window_over(x.shape[2:], **placement)
    spans = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    shape = shape or [*x.shape[:2], *((size - 1) * stride + kernel - sum(pads) for size, stride, kernel, pads in spans)]
    if own_kernels.suits(x):
        return own_kernels.scatter(indices, x.reshape(-1, 1), math.prod(shape), "onto_zeros").reshape(shape)
    zeros = tensors.filled((math.prod(shape), 1), 0, tensors.dtype_of(x))
    return scatter_rows(zeros, indices.flatten().int(), x.reshape(-1, 1)).reshape(shape)


@lowers("Col2Im", widen=True, reduces=True)
def columns_to_image(x: Tensor, image_shape: Ints, block_shape: Ints, **placement: Any) -> Tensor:
    window, block, pixels = (
        window_over(image_shape, block_shape, **placement),
        math.prod(block_shape),
        math.prod(image_shape),
    )
    if own_kernels.suits(x) and len(image_shape) == 2 and x.shape[2] == math.prod(window.output_size(image_shape)):
        images = own_kernels.fold(x.reshape(-1, block, x.shape[2]), tuple(image_shape), window)
        return images.reshape(x.shape[0], -1, *image_shape)
    targets = patches(window, Tensor.arange(pixels).reshape(image_shape), -1).reshape(-1, block).T.flatten()
    columns = x.reshape(-1, block * x.shape[2]).T
    zeros = tensors.filled((pixels, columns.shape[1]), 0, tensors.dtype_of(x))
    return scatter_rows(zeros, targets, columns, "add").T.reshape(x.shape[0], -1, *image_shape)
