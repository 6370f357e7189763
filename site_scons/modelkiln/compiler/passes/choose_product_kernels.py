"""Chooses a kernel, and a packing of the weights, for each convolution and matrix product.

A chosen node keeps two inputs, the activations and the weights. Its bias moves into its epilogue.
"""

import functools
import math
from dataclasses import replace

from modelkiln.compiler import epilogue_steps
from modelkiln.compiler.builder import Builder
from modelkiln.compiler.declining import choose_kernels, require, require_attributes
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.shapes import PLACEMENT, window_over
from modelkiln.compiler.staged_weights import folded_filters, in_stages, is_folded, is_pipelined
from modelkiln.compiler.weights import WeightLimits
from modelkiln.kernels import packing
from modelkiln.kernels.cpu import gathered, winograd
from modelkiln.kernels.epilogue import SUM
from modelkiln.kernels.kernel import Shape
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import PANEL, Packing
from modelkiln.kernels.window import Window

# A 3-D convolution copies its input, up to this many elements.
_LARGEST_STACK = 1 << 27
# The depthwise kernel keeps one running sum, which would lose accuracy over more taps than this.
_MOST_DEPTHWISE_TAPS = 8192
_TOO_MUCH_PADDING = "padding its output channels to a multiple of 16 would make its weights too much larger"


def choose_product_kernels(graph: Graph, machine: Machine) -> Graph:
    chooser = _Chooser(graph, machine)
    return choose_kernels(graph, machine, {"Conv": chooser.conv, "Gemm": chooser.gemm, "MatMul": chooser.matmul})


