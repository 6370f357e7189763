"""Opset 6's broadcast along an axis, which onnxruntime lacks and the reference evaluator ignores."""

from typing import Any


def unsqueeze_operands(proto: Any) -> None:
    """Give each such node's second operand trailing axes, after which numpy's broadcast means the same."""
    from onnx import helper, shape_inference

    graph = shape_inference.infer_shapes(proto).graph
    ports = (*graph.input, *graph.value_info, *graph.output)
    ranks = {
        port.name: len(port.type.tensor_type.shape.dim) for port in ports if port.type.tensor_type.HasField("shape")
    }
    ranks |= {weight.name: len(weight.dims) for weight in graph.initializer}
    for index, node in reversed(list(enumerate(proto.graph.node))):
        given = {attribute.name: attribute for attribute in node.attribute}
        if {"axis", "broadcast"} <= given.keys():
            first, second = (ranks[name] for name in node.input)
            if axes := list(range(second, first - given["axis"].i % first)):
                operand, node.input[1] = node.input[1], f"{node.output[0]}#operand"
                proto.graph.node.insert(index, helper.make_node("Unsqueeze", [operand], [node.input[1]], axes=axes))
            node.attribute.remove(given["axis"])
