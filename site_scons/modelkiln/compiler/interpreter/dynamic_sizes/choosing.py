"""The operators whose results have a size that depends on values."""

import math

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.compiler.interpreter.dynamic_sizes.moving import reshaped
from modelkiln.compiler.interpreter.dynamic_sizes.padding import (
    PaddedNode,
    extent_of,
    fitted,
    gather_stored,
    masked,
    present,
    require_static,
    rule_for,
)
from modelkiln.compiler.lowerings import ordering, selection
from modelkiln.compiler.sizes import Length, Size, counted, high, tensor_of
from modelkiln.compiler.traced import Traced


def _chosen_by(mask: Traced) -> tuple[Tensor, Length]:
    if not mask.size:
        return Tensor.arange(1), 0
    if not mask.true_positions:
        places, count = ordering.positions((masked(mask, 0) != 0).flatten())
        mask.true_positions = places, counted(count, 0, mask.size)
    return mask.true_positions


def _along_axis(padded: PaddedNode) -> tuple[Traced, int]:
    """The first input and its axis. With no axis, the input is flattened."""
    x = padded.inputs[0]
    if "axis" in padded.node.attributes:
        return x, padded.axis(0)
    return reshaped(padded, x, [math.prod(extent_of(x))]), 0


@rule_for("NonZero")
def _non_zero(padded: PaddedNode) -> list[Traced]:
    shape = padded.inputs[0].shape or (1,)
    places, count = _chosen_by(padded.inputs[0])
    rows = (places // max(math.prod(shape[axis + 1 :]), 1) % max(size, 1) for axis, size in enumerate(shape))
    return [padded.result(Tensor.stack(*rows).cast(dtypes.int64), [len(shape), count])]


@rule_for("Compress")
def _compress(padded: PaddedNode) -> list[Traced]:
    (x, axis), (places, count) = _along_axis(padded), _chosen_by(padded.inputs[1])
    extent = extent_of(x)
    extent[axis] = count
    return [padded.result(gather_stored(x.tensor, places, axis=axis), extent)]


@rule_for("Unique")
def _unique(padded: PaddedNode) -> list[Traced]:
    x, axis = _along_axis(padded)
    extent, order = extent_of(x), [axis, *(other for other in range(len(x.shape)) if other != axis)]
    require_static(extent, order[1:])
    if not x.shape[axis]:
        return [x, *[Traced.of_array(np.empty(0, np.int64))] * 3]
    rows, size = x.tensor.permute(order).reshape(x.shape[axis], -1), extent[axis]
    firsts, groups, counts, count = selection.distinct(rows, tensor_of(size), padded.node.attributes.get("sorted", 1))
    extent[axis] = counted(count, 0, high(size))
    numbers = zip((firsts, groups, counts), (extent[axis], size, extent[axis]), strict=True)
    values = padded.result(gather_stored(x.tensor, firsts, axis=axis), extent)
    return [values, *(padded.result(tensor.cast(dtypes.int64), [length]) for tensor, length in numbers)]


@rule_for("NonMaxSuppression")
def _non_max_suppression(padded: PaddedNode) -> list[Traced]:
    boxes, scores, limit, overlap, least = (padded.given(position) for position in range(5))
    (_, classes, size), is_input = scores.shape, limit and limit.sources and limit.sizes is None
    wanted = counted(limit.tensor.clip(0, size), 0, size) if is_input else [*padded.numbers(2), 0][0]
    if (most := min(high(wanted), size)) <= 0 or not scores.size:
        return [Traced.of_array(np.empty((0, 3), np.int64))]
    candidates = present(extent_of(scores)).expand(scores.shape)
    candidates = candidates & (scores.tensor > least.tensor.reshape(())) if least else candidates
    corners = fitted(boxes.tensor, [scores.shape[0], size, 4])
    corners = selection.corners_of(corners, padded.node.attributes.get("center_point_box", 0))
    limit = overlap.tensor.reshape(()).float() if overlap else Tensor(0, dtype=dtypes.float32)
    kept = selection.suppress(corners, scores.tensor, candidates, limit, most)
    if isinstance(wanted, Size):
        kept = (Tensor.arange(most) < wanted.tensor).where(kept, -1)
    kept = kept.flatten().contiguous()
    places, count = ordering.positions(kept >= 0)
    rows = Tensor.stack(places // (classes * most), places // most % classes, gather_stored(kept, places), dim=1)
    return [padded.result(rows.cast(dtypes.int64), [counted(count, 0, kept.shape[0]), 3])]
