"""Give onnxruntime unsigned weights in each product of uint8 by int8. This imports onnx.

On an x86 processor without VNNI, onnxruntime adds pairs of such products in 16 bits, which saturate. Its products of
two unsigned bytes are exact. Its own cure, `session.x64quantprecision`, does nothing with graph optimizations off.
"""

from collections.abc import Mapping
from typing import Any

from modelkiln.onnx.graph import ELEMENT_NUMBERS, Model

_SIGNED, _UNSIGNED, _WIDE = (ELEMENT_NUMBERS[name] for name in ("int8", "uint8", "int32"))
# For each product, the position of its activations' zero point, and those of each weight and its zero point.
# A product that quantizes its own activations has no such position, and makes them unsigned.
_PRODUCTS: dict[str, tuple[int | None, list[tuple[int, int]]]] = {
    **{op: (2, [(1, 3)]) for op in ("ConvInteger", "MatMulInteger")},
    **{op: (2, [(3, 5)]) for op in ("QGemm", "QLinearConv", "QLinearMatMul")},
    "MatMulIntegerToFloat": (4, [(1, 5)]),
    "DynamicQuantizeMatMul": (None, [(1, 3)]),
    "DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
}


def may_saturate(model: Model) -> bool:
    is_signed = "int8" in [tensor.dtype for tensor in model.tensors] + [port.dtype for port in model.graph.inputs]
    return is_signed and any(node.op in _PRODUCTS for node in model.walk())


def make_weights_unsigned(graph: Any, outer_types: Mapping[str, int]) -> None:
    """Add 128 to the weights and to their zero points, which leaves each product as it is."""
    from onnx import helper

    types = {**outer_types, **{port.name: port.type.tensor_type.elem_type for port in graph.input}}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes = list[Any]()

    def add(op: str, inputs: list[str], output: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def shifted(name: str, result: str) -> str:
        offset = add("Constant", [], f"{result} offset", value=helper.make_tensor("", _WIDE, [], [128]))
        total = (
            add("Add", [add("Cast", [name], f"{result} wide", to=_WIDE), offset], f"{result} sum") if name else offset
        )
        return add("Cast", [total], result, to=_UNSIGNED)

    for node in [type(entry).FromString(entry.SerializeToString()) for entry in graph.node]:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                make_weights_unsigned(attribute.g, types)
        own_zero, weights = _PRODUCTS.get(node.op_type, (None, []))
        if own_zero is None or _UNSIGNED in map(types.get, [node.input[0], *node.input[own_zero : own_zero + 1]]):
            for pair in weights:
                node.input.extend([""] * (pair[1] + 1 - len(node.input)))
                if _SIGNED in (types.get(node.input[position]) for position in pair):
                    for position in pair:
                        node.input[position] = shifted(node.input[position], f"{max(node.output)} unsigned {position}")
        types |= _types_made_by(node, types)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _types_made_by(node: Any, types: Mapping[str, int]) -> dict[str, int]:
    """The types of a node's outputs, for the nodes that usually give a product its bytes."""
    if node.op_type == "DynamicQuantizeLinear":
        return dict.fromkeys(node.output[::2], _UNSIGNED)
    if node.op_type == "Constant":
        return {node.output[0]: node.attribute[0].t.data_type}
    if node.op_type == "QuantizeLinear" and any(node.input[2:]):
        return {node.output[0]: types.get(node.input[2], 0)}
    if node.op_type in ("Identity", "Reshape", "Transpose"):
        return {node.output[0]: types.get(node.input[0], 0)}
    return {}
