"""The elementwise nodes that a kernel's epilogue can do, as C. Each passes NaN on."""

import math
from collections import Counter
from collections.abc import Sequence

from modelkiln.onnx.graph import Graph, Node

_ERF_GELU = "0.5f * {0} * (1 + rough_error_function({0} * 0.70710678f))"
_TANH_GELU = "{0} * sigmoid(1.59576912f * ({0} + 0.044715f * {0} * {0} * {0}))"
# By operator: the expression, and the defaults of its attributes.
_FORMS: dict[str, tuple[str, dict[str, float]]] = {
    "Add": ("{0} + {1}", {}),
    "Div": ("{0} / {1}", {}),
    "Elu": ("{0} < 0 ? ALPHA * exponential_less_one({0}) : {0}", {"alpha": 1.0}),
    "Erf": ("error_function({0})", {}),
    "HardSigmoid": ("at_most(at_least(ALPHA * {0} + BETA, 0), 1)", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("{0} * at_most(at_least({0} * (1.f / 6) + 0.5f, 0), 1)", {}),
    "LeakyRelu": ("{0} < 0 ? ALPHA * {0} : {0}", {"alpha": 0.01}),
    "Mul": ("rounded_product({0}, {1})", {}),
    "PRelu": ("{0} < 0 ? {1} * {0} : {0}", {}),
    "Relu": ("at_least({0}, 0)", {}),
    "Sigmoid": ("sigmoid({0})", {}),
    "Sub": ("{0} - {1}", {}),
    "Swish": ("{0} * sigmoid(ALPHA * {0})", {"alpha": 1.0}),
    "Tanh": ("hyperbolic_tangent({0})", {}),
    "com.microsoft.Gelu": (_ERF_GELU, {}),
    "com.microsoft.QuickGelu": ("{0} * sigmoid(ALPHA * {0})", {"alpha": 1.702}),
}
READ_NO_VALUES = ("Shape", "Size")
# How many nodes an activation that is spelled out may have.
_LONGEST_DETOUR = 12


def literal(number: float) -> str:
    return f"({float(number)!r}f)"


def expression(node: Node) -> str | None:
    """The node as the text of a term, whose arguments are the inputs that it is given."""
    if node.kind == "Gelu" and node.attributes.keys() <= {"approximate"}:
        return {"none": _ERF_GELU, "tanh": _TANH_GELU}.get(node.attributes.get("approximate", "none"))
    if node.kind == "Clip":
        return _clip(node)
    text, defaults = _FORMS.get(node.kind, (None, {}))
    numbers = {**defaults, **node.attributes}
    if text is None or numbers.keys() != defaults.keys() or not all(map(_is_finite, numbers.values())):
        return None
    for name, number in numbers.items():
        text = text.replace(name.upper(), literal(number))
    return text


def _clip(node: Node) -> str | None:
    if node.attributes.keys() - {"min", "max"} or not all(map(_is_finite, node.attributes.values())):
        return None
    text, arguments = "{0}", iter(("{1}", "{2}"))
    for position, (bound, function) in enumerate((("min", "at_least"), ("max", "at_most")), 1):
        if bound in node.attributes:
            text = f"{function}({text}, {literal(node.attributes[bound])})"
        elif any(node.inputs[position : position + 1]):
            text = f"{function}({text}, {next(arguments)})"
    return text


def _is_finite(number: object) -> bool:
    return isinstance(number, float | int) and math.isfinite(number)


def fusable_values(graph: Graph, nodes: Sequence[Node], uses: Counter[str]) -> set[str]:
    """The values that need not be stored: those read once, and those whose readers all meet in one later value.

    SiLU and GELU are exported as several elementwise nodes that read their input twice.
    """
    constants = {"", *graph.weights}
    readers: dict[str, list[int]] = {}
    for index, node in enumerate(nodes):
        if constants.issuperset(node.reads()):
            constants.update(node.outputs)
        for name in () if node.kind in READ_NO_VALUES else node.inputs:
            readers.setdefault(name, []).append(index)

    def readers_meet(name: str) -> bool:
        inside: set[str] = set()
        waiting: set[int] = set()
        while len(inside) < _LONGEST_DETOUR and len(readers.get(name, ())) == uses[name] > 0:
            inside.add(name)
            waiting.update(readers[name])
            waiting.remove(earliest := min(waiting))
            node = nodes[earliest]
            if not expression(node) or not all(read in inside or read in constants for read in node.inputs):
                return False
            if not waiting:
                return True
            name = node.outputs[0]
        return False

    return {name for name, count in uses.items() if count == 1 or (name not in constants and readers_meet(name))}
