"""Finds where a reshaped, transposed or sliced value lies in memory, so that a kernel can read it with no copy."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from modelkiln.compiler.ir import Node, Value
from modelkiln.compiler.shapes import slices_of
from modelkiln.kernels.kernel import Shape, Strided
from modelkiln.onnx.operators import properties_of

# A kind of rearrangement, and its new shape, its order of axes, or its numpy index.
Move = tuple[Literal["reshape", "transpose", "slice"], Any]


@dataclass(frozen=True)
class View:
    """A value as a series of moves, applied to a `base` that is stored in row-major order."""

    base: Value
    moves: tuple[Move, ...]

    @property
    def is_base_in_memory(self) -> bool:
        """Whether the base has a buffer in any case, as an input, a weight or our kernel's output has."""
        return not self.base.producer or self.base.producer.kernel is not None

    def strided(self) -> Strided | None:
        """The value's offset and strides in the base's buffer, or None if no strides describe it."""
        # numpy works them out. The array's memory is never filled, and one byte stands for one element.
        start = array = np.empty(self.base.shape, np.uint8)
        for move in self.moves:
            array = _moved(array, move)
        if not np.may_share_memory(array, start):
            return None
        return Strided(array.shape, array.ctypes.data - start.ctypes.data, array.strides)

    def merged_axes(self) -> list[tuple[int, int]] | None:
        """The size and stride of each axis, with adjacent axes merged where they continue each other in memory."""
        if not (strided := self.strided()):
            return None
        runs: list[tuple[int, int]] = []
        for size, stride in zip(strided.shape, strided.strides, strict=True):
            if size > 1:
                runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
        return runs

    @property
    def is_dense(self) -> bool:
        """Whether the value has all the base's elements in the same order."""
        return all(kind == "reshape" for kind, _ in self.moves) or self.merged_axes() in ([], [(self.base.size, 1)])

    def transposed_matrices(self) -> Shape | None:
        """The base's size as (batches, rows, columns), if the value reads the base as (batches, columns, rows)."""
        runs = self.merged_axes() or []
        if len(runs) not in (2, 3) or (runs[-2][1], runs[-1][1]) != (1, runs[-2][0]):
            return None
        return runs[0][0] if runs[2:] else 1, runs[-1][0], runs[-2][0]

    def code_for_rows(self, run: int) -> str | None:
        """As `index_code`, if the value is a block of the base's columns, in aligned runs."""
        axes, place = self.merged_axes(), self.strided()
        if not axes or not place or len(axes) > 2 or axes[-1][1] != 1 or not place.is_in_runs(run):
            return None
        return f"at += at / {axes[-1][0]} * {axes[0][1] - axes[-1][0] if axes[1:] else 0} + {place.offset};"

    def index_code(self, run: int) -> tuple[str, bool]:
        """C statements that turn `at`, an index into the value, into an index into the base.

        The second result says whether each aligned run of `run` elements stays together.
        """
        places, statements = np.arange(self.base.size, dtype=np.int32).reshape(self.base.shape), list[str]()
        for kind, argument in self.moves:
            moved = _moved(places, (kind, argument))
            if kind == "transpose":
                terms = (
                    f"at / {math.prod(moved.shape[i + 1 :])} % {moved.shape[i]} * {math.prod(places.shape[axis + 1 :])}"
                    for i, axis in enumerate(argument)
                )
                statements.insert(0, f"at = {' + '.join(terms)};")
            places = moved
        runs = places.reshape(-1, run) if places.size % run == 0 else None
        stays_together = runs is not None and (runs == runs[:, :1] // run * run + np.arange(run)).all()
        return " ".join(statements), bool(stays_together)


def view_of(value: Value, through_slices: bool = False) -> View:
    """Follow a value back through the nodes that only rearrange it."""
    moves: list[Move] = []
    while value.producer and (own := _moves_of(value.producer, value, through_slices)) is not None:
        moves[:0], value = own, value.producer.inputs[0]
    return View(value, tuple(moves))


def strided_operand(value: Value) -> tuple[Value, Strided]:
    """The buffer in which a kernel should read a value, and where the value lies in that buffer."""
    # Reading a slice in place pays only if the whole is stored anyway.
    view = whole if (whole := view_of(value, through_slices=True)).is_base_in_memory else view_of(value)
    if strided := view.strided():
        return view.base, strided
    return value, Strided(value.shape, 0, np.empty(value.shape, np.uint8).strides)


def _moves_of(node: Node, result: Value, through_slices: bool) -> list[Move] | None:
    if not node.inputs or not (x := node.inputs[0]) or x.dtype != result.dtype or node.implementation:
        return None
    if properties_of(node.kind).is_reshape or node.kind == "Cast":
        return [("reshape", result.shape)]
    if node.kind == "Transpose":
        return [("transpose", tuple(axis % x.rank for axis in node.attributes.get("perm") or range(x.rank)[::-1]))]
    index = _slice_of(node, result) if through_slices and result.size else None
    return None if index is None else [("slice", index), ("reshape", result.shape)]


def _slice_of(node: Node, result: Value) -> Any:
    """The numpy index by which a node takes a block of adjacent elements, if it does."""
    x = node.inputs[0]
    if node.kind not in ("Gather", "Slice", "Split") or not all(v.is_host_constant for v in node.inputs[1:] if v):
        return None
    if node.kind == "Slice":
        settings = (node.setting(*place) for place in enumerate(("starts", "ends", "axes", "steps"), 1))
        index = slices_of(x.shape, *settings)
        return index if all(each.step in (None, 1) for each in index) else None
    axis = node.attributes.get("axis", 0) % x.rank
    if node.kind == "Split":
        start = sum(part.shape[axis] for part in node.outputs[: list(node.outputs).index(result)])
        return (slice(None),) * axis + (slice(start, start + result.shape[axis]),)
    if node.inputs[1].size != 1:
        return None
    start = node.inputs[1].array.item() % x.shape[axis]
    return (slice(None),) * axis + (slice(start, start + 1),)


def _moved(array: Any, move: Move) -> Any:
    kind, argument = move
    return array[argument] if kind == "slice" else getattr(array, kind)(argument)
