"""How live sizes pass through the operators that rearrange, pick or place elements."""

import itertools
import math
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import sizes, tensors
from modelkiln.compiler.interpreter.dynamic_sizes.padding import (
    Extent,
    PaddedNode,
    extent_of,
    fitted,
    gather_stored,
    live_axes,
    present,
    require_static,
    rule_for,
    spread,
)
from modelkiln.compiler.interpreter.noise import Unsized
from modelkiln.compiler.interpreter.scope import NodeError
from modelkiln.compiler.lowerings.movement import concat
from modelkiln.compiler.lowerings.registry import along
from modelkiln.compiler.shapes import slices_of
from modelkiln.compiler.sizes import Length, Size, high, low, tensor_of
from modelkiln.compiler.traced import Traced


def _constant(numbers: Any) -> Traced:
    return Traced.of_array(np.array(numbers, np.int64))


def reshaped(padded: PaddedNode, value: Traced, new: Extent) -> Traced:
    old, bounds = extent_of(value), [high(size) for size in new]
    if not value.size or 0 in bounds:
        return padded.result(tensors.filled(bounds, 0, value.dtype), new)
    outer = {math.prod(extent[: min(live_axes(extent), default=0)]) for extent in (old, new)}
    if len(outer) == 1 and len(live_axes(old)) <= 1 and len(live_axes(new)) <= 1:
        # On both sides, each of the same outer blocks holds its elements first and its padding last.
        blocks = value.tensor.reshape(outer.pop(), -1)
        return padded.result(
            fitted(blocks, [blocks.shape[0], math.prod(bounds) // blocks.shape[0]]).reshape(bounds), new
        )
    place, offset = tensor_of(0), tensor_of(0)
    for axis, size in enumerate(new):
        place = place * tensor_of(size) + along(Tensor.arange(bounds[axis]), axis, len(new))
    for axis in reversed(range(len(old))):
        length = tensor_of(old[axis]).maximum(1)
        place, offset = place // length, offset + place % length * math.prod(value.shape[axis + 1 :])
    return padded.result(gather_stored(value.tensor.flatten(), offset), new)


@rule_for("Reshape")
def _reshape(padded: PaddedNode) -> list[Traced]:
    if isinstance(padded.inputs[0], Unsized):
        raise NodeError(
            f'the random input "{padded.node.inputs[0]}" would have a size that depends on values',
            "Leave out the outputs that need it with outputs= (--output-name), or draw the numbers for a fixed size",
        )
    old, keeps_zero = extent_of(padded.inputs[0]), padded.node.attributes.get("allowzero")
    new = [old[axis] if size == 0 and not keeps_zero else size for axis, size in enumerate(padded.numbers(1, "shape"))]
    if -1 in new:
        left, rest = list(old), []
        for size in (size for size in new if size != -1):
            left.remove(size) if size in left else rest.append(size)
        new[new.index(-1)] = sizes.quotient(math.prod(left), math.prod(rest))
    return [reshaped(padded, padded.inputs[0], new)]


@rule_for("Flatten")
def _flatten(padded: PaddedNode) -> list[Traced]:
    old, axis = extent_of(padded.inputs[0]), padded.node.attributes.get("axis", 1)
    return [reshaped(padded, padded.inputs[0], [math.prod(old[:axis]), math.prod(old[axis:])])]


@rule_for("Squeeze")
def _squeeze(padded: PaddedNode) -> list[Traced]:
    old = extent_of(padded.inputs[0])
    if not (axes := {axis % len(old) for axis in padded.numbers(1, "axes")}):
        raise NotImplementedError("with no axes, its rank would depend on values")
    x = fitted(padded.inputs[0].tensor, [1 if axis in axes else size for axis, size in enumerate(old)])
    new = [size for axis, size in enumerate(old) if axis not in axes]
    return [padded.result(x.reshape([high(size) for size in new]), new)]


@rule_for("Unsqueeze")
def _unsqueeze(padded: PaddedNode) -> list[Traced]:
    extent, axes = extent_of(padded.inputs[0]), padded.numbers(1, "axes")
    for axis in sorted(axis % (len(extent) + len(axes)) for axis in axes):
        extent.insert(axis, 1)
    return [padded.result(padded.plain()[0], extent)]


@rule_for("Transpose")
def _transpose(padded: PaddedNode) -> list[Traced]:
    old = extent_of(padded.inputs[0])
    return [
        padded.result(padded.plain()[0], [old[a] for a in padded.node.attributes.get("perm") or range(len(old))[::-1]])
    ]


@rule_for("Expand")
def _expand(padded: PaddedNode) -> list[Traced]:
    pairs = itertools.zip_longest(extent_of(padded.inputs[0])[::-1], padded.numbers(1)[::-1], fillvalue=1)
    new = [sizes.broadcast(*pair) for pair in pairs][::-1]
    return [padded.result(padded.plain(spread(padded.inputs[0], new), _constant([high(size) for size in new]))[0], new)]


@rule_for("ConstantOfShape")
def _constant_of_shape(padded: PaddedNode) -> list[Traced]:
    new = padded.numbers(0)
    return [padded.result(padded.plain(_constant([high(size) for size in new]))[0], new)]


@rule_for("Range")
def _range(padded: PaddedNode) -> list[Traced]:
    (start,), (limit,), (delta,) = (padded.numbers(position) for position in range(3))
    if isinstance(delta, Size):
        raise NotImplementedError("its step depends on values")
    length = _steps(start, limit, delta)
    numbers = Tensor.arange(high(length)) * delta + tensor_of(start)
    return [padded.result(numbers.cast(padded.inputs[0].tensor.dtype), [length])]


def _steps(start: Length, end: Length, stride: int) -> Length:
    return sizes.quotient(sizes.maximum(end - start if stride > 0 else start - end, 0) + abs(stride) - 1, abs(stride))


@rule_for("Tile")
def _tile(padded: PaddedNode) -> list[Traced]:
    x, extent = padded.inputs[0].tensor, extent_of(padded.inputs[0])
    for axis, repeats in enumerate(padded.numbers(1)):
        if repeats != 1:
            x = gather_stored(
                x, Tensor.arange(high(extent[axis] * repeats)) % tensor_of(extent[axis]).maximum(1), axis=axis
            )
            extent[axis] *= repeats
    return [padded.result(x, extent)]


def _window(x: Tensor, axis: int, start: Length, length: int, stride: int = 1) -> Tensor:
    """`length` elements along an axis, some of which may lie outside `x` and then hold anything."""
    if not length or not x.numel() or (not isinstance(start, Size) and start >= 0 and stride > 0):
        cut = x if isinstance(start, Size) else x[(slice(None),) * axis + (slice(start, None, stride),)]
        return fitted(cut, [length if other == axis else size for other, size in enumerate(x.shape)])
    return gather_stored(x, Tensor.arange(length) * stride + tensor_of(start), axis=axis)


def _clamped(place: Length, size: Length, least: int) -> Length:
    """A slice's start or end, from `least` to `size + least`."""
    if low(place) < 0 <= high(place):
        wrapped = (tensor_of(place) < 0).where(tensor_of(place + size), tensor_of(place))
        place = sizes.counted(wrapped, low(place), max(high(place), high(size)))
    elif high(place) < 0:
        place = sizes.maximum(place + size, least)
    return sizes.maximum(sizes.minimum(place, size + least), least)


@rule_for("Slice")
def _slice(padded: PaddedNode) -> list[Traced]:
    x, extent = padded.inputs[0].tensor, extent_of(padded.inputs[0])
    starts, ends = padded.numbers(1, "starts"), padded.numbers(2, "ends")
    axes, strides = padded.numbers(3, "axes") or range(len(starts)), padded.numbers(4) or [1] * len(starts)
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
    return [padded.result(x, extent)]


@rule_for("Split")
def _split(padded: PaddedNode) -> list[Traced]:
    extent, axis = extent_of(padded.inputs[0]), padded.axis(0)
    require_static(extent, [axis])
    return [padded.result(part, [*extent[:axis], part.shape[axis], *extent[axis + 1 :]]) for part in padded.plain()]


@rule_for("Concat")
def _concat(padded: PaddedNode) -> list[Traced]:
    axis = padded.axis(0)
    parts = [value for value in padded.inputs if value.shape[axis]] or padded.inputs
    # The other axes are equal, so the most definite size stands for all.
    extent = [min(each, key=lambda size: high(size) - low(size)) for each in zip(*map(extent_of, parts), strict=True)]
    lengths = [extent_of(part)[axis] for part in parts]
    x = concat(*(fitted(p.tensor, [*extent[:axis], p.shape[axis], *extent[axis + 1 :]]) for p in parts), axis=axis)
    extent[axis] = sum(lengths)
    if live_axes(lengths[:-1]):
        index = Tensor.arange(high(extent[axis]))
        ends = zip(itertools.accumulate(lengths), lengths[:-1], strict=False)
        skipped = sum((index >= tensor_of(end)).where(tensor_of(high(length) - length), 0) for end, length in ends)
        x = gather_stored(x, index + skipped, axis=axis)
    return [padded.result(x, extent)]


@rule_for("Pad")
def _pad(padded: PaddedNode) -> list[Traced]:
    x, extent, pads = padded.inputs[0].tensor, extent_of(padded.inputs[0]), padded.numbers(1, "pads")
    if padded.node.attributes.get("mode", "constant") != "constant":
        raise NotImplementedError('a size that depends on values needs the mode "constant"')
    given = padded.given(2)
    fill = (
        given.tensor.reshape(())
        if given and given.size
        else Tensor(padded.node.attributes.get("value", 0)).cast(x.dtype)
    )
    for axis, before, after in zip(padded.numbers(3) or range(x.ndim), pads, pads[len(pads) // 2 :], strict=False):
        if before != 0 or after != 0:
            size, extent[axis] = extent[axis], extent[axis] + before + after
            index = along(Tensor.arange(high(extent[axis])), axis, x.ndim) - tensor_of(before)
            moved = _window(x, axis % x.ndim, -before, high(extent[axis]))
            x = ((index >= 0) & (index < tensor_of(size))).where(moved, fill)
    return [padded.result(x, extent)]


def _from_the_end(padded: PaddedNode, lengths: Extent) -> Traced:
    """Resolve negative indices, which count from the live end. `lengths` has one size, or one for each column."""
    indices: Traced = padded.inputs[1]
    if not live_axes(lengths):
        return indices
    size = Tensor.stack(*map(tensor_of, lengths)) if lengths[1:] else tensor_of(lengths[0])
    return Traced.of_tensor((indices.tensor < 0).where(indices.tensor + size, indices.tensor), padded.sources)


@rule_for("Gather")
def _gather(padded: PaddedNode) -> list[Traced]:
    (x, indices), axis = padded.inputs, padded.axis(0)
    old = extent_of(x)
    found = padded.plain(x, _from_the_end(padded, [old[axis]]))[0]
    return [padded.result(found, [*old[:axis], *extent_of(indices), *old[axis + 1 :]])]


@rule_for("GatherElements")
def _gather_elements(padded: PaddedNode) -> list[Traced]:
    x, indices = padded.inputs
    return [
        padded.result(padded.plain(x, _from_the_end(padded, [extent_of(x)[padded.axis(0)]]))[0], extent_of(indices))
    ]


@rule_for("GatherND")
def _gather_nd(padded: PaddedNode) -> list[Traced]:
    (x, indices), first = padded.inputs, padded.node.attributes.get("batch_dims", 0)
    old, places, last = extent_of(x), extent_of(indices), first + indices.shape[-1]
    require_static(places, [-1])
    data = fitted(x.tensor, [*places[:first], *old[first:]])
    return [padded.result(padded.plain(data, _from_the_end(padded, old[first:last]))[0], [*places[:-1], *old[last:]])]


@rule_for("ScatterND")
def _scatter_nd(padded: PaddedNode) -> list[Traced]:
    x, indices, updates = padded.inputs
    old, places, depth = extent_of(x), extent_of(indices), indices.shape[-1]
    require_static(places, [-1])
    outside = tensors.literal(np.array([x.shape[0], *[0] * (depth - 1)], np.int64))
    targets = present(places).where(_from_the_end(padded, old[:depth]).tensor, outside)
    return [padded.result(padded.plain(x, targets, fitted(updates.tensor, [*places[:-1], *old[depth:]]))[0], old)]


@rule_for("Scatter ScatterElements")
def _scatter_elements(padded: PaddedNode) -> list[Traced]:
    (x, indices, updates), axis = padded.inputs, padded.axis(0)
    old, places = extent_of(x), extent_of(indices)
    targets = present(places).where(_from_the_end(padded, [old[axis]]).tensor, x.shape[axis])
    return [padded.result(padded.plain(x, targets, fitted(updates.tensor, places))[0], old)]
