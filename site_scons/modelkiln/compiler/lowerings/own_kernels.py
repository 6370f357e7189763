"""Our CPU kernels as functions of tensors, for lowerings that use one as a step. Each step has a generic form too."""

import math

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.compiler import backend, tensors
from modelkiln.compiler.ir import Value
from modelkiln.kernels.cpu import few_rows, planes, product, recurrent, rows, selection, trees
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import LARGE, SHORTEST_ROW, Kernel
from modelkiln.kernels.packing import PANEL
from modelkiln.kernels.window import Window
from modelkiln.onnx.arrays import Array


def are_available() -> bool:
    return backend.current().machine.runs_c


def suits(x: Tensor, least: int = LARGE) -> bool:
    """Whether a tensor is float32, and large enough for a kernel of its own to pay."""
    return are_available() and x.dtype == dtypes.float32 and x.numel() >= least


def sum_leaves(x: Tensor, nodes: Tensor, thresholds: Tensor, weights: Tensor, roots: Tensor) -> Tensor:
    return _launch(trees.sum_leaves(x.shape, roots.shape[0], weights.shape[1]), x, nodes, thresholds, weights, roots)


def _launch(kernel: Kernel, *inputs: Tensor) -> Tensor:
    return backend.current().launch(kernel, inputs)


def _like(x: Tensor) -> Value:
    return Value(x.shape, tensors.dtype_of(x))


def in_panels(matrices: Tensor, width: int = PANEL) -> Tensor:
    padded = matrices.pad((0, -matrices.shape[-1] % width))
    return padded.reshape(*matrices.shape[:-1], -1, width).transpose(-3, -2)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a `b` with the same batch axes or none, by our tiled kernel where that is available."""
    return times_panels(a, in_panels(b), b.shape[-1]) if suits(a, 1) and suits(b, 1) else a @ b


def times_panels(a: Tensor, panels: Tensor, columns: int) -> Tensor:
    return _launch(product.multiply(backend.current().machine, a.shape, _like(panels), columns, Epilogue()), a, panels)


def times_live(a: Tensor, b: Tensor, is_transposed: bool = False) -> Tensor:
    """`a @ b` or `a @ b.T`, where `b` changes in every call. Both must suit our kernels."""
    if a.shape[-2] > few_rows.MOST_ROWS or b.shape[-1] % few_rows.LANES:
        return matmul(a, b.transpose(-1, -2) if is_transposed else b)
    return _launch(few_rows.multiply(a.shape[-2], b.shape, is_transposed), a, b)


def has_long_rows(x: Tensor) -> bool:
    return suits(x) and x.shape[-1] >= SHORTEST_ROW


def largest(x: Tensor) -> Tensor:
    """Along the last axis, which stays."""
    flat = x.reshape(-1, x.shape[-1])
    return _launch(rows.reduce(backend.current().machine, _like(flat), "Max"), flat).reshape(*x.shape[:-1], 1)


def softmax(x: Tensor, least: int = LARGE) -> Tensor:
    """Along the last axis."""
    return _launch(rows.softmax(backend.current().machine, _like(x)), x) if suits(x, least) else x.softmax(-1)


def running(x: Tensor, axis: int, is_product: bool, exclusive: int, reverse: int) -> Tensor:
    return _launch(rows.running(_like(x), axis, is_product, exclusive, reverse), x)


def deform(images: Tensor, offsets: Tensor, mask: Tensor, groups: int, window: Window) -> Tensor:
    return _launch(planes.deform(images.shape, groups, window), images, offsets, mask)


def can_copy_rows(table: Tensor, count: int) -> bool:
    """Whether `copy_rows` pays. Of a table that is not stored, tinygrad computes only the wanted rows."""
    width = math.prod(table.shape[1:])
    return suits(table) and width >= SHORTEST_ROW and width * count >= LARGE and backend.current().is_in_memory(table)


def copy_rows(table: Tensor, positions: Tensor) -> Tensor:
    return _launch(selection.copy_rows(table.shape, positions.shape), table, positions)


def average_bins(images: Tensor, rows: Tensor, columns: Tensor, chosen: Tensor, samples: int) -> Tensor:
    return _launch(planes.average_bins(images.shape, rows.shape, samples), images, rows, columns, chosen)


def max_pool(x: Tensor, window: Window) -> Tensor:
    return _launch(planes.max_pool(x.shape, window), x)


def count_matches(runs: Tensor, grams: Array) -> Tensor:
    """For each row of runs of int64 tokens, how many equal each row of `grams`."""
    table = selection.hash_table(grams.tolist())
    kernel = selection.count_matches(runs.shape, len(grams), len(table))
    return _launch(kernel, runs, tensors.buffer(grams), tensors.buffer(np.array(table, np.int32)))


def fold(columns: Tensor, size: tuple[int, ...], window: Window) -> Tensor:
    """`columns` has an axis for the planes, one for the taps and one for the windows."""
    return _launch(planes.fold(columns.shape[0], size, window), columns)


def argsort(keys: Tensor) -> Tensor:
    """The stable order of each row, by int32 keys of shape (words, rows, size). The first word counts most."""
    return _launch(selection.argsort(*keys.shape), keys)


def least(keys: Tensor, count: int) -> Tensor:
    """The positions of the `count` smallest int32 keys in each row, in ascending order of key."""
    return _launch(selection.least(keys.shape[0], keys.shape[1], count), keys)


def suppress(corners: Tensor, keys: Tensor, limit: Tensor, most: int) -> Tensor:
    """Greedy non-maximum suppression. `suppress` in lowerings/selection.py describes the arguments."""
    kernel = selection.suppress(corners.shape[0], keys.shape[0], corners.shape[1], most)
    return _launch(kernel, corners, keys, limit.reshape(1))


def positions(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the flags that are set, and their count."""
    found = _launch(selection.positions(size := chosen.shape[0]), chosen.cast(dtypes.uint8))
    return found[:size], found[size]


def last_points(targets: Tensor, cells: int) -> Tensor:
    """For each cell, the index of the last point that targets the cell, or -1."""
    return _launch(selection.last_points(targets.shape[0], cells), targets)


def scatter(targets: Tensor, updates: Tensor, cells: int, reduction: str) -> Tensor:
    """Combine the rows of float32 updates that target each cell."""
    points, width = updates.shape
    return _launch(selection.scatter(points, width, cells, reduction, tensors.dtype_of(targets)), targets, updates)


def recur(
    projected: Tensor,
    recurrence: Tensor,
    bias: Tensor,
    first: Tensor,
    lengths: Tensor | None,
    backwards: bool,
    resets_first: bool,
) -> tuple[Tensor, Tensor]:
    """The hidden state after each step of a recurrent layer, and an LSTM's last cell."""
    machine, optional = backend.current().machine, [] if lengths is None else [lengths.int()]
    kernel = recurrent.recur(machine, projected.shape, recurrence.shape[0], backwards, resets_first, bool(optional))
    padded_bias = bias.pad((0, -projected.shape[2] % recurrent.COLUMNS))
    found = _launch(kernel, projected, in_panels(recurrence, recurrent.COLUMNS), padded_bias, first, *optional)
    return found[:-1], found[-1]
