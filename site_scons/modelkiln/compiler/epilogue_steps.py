"""Adds steps to a kernel node's epilogue. A function returns None for a step that an epilogue cannot do."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Node, Value
from modelkiln.kernels.epilogue import SUM, Expression
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.arrays import Array

# Each array is one more argument of the kernel.
_MOST_PARTS, _MOST_ARRAYS = 48, 12

_ERF_GELU = "0.5f * {0} * one_plus_error_function({0} * 0.70710678f)"
_TANH_GELU = "{0} * sigmoid(1.59576912f * ({0} + 0.044715f * {0} * {0} * {0}))"
# By operator: its C expression, and the defaults of its attributes. Each expression returns NaN for NaN.
_FORMULAS: dict[str, tuple[str, dict[str, float]]] = {
    "Add": ("{0} + {1}", {}),
    "Div": ("{0} / {1}", {}),
    "Elu": ("{0} < 0 ? ALPHA * exponential_less_one({0}) : {0}", {"alpha": 1.0}),
    "Erf": ("error_function({0})", {}),
    "HardSigmoid": ("at_most(at_least(ALPHA * {0} + BETA, 0), 1)", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("{0} * at_most(at_least({0} * (1.f / 6) + 0.5f, 0), 1)", {}),
    "LeakyRelu": ("{0} < 0 ? ALPHA * {0} : {0}", {"alpha": 0.01}),
    "Mul": ("rounded_product({0}, {1})", {}),
    "PRelu": ("{0} < 0 ? {1} * {0} : {0}", {}),
    "Relu": ("at_least({0}, 0)", {}),
    "Sigmoid": ("sigmoid({0})", {}),
    "Sub": ("{0} - {1}", {}),
    "Swish": ("{0} * sigmoid(ALPHA * {0})", {"alpha": 1.0}),
    "Tanh": ("hyperbolic_tangent({0})", {}),
    "com.microsoft.Gelu": (_ERF_GELU, {}),
    "com.microsoft.QuickGelu": ("{0} * sigmoid(ALPHA * {0})", {"alpha": 1.702}),
}


def formula(node: Node) -> str | None:
    """An elementwise node as the text of an `Expression`, whose arguments are the inputs that the node is given."""
    if node.kind == "Gelu" and node.attributes.keys() <= {"approximate"}:
        return {"none": _ERF_GELU, "tanh": _TANH_GELU}.get(node.attributes.get("approximate", "none"))
    if not all(isinstance(number, float | int) and math.isfinite(number) for number in node.attributes.values()):
        return None
    if node.kind == "Clip":
        return None if node.attributes.keys() - {"min", "max"} else _clip(node)
    text, defaults = _FORMULAS.get(node.kind, (None, {}))
    if text is None or node.attributes.keys() - defaults.keys():
        return None
    for name, number in {**defaults, **node.attributes}.items():
        text = text.replace(name.upper(), _literal(number))
    return text


def _clip(node: Node) -> str:
    text, arguments = "{0}", iter(("{1}", "{2}"))
    for position, (bound, function) in enumerate((("min", "at_least"), ("max", "at_most")), 1):
        if bound in node.attributes:
            text = f"{function}({text}, {_literal(node.attributes[bound])})"
        elif node.input(position):
            text = f"{function}({text}, {next(arguments)})"
    return text


def _literal(number: float) -> str:
    return f"({float(number)!r}f)"


@dataclass(frozen=True, eq=False)
class Affine(Expression):
    """`sum * scale + bias`, with float64 vectors by channel. Another scale and bias can be folded into these."""

    scale: Array | None = None
    bias: Array | None = None


@dataclass(frozen=True, eq=False)
class Dequantized(Expression):
    """`(sum - zero) * scale`. It is so cheap that each reader computes it again from the bytes."""


def affine(scale: Array | None = None, bias: Array | None = None) -> Expression:
    scaled = SUM if scale is None else Affine("{0} * {1}", (SUM, _by_channel(scale)), scale=scale)
    return scaled if bias is None else Affine("{0} + {1}", (scaled, _by_channel(bias)), scale=scale, bias=bias)


def affine_parts(epilogue: Expression | None) -> tuple[Array | None, Array | None] | None:
    """The scale and the bias of an epilogue that does nothing else."""
    return (
        (epilogue.scale, epilogue.bias) if isinstance(epilogue, Affine) else (None, None) if epilogue is SUM else None
    )


def scaled_and_shifted(epilogue: Expression, scale: Array, shift: Array) -> Expression | None:
    if (parts := affine_parts(epilogue)) is None:
        return _within_limits(Expression("{0} * {1} + {2}", (epilogue, _by_channel(scale), _by_channel(shift))))
    own_scale, bias = parts
    return affine(scale if own_scale is None else own_scale * scale, shift if bias is None else bias * scale + shift)


def with_addend(builder: Builder, machine: Machine, kernel: Node, addend: Value) -> Expression | None:
    """The kernel node's epilogue with a value added. Its first constant by channel becomes the bias."""
    assert kernel.epilogue
    parts, bias = affine_parts(kernel.epilogue), _channel_vector(kernel, addend)
    # A written-out GELU has 1 + erf(x). That is cheaper than erf(x) alone, which needs a second formula near zero.
    if kernel.epilogue.text == _FORMULAS["Erf"][0] and bias is not None and (bias == 1).all():
        return Expression("one_plus_error_function({0})", kernel.epilogue.arguments)
    # A second constant is a step of its own, because adding the two constants first would round differently.
    if parts and parts[1] is None and bias is not None:
        return affine(parts[0], bias)
    return with_step(builder, machine, kernel, "{0} + {1}", [kernel.epilogue, addend])


