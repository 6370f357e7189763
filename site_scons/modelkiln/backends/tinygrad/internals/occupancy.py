"""Default optimizations for long sums with few outputs, where tinygrad's leave most of a GPU idle.

Each sum is shared by a group of threads, as many as it takes to fill the card.
"""

import math
from collections.abc import Iterable
from typing import Any

from tinygrad.codegen.opt import Opt, OptOps
from tinygrad.codegen.opt.heuristic import hand_coded_optimizations
from tinygrad.uop.ops import AxisType

from modelkiln.backends.tinygrad.internals.scheduling import applied

# The best of a grid, timed on an H100 over the kernels of ResNet-18, MobileNetV2 and a transformer layer.
THREADS, BLOCK, WIDEST_GROUP, TILE = 65536, 64, 32, (4, 7, 2)
SHORTEST_SUM = 128


def spread(start: Any) -> tuple[Any, ...] | None:
    """Optimizations that spread a sum over many threads, or None to use tinygrad's."""
    if start is None or not all(isinstance(size, int) for size in start.full_shape):
        return None
    # Older trees have the second name of each pair.
    has_loop = any(kind.name in ("WEAK", "LOOP") for kind in start.axis_types)
    has_stage = any(uop.op.name in ("STAGE", "BUFFERIZE") for uop in start.ast.backward_slice)
    if has_loop or has_stage or _size(start, AxisType.REDUCE) < SHORTEST_SUM:
        return None
    usual = hand_coded_optimizations(start.copy())
    threads = _size(usual, AxisType.GLOBAL, AxisType.LOCAL, AxisType.GROUP_REDUCE)
    if threads >= THREADS or usual.axes_of(AxisType.WARP):
        return None
    state = start
    for axis in _reusing_axes(start):
        outputs = _size(state, AxisType.GLOBAL)
        state = _first(state, OptOps.UPCAST, axis, (n for n in TILE if outputs // n * WIDEST_GROUP >= THREADS // 2))
    group = min(THREADS // _size(state, AxisType.GLOBAL), WIDEST_GROUP if state is not start else 256)
    for place in range(len(start.axes_of(AxisType.REDUCE))):
        state = _first(state, OptOps.GROUP, place, range(group // _size(state, AxisType.GROUP_REDUCE), 1, -1))
    for axis in reversed(state.axes_of(AxisType.REDUCE)[-2:]):
        amounts = (0,) if state.full_shape[axis] <= 3 else () if state.axes_of(AxisType.UNROLL) else (4,)
        state = _first(state, OptOps.UNROLL, state.unrollable_dims.index(axis), amounts)
    for axis in reversed(state.axes_of(AxisType.GLOBAL)):
        room = BLOCK // _size(state, AxisType.LOCAL, AxisType.GROUP_REDUCE)
        state = _first(state, OptOps.LOCAL, axis, range(min(room, _size(state, AxisType.GLOBAL) // 128), 1, -1))
    return tuple(state.applied_opts)


def _size(state: Any, *kinds: Any) -> int:
    return int(math.prod(state.full_shape[axis] for axis in state.axes_of(*kinds)))


def _reusing_axes(state: Any) -> list[int]:
    """For each operand, the last output axis along which it repeats, so that one load serves several sums."""
    summed = set(state.ranges_of(AxisType.REDUCE))
    indices = [set(buffer.src[1].get_idx().toposort()) for buffer in state.bufs]
    repeats = [
        [axis for axis in state.axes_of(AxisType.GLOBAL) if state.rngs[axis] not in index]
        for index in indices
        if summed & index
    ]
    return sorted({axes[-1] for axes in repeats if axes}, reverse=True)[:2]


def _first(state: Any, op: Any, axis: int, amounts: Iterable[int]) -> Any:
    return next(filter(None, (applied(state, Opt(op, axis, amount)) for amount in amounts)), state)
