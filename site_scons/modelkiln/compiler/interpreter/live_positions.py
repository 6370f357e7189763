"""Slices and ranges whose ends are inputs, and the longest of a batch's lengths."""

import math
from collections.abc import Sequence
from typing import Any

from tinygrad import Tensor

from modelkiln.compiler.interpreter.scope import Handler, Item, Scope, known
from modelkiln.compiler.lowerings.floats import clip, quotient
from modelkiln.compiler.lowerings.indexing import gather
from modelkiln.compiler.sizes import counted
from modelkiln.compiler.traced import Traced, sources_of
from modelkiln.onnx.arrays import is_float
from modelkiln.onnx.graph import Node
from modelkiln.onnx.unsupported import frozen_message

_TYPES = ("int32", "int64", "float32", "float64")


def offset_from(node: Node, inputs: Sequence[Traced], result: Traced) -> tuple[Any, float] | None:
    """Follows a single number through the steps that exporters put between `start` and `start + length`."""
    live = [value for value in inputs if value.sources]
    if result.size != 1 or result.dtype not in _TYPES or len(live) != 1:
        return None
    origin, offset = live[0].offset_from or (live[0], 0)
    if node.kind in ("Add", "Mul") or (node.kind == "Sub" and live[0] is inputs[0]):
        other = next(value for value in inputs if not value.sources)
        if is_float(other.dtype) and not other.is_host_constant:
            return None
        step = other.array.item()
        return ((origin, step), offset * step) if node.kind == "Mul" else (origin, offset + step * _SIGNS[node.kind])
    is_rounded = is_float(live[0].dtype) and not is_float(result.dtype)
    is_moved = node.kind in ("Cast", "Concat", "Reshape", "Squeeze", "Unsqueeze")
    return (origin, offset) if is_moved and not is_rounded else None


_SIGNS = {"Add": 1, "Sub": -1}


def _distance(start: Traced, end: Traced) -> Any:
    """`end - start`, if that is a constant."""
    (origin, first), (other, last) = (value.offset_from or (value, 0) for value in (start, end))
    return last - first if origin == other else None


def _slice(scope: Scope, node: Node, inputs: list[Any]) -> list[Item] | None:
    """A slice along one axis. With a live start its length may be fixed, unless an end of the axis cuts it short."""
    padded: list[Any] = [*inputs, None, None, None, None]
    data, start, end, axis, step = padded[:5]
    if not start or not sources_of([start, end]) or start.size != 1 or (step and known(node, step) != 1):
        return None
    axis = (known(node, axis) if axis else 0) % len(data.shape)
    size, distance, interpreter = data.shape[axis], _distance(start, end), scope.interpreter
    length = size if distance is None else min(distance, size)
    may_clamp = length > 0 and interpreter.attempts.may_clamp(node.label)
    if length <= 0 or (distance is None and not may_clamp):
        return None
    begin, stop = (_clamped(value.tensor.reshape(()), size) for value in (start, end))
    is_moved = start.sources or known(node, start)
    tensor = gather(data.tensor, begin + Tensor.arange(length), axis=axis) if is_moved else data.tensor
    value = Traced.of_tensor(tensor, sources_of([data, start, end]))
    if may_clamp:
        count = counted((stop - begin).maximum(0), 0, length)
        value.extent = (*value.shape[:axis], count, *value.shape[axis + 1 :])
        value.slices = frozenset([node.label])
    else:
        message = f"{node.label} runs out of range, where its reader needs all of it"
        interpreter.refusals.add(message, stop - begin != length)
    return [value]


def _clamped(place: Tensor, size: int) -> Tensor:
    within = clip(place, -size, size).int()
    return (within < 0).where(within + size, within)


def _range(scope: Scope, node: Node, inputs: list[Any]) -> Sequence[Item] | None:
    """A range with a live start and a fixed length, or one that counts up to a live end."""
    start, end, delta = inputs
    if not sources_of([start, end]) or delta.sources or not (stride := known(node, delta)):
        return None
    if (distance := _distance(start, end)) is None:
        if start.sources or is_float(end.dtype) or stride < 0 or end.sizes is not None:
            return None
        # Only a reader of fixed size can make this bound more than a guess.
        scope.interpreter.attempts.unconfirmed[node.label] = frozen_message(node, end.sources)
        return scope.interpreter.apply(node, [start, as_length(scope, node, end), delta], scope, frozenset())
    length, first = max(math.ceil(distance / stride), 0), start.tensor.reshape(())
    if is_float(start.dtype):
        is_rounded = quotient(end.tensor.reshape(()) - first, stride).ceil().maximum(0) != length
        scope.interpreter.refusals.add(f"{node.label} has another length than {length}, by rounding", is_rounded)
    return [Traced.of_tensor(first + Tensor.arange(length).cast(first.dtype) * stride, start.sources)]


def as_length(scope: Scope, node: Node, number: Item) -> Item:
    """A live integer as a size. Its first bound is the longest axis of the model's inputs."""
    if not isinstance(number, Traced) or not number.sources or number.size != 1 or number.dtype not in _TYPES[:2]:
        return number
    attempts = scope.interpreter.attempts
    most = attempts.bounds.setdefault(node.label, attempts.longest_axis)
    flag = scope.internal("IsWithin", node, number, most=most)
    scope.internal("RequireAny", node, flag, message=f"{node.label} got a length that is not from 0 to {most}")
    return scope.internal("Length", node, number, most=most, label=node.label)


HANDLERS: dict[str, Handler] = {"Range": _range, "Slice": _slice}
