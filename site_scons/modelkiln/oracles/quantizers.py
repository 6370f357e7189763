"""The nodes of a model that round live values to integers, and the names of those integers."""

from collections.abc import Collection, Mapping

from modelkiln.onnx.graph import Model, Node
from modelkiln.onnx.order import needed_nodes
from modelkiln.oracles.flow import MOVERS, flow_of, is_quantizer

# DynamicQuantizeMatMul hides a quantizer. Its three results are named by these words, after the node's output.
SPLIT = ("steps", "scale", "zero")
# For each quantizer that can be held, the position of its output's scale among its inputs.
_SCALE_POSITIONS = {
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    "QGemm": 7,
}
scale_position = _SCALE_POSITIONS.__getitem__


def decided_by(node: Node) -> tuple[str, ...]:
    """The names of the integers that a node chooses by rounding, if the oracle can be held to them."""
    if node.op == "DynamicQuantizeLinear":
        return node.outputs[::2]
    if node.op == "DynamicQuantizeMatMul":
        return tuple(f"{node.outputs[0]} {part}" for part in SPLIT[::2])
    return node.outputs[:1] if node.op in _SCALE_POSITIONS and _rounds(node) else ()


def live_quantizers(model: Model, inputs: Collection[str]) -> list[Node]:
    """The main graph's quantizers whose results depend on the values of `inputs`."""
    found = [node for node in needed_nodes(model.graph) if _rounds(node)]
    live = flow_of(model, inputs).live if found else ()
    return [node for node in found if node.outputs[0] in live]


def holds_all(model: Model, inputs: Collection[str], held: Collection[str]) -> bool:
    """Whether no quantizer is left that could round another way than the artifact did."""
    if sum(map(_rounds, model.walk())) > sum(map(_rounds, model.graph.nodes)):
        return False
    producers = {name: node for node in model.graph.nodes for name in node.outputs}
    return all(
        ((names := decided_by(node)) and all(name in held for name in names)) or _repeats(node, producers)
        for node in live_quantizers(model, inputs)
    )


def _rounds(node: Node) -> bool:
    """A QGemm with no output scale returns floats."""
    return is_quantizer(node) and (node.op != "QGemm" or any(node.inputs[7:8]))


def _repeats(node: Node, producers: Mapping[str, Node]) -> bool:
    """Whether a node quantizes values that were just dequantized. A compiler may drop such a pair."""
    source = producers.get(node.inputs[0])
    while source and source.op in MOVERS:
        source = producers.get(source.inputs[0])
    return node.op == "QuantizeLinear" and source is not None and source.op == "DequantizeLinear"
