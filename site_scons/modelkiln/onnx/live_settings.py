"""Finds the settings that may stay inputs though shapes are static: longest lengths, and what the file's shapes fix."""

from modelkiln.onnx.graph import Graph, Node
from modelkiln.onnx.operators import OPERATORS, properties_of

# By operator, the position of an input that lists axes, and of one that lists sizes.
AXES = {kind: 1 for kind in OPERATORS if kind.startswith(("Reduce", "Cum"))} | {"DFT": 2, "Squeeze": 1, "Unsqueeze": 1}
SIZES = {"ConstantOfShape": 0, "Expand": 1, "OneHot": 1, "Reshape": 1, "Resize": 3, "Split": 1, "Tile": 1, "TopK": 1}
# The operators with which exporters compute a size from another.
ARITHMETIC = {
    "Add", "Cast", "Ceil", "Concat", "Div", "Floor", "Identity", "Max", "Min", "Mul", "Reshape", "Squeeze", "Sub",
    "Unsqueeze", "Where",
}  # fmt: skip


def declared_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    """The static shapes of the outputs, and of the values that lead to those through functions of one element."""
    shapes = {
        port.name: tuple(size for size in port.shape if isinstance(size, int))
        for port in graph.outputs
        if port.shape is not None and all(isinstance(size, int) for size in port.shape)
    }
    for node in reversed(graph.nodes):
        is_unary = properties_of(node.kind).is_elementwise and len(node.inputs) == 1
        if (is_unary or node.kind in ("CastLike", "Identity")) and node.outputs[0] in shapes:
            shapes.setdefault(node.inputs[0], shapes[node.outputs[0]])
    return shapes


def choosable_position(node: Node, is_declared: bool) -> int | None:
    """The position of the input that has only a few possible values, given the shapes of the node's results."""
    return (AXES | SIZES).get(node.kind) if is_declared or node.kind.startswith("Cum") else None


def longest_lengths(graph: Graph) -> set[Node]:
    """The ReduceMax nodes from whose results sizes are computed."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    waiting = [n.inputs[at] for n in graph.nodes for at in properties_of(n.kind).static_inputs if at < len(n.inputs)]
    seen: set[Node] = set()
    while waiting:
        if (node := producers.get(waiting.pop())) and node not in seen:
            seen.add(node)
            waiting += node.inputs if node.kind in ARITHMETIC else ()
    return {node for node in seen if node.kind == "ReduceMax"}
