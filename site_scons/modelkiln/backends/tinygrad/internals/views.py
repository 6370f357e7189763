"""Read a reshaped, permuted or sliced tensor where it lies, with no copy."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals.contract import C_KERNELS, uses

_MOST_IN_PLACE = 1 << 20


@dataclass(frozen=True)
class Strided:
    """A tensor as elements of `memory`: the first is at `offset`, and each axis has a stride."""

    memory: Tensor
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    def is_in_runs(self, run: int) -> bool:
        """Whether the last axis is made of aligned runs of `run` neighbours."""
        steps = [stride for stride, size in zip(self.strides[:-1], self.shape, strict=False) if size > 1]
        return self.strides[-1] == 1 and all(n % run == 0 for n in (self.offset, self.shape[-1], *steps))


def dense(x: Tensor) -> Tensor:
    """`x` in one run of memory, with no copy where its permutations undo each other."""
    if not uses(C_KERNELS):
        return x.contiguous()
    source, moves = _unmoved(x)
    if x.device == "CUDA" and source.op.name == "SHRINK":
        return x.clone()  # a slice may start anywhere, and wide loads must be aligned
    # tinygrad would copy a kernel's output that was only reshaped.
    if any(move.op.name == "PERMUTE" for move in moves) or (source.op.name == "AFTER" and x.device == "CPU"):
        view = _replayed(start := np.empty(source.shape, np.uint8), moves)
        if view.flags.c_contiguous and np.may_share_memory(view, start):
            return Tensor(source).contiguous().reshape(x.shape)
    return x.contiguous()


def strided(x: Tensor) -> Strided:
    """`x` as a view of a kernel's output if it is one, and otherwise of a copy."""
    source, moves = _unmoved(x, ("RESHAPE", "PERMUTE", "SHRINK"))
    if source.op.name not in ("AFTER", "BUFFER"):
        source, moves = _unmoved(x)
    view = _replayed(start := np.empty(source.shape, np.uint8), moves)
    if not np.may_share_memory(view, start):
        return Strided(x, view.shape, 0, np.empty(view.shape, np.uint8).strides)
    return Strided(Tensor(source), view.shape, view.ctypes.data - start.ctypes.data, view.strides)


def swapped_axes(x: Tensor) -> Tensor | None:
    """The stored (batches, rows, columns) that `x` reads as (batches, columns, rows), if it is such a view."""
    source, moves = _unmoved(x)
    view = _replayed(start := np.empty(source.shape, np.uint8), moves)
    if source.op.name not in ("AFTER", "BUFFER") or not np.may_share_memory(view, start):
        return None
    # The sizes and strides, with neighbouring axes merged where they are one run.
    axes: list[tuple[int, int]] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size > 1:
            axes.append((axes.pop()[0] * size if axes and axes[-1][1] == size * stride else size, stride))
    if len(axes) not in (2, 3) or (axes[-2][1], axes[-1][1]) != (1, axes[-2][0]):
        return None
    return Tensor(source).reshape(-1, axes[-1][0], axes[-2][0])


def in_place(x: Tensor, run: int = 8) -> tuple[Tensor, str, bool]:
    """A permuted tensor with no copy: its memory, C that turns the index `at` into an index of that memory, and
    whether each `run` of elements stays one. A large or a sliced tensor is given as it is."""
    source, moves = _unmoved(x)
    if source.op.name == "SHRINK" or x.numel() > _MOST_IN_PLACE or all(move.op.name == "RESHAPE" for move in moves):
        return x, "", True
    places, steps = np.arange(x.numel(), dtype=np.int32).reshape(source.shape), []
    for move in reversed(moves):
        if move.op.name == "PERMUTE":
            terms = (
                f"at / {math.prod(move.shape[i + 1 :])} % {move.shape[i]} * {math.prod(places.shape[axis + 1 :])}"
                for i, axis in enumerate(move.marg)
            )
            steps.append(f"at = {' + '.join(terms)};")
        places = _replayed(places, [move])
    if (places.ravel() == np.arange(places.size)).all():
        return x, "", True
    runs = places.reshape(-1, run) if places.size % run == 0 else None
    return (
        Tensor(source),
        " ".join(reversed(steps)),
        runs is not None and (runs == runs[:, :1] // run * run + np.arange(run)).all(),
    )


def _unmoved(x: Tensor, kinds: tuple[str, ...] = ("RESHAPE", "PERMUTE")) -> tuple[Any, list[Any]]:
    """The UOp under a tensor's moves of these kinds, and those, from the last to the first."""
    moves, source = [], x.uop
    while source.op.name in kinds:
        moves.append(source)
        source = source.src[0]
    return source, moves


def _replayed(array: Any, moves: list[Any]) -> Any:
    for move in reversed(moves):
        if move.op.name == "SHRINK":
            spans = zip(move.marg, move.shape, strict=True)
            array = array[tuple(slice(start, start + size) for (start, _), size in spans)]
        else:
            array = array.transpose(move.marg) if move.op.name == "PERMUTE" else array.reshape(move.shape)
    return array
