"""Writes onnxruntime's quantized operators, and dynamic quantization, in the few forms that later passes know.

Most become DequantizeLinear, the float operator and QuantizeLinear. The products are left to `choose_integer_kernels`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.cpu import elementwise
from modelkiln.kernels.kernel import Shape
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.graph import ELEMENT_NUMBERS

_MICROSOFT = "com.microsoft."
# By operator, its number of quantized operands. Each is followed by its scale and its zero point.
_OPERANDS = {"Add": 2, "Mul": 2, "AveragePool": 1, "GlobalAveragePool": 1, "LeakyRelu": 1, "Sigmoid": 1, "Softmax": 1}


def expand_quantized_operators(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if not any(value and value.is_live for value in node.outputs) or not all(value.size for value in node.reads):
            return None
        op, builder = node.kind.removeprefix(_MICROSOFT), Builder(node)
        if op in ("QuantizeLinear", "DequantizeLinear") and op != node.kind:
            return [replace(node, kind=op, opset=21)]
        if op == "DynamicQuantizeLinear" and node.inputs[0].dtype == "float32":
            for result, output in zip(quantize_dynamically(builder, node.inputs[0]), node.outputs, strict=False):
                builder.write(result, output)
            return builder.nodes
        if op == "MatMulIntegerToFloat" and node.output.dtype == "float32":
            operands = map(node.input, (0, 2, 4, 1, 3, 5, 6))
            return builder.replacement(scaled_product(builder, node.output.shape, *operands))
        if op == "DynamicQuantizeMatMul":
            rounded = quantize_dynamically(builder, node.inputs[0])
            for value, part in zip(rounded, ("steps", "scale", "zero"), strict=True):
                value.name = f"{node.output.name} {part}"  # the check finds them by these names
            return builder.replacement(
                scaled_product(builder, node.output.shape, *rounded, *map(node.input, range(1, 5)))
            )
        if op == "QLinearMatMul" and node.inputs[3].is_live and all(node.inputs[i].size == 1 for i in (1, 4)):
            return _in_floats(builder, "MatMul", 2) if "int" in node.output.dtype else None
        if op.removeprefix("QLinear") in (*_OPERANDS, "Concat") and op != node.kind and op.startswith("QLinear"):
            is_plain = not node.attributes.get("channels_last") and node.attributes.get("opset", 13) >= 13
            op = op.removeprefix("QLinear")
            return _in_floats(builder, op, _OPERANDS.get(op, 0)) if is_plain else None
        return None

    return graph.rewritten(rewrite) if machine.language else graph


def quantize_dynamically(builder: Builder, x: Value) -> list[Value]:
    """DynamicQuantizeLinear's bytes, scale and zero point."""
    extremes = builder.add("Extremes", [x], elementwise.extremes_shape(x.size))
    builder.nodes[-1].implementation = "extremes"

    def parameter(dtype: str) -> Value:
        found = builder.add("ByteParameter", [extremes], (1,), dtype, is_scale=dtype == "float32")
        builder.nodes[-1].implementation = "byte_parameter"
        return builder.reshape(found, ())

    scale, zero = parameter("float32"), parameter("uint8")
    return [builder.add("QuantizeLinear", [x, scale, zero], x.shape, "uint8"), scale, zero]


def scaled_product(builder: Builder, shape: Shape, *operands: Any) -> Value:
    """The float product of two quantized matrices, each with its scale and zero point, and then a bias or None."""
    a, a_scale, a_zero, b, b_scale, b_zero, bias = operands
    factor = builder.add("Mul", [a_scale, b_scale], np.broadcast_shapes(a_scale.shape, b_scale.shape))
    sums = builder.add("MatMulInteger", [a, b, a_zero, b_zero], shape, "int32")
    real = builder.add("Cast", [sums], shape, "float32", to=ELEMENT_NUMBERS["float32"])
    scaled = builder.add("Mul", [real, factor], shape)
    return builder.add("Add", [scaled, bias], shape) if bias else scaled


def _in_floats(builder: Builder, op: str, count: int) -> list[Node] | None:
    """A Concat, whose `count` is 0, has the result's scale and zero point first. The others have those last."""
    node = builder.original
    starts = range(0, 3 * count, 3) if count else range(2, len(node.inputs), 3)
    if any(node.inputs[at].dtype != "float32" for at in (3 * count, *(start + 1 for start in starts))):
        return None
    reals = [
        builder.add("DequantizeLinear", [*map(node.input, range(at, at + 3))], node.inputs[at].shape, "float32")
        for at in starts
    ]
    attributes = {name: value for name, value in node.attributes.items() if name not in ("channels_last", "opset")}
    real = builder.add(op, reals, node.output.shape, **attributes)
    zero = node.input(3 * count + 1) or Value.of_array(np.zeros((), node.output.dtype))
    return builder.replacement(
        builder.add("QuantizeLinear", [real, node.inputs[3 * count], zero], real.shape, zero.dtype)
    )
