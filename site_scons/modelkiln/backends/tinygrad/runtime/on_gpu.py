"""A binding's calls on CUDA, which after the first go straight to the driver."""

import ctypes
import weakref
from collections.abc import Collection, Mapping, Sequence
from ctypes import c_size_t, c_void_p
from functools import cached_property
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import Array
from modelkiln.backends.tinygrad.internals.calls import Port
from modelkiln.backends.tinygrad.runtime.device_arrays import Borrowed, DeviceArray, Pool
from modelkiln.native.cuda_driver import call, current, library, made
from modelkiln.native.cuda_graph import Copy, Graph, Launch

# Kernels read and write this many bytes at once.
_ALIGNMENT = 16
# One piece of an input travels to the GPU while the next is copied into pinned memory.
_PIECE_BYTES = 1 << 20


class Context:
    """tinygrad's CUDA context. It must be current whenever anything in this module is called."""

    def __init__(self, handle: c_void_p) -> None:
        self.handle = handle

    @cached_property
    def _primary(self) -> c_void_p:
        return made("cuDevicePrimaryCtxRetain", 0)

    def wait_for_callers_arrays(self) -> None:
        """Wait for all streams. Any may still write an input, or read an output that its caller has dropped."""
        if self._primary.value != self.handle.value:  # tinygrad opened the GPU first
            with current(self._primary):
                call("cuCtxSynchronize")
        call("cuCtxSynchronize")

    def uploaded(self, array: Array) -> DeviceArray:
        result, dense = Pool(self.handle, array.shape, array.dtype).unused(), np.ascontiguousarray(array)
        call("cuMemcpyHtoD_v2", c_size_t(result.address), c_void_p(dense.ctypes.data), c_size_t(array.nbytes))
        call("cuStreamSynchronize", None)
        return result


class _GpuPort:
    """A port's buffer, with the graph's arguments that point into it. State must stay in that buffer."""

    def __init__(self, port: Port, graph: Graph, context: Context, is_state: bool) -> None:
        self._port, self._graph, self._is_state = port, graph, is_state
        self._address, self._size = c_size_t(port.address if port.size else 0), c_size_t(port.size)
        self._places = graph.places_in(self._address.value, port.size)
        self._arrays = Pool(context.handle, port.shape, port.dtype)

    @cached_property
    def _pinned(self) -> tuple[Array, c_void_p]:
        address = made("cuMemHostAlloc", c_size_t(max(self._port.size, 1)), 0)
        weakref.finalize(self, library().cuMemFreeHost, address).atexit = False
        memory = (ctypes.c_char * self._port.size).from_address(address.value or 0)
        return np.frombuffer(memory, self._port.dtype).reshape(self._port.shape), address

    def take(self, given: Array | Borrowed) -> None:
        address = self._address.value
        if not isinstance(given, Borrowed):
            self._upload(given.reshape(-1))
        elif self._is_state or given.address % _ALIGNMENT:
            call("cuMemcpyDtoDAsync_v2", self._address, c_size_t(given.address), self._size, None)
        else:
            address = given.address
        self._graph.point(self._places, address)

    def _upload(self, given: Array) -> None:
        pinned, length = self._pinned[0].reshape(-1), _PIECE_BYTES // given.itemsize
        for start in range(0, given.size, length):
            (piece := pinned[start : start + length])[...] = given[start : start + length]
            ends = (c_size_t((each.value or 0) + start * given.itemsize) for each in (self._address, self._pinned[1]))
            call("cuMemcpyHtoDAsync_v2", *ends, c_size_t(piece.nbytes), None)

    def destination(self, stays_on_gpu: bool) -> DeviceArray | None:
        array = self._arrays.unused() if stays_on_gpu else None
        self._graph.point(self._places, array.address if array and not self._is_state else self._address.value)
        return array

    def start_delivery(self, destination: DeviceArray | None) -> None:
        if destination is None:
            call("cuMemcpyDtoHAsync_v2", self._pinned[1], self._address, self._size, None)
            return
        destination.prepare_export()
        if self._is_state:
            call("cuMemcpyDtoDAsync_v2", c_size_t(destination.address), self._address, self._size, None)

    def delivered(self) -> Array:
        return self._pinned[0].copy()


class GraphCall:
    """The steps of a first call, repeated as one graph. The outputs in `on_host` never stay on the GPU."""

    def __init__(
        self,
        context: Context,
        steps: Sequence[Launch | Copy],
        inputs: Collection[Port],
        outputs: Mapping[Any, Port],
        on_host: Collection[Any],
    ) -> None:
        self._context, self._graph, self._on_host = context, Graph(context.handle, steps), on_host
        addresses = [port.address for port in (*inputs, *outputs.values()) if port.size]

        def on_gpu(port: Port) -> _GpuPort:
            return _GpuPort(port, self._graph, context, not port.size or addresses.count(port.address) > 1)

        self._inputs = {port: on_gpu(port) for port in inputs}
        self._outputs = {name: on_gpu(port) for name, port in outputs.items()}

    def __call__(self, given: Sequence[tuple[Port, Any]], stays_on_gpu: bool) -> dict[Any, Any]:
        results = {
            name: port.destination(stays_on_gpu and name not in self._on_host) for name, port in self._outputs.items()
        }
        # The wait comes after choosing the results' memory, which another thread may only just have dropped.
        if stays_on_gpu:
            self._context.wait_for_callers_arrays()
        for port, array in given:
            self._inputs[port].take(array)
        try:
            self._graph.launch()
            for name, output in self._outputs.items():
                output.start_delivery(results[name])
        finally:
            call("cuStreamSynchronize", None)
        return {name: array or self._outputs[name].delivered() for name, array in results.items()}
