"""Replaces a layer normalization that is written out in nine nodes, as exporters write it before opset 17.

centred = x - mean(x)
result = centred / sqrt(mean(centred ** 2) + epsilon) * scale + bias
"""

from modelkiln.compiler.declining import kernel_types
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels import rows
from modelkiln.kernels.machine import Machine


class _NoMatch(Exception):
    pass


def recognize_layer_norms(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if node.kind != "Add" or node.output.dtype not in kernel_types(graph, machine):
            return None
        try:
            return [_layer_norm(node)] if 1 < sum(node.output.shape[-1:]) <= rows.longest_row(machine) else None
        except _NoMatch:
            return None

    return graph.rewritten(rewrite)


def _layer_norm(last: Node) -> Node:
    """Match the formula backwards from its last node."""
    matched: list[Node] = []

    def operands(value: Value, kind: str) -> list[Value]:
        _check(node := value.made_by(kind))
        assert node
        matched.append(node)
        if kind == "ReduceMean":
            _check(value.shape == (*node.inputs[0].shape[:-1], 1))
        # The live operand of a sum or a product may stand on either side.
        return sorted(node.inputs, key=lambda each: not each.is_live) if kind in ("Add", "Mul") else list(node.inputs)

    scaled, bias = operands(last.output, "Add")
    standard, scale = operands(scaled, "Mul")
    centred, deviation = operands(standard, "Div")
    variance, epsilon = operands(operands(deviation, "Sqrt")[0], "Add")
    base, exponent = operands(operands(variance, "ReduceMean")[0], "Pow")
    x, mean = operands(centred, "Sub")
    # Some exporters compute the centred tensor twice.
    _check(base is centred or operands(base, "Sub") == [x, mean])
    _check(operands(mean, "ReduceMean")[0] is x and x.is_live and x.shape == last.output.shape)
    _check(all(not each.is_live and each.shape == x.shape[-1:] for each in (scale, bias)))
    _check(all(each.is_on_host and each.shape in ((), (1,)) for each in (exponent, epsilon)))
    _check(exponent.array.item() == 2 and 0 <= epsilon.array.item() < 1)
    changes = {"inputs": [x, scale, bias], "outputs": last.outputs, "attributes": {"epsilon": epsilon.array.item()}}
    return matched[-1].absorbing(*reversed(matched), kind="LayerNormalization", **changes)


def _check(condition: object) -> None:
    if not condition:
        raise _NoMatch
