"""Scatters. The work follows the cells plus the points, except where their product is small."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import ordering, own_kernels, totals
from modelkiln.compiler.lowerings.elementwise import maximum, minimum, wrapping_if_integer
from modelkiln.compiler.lowerings.indexing import element_offsets, gather, row_offsets, take
from modelkiln.compiler.lowerings.registry import lowers
from modelkiln.onnx.arrays import Array

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda old, new: new,
    "add": functools.partial(wrapping_if_integer, operator.add),
    "mul": functools.partial(wrapping_if_integer, operator.mul),
    "max": maximum,
    "min": minimum,
}


def scatter_rows(rows: Tensor, targets: Any, updates: Tensor, reduction: str = "none") -> Tensor:
    """`rows[targets[i]]` combined with `updates[i]`, for matrices. A live target outside the rows is dropped."""
    if not updates.numel():
        return rows
    if not isinstance(targets, Tensor):
        if reduction == "none":
            return _scatter_constant(rows, targets, updates)
        targets = tensors.buffer(targets.astype(np.int32))
    cells, targets = rows.shape[0], targets.int().contiguous()
    if reduction == "mean":
        ones = [tensors.filled((size, 1), 1, "float32") for size in (cells, updates.shape[0])]
        total, count = scatter_rows(rows, targets, updates, "add"), scatter_rows(ones[0], targets, ones[1], "add")
        return total.div(count.int(), rounding_mode=None if rows.is_floating_point() else "floor").cast(rows.dtype)
    if rows.dtype == dtypes.float16 and reduction != "none":
        return scatter_rows(rows.float(), targets, updates.float(), reduction).half()
    if own_kernels.are_available() and rows.dtype == dtypes.float32:
        placed = own_kernels.scatter(targets, updates, cells, reduction)
        if reduction == "none":
            return (own_kernels.last_points(targets, cells)[:, None] >= 0).where(placed, rows)
        return _COMBINE[reduction](rows, placed)
    if own_kernels.are_available() and reduction == "none":
        last = own_kernels.last_points(targets, cells)
    elif cells * updates.shape[0] > ordering.MOST_PAIRS:
        last, updates = _by_sorting(cells, targets, updates, reduction)
    elif reduction == "none":
        last = (Tensor.arange(cells)[:, None] == targets).where(Tensor.arange(updates.shape[0]), -1).max(1).contiguous()
    else:
        return _by_pairs(rows, targets, updates, reduction)
    return (last[:, None] >= 0).where(_COMBINE[reduction](rows, gather(updates.contiguous(), last.maximum(0))), rows)


def _by_pairs(rows: Tensor, targets: Tensor, updates: Tensor, reduction: str) -> Tensor:
    neutral = {"add": 0, "mul": 1, "max": tensors.least(rows.dtype), "min": tensors.most(rows.dtype)}[reduction]
    spread = (Tensor.arange(rows.shape[0])[:, None] == targets)[..., None].where(updates, neutral).cast(rows.dtype)
    reduce = {"add": Tensor.sum, "mul": Tensor.prod, "max": totals.largest, "min": totals.smallest}[reduction]
    return _COMBINE[reduction](rows, reduce(spread, [1]).reshape(rows.shape)).cast(rows.dtype)


def _by_sorting(cells: int, targets: Tensor, updates: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """Sort the points by cell and reduce each run into its last row. Gives that row for each cell, or -1."""
    order, points, index = ordering.argsort([targets[None]])[0], targets.shape[0], Tensor.arange(cells)
    ordered, runs = gather(targets, order), gather(updates.contiguous(), order)
    for power in range(0 if reduction == "none" else (points - 1).bit_length()):
        earlier = Tensor.arange(points) - ordering.as_data(1 << power)
        same = (earlier >= 0) & (gather(ordered, earlier) == ordered)
        runs = same[:, None].where(_COMBINE[reduction](gather(runs, earlier), runs), runs).contiguous()
    last = ordering.count_up_to(ordered, index) - 1
    return (gather(ordered, last.maximum(0)) == index).where(last, -1).contiguous(), runs


def _scatter_constant(rows: Tensor, targets: Array, updates: Tensor) -> Tensor:
    first, count = int(targets[0]), len(targets)
    if np.array_equal(targets, first + np.arange(count)):
        parts = [part for part in (rows[:first], updates, rows[first + count :]) if part.numel()]
        return Tensor.cat(*parts)
    origins = np.arange(rows.shape[0])
    origins[targets] = rows.shape[0] + np.arange(count)
    return take(rows.cat(updates), origins, 0)


@lowers("ScatterND", peek=(1,), reduces=True)
def scatter_nd(x: Tensor, indices: Any, updates: Tensor, *, reduction: str = "none") -> Tensor:
    width = math.prod(x.shape[indices.shape[-1] :])
    if not updates.numel():
        return x
    targets = row_offsets(x.shape, indices).reshape(-1)
    return scatter_rows(x.reshape(-1, width), targets, updates.reshape(-1, width), reduction).reshape(x.shape)


@lowers("ScatterElements", "Scatter", reduces=True)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    if not updates.numel():
        return x
    targets = (indices < x.shape[axis]).where(element_offsets(x.shape, indices, axis % x.ndim), -1)
    return scatter_rows(x.reshape(-1, 1), targets.flatten(), updates.reshape(-1, 1), reduction).reshape(x.shape)
