"""What a node can see while it is traced: names, operator sets, and the attributes of the calling function."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from modelkiln.backends.tinygrad.recipes.operators import frozen_message
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.base.errors import KilnError
from modelkiln.onnx.graph import Graph, Node, Reference

if TYPE_CHECKING:
    from modelkiln.backends.tinygrad.worker.onnx.interpreter import Interpreter

# A tensor, a sequence of tensors, or an absent optional value.
Item = Value | list[Value] | None


class NodeError(KilnError):
    """A refusal that already names its node."""


@dataclass(frozen=True)
class Scope:
    interpreter: "Interpreter"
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


# Returns the node's outputs, or None to leave the node to its lowering.
Handler = Callable[[Scope, Node, list[Any]], Sequence[Item] | None]


def known(node: Node, value: Value) -> Any:
    """The Python value of something that decides the graph's structure."""
    if value.sources:
        raise NodeError(frozen_message(node, value.sources))
    return value.array.item() if value.size == 1 else value.array.tolist()
