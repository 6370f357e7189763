"""Chooses an integer kernel for each convolution and matrix product of bytes with stored 8-bit weights.

Those are the quantized operators, and the float ones whose operands are both dequantized. A chosen node's inputs are
the bytes, the weights, and what the kernel needs to undo the zero points. Scales and biases move into its epilogue.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelkiln.compiler import epilogue_steps, quantization
from modelkiln.compiler.builder import Builder
from modelkiln.compiler.declining import choose_kernels, require, require_attributes
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.quantization import encoding, steps_behind, stored_steps
from modelkiln.compiler.shapes import PLACEMENT, window_over
from modelkiln.compiler.staged_weights import folded_filters, in_stages, is_folded, is_pipelined
from modelkiln.compiler.views import view_of
from modelkiln.compiler.weights import WeightLimits
from modelkiln.kernels.cpu import dots, gathered, integer_winograd, saturation
from modelkiln.kernels.cpu.channelwise import MOST_EXACT_TAPS
from modelkiln.kernels.epilogue import SUM, Expression
from modelkiln.kernels.kernel import BYTES, Shape
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import Packing, winograd_filters
from modelkiln.kernels.window import Window
from modelkiln.onnx.arrays import Array

# After one of these, most values lie near the bottom of their range.
_RECTIFIERS = ("Erf", "Gelu", "Relu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu", "com.microsoft.Gelu")
# A zero point this close to the type's minimum suggests a ReLU's output, unless so few channels suggest an image.
_NEAR_THE_LEAST, _IMAGE_CHANNELS = 32, 4
# In a smaller product, guarding against saturation costs more than it saves.
_FEWEST_TERMS = 48


@dataclass(frozen=True)
class Weights:
    """Stored bytes. `order` permutes their axes into (output channels, input channels, window...)."""

    steps: Value
    order: Shape
    zero: Value | None

    @property
    def shape(self) -> Shape:
        return tuple(self.steps.shape[axis] for axis in self.order)

    def by_channel(self, value: Value | None, what: str) -> Array:
        """A parameter as one float64 for each output channel."""
        if not value:
            return np.zeros(self.shape[0])
        require(value.is_host_constant, f"its {what} is computed in the graph")
        require(value.size == 1 or value.shape == self.shape[:1], f"its {what} does not go by output channel")
        return np.broadcast_to(value.array.astype(np.float64).ravel(), self.shape[:1])

    def zeros(self) -> Array:
        """The zero points that go with `signed`."""
        zeros = self.by_channel(self.zero, "weights' zero point") - 128 * (self.steps.dtype == "uint8")
        return zeros.astype(np.int32)

    def signed(self) -> Array:
        array = self.steps.array.transpose(self.order)
        return array if array.dtype == np.int8 else (array ^ 128).view(np.int8)

    def centred(self) -> Array:
        return np.asarray(self.signed() - self.zeros().reshape(-1, *[1] * (len(self.order) - 1)), np.float32)

    def centred_sums(self) -> Array:
        sums = self.signed().sum(tuple(range(1, len(self.order))), np.int32)
        return np.asarray(sums - self.zeros() * math.prod(self.shape[1:]), np.int32)


def choose_integer_kernels(graph: Graph, machine: Machine) -> Graph:
    if not machine.language:
        return graph
    chooser = _Chooser(graph, machine)
    choosers = dict.fromkeys(("Conv", "Gemm", "MatMul"), chooser.dequantized)
    choosers |= dict.fromkeys(("ConvInteger", "MatMulInteger"), chooser.integer)
    choosers |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "com.microsoft.QGemm"), chooser.linear)
    return choose_kernels(graph, machine, choosers, takes_bytes=choosers.keys())


class _Chooser:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._machine, self._limits = machine, WeightLimits(graph)
        # The steps of an unrolled loop share their weights.
        self._stored, self._packed = functools.cache(stored_steps), functools.cache(_packed)
        self._packed_for_gpu = functools.cache(_packed_for_gpu)

    def integer(self, node: Node) -> list[Node]:
        x, w, x_zero, w_zero = map(node.input, range(4))
        return self._product(node, x, x_zero, self._weights(node, w, w_zero), SUM)

    def linear(self, node: Node) -> list[Node]:
        x, x_scale, x_zero, w, w_scale, w_zero = node.inputs[:6]
        bias, scale, zero = map(node.input, (6, 7, 8) if node.kind.endswith("QGemm") else (8, 6, 7))
        weights = self._weights(node, w, w_zero)
        require(x_scale.is_host_constant and x_scale.size == 1, "its input has no single, stored scale")
        factor = weights.by_channel(w_scale, "weights' scale") * x_scale.array.item() * node.attributes.get("alpha", 1)
        epilogue = epilogue_steps.affine(factor, weights.by_channel(bias, "bias") * factor if bias else None)
        if scale:
            wanted = encoding(scale, zero, node.output.dtype)
            require(wanted, "its result has no single float32 scale")
            assert wanted
            epilogue = quantization.quantized(epilogue, wanted)
        return self._product(node, x, x_zero, weights, epilogue)

    def dequantized(self, node: Node) -> list[Node] | None:
        """If this declines, the node may still get a float kernel."""
        given, real, c = steps_behind(node.inputs[0]), node.inputs[1], node.input(2)
        transpose = real.made_by("Transpose") if real.rank == 2 else None
        is_transposed = bool(transpose and list(transpose.attributes.get("perm", (1, 0))) == [1, 0])
        source = (transpose.inputs[0] if transpose and is_transposed else real).made_by("DequantizeLinear")
        if not given or not source or real.is_live:
            return None
        (x, (x_scale, x_zero)), (w, w_scale, w_zero) = given, map(source.input, range(3))
        weights = self._weights(node, w, w_zero, is_transposed)
        is_by_channel = source.attributes.get("axis", 1) % w.rank == weights.order[0]
        require(w_scale.size == 1 or is_by_channel, "its weights' scale does not go by output channel")
        factor = weights.by_channel(w_scale, "weights' scale") * x_scale.array.item() * node.attributes.get("alpha", 1)
        bias = epilogue_steps.constant_floats(c) if c and c.shape[-1:] == (c.size,) == weights.shape[:1] else None
        require(not c or bias is not None, "its bias is not a stored vector")
        bias = None if bias is None else bias.ravel() * node.attributes.get("beta", 1)
        return self._product(node, x, x_zero, weights, epilogue_steps.affine(factor, bias))

    def _weights(self, node: Node, w: Value, zero: Value | None, is_transposed: bool = False) -> Weights:
        require(steps := self._stored(w), "its weights are not stored 8-bit integers")
        assert steps
        if "Conv" in node.kind:
            return Weights(steps, tuple(range(w.rank)), zero)
        require(w.rank == 2, "its weights are not a matrix")
        return Weights(steps, (0, 1) if bool(node.attributes.get("transB")) != is_transposed else (1, 0), zero)

    def _product(self, node: Node, x: Value, zero: Value | None, weights: Weights, epilogue: Expression) -> list[Node]:
        (channels, depth, *taps), builder = weights.shape, Builder(node)
        require(x.dtype in BYTES and (not zero or zero.size == 1), "its input is not bytes with one zero point")
        require(depth * math.prod(taps) <= gathered.DEEPEST, f"its sums have more than {gathered.DEEPEST} terms")
        self._limits.require_small_enough(weights.steps)
        zero, groups = zero or Value.of_array(np.zeros(1, x.dtype)), node.attributes.get("group", 1)
        if taps:
            window, axis = _window(node, x, weights), 1
        else:
            require_attributes(node, ("alpha", "beta", "transA", "transB"))
            x = builder.transpose(x, (1, 0)) if node.attributes.get("transA") else x
            require(x.rank and x.shape[-1] == depth, "its operands' inner dimensions differ")
            window, axis = None, node.output.rank - 1
        settings: dict[str, Any] = {"channels": channels, "window": window}
        chosen = replace(node, outputs=node.outputs[:1], epilogue=epilogue, channel_axis=axis)
        if window and groups > 1 and depth == 1 and math.prod(taps) <= MOST_EXACT_TAPS:
            settings |= {"groups": groups, "packing": Packing((*range(2, len(taps) + 2), 1, 0))}
            inputs = [x, Value.constant(weights.shape, self._machine.working_type("float16"), weights.centred), zero]
            return [replace(chosen, inputs=inputs, attributes=settings, implementation="depthwise")]
        if self._machine.runs_cuda:
            return [*builder.nodes, self._on_gpu(chosen, x, zero, weights, window, groups)]
        width = gathered.panel_width(self._machine, channels // groups, node.output.size // channels)
        form = (window or Window()).taps_and_steps, groups, channels
        width = self._limits.once(weights.steps, ("width", form), width)
        output = (node.output.shape[0], *node.output.shape[2:], channels)
        is_winograd = groups == 1 and len(taps) == 2 and channels % width == 0 and self._limits.may_grow(weights.steps)
        is_winograd = is_winograd and integer_winograd.is_faster(self._machine, window or Window(), depth, output)
        is_winograd = self._limits.once(weights.steps, ("winograd", form), is_winograd)
        is_rectified = depth > _IMAGE_CHANNELS and _is_rectified(x, zero)
        dot, panels, corrections = self._packed(self._machine, weights, groups, width, is_winograd, is_rectified)
        settings |= {"dot": dot, "corrections": tuple(corrections)}
        inputs = [x, panels, zero, *corrections.values()]
        return [*builder.nodes, replace(chosen, inputs=inputs, attributes=settings, implementation="integer_product")]

    def _on_gpu(self, node: Node, x: Value, zero: Value, weights: Weights, window: Window | None, groups: int) -> Node:
        channels, depth = weights.shape[:2]
        require(groups == 1 or channels // groups % 8 == 0, "each group's output channels are not a multiple of 8")
        images = (x.shape[0], *(1, *x.shape[2:])[-2:], x.shape[1]) if window else (x.size // depth, 1, 1, depth)
        # The pipeline pads with copies of a stored zero point.
        is_staged = groups == 1 and (zero.is_host_constant or not window or not window.is_padded)
        pays = is_pipelined(self._machine, images, channels, window or Window(), 1)
        is_staged &= self._limits.once(
            weights.steps, ("pipelined", (window or Window()).taps_and_steps, channels, groups), pays
        )
        packed, repeats = self._packed_for_gpu(self._machine, weights, window or Window(), is_staged)
        corrections = [zero, Value.constant((channels,), "int32", weights.centred_sums)]
        if zero.is_host_constant:
            corrections = [Value.of_array(zero.array.repeat(16)), corrections[1]] if zero.array.any() else []
        settings = {"channels": channels, "repeats": repeats} | ({"window": window, "groups": groups} if window else {})
        implementation = "pipelined_" * is_staged + ("convolution" if window else "matmul")
        return replace(node, inputs=[x, packed, *corrections], attributes=settings, implementation=implementation)


def _packed_for_gpu(machine: Machine, weights: Weights, window: Window, is_staged: bool) -> tuple[Value, int]:
    """The weights less their zero points, as the sum of one or more int8 filters that follow each other in depth."""
    given = (*weights.shape[:2], *window.kernel)
    centred = Value.constant(given, "int16", lambda: weights.centred().astype(np.int16).reshape(given))
    centred = folded_filters(centred, window) if is_staged and is_folded(given[1]) else centred
    extremes = weights.centred() if weights.zeros().any() else np.zeros(1)
    repeats = max(math.ceil(extremes.max() / 127), math.ceil(extremes.min() / -128), 1)
    shape = (*centred.shape[:2], repeats * centred.shape[2], centred.shape[3])
    packing = in_stages(machine, (2, 3, 1, 0), 1) if is_staged else Packing((0, 2, 3, 1))

    def load() -> Array:
        whole = centred.array
        shares = np.concatenate([(whole + turn) // repeats for turn in range(repeats)], axis=2)
        return np.asarray(packing.pack(shares.astype(np.int8)))

    packed_shape = packing.packed_shape(shape) if is_staged else (shape[0], math.prod(shape[1:]))
    packed = Value.constant(packed_shape, "int8", lambda: load().reshape(packed_shape))
    return replace(packed, name=weights.steps.name), repeats


def _is_rectified(steps: Value, zero: Value) -> bool:
    """Whether few of the bytes are likely to be near the top of their range. This decides only the speed."""
    if zero.is_host_constant:
        return bool(zero.array.item() <= np.iinfo(steps.dtype).min + _NEAR_THE_LEAST)
    nodes = [node] if (node := view_of(steps).base.made_by("QuantizeLinear")) else []
    for _ in range(4):  # the length of a GELU that is written out
        nodes = [value.producer for node in nodes for value in node.inputs if value and value.producer]
        if any(node.kind in _RECTIFIERS for node in nodes):
            return True
        nodes = [node for node in nodes if node.kind in ("Add", "Mul")]
    return False


def _window(node: Node, x: Value, weights: Weights) -> Window:
    require_attributes(node, (*PLACEMENT, "group", "kernel_shape"))
    require(x.rank in (3, 4), "our integer kernel takes at most two spatial axes")
    groups, (channels, depth, *taps) = node.attributes.get("group", 1), weights.shape
    fits = len(taps) == x.rank - 2 and depth * groups == x.shape[1] and channels % groups == 0
    require(fits, "its weights do not fit its input")
    placement = {name: node.attributes[name] for name in PLACEMENT if name in node.attributes}
    window = window_over(x.shape[2:], taps, **placement)
    require(min(map(min, window.pads)) >= 0, "its padding is negative")
    return window.in_two_dimensions()


def _packed(
    machine: Machine, weights: Weights, groups: int, width: int, is_winograd: bool, are_inputs_small: bool
) -> tuple[dots.Dot, Value, dict[str, Value]]:
    """The instruction that suits the weights, their panels, and the kernel's corrections by name."""
    (channels, depth, *taps), dot = weights.shape, dots.of_bytes(machine, width)
    shape, corrections = (groups, channels // groups, depth, *((4, 4) if is_winograd else taps)), dict[str, Value]()

    def packing(dot: dots.Dot) -> Packing:
        return Packing((0, *range(3, len(shape)), 2, 1), width, batch_axes=1, run=dot.run)

    def panels(dot: dots.Dot) -> Array:
        if not is_winograd:
            return np.asarray(packing(dot).pack(weights.signed().reshape(shape)))
        filters = 4 * winograd_filters(weights.centred().transpose(2, 3, 0, 1)).transpose(2, 3, 0, 1)
        return np.asarray(packing(dot).pack(filters.astype(np.int16).reshape(shape)))

    is_large = min(depth * math.prod(taps), 3 * channels // groups) >= _FEWEST_TERMS
    if is_large and not is_winograd and (faster := dots.of_saturating_bytes(machine, width)):
        large = saturation.large_weights(panels(faster))
        if are_inputs_small or large.mean() <= saturation.MOST_LARGE_WEIGHTS:
            dot, corrections["large_weights"] = faster, Value.of_array(large)
    if dot.operand != "int16":
        corrections["column_sums"] = Value.constant((channels,), "int32", weights.centred_sums)
    if not is_winograd and weights.zeros().any():
        corrections["weight_zeros"] = Value.of_array(weights.zeros())
    stored = Value.constant(packing(dot).packed_shape(shape), "int16" if is_winograd else "int8", lambda: panels(dot))
    return dot, replace(stored, name=weights.steps.name), corrections
