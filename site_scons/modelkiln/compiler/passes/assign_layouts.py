"""Marks the values whose channels lie last in memory.

Our convolutions write that layout. It carries on through the nodes between them, so those need no change of layout.
"""

from modelkiln.compiler.declining import kernel_types
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.operators import properties_of


def assign_layouts(graph: Graph, machine: Machine) -> Graph:
    for node in graph.nodes if kernel_types(graph, machine) else ():
        for value in filter(None, node.outputs):
            value.is_channels_last = value.is_live and value.size > 0 and _is_channels_last(node, value)
    return graph


def _is_channels_last(node: Node, result: Value) -> bool:
    if result.rank < 3 or not properties_of(node.kind).support:
        return False
    if node.implementation:
        return node.channel_axis == 1
    x = node.inputs[0]
    if node.kind == "Reshape":
        return result.rank <= 4 and x.is_channels_last and result.shape[:2] == x.shape[:2]
    if node.kind == "Transpose":
        moves_last_axis_to_second = list(node.attributes.get("perm", ())) == [0, x.rank - 1, *range(1, x.rank - 1)]
        return result.rank <= 4 and moves_last_axis_to_second and not x.is_channels_last
    return any(value.is_channels_last and value.rank == result.rank for value in node.inputs if value)