class _Chooser:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._machine, self._limits = machine, WeightLimits(graph)
        self._uses_float16 = graph.uses_float16
        # The steps of an unrolled loop share their filters.
        self._flat_filters, self._folded_filters = functools.cache(_flat_filters), functools.cache(folded_filters)

    def conv(self, node: Node) -> list[Node]:
        x, w, bias = map(node.input, range(3))
        groups, builder = node.attributes.get("group", 1), Builder(node)
        require_attributes(node, (*PLACEMENT, "group", "kernel_shape"))
        require(x.rank in (3, 4, 5), "it has more than three spatial axes")
        require(w.rank == x.rank and w.shape[1] * groups == x.shape[1], "its weights do not fit its input")
        addend = epilogue_steps.constant_floats(bias) if bias and bias.shape == w.shape[:1] else None
        require(not bias or addend is not None, "its bias is computed in the graph")
        self._require_operands(node)
        placement = {name: node.attributes[name] for name in PLACEMENT if name in node.attributes}
        window = window_over(x.shape[2:], w.shape[2:], **placement)
        require(min(map(min, window.pads)) >= 0, "its padding is negative")
        if x.rank == 5:
            require(w.is_host_constant, "it has three spatial axes, and its weights are computed in the graph")
            x, w = _stacked_slices(builder, x, window, groups), self._flat_filters(w)
        window = window.in_two_dimensions()
        images = (x.shape[0], *(1, *x.shape[2:])[-2:], x.shape[1])
        layout: Packing
        if groups == 1 and self._is_pipelined(images, w, w.shape[0], window):
            w = self._folded_filters(w, window) if is_folded(images[-1]) else w
            implementation, layout = "pipelined_convolution", in_stages(self._machine, (*range(2, w.rank), 1, 0), 2)
        else:
            implementation, layout = self._convolution(images, w, window, groups)
        settings = {"channels": w.shape[0], "groups": groups, "window": window, "packing": layout}
        epilogue = epilogue_steps.affine(bias=addend)
        chosen = replace(node, inputs=[x, w], attributes=settings, implementation=implementation)
        return [*builder.nodes, replace(chosen, epilogue=epilogue, channel_axis=1)]

    def _is_pipelined(self, images: Shape, weights: Value, channels: int, window: Window) -> bool:
        is_half = weights.dtype == "float16" or self._uses_float16
        pays = is_half and weights.is_host_constant and is_pipelined(self._machine, images, channels, window, 2)
        return self._limits.once(
            weights, ("pipelined", window.taps_and_steps, channels, is_half and weights.is_host_constant), pays
        )

    def _convolution(self, images: Shape, w: Value, window: Window, groups: int) -> tuple[str, Packing]:
        machine, channels, depth, order = self._machine, w.shape[0], images[-1], (*range(2, w.rank), 1, 0)
        if groups == 1:
            panels = packing.for_product(machine, w.shape, order)
            is_faster = machine.runs_c and winograd.is_faster(window, depth, window.output_shape(images, channels))
            if self._limits.once(w, ("winograd", window.taps_and_steps), is_faster) and self._limits.allows_winograd(w):
                return "winograd", replace(panels, is_winograd=True)
            if self._has_room_for_panels(w, channels):
                if halves := self._in_float16(w, order):
                    return "float16_product", halves
                return "convolution", panels
        if groups == depth and w.size <= channels * _MOST_DEPTHWISE_TAPS:
            return "depthwise", Packing(order)
        # A narrower panel that divides each group's channels needs no padding.
        width, narrowest = math.gcd(channels // groups, PANEL), 8 if machine.runs_cuda else 4
        reason = f"each group's output channels are not a multiple of {narrowest}" if groups > 1 else _TOO_MUCH_PADDING
        require(width >= narrowest, reason)
        return "convolution", packing.for_product(machine, w.shape, order, panel_width=width)

    def matmul(self, node: Node) -> list[Node]:
        a, b = node.inputs
        require(min(a.rank, b.rank) >= 2, "one of its operands is a vector")
        require(b.shape[:-2] in ((), a.shape[:-2]), "its operands are broadcast along a batch axis")
        return [self._product(node, a, tuple(range(b.rank)))]

    def gemm(self, node: Node) -> list[Node]:
        attributes, builder = node.attributes, Builder(node)
        require_attributes(node, ("alpha", "beta", "transA", "transB"))
        require(attributes.get("alpha", 1) == attributes.get("beta", 1) == 1, "its alpha or beta is not 1")
        a, b, c = map(node.input, range(3))
        require(a.rank == b.rank == 2, "one of its operands is not a matrix")
        a = builder.transpose(a, (1, 0)) if attributes.get("transA") else a
        chosen = self._product(node, a, (1, 0) if attributes.get("transB") else (0, 1))
        if c:
            chosen.epilogue = epilogue_steps.with_addend(builder, self._machine, chosen, c)
            require(chosen.epilogue, "its third input is broadcast along the columns")
        return [*builder.nodes, chosen]

    def _product(self, node: Node, a: Value, order: Shape) -> Node:
        b, channels = node.inputs[1], node.output.shape[-1]
        self._require_operands(node)
        require(a.shape[-1] == b.shape[order[-2]], "its operands' inner dimensions differ")
        require(self._has_room_for_panels(b, channels), _TOO_MUCH_PADDING)
        settings = {"channels": channels, "packing": packing.for_product(self._machine, b.shape, order, b.rank - 2)}
        chosen = replace(node, inputs=[a, b], attributes=settings, implementation="matmul")
        if b.rank == 2 and self._is_pipelined((a.size // a.shape[-1], 1, 1, a.shape[-1]), b, channels, Window()):
            settings["packing"] = in_stages(self._machine, order, 2)
            chosen = replace(chosen, implementation="pipelined_matmul")
        if b.rank == 2 and (halves := self._in_float16(b, order)):
            chosen = replace(chosen, attributes=settings | {"packing": halves}, implementation="float16_product")
        return replace(chosen, epilogue=SUM, channel_axis=node.output.rank - 1)

    def _in_float16(self, weights: Value, order: Shape) -> Packing | None:
        """The packing for a product in float16 arithmetic, if the machine has that and the user allows it."""
        channels = weights.shape[order[-1]]
        is_allowed = self._machine.multiplies_float16 and self._uses_float16
        if not is_allowed or not weights.is_host_constant or weights.size > channels * gathered.DEEPEST:
            return None
        return Packing(order, 2 * PANEL if -channels % (2 * PANEL) < PANEL else PANEL, run=1)

    def _require_operands(self, node: Node) -> None:
        require(len({value.dtype for value in node.inputs if value}) == 1, "its operands differ in type")
        self._limits.require_rearrangeable(node.inputs[1])

    def _has_room_for_panels(self, weights: Value, channels: int) -> bool:
        return self._machine.runs_cuda or self._limits.reserve_padding(weights, channels)


def _stacked_slices(builder: Builder, x: Value, window: Window, groups: int) -> Value:
    """The input of a 3-D convolution as 2-D images. The channels of each hold the slices that one window covers."""
    taps, stride, dilation = window.kernel[0], window.strides[0], window.dilations[0]
    count = window.output_size(x.shape[2:])[0]
    shape = (x.shape[0] * count, *x.shape[3:], taps * x.shape[1])
    require(math.prod(shape) <= _LARGEST_STACK, "it has three spatial axes, and its input is too large to unfold")
    padded = builder.pad(builder.channels_last(x), [(0, 0), window.pads[0], (0, 0), (0, 0), (0, 0)])
    slices = [builder.slice(padded, 1, range(tap * dilation, padded.shape[1], stride)[:count]) for tap in range(taps)]
    by_group = [builder.reshape(each, (*each.shape[:-1], groups, -1)) for each in slices]
    return builder.channels_at(builder.reshape(builder.concat(by_group, -1), shape))


def _flat_filters(w: Value) -> Value:
    """Weights of shape (outputs, inputs, slices, height, width) as (outputs, slices x inputs, height, width)."""
    shape = (w.shape[0], w.shape[2] * w.shape[1], *w.shape[3:])
    return Value.constant(shape, w.dtype, lambda: w.array.swapaxes(1, 2).reshape(shape))
