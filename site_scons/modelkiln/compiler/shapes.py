"""Shape arithmetic on ONNX attributes, which both the lowerings and the passes need."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelkiln.kernels.kernel import Shape
from modelkiln.kernels.window import Window
from modelkiln.onnx.graph import Node
from modelkiln.onnx.operators import properties_of

# The attributes that place a convolution's window.
PLACEMENT = ("auto_pad", "dilations", "pads", "strides")

Ints = Sequence[int]


def reshaped(shape: Ints, wanted: Ints, allowzero: int) -> list[int]:
    sizes = [shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(wanted)]
    rest = math.prod(size for size in sizes if size != -1)
    return [math.prod(shape) // max(rest, 1) if size == -1 else size for size in sizes]


def slices_of(shape: Ints, starts: Any, ends: Any, axes: Ints | None, steps: Ints | None) -> tuple[slice, ...]:
    slices = [slice(None)] * len(shape)
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        # Going backwards, ONNX moves a start before the first element onto it, where Python gives nothing.
        span = range(shape[axis])[max(start, -shape[axis]) : end : step]
        slices[axis] = slice(span.start, span.stop if span.stop >= 0 else None, step) if span else slice(0, 0)
        if len(span) == 1:
            slices[axis] = slice(span.start, span.start + 1)
    return tuple(slices)


def window_over(
    sizes: Ints,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    slack: int | None = 1,
) -> Window:
    """The window that a convolution's or a pool's attributes describe, over spatial axes of these sizes.

    With `auto_pad`, a stride longer than the window leaves some samples unused, and ONNX does not say which.
    onnxruntime skips, at the start, half of those beyond `slack`. With a `slack` of None, it skips none.
    """
    rank = len(sizes)
    strides, dilations = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
    widths, overhang = [], []
    for axis, size in enumerate(sizes):
        reach, stride = (kernel_shape[axis] - 1) * dilations[axis] + 1, strides[axis]
        if auto_pad.startswith("SAME"):
            total = (-(-size // stride) - 1) * stride + reach - size
            before, after = split_padding(max(total, 0), auto_pad)
            before -= 0 if slack is None else max((-total - slack - (auto_pad != "SAME_UPPER")) // 2, 0)
        else:
            before, after = (pads[axis], pads[axis + rank]) if pads and auto_pad != "VALID" else (0, 0)
        room = size + before + after - reach
        extra = -room % stride if ceil_mode else 0
        widths.append((before, after))
        # A window that would start in the end padding is left out.
        overhang.append(extra if room + extra < size + before else 0)
    return Window(tuple(kernel_shape), strides, dilations, tuple(widths), tuple(overhang))


def simple_result_shape(node: Node, shapes: Sequence[Shape]) -> Shape | None:
    """The result's shape for an elementwise node, a product or a convolution, if its operands plainly fit."""
    if len(node.outputs) != 1 or not shapes or not shapes[0] or any(0 in shape for shape in shapes):
        return None
    x, attributes = shapes[0], node.attributes
    if properties_of(node.kind).is_elementwise:
        return x if np.broadcast_shapes(*shapes) == x else None
    if node.kind == "MatMul":
        w = shapes[1]
        return (*x[:-1], w[-1]) if min(len(x), len(w)) > 1 and w[:-1] in (x[-1:], (*x[:-2], x[-1])) else None
    if node.kind != "Conv" or len(w := shapes[1]) != len(x):
        return None
    placement = {name: attributes[name] for name in PLACEMENT if name in attributes}
    sizes, groups = window_over(x[2:], w[2:], **placement).output_size(x[2:]), attributes.get("group", 1)
    fits = w[1] * groups == x[1] and w[0] % groups == 0 and min(sizes) > 0
    return (x[0], w[0], *sizes) if fits else None


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """The padding before and after an axis, given its total."""
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)
