"""Where rounding enters a graph, and which values and decisions it reaches."""

from collections.abc import Collection
from dataclasses import dataclass, field

from modelkiln.onnx.graph import Model, Node, dtype_name

# Operators that rearrange or select values, and round nothing.
MOVERS = frozenset({
    "Compress", "Concat", "Contiguous", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements",
    "GatherND", "Identity", "MaxPool", "Pad", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze",
})  # fmt: skip
_DECISIONS = {
    "ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual",
    "NonMaxSuppression", "Round", "Sign", "TopK",
}  # fmt: skip
_EXACT = MOVERS | _DECISIONS | {
    "Abs", "And", "Clip", "Equal", "GlobalMaxPool", "Max", "Min", "Neg", "NonZero", "Not", "OneHot", "Or", "ReduceMax",
    "ReduceMin", "Relu", "ScatterElements", "ScatterND", "Trilu", "Where", "Xor",
}  # fmt: skip
# In float32, every implementation rounds these alike.
_CORRECTLY_ROUNDED = {"Add", "Cast", "CastLike", "DequantizeLinear", "Mul", "Sub"}
# modelkiln's compiler and onnxruntime round these alike too.
_STRICTLY_ROUNDED = _CORRECTLY_ROUNDED | {"Div", "Mod", "Reciprocal", "Sqrt"}


@dataclass
class Flow:
    # Whether the implementations are held to IEEE's division, and to relative accuracy near zero.
    is_strict: bool = False
    # What depends on the values of the inputs.
    live: set[str] = field(default_factory=set)
    # What two right implementations may compute differently.
    inexact: set[str] = field(default_factory=set)
    # The nodes that may round, and the decisions on what they gave.
    rounding: list[Node] = field(default_factory=list)
    decisions: list[Node] = field(default_factory=list)
    # What follows from one of those decisions, with the last TopK or NonMaxSuppression on its way.
    decided: dict[str, Node | None] = field(default_factory=dict)


def flow_of(model: Model, inputs: Collection[str], arithmetic: str = "float32", is_strict: bool = False) -> Flow:
    flow, rounded_alike = Flow(is_strict, set(inputs)), _STRICTLY_ROUNDED if is_strict else _CORRECTLY_ROUNDED
    for node in model.graph.nodes:
        reads, outputs = node.reads(), [name for name in node.outputs if name]
        if node.op in ("Shape", "Size") or flow.live.isdisjoint(reads):
            continue
        flow.live.update(outputs)
        follows = not flow.inexact.isdisjoint(reads)
        if earlier := [flow.decided[name] for name in reads if name in flow.decided]:
            ranking = max(filter(None, earlier), key=flow.decisions.index, default=None)
            flow.decided |= dict.fromkeys(outputs, ranking)
        if node.op in _DECISIONS or is_cast_to_integers(node):
            if follows:
                flow.decisions.append(node)
                ranks = node.op in ("TopK", "NonMaxSuppression")
                flow.decided |= {name: node if ranks else flow.decided.get(name) for name in outputs}
        elif node.op in ("Cast", "CastLike") and not follows:
            continue  # An error in a mask's ones would be multiplied by its fill.
        elif node.op not in _EXACT and (follows or arithmetic != "float32" or node.op not in rounded_alike):
            flow.rounding.append(node)
            follows = True
        if follows:
            flow.inexact.update(outputs)
    return flow


def is_cast_to_integers(node: Node) -> bool:
    return node.op == "Cast" and "float" not in dtype_name(node.attributes["to"])


def is_quantizer(node: Node) -> bool:
    return node.op.startswith(("DynamicQuantize", "QLinear", "QGemm", "QuantizeLinear"))


def interpolates(node: Node) -> bool:
    """Whether it is a Resize that blends pixels. The standard does not say how that rounds to integers."""
    return node.op in ("Resize", "Upsample") and node.attributes.get("mode", "nearest") not in ("nearest", b"nearest")
