"""Compares ranked results. Those with nearly equal scores may come in any order, but each must keep its own values."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from modelkiln.onnx.arrays import Array, is_float
from modelkiln.oracles.calls import Arrays

# Among more tied rows than this, their order means something, and a column of scores must vouch for it.
_MOST_UNORDERED = 16


def aligned(
    actual: Mapping[str, Array], runs: Sequence[Arrays], noise: Arrays, ranked: Mapping[str, int], rtol: float
) -> tuple[Arrays, list[str]]:
    """The first run's ranked outputs with tied rows in the artifact's order, and those whose order went unchecked.

    A row of the artifact may be any row that one of `runs` has among the same stretch of unsettled places.
    Outputs with the same leading dimensions make one table, so a box must keep its label.
    """
    tables: dict[tuple[int, ...], list[str]] = {}
    for name, axis in ranked.items():
        if name in runs[0] and runs[0][name].size:
            tables.setdefault(runs[0][name].shape[: axis + 1], []).append(name)
    result, unordered = {}, []
    for leading, names in tables.items():
        shape = (math.prod(leading[:-1]), leading[-1], -1)

        def table(arrays: Mapping[str, Array], names: list[str] = names, shape: tuple[int, ...] = shape) -> Array:
            return np.concatenate([arrays[name].astype(np.float64).reshape(shape) for name in names], 2)

        first = runs[0]
        pool = np.stack([table(run) for run in runs if all(run[name].shape == first[name].shape for name in names)], 1)
        relative = table({name: np.full(first[name].shape, rtol * is_float(first[name].dtype.name)) for name in names})
        moved = table({name: noise.get(name, np.zeros(first[name].shape)) for name in names}).max(1)
        rows = []
        for number, got in enumerate(table(actual)):
            found, is_ordered = _matched(got, pool[number], relative[0, 0], moved[number])
            rows.append(found)
            unordered += [] if is_ordered else names
        edges = np.cumsum([first[name].size // math.prod(leading) for name in names])
        for name, columns in zip(names, np.split(np.stack(rows), edges[:-1], 2), strict=True):
            result[name] = columns.reshape(first[name].shape).astype(first[name].dtype)
    return result, unordered


def _matched(got: Array, pool: Array, rtol: Array, noise: Array) -> tuple[Array, bool]:
    """`got` is rows by columns, and `pool` has that for each run."""
    first = pool[0]
    floor = rtol * np.sqrt(np.mean(np.square(np.nan_to_num(first, posinf=0, neginf=0)), 0)) + 2 * noise + 1e-30

    def excess(row: Array, others: Array) -> Array:
        same = (row == others) | (np.isnan(row) & np.isnan(others))
        return np.where(same, 0, np.nan_to_num(np.abs(row - others) / (rtol * np.abs(others) + floor), nan=np.inf))

    differs = excess(first, pool) > 1
    unsettled, moving = differs.any((0, 2)), differs.any((0, 1))
    # Sorted scores stay in place whichever rows they belong to.
    steps = np.diff(first, axis=0)
    is_sorted = (steps <= 0).all(0) != (steps >= 0).all(0)
    has_scores = bool((~moving & (is_sorted | (np.ptp(first, axis=0) > floor))).any())
    stretch, result, is_ordered = np.cumsum(~unsettled), first.copy(), True
    for place in np.flatnonzero(unsettled & (excess(got, first).max(1) > 1)):
        candidates = pool[:, unsettled & (stretch == stretch[place])]
        distance = excess(got[place], candidates).max(2)
        if (got == got[place]).all(1).sum() > max((distance <= 1).sum(1).max(), 1):
            continue  # The artifact repeats a row.
        result[place, moving] = candidates.reshape(-1, got.shape[1])[distance.argmin(), moving]
        is_ordered &= has_scores or candidates.shape[1] <= _MOST_UNORDERED
    return result, is_ordered
