"""Convolutions and pools, in any number of dimensions."""

import math
from dataclasses import dataclass
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.graphs import windows
from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.lowerings import images, totals
from modelkiln.backends.tinygrad.worker.onnx.lowerings.floats import quotient
from modelkiln.backends.tinygrad.worker.onnx.lowerings.registry import Ints, Site, lowers
from modelkiln.backends.tinygrad.worker.onnx.lowerings.scatter import scatter_rows

Pads = list[tuple[int, int]]


@dataclass(frozen=True)
class Window:
    """The attributes that convolutions and pools share. `overhang` is the padding that `ceil_mode` adds."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads
    overhang: Pads

    @staticmethod
    def over(
        sizes: Ints,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
        slack: int | None = 1,
    ) -> "Window":
        """Under `auto_pad`, a stride longer than the window leaves samples over, which ONNX does not provide for.

        onnxruntime skips half of those beyond `slack` at the start. With None, none is skipped.
        """
        rank = len(sizes)
        strides, dilations = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
        widths, overhang = [], []
        for axis, size in enumerate(sizes):
            reach, stride = (kernel_shape[axis] - 1) * dilations[axis] + 1, strides[axis]
            if auto_pad.startswith("SAME"):
                total = (-(-size // stride) - 1) * stride + reach - size
                before, after = halves(max(total, 0), auto_pad)
                before -= 0 if slack is None else max((-total - slack - (auto_pad != "SAME_UPPER")) // 2, 0)
            else:
                before, after = (pads[axis], pads[axis + rank]) if pads and auto_pad != "VALID" else (0, 0)
            room = size + before + after - reach
            extra = -room % stride if ceil_mode else 0
            widths.append((before, after))
            # A window that would start in the end padding is left out.
            overhang.append((0, extra if room + extra < size + before else 0))
        return Window(tuple(kernel_shape), strides, dilations, widths, overhang)

    def patches(self, x: Tensor, fill: Any = 0, overhang_fill: Any = None) -> Tensor:
        """`x` with the window's positions as its spatial axes, followed by the axes within a window."""
        leading = [(0, 0)] * (x.ndim - len(self.kernel))
        padded = x.pad(leading + self.pads, value=fill)
        padded = padded.pad(leading + self.overhang, value=fill if overhang_fill is None else overhang_fill)
        return windows(padded.cast(x.dtype), self.kernel, self.strides, self.dilations)

    def taps(self, sizes: Ints) -> list[list[range]]:
        """For each axis and each position of the window, the indices that it reads. Those of padding are included."""
        spans = zip(sizes, self.kernel, self.strides, self.dilations, self.pads, strict=True)
        return [
            [range(start, start + k * d, d) for start in range(-before, size + after - (k - 1) * d, stride)]
            for size, k, stride, d, (before, after) in spans
        ]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.kernel), 0))


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _last_axis_first(pads: Pads) -> list[int]:
    return [width for pair in reversed(pads) for width in pair]


@lowers("Conv", widen=True, reduces=True)
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Ints = (), **placement: Any
) -> Tensor:
    window = Window.over(x.shape[2:], w.shape[2:], **placement)
    taps = window.taps(x.shape[2:])
    reached = (
        any(0 <= at < size for each in axis for at in each) for axis, size in zip(taps, x.shape[2:], strict=True)
    )
    if all(taps) and not all(reached):  # it reads only padding, on which tinygrad fails
        zeros = tensors.filled((x.shape[0], w.shape[0], *map(len, taps)), 0, tensors.dtype_of(x))
        return zeros if bias is None else zeros + bias.reshape(-1, *[1] * len(taps))
    shape = (x.shape[0], w.shape[0], *map(len, taps))
    if x.dtype.itemsize >= 4 and totals.is_deep(math.prod(w.shape[1:]), math.prod(shape)):
        patches = window.patches(x).reshape(shape[0], group, 1, w.shape[1], math.prod(shape[2:]), -1)
        terms = patches * w.reshape(group, -1, w.shape[1], 1, patches.shape[-1])
        sums = totals.total(terms, [3, 5]).reshape(shape)
        return sums if bias is None else sums + bias.reshape(-1, *[1] * len(taps))
    with images.on_for(x, w, if_shapes_suit=x.ndim in (3, 4)) as (x, w):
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
    window = Window.over(x.shape[2:], w.shape[2:], dilations=dilations, pads=pads, strides=strides)
    extra, widths = tuple(output_padding or [0] * rank), window.pads
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [
            size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True)
        ]
        spans = zip(x.shape[2:], window.strides, window.kernel, window.dilations, extra, wanted, strict=True)
        totals = [s * (size - 1) + (k - 1) * d + 1 + more - out for size, s, k, d, more, out in spans]
        widths = [halves(total, auto_pad) if total >= 0 else (0, total if output_shape else 0) for total in totals]
    with images.on_for(x, w, if_shapes_suit=rank == 2) as (x, w):
        return x.conv_transpose2d(w, bias, group, window.strides, window.dilations, _last_axis_first(widths), extra)


