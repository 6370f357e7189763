"""Weights in the order and the precision that their kernel reads, made at build time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import has_tensor_cores
from modelkiln.backends.tinygrad.internals.views import dense
from modelkiln.backends.tinygrad.worker.kernels import winograd
from modelkiln.backends.tinygrad.worker.kernels.product import PANEL, in_panels, panel_width
from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import byte_size

# Rearranging takes a few copies of a tensor for a moment, and one made on the device keeps its original alive.
_ANY_TENSOR, _ANY_MODEL = 64 << 20, 256 << 20
# How far padding to whole panels may grow a weight.
_GROWTH, _SLACK_BYTES = 1.05, 8192
# What all the weights that grow further may add together: a share of the model, or for a small model, bytes.
_SPARE_SHARE, _SPARE_BYTES = 0.05, 64 << 10
_WINOGRAD_ELEMENTS = 9 * 256 * 256


class Weights:
    def __init__(self, model_bytes: int, halved: bool) -> None:
        self._model_bytes, self._halved = model_bytes, halved
        # Those that operators of several kinds read: a second arrangement would store them twice.
        self.shared: set[Value] = set()
        self._made: dict[tuple[Value, Any], Tensor] = {}
        self._overgrown: dict[Value, int] = {}
        self.side_by_side, self.by_slices = functools.cache(_side_by_side), functools.cache(_by_slices)

    def can_arrange(self, value: Value) -> bool:
        if value.sources:
            return True
        if value in self.shared:
            return False
        if not value.is_on_host:
            return self._model_bytes <= _ANY_MODEL
        return byte_size(value.dtype, value.shape) <= max(_ANY_TENSOR, self._model_bytes // 10)

    def fits_panels(self, value: Value, channels: int) -> bool:
        if has_tensor_cores():
            return self.can_arrange(value)
        size = byte_size(value.dtype, value.shape)
        grown = size // channels * (channels + -channels % PANEL)
        if not self.can_arrange(value):
            return False
        if grown <= size * (4 if value.sources else _GROWTH) + _SLACK_BYTES:
            return True
        spare = max(self._model_bytes * _SPARE_SHARE, _SPARE_BYTES) - sum(self._overgrown.values())
        if not value.sources and value not in self._overgrown and grown - size <= spare:
            self._overgrown[value] = grown - size
        return value in self._overgrown

    def arranged(self, value: Value, order: tuple[int, ...]) -> Tensor:
        """A weight with its axes in `order`."""
        return self._once(value, order, lambda weights: _permuted(weights, order))

    def panels(self, value: Value, order: tuple[int, ...], batch_axes: int = 0, width: int = 0) -> Tensor:
        """A weight packed into panels. `order` puts the output channels last, after the depth's axes.

        On a GPU each channel is a panel of its own.
        """
        if has_tensor_cores():
            return self.arranged(value, (*order[:batch_axes], order[-1], *order[batch_axes:-1]))
        shape = [value.shape[axis] for axis in order]
        width = width or panel_width(shape[-1])
        matrix = (*shape[:batch_axes], math.prod(shape[batch_axes:-1]), shape[-1])
        widths = [(0, 0)] * (len(matrix) - 1) + [(0, -shape[-1] % width)]

        def arrange(weights: Any) -> Any:
            weights = _permuted(weights, order).reshape(matrix)
            if widths[-1][1]:
                weights = weights.pad(widths) if isinstance(weights, Tensor) else np.pad(weights, widths)
            return in_panels(weights, width)

        return self._once(value, (order, batch_axes, width), arrange)

    def for_winograd(self, value: Value) -> Tensor | None:
        """A 3x3 convolution's weights, transformed, if they may take the room and keep their digits."""
        if self._halved or value.dtype != "float32" or not value.is_on_host or self._model_bytes > _ANY_MODEL:
            return None
        return self._once(value, "winograd", winograd.transformed) if value.size <= _WINOGRAD_ELEMENTS else None

    def _once(self, value: Value, form: Any, arrange: Callable[[Any], Any]) -> Tensor:
        if (value, form) not in self._made:
            halved = value.dtype == "float16" or self._halved
            if value.is_on_host and value.make_array:
                # Not `value.array`, which would keep the original in memory too.
                with np.errstate(over="ignore"):
                    array = arrange(value.make_array()).astype(np.float16 if halved else np.float32, copy=False)
                self._made[value, form] = tensors.buffer(array)
            else:
                dtype = dtypes.float16 if halved and (has_tensor_cores() or not value.sources) else dtypes.float32
                arranged = arrange(value.tensor).cast(dtype)
                self._made[value, form] = arranged if value.sources else dense(arranged)
        return self._made[value, form]


def _side_by_side(matrices: tuple[Value, ...]) -> Value:
    def array() -> Any:
        return np.concatenate([matrix.make_array() for matrix in matrices if matrix.make_array], axis=1)

    shape = (matrices[0].shape[0], sum(matrix.shape[1] for matrix in matrices))
    return Value(shape, matrices[0].dtype, lambda: tensors.buffer(array()), array, is_weight=True, is_on_host=True)


def _by_slices(w: Value) -> Value:
    """(outputs, inputs, slices, height, width) as (outputs, slices and inputs, height, width)."""
    shape = (w.shape[0], w.shape[2] * w.shape[1], *w.shape[3:])

    def array() -> Any:
        return w.array.swapaxes(1, 2).reshape(shape)

    return Value(shape, w.dtype, lambda: tensors.buffer(array()), array, is_weight=True, is_on_host=True)


def _permuted(weights: Any, order: tuple[int, ...]) -> Any:
    return weights.permute(order) if isinstance(weights, Tensor) else weights.transpose(order)
