"""Moves a scalar factor from a matrix product's operand to its result, where the epilogue applies it at no cost.

(q * s) @ (k / t) = (q @ k) * s / t
"""

from dataclasses import replace

from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.machine import Machine


def move_scales(graph: Graph, machine: Machine) -> Graph:
    def rewrite(product: Node) -> list[Node] | None:
        if product.kind != "MatMul" or not product.implementation or not product.inputs[1].is_live:
            return None
        scalings = [_scaling(value) for value in product.inputs]
        operands = [node.inputs[0] if node else value for node, value in zip(scalings, product.inputs, strict=True)]
        nodes = [replace(product, inputs=operands)]
        for scaling in filter(None, scalings):
            unscaled = Value(product.output.shape, product.output.dtype, is_live=True)
            nodes[-1].outputs = [unscaled]
            nodes.append(replace(scaling, inputs=[unscaled, scaling.inputs[1]], outputs=product.outputs))
        return nodes

    return graph.rewritten(rewrite)


def _scaling(operand: Value) -> Node | None:
    """The node that multiplies or divides an operand by one constant, if the product is the operand's only reader."""
    if not (node := operand.made_by("Mul", "Div")):
        return None
    x, factor = node.inputs
    if factor.is_live or factor.size != 1:
        return None
    # An extreme factor may be there to keep the product within its type's range.
    is_moderate = not factor.is_host_constant or 2**-16 <= abs(factor.array.item()) <= 2**16
    return node if is_moderate and x.shape == operand.shape and x.uses == operand.uses == 1 else None
