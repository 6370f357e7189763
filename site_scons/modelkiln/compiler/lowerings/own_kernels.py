"""Our CPU kernels as functions of tensors, for lowerings that use one as a step. Each step has a generic form too."""

from tinygrad import Tensor, dtypes

from modelkiln.compiler import backend
from modelkiln.compiler.ir import Value
from modelkiln.kernels.cpu import product, recurrent, selection, trees
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import Kernel
from modelkiln.kernels.packing import PANEL

_LARGE = 4096


def are_available() -> bool:
    return backend.current().machine.runs_c


def suits(x: Tensor, least: int = _LARGE) -> bool:
    """Whether a tensor is float32, and large enough for a kernel of its own to pay."""
    return are_available() and x.dtype == dtypes.float32 and x.numel() >= least


def sum_leaves(x: Tensor, nodes: Tensor, thresholds: Tensor, weights: Tensor, roots: Tensor) -> Tensor:
    return _launch(trees.sum_leaves(x.shape, roots.shape[0], weights.shape[1]), x, nodes, thresholds, weights, roots)


def _launch(kernel: Kernel, *inputs: Tensor) -> Tensor:
    return backend.current().launch(kernel, inputs)


def _in_panels(matrix: Tensor, width: int) -> Tensor:
    return matrix.pad((0, -matrix.shape[1] % width)).reshape(matrix.shape[0], -1, width).transpose(0, 1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a two-dimensional `b`, by our tiled kernel where that is available."""
    if not are_available() or (a.dtype, b.dtype) != (dtypes.float32,) * 2 or not a.numel() * b.numel():
        return a @ b
    panels, machine = _in_panels(b, PANEL), backend.current().machine
    return _launch(
        product.multiply(machine, a.shape, Value(panels.shape, "float32"), b.shape[1], Epilogue()), a, panels
    )


def least(keys: Tensor, count: int) -> Tensor:
    """The positions of the `count` smallest int32 keys in each row, in ascending order of key."""
    rows, size = keys.shape
    return _launch(selection.least(rows, size, count), keys)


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
    return _launch(selection.scatter(points, width, cells, reduction), targets, updates)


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
    found = _launch(kernel, projected, _in_panels(recurrence, recurrent.COLUMNS), padded_bias, first, *optional)
    return found[:-1], found[-1]
