"""Replaces a layer normalization that is written out in nine nodes, as exporters write it before opset 17.

centred = x - mean(x)
result = centred / sqrt(mean(centred ** 2) + epsilon) * scale + bias
"""

from modelkiln.compiler.declining import Declined, kernel_types, require
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.passes.choose_row_kernels import longest_row
from modelkiln.kernels.machine import Machine


def recognize_layer_norms(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if node.kind != "Add" or node.output.dtype not in kernel_types(graph, machine):
            return None
        matched: list[Node] = []
        try:
            return [_layer_norm(node, matched, longest_row(machine))]
        except Declined as reason:
            if any(each.kind == "Sqrt" for each in matched):
                node.why_no_kernel = f"it resembles a layer norm, but {reason}"
            return None

    return graph.rewritten(rewrite)


def _layer_norm(last: Node, matched: list[Node], longest: int) -> Node:
    """Match the formula backwards from its last node, adding each node to `matched`."""

    def operands(value: Value, kind: str) -> list[Value]:
        require(node := value.made_by(kind), f"it lacks a {kind}")
        assert node
        matched.append(node)
        if kind == "ReduceMean":
            require(value.shape == (*node.inputs[0].shape[:-1], 1), "a mean is not along the last axis")
        # The live operand of a sum or a product may stand on either side.
        return sorted(node.inputs, key=lambda each: not each.is_live) if kind in ("Add", "Mul") else list(node.inputs)

    scaled, bias = operands(last.output, "Add")
    standard, scale = operands(scaled, "Mul")
    centred, deviation = operands(standard, "Div")
    variance, epsilon = operands(operands(deviation, "Sqrt")[0], "Add")
    base, exponent = operands(operands(variance, "ReduceMean")[0], "Pow")
    x, mean = operands(centred, "Sub")
    # Some exporters compute the centred tensor twice.
    require(base is centred or operands(base, "Sub") == [x, mean], "it squares another tensor")
    require(operands(mean, "ReduceMean")[0] is x and x.is_live, "it subtracts another tensor's mean")
    require(x.shape == last.output.shape and x.rank and 1 < x.shape[-1] <= longest, "its rows do not fit our kernel")
    are_vectors = all(not each.is_live and each.shape == x.shape[-1:] for each in (scale, bias))
    require(are_vectors, "its scale or bias is not a constant vector")
    are_numbers = all(each.is_host_constant and each.shape in ((), (1,)) for each in (exponent, epsilon))
    require(are_numbers and exponent.array.item() == 2 and 0 <= epsilon.array.item() < 1, "its constants differ")
    changes = {"inputs": [x, scale, bias], "outputs": last.outputs, "attributes": {"epsilon": epsilon.array.item()}}
    return matched[-1].absorbing(*reversed(matched), kind="LayerNormalization", **changes)
