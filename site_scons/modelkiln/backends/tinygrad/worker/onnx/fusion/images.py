"""The nodes between convolutions, on channels-last images. None means that the plain lowering does the node."""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals.launch import has_tensor_cores
from modelkiln.backends.tinygrad.worker.kernels import images, window
from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.fusion import operators
from modelkiln.backends.tinygrad.worker.onnx.fusion.pending import Pending, channels_at, channels_last
from modelkiln.backends.tinygrad.worker.onnx.lowerings import resize
from modelkiln.backends.tinygrad.worker.onnx.lowerings.convolution import Window
from modelkiln.backends.tinygrad.worker.onnx.lowerings.totals import LONGEST_PLAIN_SUM
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Node

# A kernel keeps a few numbers for each channel, and for each tap, on its stack.
_MOST_CHANNELS, _MOST_TAPS = 4096, 4


def pending(node: Node, inputs: list[Any], opset: int) -> Pending | None:
    x = inputs[0]
    if node.kind == "AveragePool":
        return _average_pool(x, **node.attributes)
    if has_tensor_cores():
        return None
    if node.kind in ("InstanceNormalization", "GroupNormalization"):
        return _norm(node, x, node.attributes.get("num_groups", x.shape[1]), inputs[1:])
    if node.kind in ("Resize", "Upsample") and len(x.shape) == 4:
        return _resized(node, inputs, opset)
    return _padded_from_itself(node, inputs) if node.kind == "Pad" and len(x.shape) == 4 else None


class SpelledGroupNorms:
    """Follows a group norm as PyTorch exports it: a Reshape into groups, an instance norm, and a Reshape back."""

    def __init__(self) -> None:
        self._grouped: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()
        self._normalized: WeakKeyDictionary[Value, Pending] = WeakKeyDictionary()

    def follow(self, node: Node, inputs: list[Any], result: Value, is_channels_last: bool) -> Pending | None:
        """The kernel for a group norm that this node ends."""
        x = inputs[0]
        if node.kind == "Reshape" and (norm := self._normalized.get(x)):
            return norm if norm.shape == result.shape else None
        if node.kind == "Reshape" and is_channels_last and len(result.shape) == 3 and result.shape[0] == x.shape[0]:
            self._grouped[result] = x
        is_between = node.kind == "InstanceNormalization" and x in self._grouped and not has_tensor_cores()
        if is_between and (norm := _norm(node, self._grouped[x], x.shape[1], inputs[1:])):
            self._normalized[result] = norm
        return None


def concatenated(parts: Sequence[Value]) -> Tensor | None:
    """Images joined along their channels."""
    if has_tensor_cores() or not 1 < len(parts) <= images.MOST_PARTS or len({_but_channels(p) for p in parts}) > 1:
        return None
    joined = images.concatenate([channels_last(part.tensor).float() for part in parts])
    return channels_at(joined).cast(parts[0].tensor.dtype)


def _but_channels(value: Value) -> tuple[Any, ...]:
    return value.dtype, value.shape[:1], value.shape[2:], len(value.shape)


def _average_pool(
    x: Value, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **placement: Any
) -> Pending | None:
    if len(x.shape) != 4 or placement.keys() - {"auto_pad", "ceil_mode", "pads", "strides"}:
        return None
    placed = Window.over(x.shape[2:], kernel_shape, slack=None, **placement)
    if np.prod(kernel_shape) > LONGEST_PLAIN_SUM or not (found := operators.slide(x, placed)):
        return None
    window2d, size = found
    counts = []
    for axis, (before, after) in enumerate(placed.pads):
        starts, length = np.arange(size[axis]) * placed.strides[axis] - before, x.shape[2 + axis]
        bounds = (-before, length + after) if count_include_pad else (0, length)
        counts.append((starts + kernel_shape[axis]).clip(*bounds) - starts.clip(*bounds))
    if not (cells := np.outer(*counts)).all():
        return None
    given, divisors = operators.as_images(x), tensors.buffer(cells.astype(np.float32))
    shape = (*x.shape[:2], *size)
    return Pending(lambda finish: window.average_pool(given, divisors, window2d, finish), shape, 1)


def _norm(node: Node, x: Value, groups: int, parameters: Sequence[Value]) -> Pending | None:
    channels = x.shape[1]
    if node.attributes.keys() - {"epsilon", "num_groups", "stash_type"} or channels > _MOST_CHANNELS:
        return None
    if channels % groups or any(not v.is_on_host or v.shape not in ((groups,), (channels,)) for v in parameters):
        return None
    given, epsilon = channels_last(x.tensor).float(), node.attributes.get("epsilon", 1e-5)
    scale, bias = (np.repeat(value.array.astype(np.float64), channels // value.size) for value in parameters)
    return Pending(lambda finish: images.group_norm(given, groups, epsilon, finish), x.shape, 1, scale, bias)


def _resized(node: Node, inputs: list[Any], opset: int) -> Pending | None:
    x, *others = inputs
    attributes = {name: value for name, value in node.attributes.items() if name != "extrapolation_value"}
    if "scales" in attributes or attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    numbers = [value.array.tolist() if value else None for value in others]
    found = {each.axis: each for each in resize.samplings(x.shape, *numbers, opset=opset, **attributes)}
    if not found or found.keys() - {2, 3} or any(not 0 < len(each.indices) <= _MOST_TAPS for each in found.values()):
        return None
    return _resampled(x, {axis: (each.indices, each.weights) for axis, each in found.items()})


def _padded_from_itself(node: Node, inputs: list[Any]) -> Pending | None:
    x, (widths, _, axes) = inputs[0], [*inputs, None, None, None][1:4]
    if not widths or axes or node.attributes not in ({"mode": "reflect"}, {"mode": "edge"}, {"mode": "wrap"}):
        return None
    pads = widths.array.tolist()
    if len(pads) != 8 or min(pads) < 0 or any(pads[:2] + pads[4:6]) or max(pads) >= min(x.shape[2:]):
        return None
    taken = {axis: np.pad(np.arange(x.shape[axis]), pads[axis::4], node.attributes["mode"]) for axis in (2, 3)}
    return _resampled(x, {axis: (indices[None], None) for axis, indices in taken.items()})


def _resampled(x: Value, by_axis: dict[int, tuple[Array, Array | None]]) -> Pending | None:
    def taps(axis: int) -> images.Taps:
        indices, weights = by_axis.get(axis, (np.arange(x.shape[axis])[None], None))
        shares = np.ones(indices.shape) if weights is None else weights
        return tensors.buffer(indices.astype(np.int32)), tensors.buffer(shares.astype(np.float32))

    size = tuple(by_axis[axis][0].shape[1] if axis in by_axis else x.shape[axis] for axis in (2, 3))
    if not math.prod(size):
        return None
    given, rows, columns = operators.as_images(x), taps(2), taps(3)
    return Pending(lambda finish: images.resample(given, rows, columns, finish), (*x.shape[:2], *size), 1)
