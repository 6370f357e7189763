"""Builds the kernels of a CPU."""

from dataclasses import replace
from typing import Any

from modelkiln.cameras.inputs import CameraInput
from modelkiln.compiler.ir import Value
from modelkiln.compiler.kernel_builders.common import KernelBuilder
from modelkiln.compiler.views import strided_operand, view_of
from modelkiln.kernels.cpu import camera as camera_kernel
from modelkiln.kernels.cpu import (
    channelwise,
    elementwise,
    functions,
    gathered,
    images,
    low_bit,
    product,
    rows,
    winograd,
)
from modelkiln.kernels.cpu import planes as plane_kernels
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import LARGE
from modelkiln.kernels.window import Window

_MOST_INTERLEAVED = 8


class CpuBuilder(KernelBuilder):
    def matmul(self, a: Value, weights: Value, channels: int) -> Value:
        kernel = product.multiply(self._machine, a.shape, weights, channels, self._epilogue)
        return self._with_epilogue(kernel, self.contiguous(a, self._machine), weights)

    def convert(self, x: Value, dtype: str) -> Value:
        """Our kernel converts a large tensor in the order in which it lies."""
        # tinygrad would fuse a widening with what computes its input.
        pays = x.is_live and x.size >= LARGE and (dtype == "float16" or view_of(x).is_base_in_memory)
        if {x.dtype, dtype} != {"float16", "float32"} or not pays or not self._machine.has_float16:
            return super().convert(x, dtype)
        base, moves = (view := view_of(x)).base, view.moves
        result = self.kernel(functions.convert(base.shape, base.size, base.dtype, dtype), base)
        for kind, argument in moves:
            result = self.reshape(result, argument) if kind == "reshape" else self.transpose(result, argument)
        return result

    def cast(self, x: Value, order: int) -> Value:
        return self.convert(self.channels_last(x, order), self.original.output.dtype)

    def function(self, x: Value, order: int, name: str, alpha: float) -> Value:
        return self.kernel(functions.function(self._machine, name, alpha, x.size), self.channels_last(x, order))

    def reduce(self, x: Value, kind: str, width: int) -> Value:
        return self.kernel(rows.reduce(self._machine, x := self.reshape(x, (-1, width)), kind), x)

    def instance_norm(self, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5) -> Value:
        x = self.reshape(x, (*x.shape[:2], -1))
        return self.kernel(rows.layer_norm(self._machine, x, epsilon, is_by_row=True), x, scale, bias)

    def pick(self, x: Value, *tables: Value) -> Value:
        return self.kernel(plane_kernels.pick(x.shape, tables[0].size, tables[1].array.tolist()), x, *tables)

    def convolution(self, x: Value, weights: Value, channels: int, groups: int, window: Window) -> Value:
        x = self._images(x)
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

    def byte_parameter(self, found: Value, is_scale: bool) -> Value:
        return self.kernel(elementwise.byte_parameter(found.shape[0], is_scale), found)

    def softmax(self, x: Value, is_log: bool = False, **_: Any) -> Value:
        return self.kernel(rows.softmax(self._machine, x, is_log), x)

    def layer_norm(self, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5, **_: Any) -> Value:
        return self.kernel(rows.layer_norm(self._machine, x, epsilon), x, scale, bias)

    def max_pool(self, x: Value, window: Window) -> Value:
        x = self._images(x)
        return self.kernel(channelwise.max_pool(self._machine, x, window), x)

    def average_pool(self, x: Value, divisors: Value, *zero: Value, window: Window) -> Value:
        self._start_epilogue_with_average(divisors)
        x = self._images(x)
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
