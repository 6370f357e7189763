"""A graph as text, with one line for each node."""

import textwrap
from collections.abc import Iterator
from typing import Any

from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.epilogue import SUM, Expression

_LONGEST_ATTRIBUTE = 60


class Printer:
    """Prints the graphs of one model. A value keeps its name from one graph to the next."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()

    def text(self, graph: Graph) -> str:
        inputs = (f"input {self._declared(value)}" for value in graph.inputs)
        outputs = (f"output {name} = {self._name(value)}" for name, value in graph.outputs.items())
        return "\n".join([*inputs, *map(self._line, graph.nodes), *outputs])

    def _line(self, node: Node) -> str:
        results = ", ".join(self._declared(value) for value in node.outputs if value)
        arguments = [self._argument(value) for value in node.inputs]
        arguments += [f"{name}={_short(value)}" for name, value in node.attributes.items()]
        call = f"{results} = {node.kernel.name if node.kernel else node.kind}({', '.join(arguments)})"
        body = "\n" + textwrap.indent(self.text(node.body), "    ") if node.body else ""
        return "  ".join([call, *self._remarks(node)]) + body

    def _remarks(self, node: Node) -> Iterator[str]:
        if node.implementation and not node.kernel:
            yield f"[kernel: {node.implementation}]"
        if node.epilogue and node.epilogue is not SUM:
            yield f"[epilogue: {self._formula(node.epilogue)}]"
        if node.why_no_kernel:
            yield f"[no kernel: {node.why_no_kernel}]"
        if node.sources[1:] or node.kernel:
            yield f"[from {', '.join(source.title for source in node.sources)}]"

    def _formula(self, epilogue: Expression) -> str:
        """The epilogue as a list of assignments. Parts with no arguments are written inline."""
        names, steps = {SUM: "sum"}, list[str]()
        for part in epilogue.parts:
            if part is not SUM:
                text = part.text.format(*map(names.get, part.arguments), array=part.array and self._name(part.array))
                names[part] = f"t{len(steps)}" if part.arguments else text
                steps += [f"{names[part]} = {text}"] if part.arguments else []
        return "; ".join(steps)

    def _argument(self, value: Value | None) -> str:
        if not value or not value.is_host_constant:
            return self._name(value) if value else "none"
        return _short(value.array.tolist()) if value.size <= 8 and "int" in value.dtype else self._declared(value)

    def _declared(self, value: Value) -> str:
        return f"{self._name(value)}: {value.dtype}{list(value.shape)}{' channels-last' * value.is_channels_last}"

    def _name(self, value: Value) -> str:
        if value not in self._names:
            # Each step of an unrolled loop repeats the names in its body.
            is_unique = value.name and value.name not in self._taken
            self._names[value] = value.name if is_unique else f"{value.name}%{len(self._names)}"
            self._taken.add(self._names[value])
        return self._names[value]


def _short(attribute: Any) -> str:
    text = str(attribute)
    return text if len(text) <= _LONGEST_ATTRIBUTE else f"{text[:_LONGEST_ATTRIBUTE]}..."
