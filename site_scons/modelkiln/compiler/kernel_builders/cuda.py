"""Builds the kernels of an NVIDIA GPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from modelkiln.compiler.ir import Value
from modelkiln.compiler.kernel_builders.common import KernelBuilder
from modelkiln.compiler.staged_weights import is_folded
from modelkiln.compiler.views import strided_operand, view_of
from modelkiln.kernels.cuda import (
    attention,
    copies,
    extremes,
    fragments,
    images,
    pipelined,
    product,
    rows,
    streamed_attention,
)
from modelkiln.kernels.cuda.product import Operand
from modelkiln.kernels.epilogue import SUM, Epilogue
from modelkiln.kernels.kernel import BYTES, Kernel, Strided
from modelkiln.kernels.window import Window

# Reading through a permutation slows every load, so a larger operand is copied first.
_MOST_READ_IN_PLACE = 1 << 20


class CudaBuilder(KernelBuilder):
    def kernel(self, kernel: Kernel, *inputs: Value) -> Value:
        return super().kernel(kernel, *map(self._dense, inputs))

    def _dense(self, x: Value) -> Value:
        """A copy by our own kernel, if `x` is a view of whole runs. tinygrad's would read one element at a time."""
        view = view_of(x, through_slices=True)
        if not x.is_live or (view_of(x).base is view.base and view.is_dense) or not view.is_base_in_memory:
            return x
        if x.dtype not in ("float16", "float32", *BYTES) or not (place := view.strided()) or not place.is_in_runs(2):
            return x
        return super().kernel(
            copies.concatenate(self._machine, "copy", [place], x.dtype, Epilogue(SUM, x.dtype)), view.base
        )

    def _operand(self, x: Value, dtype: str) -> tuple[Value, Operand]:
        """The buffer to pass for an operand, and how the kernel finds the operand's elements in that buffer."""
        view, run = view_of(x := self.convert(x, dtype)), fragments.run_length(dtype)
        whole = view_of(x, through_slices=True)
        if whole.base is not view.base and whole.is_base_in_memory and (code := whole.code_for_rows(run)):
            return whole.base, Operand(x.shape, dtype, code)
        if view.is_dense or view.base.made_by("Gather", "Slice", "Split") or x.size > _MOST_READ_IN_PLACE:
            return x, Operand(x.shape, dtype)
        return view.base, Operand(x.shape, dtype, *view.index_code(run))

    def _operand_in_runs(self, x: Value) -> tuple[Value, Operand]:
        found = self._operand(x := self.convert(x, x.dtype if x.dtype in BYTES else "float16"), x.dtype)
        return found if found[1].is_in_runs else (x, Operand(x.shape, x.dtype))

    def _strided_in_runs(self, x: Value) -> tuple[Value, Strided]:
        found = strided_operand(x)
        return found if found[1].is_in_runs(pipelined.RUN) else strided_operand(self.store(x))

    def _product(
        self, make: Callable[..., Kernel], x: Value, weights: Value, *zero: Value, repeats: int = 1, **settings: Any
    ) -> Value:
        """`zero` is nothing, or the zero point of bytes and the sums of the weights."""
        a, first = self._operand(x, x.dtype if x.dtype in BYTES else weights.dtype)
        (b, second), first = (
            self._operand(weights, weights.dtype),
            first._replace(repeats=repeats, has_zero_point=bool(zero)),
        )
        return self._with_epilogue(make(self._machine, first, second, epilogue=self._epilogue, **settings), a, b, *zero)

    def _pipelined(
        self, make: Callable[..., Kernel], x: Value, weights: Value, *zero: Value, repeats: int = 1, **settings: Any
    ) -> Value:
        x, operand = self._operand_in_runs(x)
        operand = operand._replace(repeats=repeats, has_zero_point=bool(zero))
        return self._with_epilogue(make(self._machine, operand, epilogue=self._epilogue, **settings), x, weights, *zero)

    def matmul(self, *inputs: Value, **settings: Any) -> Value:
        return self._product(product.multiply, *inputs, **settings)

    def convolution(self, x: Value, *others: Value, **settings: Any) -> Value:
        return self._product(product.convolve, self._images(x), *others, **settings)

    def pipelined_matmul(self, *inputs: Value, **settings: Any) -> Value:
        return self._pipelined(pipelined.multiply, *inputs, **settings)

    def pipelined_convolution(
        self,
        x: Value,
        weights: Value,
        *zero: Value,
        groups: int,
        window: Window,
        quantizer: Epilogue | None = None,
        **settings: Any,
    ) -> Value:
        x = self._images(x)
        if is_folded(x.shape[-1]):
            (buffer, place), padding = strided_operand(x), () if quantizer else zero[:1]
            epilogue = quantizer or Epilogue(SUM, x.dtype if x.dtype in BYTES else "float16")
            kernel = images.fold(self._machine, place, x.dtype, window, bool(padding), epilogue)
            x, window = self.kernel(kernel, buffer, *padding, *epilogue.expression.arrays), window.folded()
        return self._pipelined(pipelined.convolve, x, weights, *zero, window=window, **settings)

    def depthwise(self, x: Value, weights: Value, *zero: Value, channels: int, groups: int, window: Window) -> Value:
        kernel = images.depthwise(self._machine, x := self._images(x), weights, window, self._epilogue)
        return self._with_epilogue(kernel, x, weights, *zero)

    def attention(self, queries: Value, keys: Value, values: Value, operands: str, zeroes_nan: bool) -> Value:
        def last_two_swapped(x: Value) -> Value:
            return self.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

        queries, keys, values = (self.convert(each, operands) for each in (queries, last_two_swapped(keys), values))
        if streamed_attention.takes(operands, queries.shape[-1], values.shape[-1]):
            (q, at_q), (k, at_k), (v, at_v) = map(self._strided_in_runs, (queries, keys, values))
            kernel = streamed_attention.attend(self._machine, at_q, at_k, at_v, self._epilogue, zeroes_nan)
        else:
            (q, at_q), (k, at_k), (v, at_v) = map(strided_operand, (queries, keys, last_two_swapped(values)))
            kernel = attention.attend(self._machine, at_q, at_k, at_v, operands, self._epilogue, zeroes_nan)
        return self.transpose(self._with_epilogue(kernel, q, k, v), (0, 2, 1, 3))

    def softmax(self, x: Value, **_: Any) -> Value:
        return self.kernel(rows.softmax(self._machine, x), x)

    def layer_norm(self, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5, **_: Any) -> Value:
        return self.kernel(rows.layer_norm(self._machine, x, epsilon), x, scale, bias)

    def elementwise(self, x: Value, axis: int) -> Value:
        return self._joined("elementwise", [self.channels_last(x, axis)])

    def concatenate(self, *parts: Value, **_: Any) -> Value:
        return self._joined("concat", [*map(self.channels_last, parts)])

    def _joined(self, kind: str, parts: Sequence[Value]) -> Value:
        buffers, places = zip(*map(strided_operand, parts), strict=True)
        return self._with_epilogue(
            copies.concatenate(self._machine, kind, places, parts[0].dtype, self._epilogue), *buffers
        )

    def resample(self, x: Value, *tables: Value) -> Value:
        kernel = copies.resample(self._machine, x := self._images(x), tables[0].shape, tables[2].shape, self._epilogue)
        return self._with_epilogue(kernel, x, *tables)

    def max_pool(self, x: Value, window: Window) -> Value:
        x = self._images(x)
        return self.kernel(images.max_pool(self._machine, x, window), x)

    def average_pool(self, x: Value, divisors: Value, *zero: Value, window: Window) -> Value:
        self._start_epilogue_with_average(divisors)
        x = self._images(x)
        return self._with_epilogue(images.average_pool(self._machine, x, window, self._epilogue), x, *zero)

    def mean(self, x: Value, *zero: Value) -> Value:
        inputs = (x := self._images(x)), *zero
        pixels = math.prod(x.shape[1:-1])
        if (parts := images.parts_of_mean(self._machine, x)) > 1:
            inputs = (self.kernel(images.mean(self._machine, x, parts, 1, Epilogue()), *inputs),)
        return self._with_epilogue(images.mean(self._machine, inputs[0], 1, pixels, self._epilogue), *inputs)

    def extremes(self, x: Value) -> Value:
        # The order of the elements does not matter.
        return self.kernel(extremes.extremes(self._machine, x.size, self.original.output.shape[0]), view_of(x).base)

    def byte_parameter(self, found: Value, is_scale: bool) -> Value:
        return self.kernel(extremes.byte_parameter(self._machine, found.shape[0], is_scale), found)