def with_step(
    builder: Builder, machine: Machine, kernel: Node, text: str, operands: Sequence[Expression | Value]
) -> Expression | None:
    """A formula applied to earlier steps of the kernel node's epilogue, and to other values."""
    arguments = [each if isinstance(each, Expression) else _read(builder, machine, kernel, each) for each in operands]
    # A GPU's epilogues run past quantizers, each of which has four more arrays.
    factor = 2 if machine.runs_cuda else 1
    return None if None in arguments else _within_limits(Expression(text, tuple(filter(None, arguments))), factor)


def may_make_scores(machine: Machine, kernel: Node) -> bool:
    """Whether a kernel is a GPU's product of two activations, as attention's scores are.

    Such a kernel's epilogue reads one element at a time, so a mask may be broadcast along any axes.
    """
    return machine.runs_cuda and kernel.implementation == "matmul" and kernel.inputs[1].is_live


def _within_limits(epilogue: Expression, factor: int = 1) -> Expression | None:
    fits = len(epilogue.parts) <= factor * _MOST_PARTS and len(epilogue.arrays) <= factor * _MOST_ARRAYS
    return epilogue if fits else None


def _read(builder: Builder, machine: Machine, kernel: Node, value: Value) -> Expression | None:
    """The expression that reads a value's element for the output element at hand."""
    if (vector := _channel_vector(kernel, value)) is not None:
        if value.size > 1:
            return _by_channel(vector)
        return (
            replace(_by_channel(vector[:1]), text="{array}[0]") if value.is_weight else Expression(_literal(vector[0]))
        )
    source = value.producer
    # The two axes differ once the dequantizer has absorbed a Transpose.
    if source and isinstance(source.epilogue, Dequantized) and source.attributes["axis"] == source.channel_axis:
        steps = _read(builder, machine, kernel, source.inputs[0])
        return steps and source.epilogue.applied_to(steps)
    # A dynamic quantizer's scale times the weights' would cost a GPU a launch.
    if machine.runs_cuda and (product := value.made_by("Mul")) and _are_scales(*product.inputs):
        return with_step(builder, machine, kernel, _FORMULAS["Mul"][0], product.inputs)
    shape, axis = kernel.output.shape, kernel.channel_axis
    if value.rank > len(shape):
        return None
    aligned = (1,) * (len(shape) - value.rank) + value.shape
    sizes = [(aligned[each], shape[each]) for each in (*range(axis), *range(axis + 1, len(shape)), axis)]
    # Avoid the % operator where possible, because it keeps the loop from being vectorized.
    index = {1: "0", shape[axis]: "CHANNEL", kernel.output.size: "PLACE"}.get(value.size, f"(PLACE) % {value.size}")
    if may_make_scores(machine, kernel) and all(own in (1, size) for own, size in sizes):
        index = _broadcast_index(sizes)
    # Otherwise the value may be broadcast only along the leading axes in memory, or on a GPU over each image.
    elif any(own != size for own, size in itertools.dropwhile(lambda pair: pair[0] == 1, sizes)):
        is_by_image = axis > 0 and (aligned[0], aligned[axis], value.size) == (
            shape[0],
            shape[axis],
            shape[0] * shape[axis],
        )
        if not machine.runs_cuda or not is_by_image:
            return None
        index = f"(PLACE) / {kernel.output.size // shape[0]} * {shape[axis]} + (PLACE) % {shape[axis]}"
    array = builder.convert(
        builder.channels_last(builder.reshape(value, aligned), axis), machine.working_type(value.dtype)
    )
    return Expression(f"{{array}}[{index}]", array=array)


def _broadcast_index(sizes: Sequence[tuple[int, int]]) -> str:
    """The C index of a broadcast value's element. `sizes` pair the value's size with the output's, in memory order.

    `PLACE - CHANNEL` is the start of the output's row, so a kernel computes those terms once for each row.
    """
    stride, span = sizes[-1]
    terms = ["(CHANNEL)" if stride > 1 else "0"]
    for own, size in reversed(sizes[:-1]):
        if own > 1:
            terms.insert(0, f"((PLACE) - (CHANNEL)) / {span} % {size} * {stride}")
        stride, span = stride * own, span * size
    return " + ".join(terms)


def _are_scales(first: Value, second: Value) -> bool:
    return first.is_live and first.size == 1 and first.dtype == "float32" and second.is_host_constant


def _channel_vector(kernel: Node, value: Value) -> Array | None:
    """One number for each channel, if the value is a finite constant that varies along no other axis."""
    shape = kernel.output.shape
    if value.is_live or value.rank > len(shape):
        return None
    aligned, channels = (1,) * (len(shape) - value.rank) + value.shape, shape[kernel.channel_axis]
    if value.size != aligned[kernel.channel_axis] or value.size not in (1, channels):
        return None
    vector = constant_floats(value)
    return np.broadcast_to(vector.ravel(), channels) if vector is not None and np.isfinite(vector).all() else None


def constant_floats(value: Value) -> Array | None:
    """The float64 elements of a stored vector, or of one that is dequantized from stored integers."""
    if value.is_host_constant:
        return value.array.astype(np.float64)
    node = value.made_by("DequantizeLinear")
    if not node or value.rank > 1 or node.attributes.get("block_size") or "int" not in node.inputs[0].dtype:
        return None
    if not all(each.is_host_constant for each in node.inputs if each):
        return None
    steps, scale, zero = (each.array.astype(np.float64) if each else 0 for each in map(node.input, range(3)))
    return np.reshape((steps - zero) * scale, value.shape)


def _by_channel(vector: Array) -> Expression:
    return Expression("{array}[CHANNEL]", array=Value.of_array(vector.astype(np.float32)))
