"""How live sizes pass through the operators that rearrange, pick or place elements."""

import itertools
import math
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.backends.tinygrad.worker.onnx import sizes, tensors
from modelkiln.backends.tinygrad.worker.onnx.bounded.step import (
    Extent,
    Step,
    carries,
    extent_of,
    fitted,
    live_axes,
    picked,
    present,
    require_static,
    spread,
)
from modelkiln.backends.tinygrad.worker.onnx.lowerings.movement import concat, slices_of
from modelkiln.backends.tinygrad.worker.onnx.lowerings.registry import along
from modelkiln.backends.tinygrad.worker.onnx.noise import Unsized
from modelkiln.backends.tinygrad.worker.onnx.scope import NodeError
from modelkiln.backends.tinygrad.worker.onnx.sizes import Length, Size, high, low, tensor_of
from modelkiln.backends.tinygrad.worker.onnx.values import Value


def _constant(numbers: Any) -> Value:
    return Value.of_array(np.array(numbers, np.int64))


def reshaped(step: Step, value: Value, new: Extent) -> Value:
    old, bounds = extent_of(value), [high(size) for size in new]
    if not value.size or 0 in bounds:
        return step.result(tensors.filled(bounds, 0, value.dtype), new)
    outer = {math.prod(extent[: min(live_axes(extent), default=0)]) for extent in (old, new)}
    if len(outer) == 1 and len(live_axes(old)) <= 1 and len(live_axes(new)) <= 1:
        # On both sides, each of the same outer blocks holds its elements first and its padding last.
        blocks = value.tensor.reshape(outer.pop(), -1)
        return step.result(fitted(blocks, [blocks.shape[0], math.prod(bounds) // blocks.shape[0]]).reshape(bounds), new)
    place, offset = tensor_of(0), tensor_of(0)
    for axis, size in enumerate(new):
        place = place * tensor_of(size) + along(Tensor.arange(bounds[axis]), axis, len(new))
    for axis in reversed(range(len(old))):
        length = tensor_of(old[axis]).maximum(1)
        place, offset = place // length, offset + place % length * math.prod(value.shape[axis + 1 :])
    return step.result(picked(value.tensor.flatten(), offset), new)


@carries("Reshape")
def _reshape(step: Step) -> list[Value]:
    if isinstance(step.inputs[0], Unsized):
        raise NodeError(
            f'the random input "{step.node.inputs[0]}" would have a size that depends on values',
            "Leave out the outputs that need it with outputs= (--output-name), or draw the numbers for a fixed size",
        )
    old, keeps_zero = extent_of(step.inputs[0]), step.node.attributes.get("allowzero")
    new = [old[axis] if size == 0 and not keeps_zero else size for axis, size in enumerate(step.numbers(1, "shape"))]
    if -1 in new:
        left, rest = list(old), []
        for size in (size for size in new if size != -1):
            left.remove(size) if size in left else rest.append(size)
        new[new.index(-1)] = sizes.quotient(math.prod(left), math.prod(rest))
    return [reshaped(step, step.inputs[0], new)]


@carries("Flatten")
def _flatten(step: Step) -> list[Value]:
    old, axis = extent_of(step.inputs[0]), step.node.attributes.get("axis", 1)
    return [reshaped(step, step.inputs[0], [math.prod(old[:axis]), math.prod(old[axis:])])]


@carries("Squeeze")
def _squeeze(step: Step) -> list[Value]:
    old = extent_of(step.inputs[0])
    if not (axes := {axis % len(old) for axis in step.numbers(1, "axes")}):
        raise NotImplementedError("with no axes, its rank would depend on values")
    x = fitted(step.inputs[0].tensor, [1 if axis in axes else size for axis, size in enumerate(old)])
    new = [size for axis, size in enumerate(old) if axis not in axes]
    return [step.result(x.reshape([high(size) for size in new]), new)]


@carries("Unsqueeze")
def _unsqueeze(step: Step) -> list[Value]:
    extent, axes = extent_of(step.inputs[0]), step.numbers(1, "axes")
    for axis in sorted(axis % (len(extent) + len(axes)) for axis in axes):
        extent.insert(axis, 1)
    return [step.result(step.plain()[0], extent)]


@carries("Transpose")
def _transpose(step: Step) -> list[Value]:
    old = extent_of(step.inputs[0])
    return [step.result(step.plain()[0], [old[a] for a in step.node.attributes.get("perm") or range(len(old))[::-1]])]


@carries("Expand")
def _expand(step: Step) -> list[Value]:
    pairs = itertools.zip_longest(extent_of(step.inputs[0])[::-1], step.numbers(1)[::-1], fillvalue=1)
    new = [sizes.broadcast(*pair) for pair in pairs][::-1]
    return [step.result(step.plain(spread(step.inputs[0], new), _constant([high(size) for size in new]))[0], new)]


@carries("ConstantOfShape")
def _constant_of_shape(step: Step) -> list[Value]:
    new = step.numbers(0)
    return [step.result(step.plain(_constant([high(size) for size in new]))[0], new)]


@carries("Range")
def _range(step: Step) -> list[Value]:
    (start,), (limit,), (delta,) = (step.numbers(position) for position in range(3))
    if isinstance(delta, Size):
        raise NotImplementedError("its step depends on values")
    length = _steps(start, limit, delta)
    numbers = Tensor.arange(high(length)) * delta + tensor_of(start)
    return [step.result(numbers.cast(step.inputs[0].tensor.dtype), [length])]


def _steps(start: Length, end: Length, stride: int) -> Length:
    return sizes.quotient(sizes.maximum(end - start if stride > 0 else start - end, 0) + abs(stride) - 1, abs(stride))


@carries("Tile")
def _tile(step: Step) -> list[Value]:
    x, extent = step.inputs[0].tensor, extent_of(step.inputs[0])
    for axis, repeats in enumerate(step.numbers(1)):
        if repeats != 1:
            x = picked(x, Tensor.arange(high(extent[axis] * repeats)) % tensor_of(extent[axis]).maximum(1), axis=axis)
            extent[axis] *= repeats
    return [step.result(x, extent)]


def _window(x: Tensor, axis: int, start: Length, length: int, stride: int = 1) -> Tensor:
    """`length` elements along an axis, some of which may lie outside `x` and then hold anything."""
    if not length or not x.numel() or (not isinstance(start, Size) and start >= 0 and stride > 0):
        cut = x if isinstance(start, Size) else x[(slice(None),) * axis + (slice(start, None, stride),)]
        return fitted(cut, [length if other == axis else size for other, size in enumerate(x.shape)])
    return picked(x, Tensor.arange(length) * stride + tensor_of(start), axis=axis)


def _clamped(place: Length, size: Length, least: int) -> Length:
    """A slice's start or end, from `least` to `size + least`."""
    if low(place) < 0 <= high(place):
        wrapped = (tensor_of(place) < 0).where(tensor_of(place + size), tensor_of(place))
        place = sizes.counted(wrapped, low(place), max(high(place), high(size)))
    elif high(place) < 0:
        place = sizes.maximum(place + size, least)
    return sizes.maximum(sizes.minimum(place, size + least), least)


@carries("Slice")
def _slice(step: Step) -> list[Value]:
    x, extent = step.inputs[0].tensor, extent_of(step.inputs[0])
    starts, ends = step.numbers(1, "starts"), step.numbers(2, "ends")
    axes, strides = step.numbers(3, "axes") or range(len(starts)), step.numbers(4) or [1] * len(starts)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        if not live_axes([extent[axis], start, end]):
            x = x[slices_of(x.shape, [start], [end], [axis], [stride])]
            extent[axis] = x.shape[axis]
            continue
        first, last = (_clamped(place, extent[axis], -(stride < 0)) for place in (start, end))
        if stride < 0:
            first = sizes.maximum(first, sizes.minimum(extent[axis] - 1, 0))
        extent[axis] = sizes.minimum(_steps(first, last, stride), x.shape[axis])
        x = _window(x, axis % x.ndim, first, high(extent[axis]), stride)
    return [step.result(x, extent)]


@carries("Split")
def _split(step: Step) -> list[Value]:
    extent, axis = extent_of(step.inputs[0]), step.axis(0)
    require_static(extent, [axis])
    return [step.result(part, [*extent[:axis], part.shape[axis], *extent[axis + 1 :]]) for part in step.plain()]


@carries("Concat")
def _concat(step: Step) -> list[Value]:
    axis = step.axis(0)
    parts = [value for value in step.inputs if value.shape[axis]] or step.inputs
    # The other axes are equal, so the most definite size stands for all.
    extent = [min(each, key=lambda size: high(size) - low(size)) for each in zip(*map(extent_of, parts), strict=True)]
    lengths = [extent_of(part)[axis] for part in parts]
    x = concat(*(fitted(p.tensor, [*extent[:axis], p.shape[axis], *extent[axis + 1 :]]) for p in parts), axis=axis)
    extent[axis] = sum(lengths)
    if live_axes(lengths[:-1]):
        index = Tensor.arange(high(extent[axis]))
        ends = zip(itertools.accumulate(lengths), lengths[:-1], strict=False)
        skipped = sum((index >= tensor_of(end)).where(tensor_of(high(length) - length), 0) for end, length in ends)
        x = picked(x, index + skipped, axis=axis)
    return [step.result(x, extent)]


@carries("Pad")
def _pad(step: Step) -> list[Value]:
    x, extent, pads = step.inputs[0].tensor, extent_of(step.inputs[0]), step.numbers(1, "pads")
    if step.node.attributes.get("mode", "constant") != "constant":
        raise NotImplementedError('a size that depends on values needs the mode "constant"')
    given = step.given(2)
    fill = (
        given.tensor.reshape(()) if given and given.size else Tensor(step.node.attributes.get("value", 0)).cast(x.dtype)
    )
    for axis, before, after in zip(step.numbers(3) or range(x.ndim), pads, pads[len(pads) // 2 :], strict=False):
        if before != 0 or after != 0:
            size, extent[axis] = extent[axis], extent[axis] + before + after
            index = along(Tensor.arange(high(extent[axis])), axis, x.ndim) - tensor_of(before)
            moved = _window(x, axis % x.ndim, -before, high(extent[axis]))
            x = ((index >= 0) & (index < tensor_of(size))).where(moved, fill)
    return [step.result(x, extent)]


def _from_the_end(step: Step, lengths: Extent) -> Value:
    """Resolve negative indices, which count from the live end. `lengths` has one size, or one for each column."""
    indices: Value = step.inputs[1]
    if not live_axes(lengths):
        return indices
    size = Tensor.stack(*map(tensor_of, lengths)) if lengths[1:] else tensor_of(lengths[0])
    return Value.of_tensor((indices.tensor < 0).where(indices.tensor + size, indices.tensor), step.sources)


@carries("Gather")
def _gather(step: Step) -> list[Value]:
    (x, indices), axis = step.inputs, step.axis(0)
    old = extent_of(x)
    found = step.plain(x, _from_the_end(step, [old[axis]]))[0]
    return [step.result(found, [*old[:axis], *extent_of(indices), *old[axis + 1 :]])]


@carries("GatherElements")
def _gather_elements(step: Step) -> list[Value]:
    x, indices = step.inputs
    return [step.result(step.plain(x, _from_the_end(step, [extent_of(x)[step.axis(0)]]))[0], extent_of(indices))]


@carries("GatherND")
def _gather_nd(step: Step) -> list[Value]:
    (x, indices), first = step.inputs, step.node.attributes.get("batch_dims", 0)
    old, places, last = extent_of(x), extent_of(indices), first + indices.shape[-1]
    require_static(places, [-1])
    data = fitted(x.tensor, [*places[:first], *old[first:]])
    return [step.result(step.plain(data, _from_the_end(step, old[first:last]))[0], [*places[:-1], *old[last:]])]


@carries("ScatterND")
def _scatter_nd(step: Step) -> list[Value]:
    x, indices, updates = step.inputs
    old, places, depth = extent_of(x), extent_of(indices), indices.shape[-1]
    require_static(places, [-1])
    outside = tensors.literal(np.array([x.shape[0], *[0] * (depth - 1)], np.int64))
    targets = present(places).where(_from_the_end(step, old[:depth]).tensor, outside)
    return [step.result(step.plain(x, targets, fitted(updates.tensor, [*places[:-1], *old[depth:]]))[0], old)]


@carries("Scatter ScatterElements")
def _scatter_elements(step: Step) -> list[Value]:
    (x, indices, updates), axis = step.inputs, step.axis(0)
    old, places = extent_of(x), extent_of(indices)
    targets = present(places).where(_from_the_end(step, [old[axis]]).tensor, x.shape[axis])
    return [step.result(step.plain(x, targets, fitted(updates.tensor, places))[0], old)]