@lowers("MaxPool", reduces=True)
def max_pool(x: Tensor, *, storage_order: int = 0, site: Site, **placement: Any) -> list[Tensor]:
    window = Window.over(x.shape[2:], slack=None, **placement)
    if not any(site.outputs[1:]):
        return [totals.largest(window.patches(x, tensors.least(x.dtype)), window.axes).flatten(x.ndim - 1)]
    patches, sizes = window.patches(x.contiguous(), tensors.least(x.dtype)), x.shape[2:]
    largest = totals.largest(patches, window.axes)
    hit = (patches == largest) | (patches != patches)
    index = hit.where(window.patches(Tensor.arange(x.numel()).reshape(x.shape), x.numel()), x.numel()).min(window.axes)
    if storage_order:
        plane = index // math.prod(sizes) * math.prod(sizes)
        steps = (index // math.prod(sizes[a + 1 :]) % size * math.prod(sizes[:a]) for a, size in enumerate(sizes))
        index = sum(steps, plane)
    return [largest.reshape(index.shape), index.cast(dtypes.int64)]


@lowers("AveragePool", widen=True, reduces=True)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **placement: Any) -> Tensor:
    window = Window.over(x.shape[2:], slack=None, **placement)
    if count_include_pad and max(window.dilations) > 1 and any(map(any, window.overhang)):
        raise NotImplementedError("with dilations, ceil_mode and count_include_pad, onnxruntime and ONNX disagree")
    total = totals.total(window.patches(x), window.axes).flatten(x.ndim - 1)
    uncounted = window.overhang if count_include_pad else window.overhang + window.pads
    if not any(map(any, uncounted)):
        return quotient(total, math.prod(window.kernel))
    ones = tensors.filled(x.shape[2:], 1, tensors.dtype_of(x))
    return quotient(total, window.patches(ones, count_include_pad, 0).sum(window.axes))


@lowers("LpPool", widen=True, reduces=True)
def lp_pool(x: Tensor, *, p: float = 2, **placement: Any) -> Tensor:
    window = Window.over(x.shape[2:], slack=0, **placement)
    return totals.total(window.patches(x.abs() ** p), window.axes).flatten(x.ndim - 1) ** (1 / p)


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
    window = Window.over(x.shape[2:], **placement)
    spans = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    shape = shape or [*x.shape[:2], *((size - 1) * stride + kernel - sum(pads) for size, stride, kernel, pads in spans)]
    zeros = tensors.filled((math.prod(shape), 1), 0, tensors.dtype_of(x))
    return scatter_rows(zeros, indices.flatten().int(), x.reshape(-1, 1)).reshape(shape)


@lowers("Col2Im", widen=True, reduces=True)
def columns_to_image(x: Tensor, image_shape: Ints, block_shape: Ints, **placement: Any) -> Tensor:
    window, block, pixels = (
        Window.over(image_shape, block_shape, **placement),
        math.prod(block_shape),
        math.prod(image_shape),
    )
    targets = window.patches(Tensor.arange(pixels).reshape(image_shape), -1).reshape(-1, block).T.flatten()
    columns = x.reshape(-1, block * x.shape[2]).T
    zeros = tensors.filled((pixels, columns.shape[1]), 0, tensors.dtype_of(x))
    return scatter_rows(zeros, targets, columns, "add").T.reshape(x.shape[0], -1, *image_shape)
