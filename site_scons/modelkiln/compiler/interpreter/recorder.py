"""Writes down the nodes that the interpreter runs, as a `Graph`."""

from collections.abc import Mapping, Sequence
from typing import Any

from modelkiln.compiler.interpreter.scope import Item
from modelkiln.compiler.ir import Node, Value
from modelkiln.compiler.traced import Traced
from modelkiln.onnx import graph as onnx


class Recorder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._values: dict[Traced, Value] = {}

    def value(self, traced: Traced, name: str = "") -> Value:
        """The graph's value for a traced tensor. The first name that it is given stays."""
        if traced not in self._values:
            self._values[traced] = Value(
                traced.shape,
                traced.dtype,
                load=None if traced.sources else traced.make_array,
                blocks=traced.blocks,
                is_weight=traced.is_weight,
                is_live=bool(traced.sources),
            )
        value = self._values[traced]
        value.name = value.name or name
        return value

    def add(
        self,
        kind: str,
        source: onnx.Node,
        inputs: Sequence[Any],
        results: Sequence[Item],
        attributes: Mapping[str, Any],
        conditions: Sequence[Traced] | None = None,
        **fields: Any,
    ) -> None:
        """Record a node, unless it made nothing new: it was folded, passed values on, or was inlined as other nodes."""
        outputs = [self.value(each) if isinstance(each, Traced) and self._is_new(each) else None for each in results]
        if any(outputs):
            given = [each and self.value(each) for each in inputs]
            tested_if = None if conditions is None else [*map(self.value, conditions)]
            self.nodes.append(Node(kind, given, outputs, attributes, (source,), tested_if=tested_if, **fields))

    def _is_new(self, traced: Traced) -> bool:
        return not traced.is_on_host and traced not in self._values
