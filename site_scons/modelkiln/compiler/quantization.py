"""Reads how a value is quantized, and writes that arithmetic as steps of an epilogue."""

from typing import NamedTuple

import numpy as np

from modelkiln.compiler import epilogue_steps
from modelkiln.compiler.ir import Node, Value
from modelkiln.kernels.epilogue import SUM, Expression
from modelkiln.kernels.kernel import BYTES
from modelkiln.onnx.arrays import Array

_QUANTIZED = {"int8": "quantized({0}, {1}, -128, 127)", "uint8": "quantized({0}, {1}, 0, 255)"}


class Encoding(NamedTuple):
    """One float32 scale and one zero point for a whole tensor of bytes."""

    scale: Value
    zero: Value

    @property
    def is_constant(self) -> bool:
        return self.scale.is_host_constant and self.zero.is_host_constant

    @property
    def step(self) -> float:
        return float(self.scale.array.item())

    def equals(self, other: "Encoding") -> bool:
        numbers = [(each.step, each.zero.dtype, each.zero.array.item()) for each in (self, other) if each.is_constant]
        return len(numbers) == 2 and numbers[0] == numbers[1]


def encoding(scale: Value, zero: Value | None, dtype: str) -> Encoding | None:
    """None unless our kernels take these parameters. A constant scale must be a positive number of ordinary size."""
    zero = zero or Value.of_array(np.zeros(1, dtype if dtype in BYTES else "int32"))
    if dtype not in BYTES or (scale.dtype, zero.dtype, scale.size, zero.size) != ("float32", dtype, 1, 1):
        return None
    return Encoding(scale, zero) if not scale.is_host_constant or 1e-30 < scale.array.item() < 1e30 else None


def encoding_of(node: Node | None) -> Encoding | None:
    """That of a QuantizeLinear or a DequantizeLinear between float32 and bytes."""
    if not node or node.kind not in ("QuantizeLinear", "DequantizeLinear") or node.implementation:
        return None
    real, steps = (node.inputs[0], node.output)[:: 1 if node.kind == "QuantizeLinear" else -1]
    is_plain = real.dtype == "float32" and real.size and node.attributes.get("precision", 0) in (0, 1)
    return encoding(node.inputs[1], node.input(2), steps.dtype) if is_plain else None


def steps_behind(real: Value) -> tuple[Value, Encoding] | None:
    """The live bytes that a value is dequantized from, if their encoding is a constant."""
    found = encoding_of(node := real.made_by("DequantizeLinear"))
    return (node.inputs[0], found) if node and found and found.is_constant and real.is_live else None


def number(value: Value) -> Expression:
    """A value of one element, which the kernel reads as data."""
    return Expression("{array}[0]", array=value)


def dequantized(given: Encoding) -> Expression:
    return epilogue_steps.Dequantized("rounded_product({0} - {1}, {2})", (SUM, number(given.zero), number(given.scale)))


def quantized(real: Expression, wanted: Encoding) -> Expression:
    """The last step of an epilogue that stores bytes. A constant scale is folded into the sum's scale and bias."""
    scale, bias = epilogue_steps.affine_parts(real) or (None, None)
    if scale is not None and wanted.is_constant:
        steps = epilogue_steps.affine(scale / wanted.step, None if bias is None else bias / wanted.step)
    else:
        # After other arithmetic, which has rounded already, a GPU need not divide exactly.
        text = "in_steps({0}, {1})" if wanted.is_constant and real is not SUM else "{0} / {1}"
        steps = Expression(text, (real, number(wanted.scale)))
    return Expression(_QUANTIZED[wanted.zero.dtype], (steps, number(wanted.zero)))


def quantized_type(step: Expression) -> str:
    """The type of the bytes that a step rounds to, or "" for any other step."""
    return next((dtype for dtype, text in _QUANTIZED.items() if text == step.text), "")


def stored_floats(value: Value) -> Value:
    """A weight that is dequantized from stored integers, as a stored constant. Any other value stays as it is."""
    node = value.made_by("DequantizeLinear")
    if not node or node.attributes.get("block_size") or value.dtype != "float32" or not value.rank:
        return value
    steps, scale, zero = stored_steps(node.inputs[0]) or node.inputs[0], node.inputs[1], node.input(2)
    if not all(each.is_host_constant for each in (steps, scale, zero) if each) or "int" not in steps.dtype:
        return value

    def load() -> Array:
        centred = steps.array.astype(np.int64) - (_along_axis(node, zero).astype(np.int64) if zero else 0)
        return np.asarray(centred.astype(np.float32) * _along_axis(node, scale), np.float32)

    return Value.constant(value.shape, value.dtype, load)


def _along_axis(node: Node, parameter: Value) -> Array:
    rank = node.output.rank
    return parameter.array.reshape([-1 if axis == node.attributes.get("axis", 1) % rank else 1 for axis in range(rank)])


def stored_steps(value: Value) -> Value | None:
    """A weight's bytes as a stored constant. Training with quantization leaves them to be computed from floats."""
    if value.is_host_constant:
        return value if value.dtype in BYTES else None
    node = value.made_by("QuantizeLinear")
    if not node or value.dtype not in BYTES or node.attributes.get("block_size") or node.attributes.get("precision"):
        return None
    real, scale, zero = map(node.input, range(3))
    if not all(each.is_host_constant for each in node.inputs if each) or {real.dtype, scale.dtype} != {"float32"}:
        return None

    def load() -> Array:
        with np.errstate(all="ignore"):
            steps = np.rint(real.array / _along_axis(node, scale)) + (_along_axis(node, zero) if zero else 0)
        limits = np.iinfo(value.dtype)
        return np.asarray(np.fmin(np.fmax(steps, limits.min), limits.max), value.dtype)

    return Value.constant(value.shape, value.dtype, load)
