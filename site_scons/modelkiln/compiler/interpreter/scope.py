"""What a node can see while it is interpreted: names, operator sets, and the attributes of the calling function."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from modelkiln.base.errors import KilnError
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.graph import Graph, Node, Reference
from modelkiln.onnx.unsupported import frozen_message


@dataclass(frozen=True)
class Stacked:
    """A sequence that a loop has filled, as one tensor with an item in each row."""

    rows: Traced


# A tensor, a sequence of tensors, or an absent optional value.
Item = Traced | list[Traced] | Stacked | None


class NodeError(KilnError):
    """An error whose message already names the node."""


class Interpreting(Protocol):
    """The parts of the `Interpreter` that handlers call back."""

    refusals: Any
    attempts: Any
    recorder: Any
    nodes_run: int

    def apart(self, condition: Traced | None = None) -> AbstractContextManager[list[Any]]: ...

    def stored(self, tensor: Any, is_weight: bool = True) -> Traced: ...

    def run(self, graph: Graph, inputs: Mapping[str, Item], outer: "Scope") -> list[Item]: ...

    def apply(self, node: Node, inputs: list[Any], scope: "Scope", read_by: frozenset[str]) -> Sequence[Item]: ...

    def internal(self, kind: str, node: Node, inputs: Sequence[Any], **attributes: Any) -> list[Traced]: ...


@dataclass(frozen=True)
class Scope:
    interpreter: Interpreting
    names: ChainMap[str, Item]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any]

    def resolved(self, node: Node) -> Node:
        """The node with its references to the caller's attributes replaced by their values."""
        if not any(isinstance(value, Reference) for value in node.attributes.values()):
            return node
        pairs = (
            (k, self.attributes.get(v.name) if isinstance(v, Reference) else v) for k, v in node.attributes.items()
        )
        return replace(node, attributes={name: value for name, value in pairs if value is not None})

    def run(self, graph: Graph, inputs: Sequence[Item] = ()) -> list[Any]:
        named = {port.name: item for port, item in zip(graph.inputs, inputs, strict=True)}
        return self.interpreter.run(graph, named, self)

    def apply(self, op: str, node: Node, *inputs: Traced, **attributes: Any) -> Any:
        """The one result of a standard operator that does part of `node`'s work."""
        part = replace(node, op=op, domain="", outputs=node.outputs[:1], attributes=attributes)
        return self.interpreter.apply(part, list(inputs), replace(self, opsets={**self.opsets, "": 18}), frozenset())[0]

    def internal(self, kind: str, node: Node, *inputs: Traced, **attributes: Any) -> Traced:
        """The one result of an internal operator that does part of `node`'s work."""
        return self.interpreter.internal(kind, node, inputs, **attributes)[0]


# Returns the node's outputs, or None to leave the node to its lowering.
Handler = Callable[[Scope, Node, list[Any]], Sequence[Item] | None]


def known(node: Node, value: Traced) -> Any:
    """The Python value of an input that decides the graph's structure. It must be a constant."""
    if value.sources:
        raise NodeError(frozen_message(node, value.sources))
    return value.array.item() if value.size == 1 else value.array.tolist()
