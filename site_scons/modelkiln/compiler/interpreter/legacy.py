"""Nodes from before opset 7, which say in attributes how they broadcast."""

from dataclasses import replace
from typing import Any

from modelkiln.compiler.interpreter.scope import Scope
from modelkiln.onnx.graph import Node

_BINARY = {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}


def modernized(scope: Scope, node: Node, inputs: list[Any]) -> tuple[Node, list[Any]]:
    """The same node under numpy's broadcasting. `consumed_inputs` was a hint about memory."""

    def reshaped(value: Any, shape: tuple[int, ...]) -> Any:
        reshape = replace(node, op="Reshape", attributes={"shape": shape})
        return scope.interpreter.apply(reshape, [value], scope, frozenset([node.op]))[0]

    attributes = {name: value for name, value in node.attributes.items() if name != "consumed_inputs"}
    if node.kind in _BINARY:
        axis = attributes.pop("axis", None)
        if attributes.pop("broadcast", 0) and axis is not None:
            a, b = inputs
            shape = b.shape + (1,) * (len(a.shape) - axis % len(a.shape) - len(b.shape))
            inputs = [a, reshaped(b, shape)]
    elif node.kind == "PRelu" and len(inputs[1].shape) == 1 and len(inputs[0].shape) > 2:
        shape = inputs[1].shape + (1,) * (len(inputs[0].shape) - 2)
        inputs = [inputs[0], reshaped(inputs[1], shape)]
    return replace(node, attributes=attributes), inputs
