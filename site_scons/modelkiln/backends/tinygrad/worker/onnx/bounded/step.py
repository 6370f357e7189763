"""What every rule needs: the node at hand, and ways to fit, mask and label padded values."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from tinygrad import Tensor

from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.lowerings.indexing import gather
from modelkiln.backends.tinygrad.worker.onnx.lowerings.registry import along
from modelkiln.backends.tinygrad.worker.onnx.scope import known
from modelkiln.backends.tinygrad.worker.onnx.sizes import Length, Size, high
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Node

Extent = Sequence[Length]


@dataclass(frozen=True)
class Step:
    """A node that reads or makes live sizes. `trace` does a node on values that have none."""

    node: Node
    inputs: list[Any]
    opset: int
    trace: Callable[[Node, list[Any]], Sequence[Any]]

    @property
    def sources(self) -> frozenset[str]:
        return frozenset().union(*(value.sources for value in self.inputs if value))

    def given(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def numbers(self, position: int, attribute: str = "") -> list[Any]:
        """A list of settings, which older operator sets give as an attribute. Some may be live sizes."""
        if not (value := self.given(position)):
            return list(np.ravel(self.node.attributes.get(attribute, ())).tolist())
        is_live = value.sizes is not None and "int" in value.dtype
        return list(np.ravel(value.sizes if is_live else known(self.node, value)).tolist())

    def axis(self, default: int) -> int:
        return int(self.node.attributes.get("axis", default)) % len(self.inputs[0].shape)

    def plain(self, *replaced: Tensor | Value, node: Node | None = None) -> list[Any]:
        """The node's usual results, with its first inputs replaced."""
        first = [Value.of_tensor(item, self.sources) if isinstance(item, Tensor) else item for item in replaced]
        inputs = [*first, *self.inputs[len(first) :]]
        return list(self.trace(node or self.node, [value and _unlabelled(value) for value in inputs]))

    def result(self, item: Tensor | Value, extent: Extent) -> Value:
        tensor = fitted(item if isinstance(item, Tensor) else item.tensor, extent)
        value = Value.of_tensor(tensor, self.sources)
        value.chain = 1 if isinstance(item, Tensor) else item.chain
        value.extent = tuple(extent) if live_axes(extent) else None
        return value


Rule = TypeVar("Rule", bound=Callable[[Step], Sequence[Any]])
RULES: dict[str, Callable[[Step], Sequence[Any]]] = {}


def carries(kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds.split(), rule))
        return rule

    return register


def _unlabelled(value: Value) -> Value:
    if value.extent is None and value.sizes is None:
        return value
    return replace(value, make_tensor=lambda: value.tensor, extent=None, sizes=None)


def extent_of(value: Value) -> list[Length]:
    return list(value.extent or value.shape)


def live_axes(extent: Extent) -> list[int]:
    return [axis for axis, size in enumerate(extent) if isinstance(size, Size)]


def require_static(extent: Extent, axes: Iterable[int]) -> None:
    if live := {axis % len(extent) for axis in axes} & {*live_axes(extent)}:
        raise NotImplementedError(f"the size of its axis {min(live)} depends on values")


def fitted(x: Tensor, extent: Extent) -> Tensor:
    """`x` cut or padded to the extent's bounds."""
    shape = tuple(max(high(size), 0) for size in extent)
    if shape == x.shape:
        return x
    if not x.numel() or 0 in shape:
        return tensors.filled(shape, 0, tensors.dtype_of(x))
    return x.pad([(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def picked(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """Gather from a stored copy of `x`, as tinygrad cannot fuse every expression into a lookup."""
    return gather(x.contiguous(), indices, axis=axis)


def present(extent: Extent, axes: Iterable[int] | None = None) -> Tensor:
    """A mask of the elements that are no padding along `axes`, shaped to broadcast."""
    masks = [
        along(Tensor.arange(high(size)), axis, len(extent)) < size.tensor
        for axis in (range(len(extent)) if axes is None else axes)
        if isinstance(size := extent[axis], Size)
    ]
    return functools.reduce(Tensor.bitwise_and, masks, Tensor(True))


def masked(value: Value, fill: Any, axes: Iterable[int] | None = None) -> Tensor:
    """The tensor with `fill` as its padding, which otherwise holds anything, NaN included."""
    x = value.tensor
    return present(value.extent, axes).where(x, tensors.filled_like(x, fill)) if value.extent else x


def spread(value: Value, extent: Extent) -> Value:
    """A value made ready to broadcast to `extent`. An axis whose live size turns out to be 1 is repeated."""
    own = extent_of(value)
    wanted = list(extent[len(extent) - len(own) :])
    if all(mine in (1, theirs) for mine, theirs in zip(own, wanted, strict=True)):
        return value
    x = fitted(value.tensor, [1 if mine == 1 else theirs for mine, theirs in zip(own, wanted, strict=True)])
    for axis, (mine, theirs) in enumerate(zip(own, wanted, strict=True)):
        if isinstance(mine, Size) and mine != theirs:
            x = (mine.tensor == 1).where(x[(slice(None),) * axis + (slice(1),)], x)
    return Value.of_tensor(x, value.sources)
