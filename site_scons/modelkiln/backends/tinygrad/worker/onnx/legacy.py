"""Nodes from before opset 7, which say in attributes how they broadcast."""

from dataclasses import replace
from typing import Any

from modelkiln.backends.tinygrad.worker.onnx.structure import derived
from modelkiln.onnx.graph import Node

_BINARY = {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}


def modernized(node: Node, inputs: list[Any]) -> tuple[Node, list[Any]]:
    """The same node under numpy's broadcasting. `consumed_inputs` was a hint about memory."""
    attributes = {name: value for name, value in node.attributes.items() if name != "consumed_inputs"}
    if node.kind in _BINARY:
        axis = attributes.pop("axis", None)
        if attributes.pop("broadcast", 0) and axis is not None:
            a, b = inputs
            shape = b.shape + (1,) * (len(a.shape) - axis % len(a.shape) - len(b.shape))
            inputs = [a, derived(b.tensor.reshape(shape), [b], lambda array: array.reshape(shape))]
    elif node.kind == "PRelu" and len(inputs[1].shape) == 1 and len(inputs[0].shape) > 2:
        shape = inputs[1].shape + (1,) * (len(inputs[0].shape) - 2)
        inputs = [inputs[0], derived(inputs[1].tensor.reshape(shape), inputs[1:], lambda array: array.reshape(shape))]
    return replace(node, attributes=attributes), inputs
