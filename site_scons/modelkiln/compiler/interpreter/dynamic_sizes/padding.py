"""Helpers for padded tensors. A tensor's `shape` is its upper bound, and its *extent* is its true shape at run time."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.interpreter.scope import known
from modelkiln.compiler.lowerings.indexing import gather
from modelkiln.compiler.lowerings.registry import along
from modelkiln.compiler.sizes import Length, Size, high
from modelkiln.compiler.traced import Traced, sources_of
from modelkiln.onnx.graph import Node

Extent = Sequence[Length]


@dataclass(frozen=True)
class PaddedNode:
    """A node that reads or makes a size that depends on values. `trace` computes a node on unpadded inputs."""

    node: Node
    inputs: list[Any]
    opset: int
    trace: Callable[[Node, list[Any]], Sequence[Any]]

    @property
    def sources(self) -> frozenset[str]:
        return sources_of(self.inputs)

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

    def plain(self, *replaced: Tensor | Traced, node: Node | None = None) -> list[Any]:
        """The node's results when computed on the whole padded tensors, with its first inputs replaced."""
        return list(self.trace(node or self.node, self.operands(*replaced)))

    def operands(self, *replaced: Tensor | Traced) -> list[Any]:
        """The node's inputs as tensors of static shape, with the first ones replaced."""
        first = [Traced.of_tensor(item, self.sources) if isinstance(item, Tensor) else item for item in replaced]
        return [value and _without_extent(value) for value in (*first, *self.inputs[len(first) :])]

    def result(self, item: Tensor | Traced, extent: Extent) -> Traced:
        return with_extent(item, extent, self.sources)


Rule = TypeVar("Rule", bound=Callable[[PaddedNode], Any])
# By operator, the function that computes a padded node's results.
RULES: dict[str, Callable[[PaddedNode], Sequence[Any]]] = {}
# For operators that may get one of our kernels, the function that only prepares the node: it returns operands of static
# shape, and the extent of the result's leading axes.
UNPADDING: dict[str, Callable[[PaddedNode], tuple[list[Any], Extent]]] = {}


def rule_for(kinds: str, table: dict[str, Any] = RULES) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(kinds.split(), rule))
        return rule

    return register


def with_extent(item: Tensor | Traced, extent: Extent, sources: frozenset[str]) -> Traced:
    value = Traced.of_tensor(fitted(item if isinstance(item, Tensor) else item.tensor, extent), sources)
    value.chain = 1 if isinstance(item, Tensor) else item.chain
    value.extent = tuple(extent) if live_axes(extent) else None
    return value


def _without_extent(value: Traced) -> Traced:
    if not value.has_dynamic_size:
        return value
    return replace(value, make_tensor=lambda: value.tensor, extent=None, sizes=None)


def extent_of(value: Traced) -> list[Length]:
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


def gather_stored(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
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


def masked(value: Traced, fill: Any, axes: Iterable[int] | None = None) -> Tensor:
    """The tensor with `fill` as its padding, which otherwise holds anything, NaN included."""
    x = value.tensor
    return present(value.extent, axes).where(x, tensors.filled_like(x, fill)) if value.extent else x


def spread(value: Traced, extent: Extent) -> Traced:
    """A value made ready to broadcast to `extent`. An axis whose live size turns out to be 1 is repeated."""
    own = extent_of(value)
    wanted = list(extent[len(extent) - len(own) :])
    if all(mine in (1, theirs) for mine, theirs in zip(own, wanted, strict=True)):
        return value
    x = fitted(value.tensor, [1 if mine == 1 else theirs for mine, theirs in zip(own, wanted, strict=True)])
    for axis, (mine, theirs) in enumerate(zip(own, wanted, strict=True)):
        if isinstance(mine, Size) and mine != theirs:
            x = (mine.tensor == 1).where(x[(slice(None),) * axis + (slice(1),)], x)
    return Traced.of_tensor(x, value.sources)
