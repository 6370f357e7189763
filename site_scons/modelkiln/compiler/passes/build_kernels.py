"""Replaces each node that has an implementation by `Kernel` nodes, and by explicit changes of layout around them.

A `Kernel` node reads and writes whole row-major buffers. Where the transposes between two kernels cancel, the second
kernel reads the first one's output directly, and the transposes are dropped.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from modelkiln.cameras.inputs import CameraInput
from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.views import strided_operand, view_of
from modelkiln.kernels import channelwise, rows
from modelkiln.kernels.cpu import camera as camera_kernel
from modelkiln.kernels.cpu import elementwise, gathered, images, low_bit, product, winograd
from modelkiln.kernels.cuda import attention, fragments
from modelkiln.kernels.cuda import product as tensor_cores
from modelkiln.kernels.epilogue import SUM, Epilogue
from modelkiln.kernels.kernel import Kernel
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.window import Window

# Reading through a permutation slows every load, so a larger operand is copied first.
_MOST_READ_IN_PLACE = 1 << 20
_MOST_INTERLEAVED = 8


def build_kernels(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if not node.implementation:
            return None
        builder, output, axis = _KernelBuilder(node, machine), node.output, node.channel_axis % node.output.rank
        build: Callable[..., Value] = getattr(builder, node.implementation)
        result = build(*node.inputs, **node.attributes)
        stored = builder.reshape(result, (*output.shape[:axis], *output.shape[axis + 1 :], output.shape[axis]))
        return builder.replacement(builder.convert(builder.channels_at(stored, axis), output.dtype))

    return graph.rewritten(rewrite)


class _KernelBuilder(Builder):
    """Has a method for each implementation. Each takes the node's inputs and attributes, and returns channels last."""

    def __init__(self, node: Node, machine: Machine) -> None:
        super().__init__(node)
        self._machine = machine
        self._epilogue = Epilogue(node.epilogue or SUM, machine.working_type(node.output.dtype))

    def _with_epilogue(self, kernel: Kernel, *inputs: Value) -> Value:
        return self.kernel(kernel, *inputs, *self._epilogue.expression.arrays)

    def _channels_last(self, x: Value) -> Value:
        return self.convert(self.channels_last(x), self._machine.working_type(x.dtype))

    def _images(self, x: Value) -> Value:
        """The input as (images, height, width, channels). A one-dimensional signal becomes one row."""
        ordered = self.contiguous(self._channels_last(x), self._machine)
        return self.reshape(ordered, (x.shape[0], -1, x.shape[-1], x.shape[1]))

    def _tensor_core_operand(self, x: Value, dtype: str) -> tuple[Value, tensor_cores.Operand]:
        """The buffer to pass for an operand, and how the kernel finds the operand's elements in that buffer."""
        view = view_of(x := self.convert(x, dtype))
        is_slice = view.base.made_by("Gather", "Slice", "Split")
        if view.is_dense or is_slice or x.size > _MOST_READ_IN_PLACE:
            return x, tensor_cores.Operand(x.shape, dtype)
        return view.base, tensor_cores.Operand(x.shape, dtype, *view.index_code(fragments.run_length(dtype)))

    def _on_tensor_cores(self, make: Callable[..., Kernel], x: Value, weights: Value, **settings: Any) -> Value:
        (a, first), (b, second) = (self._tensor_core_operand(each, weights.dtype) for each in (x, weights))
        return self._with_epilogue(make(self._machine, first, second, epilogue=self._epilogue, **settings), a, b)

    def matmul(self, a: Value, weights: Value, channels: int) -> Value:
        if self._machine.runs_cuda:
            return self._on_tensor_cores(tensor_cores.multiply, a, weights, channels=channels)
        return self._with_epilogue(
            product.multiply(self._machine, a.shape, weights, channels, self._epilogue), a, weights
        )

    def convolution(self, x: Value, weights: Value, channels: int, groups: int, window: Window) -> Value:
        x = self._images(x)
        if self._machine.runs_cuda:
            return self._on_tensor_cores(
                tensor_cores.convolve, x, weights, channels=channels, window=window, groups=groups
            )
        if product.reads_whole_rows(x.shape[-1], window, groups):
            planes = self.channels_at(x)
            if padded := self._from_frame(x, window):
                x = padded
            elif not view_of(x).is_dense and view_of(planes).is_dense:
                x = self.kernel(product.interleave(planes, window), planes)
            else:
                x = self.pad(x, [(0, 0), *window.pads, (0, 0)])
            window = replace(window, pads=Window().pads)
        kernel = product.convolve(self._machine, x, weights, channels, window, self._epilogue, groups)
        return self._with_epilogue(kernel, x, weights)

    def preprocess(self, *inputs: Value, camera: CameraInput) -> Value:
        dtype = camera.dtype if self._machine.has_float16 else self._machine.working_type(camera.dtype)
        picture = self.kernel(camera_kernel.preprocess(camera, dtype, camera.is_channels_last), *inputs)
        if self.original.output.uses == 1:
            self.nodes[-1].attributes = {"camera": camera}
        return picture

    def _from_frame(self, x: Value, window: Window) -> Value | None:
        """If `x` is a camera's picture that nothing else reads, the kernel again, now to write it with this padding."""
        source = view_of(x).base.made_by("Kernel")
        if not source or not (camera := source.attributes.get("camera")) or self.original.inputs[0].uses > 1:
            return None
        is_unmoved = view_of(x if camera.is_channels_last else self.channels_at(x)).is_dense
        if not is_unmoved or x.shape != (1, camera.height, camera.width, camera.depth):
            return None
        padded = self.kernel(camera_kernel.preprocess(camera, x.dtype, True, window.pads), *source.inputs)
        self.nodes[-1].sources = source.sources
        return padded

    def winograd(self, x: Value, panels: Value, channels: int, groups: int, window: Window) -> Value:
        x = self._images(x)
        patches = self.kernel(winograd.transform_input(x, channels, window), x)
        products = self.kernel(
            product.multiply(self._machine, patches.shape, panels, channels, Epilogue()), patches, panels
        )
        last = winograd.transform_output(self._machine, x, panels, channels, window, self._epilogue)
        return self._with_epilogue(last, products, x, panels)

    def depthwise(self, x: Value, weights: Value, *zero: Value, channels: int, groups: int, window: Window) -> Value:
        kernel = channelwise.depthwise(self._machine, x := self._images(x), weights, window, self._epilogue)
        return self._with_epilogue(kernel, x, weights, *zero)

    def _gathered_operand(self, x: Value, window: Window | None) -> Value:
        """The input as images. With no window it is a matrix, whose rows become the pixels of one line."""
        if not window:
            return self.reshape(self.convert(x, self._machine.working_type(x.dtype)), (1, 1, -1, x.shape[-1]))
        planes = self.channels_at(x := self._images(x))
        is_planar = not view_of(x).is_dense and view_of(planes).is_dense and x.shape[-1] <= _MOST_INTERLEAVED
        return self.kernel(product.interleave(planes, Window()), planes) if is_planar else x

    def integer_product(self, x: Value, panels: Value, *others: Value, window: Window | None, **settings: Any) -> Value:
        x, settings = self._gathered_operand(x, window), settings | {"window": window or Window()}
        kernel = gathered.integer_product(self._machine, x=x, panels=panels, epilogue=self._epilogue, **settings)
        return self._with_epilogue(kernel, x, panels, *others)

    def float16_product(self, x: Value, panels: Value, channels: int, window: Window | None = None, **_: Any) -> Value:
        x, one_group = self._gathered_operand(x, window), Value((1, *panels.shape), panels.dtype)
        kernel = gathered.float16_product(self._machine, x, one_group, channels, window or Window(), self._epilogue)
        return self._with_epilogue(kernel, x, panels)

    def low_bit_product(self, x: Value, *weights: Value, form: low_bit.Form, channels: int) -> Value:
        has_zeros = len(weights) == 3
        kernel = low_bit.multiply(self._machine, form, x.shape[0], channels, weights[1], has_zeros, self._epilogue)
        rounded = self.kernel(low_bit.round_blocks(self._machine, form, x.size), x) if form.rounds else x
        return self._with_epilogue(kernel, rounded, *weights)

    def elementwise(self, x: Value, axis: int) -> Value:
        x = self.contiguous(self.channels_last(x, axis), self._machine)
        return self._with_epilogue(elementwise.elementwise(self._machine, x, self._epilogue), x)

    def extremes(self, x: Value) -> Value:
        # The order of the elements does not matter.
        return self.kernel(elementwise.extremes(x.size), view_of(x).base)

    def attention(self, queries: Value, keys: Value, values: Value, operands: str) -> Value:
        def last_two_swapped(x: Value) -> Value:
            return self.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

        queries, keys, values = (self.convert(each, operands) for each in (queries, keys, values))
        (q, at_q), (k, at_k), (v, at_v) = map(strided_operand, (queries, *map(last_two_swapped, (keys, values))))
        kernel = attention.attend(self._machine, at_q, at_k, at_v, operands, self._epilogue)
        return self.transpose(self._with_epilogue(kernel, q, k, v), (0, 2, 1, 3))

    def softmax(self, x: Value, **_: Any) -> Value:
        return self.kernel(rows.softmax(self._machine, x), x)

    def layer_norm(self, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5, **_: Any) -> Value:
        return self.kernel(rows.layer_norm(self._machine, x, epsilon), x, scale, bias)

    def max_pool(self, x: Value, window: Window) -> Value:
        x = self._images(x)
        return self.kernel(channelwise.max_pool(self._machine, x, window), x)

    def average_pool(self, x: Value, divisors: Value, *zero: Value, window: Window) -> Value:
        x, averaged = self._images(x), self._epilogue.expression.applied_to(channelwise.averaged(divisors))
        self._epilogue = replace(self._epilogue, expression=averaged)
        return self._with_epilogue(channelwise.average_pool(self._machine, x, window, self._epilogue), x, *zero)

    def mean(self, x: Value, *zero: Value) -> Value:
        x = self._images(x)
        return self._with_epilogue(images.mean(self._machine, x, self._epilogue), x, *zero)

    def group_norm(self, x: Value, groups: int, epsilon: float) -> Value:
        x = self._channels_last(x)
        return self._with_epilogue(images.group_norm(self._machine, x.shape, groups, epsilon, self._epilogue), x)

    def resample(self, x: Value, *tables: Value) -> Value:
        x = self._images(x)
        kernel = images.resample(self._machine, x.shape, tables[0].shape, tables[2].shape, self._epilogue)
        return self._with_epilogue(kernel, x, *tables)

    def concatenate(self, *parts: Value, **_: Any) -> Value:
        matrices = [self.reshape(self._channels_last(part), (-1, part.shape[1])) for part in parts]
        buffers, places = zip(*map(strided_operand, matrices), strict=True)
        return self.kernel(images.concatenate(places, matrices[0].dtype), *buffers)
