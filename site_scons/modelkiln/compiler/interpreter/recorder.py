"""Writes down the nodes that the interpreter runs, as a `Graph`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad import Tensor

from modelkiln.compiler.interpreter.scope import Item
from modelkiln.compiler.ir import Node, Value
from modelkiln.compiler.shapes import simple_result_shape
from modelkiln.compiler.traced import Traced
from modelkiln.onnx import graph as onnx
from modelkiln.onnx.operators import properties_of


class Recorder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self._values: dict[Traced, Value] = {}
        self._result_types: dict[str, Any] = {}

    def results(self, node: onnx.Node, inputs: Sequence[Traced], lower: Callable[[], list[Any]]) -> list[Any]:
        """Tensors with the shapes and types of a node's results.

        Lowering a node only to learn its shape would slow the build. So for the commonest operators, only the first
        node with the same input types is lowered.
        """
        shape = simple_result_shape(node, [each.shape for each in inputs])
        if shape is None or not any(each.sources for each in inputs):
            return lower()
        form = repr((node.kind, node.attributes.get("to"), [(each.dtype, len(each.shape)) for each in inputs]))
        if form in self._result_types:
            return [Tensor.empty(*shape, dtype=self._result_types[form])]
        self._result_types[form] = (results := lower())[0].dtype
        return results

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
            self.producers |= dict.fromkeys(filter(None, outputs), self.nodes[-1])

    def is_copy_of(self, result: Traced, origin: Traced) -> bool:
        """Whether `result` has the elements of `origin`. Some exporters copy a tensor by adding zero to it."""
        value = self.value(result)
        while value is not self.value(origin):
            if not (node := self.producers.get(value)):
                return False
            addend = node.inputs[1] if node.kind == "Add" and node.inputs[1].size == 1 else None
            if not properties_of(node.kind).is_reshape and (not addend or addend.is_live or addend.array.any()):
                return False
            value = node.inputs[0]
        return True

    def _is_new(self, traced: Traced) -> bool:
        return not traced.is_host_constant and traced not in self._values
