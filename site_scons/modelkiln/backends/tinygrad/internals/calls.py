"""Shortcuts for repeated calls of a capture. Each one has a slower form, for a tree that lacks what it uses."""

import collections
import contextlib
import ctypes
import functools
import inspect
import math
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tinygrad import Device, helpers

from modelkiln.backends.tinygrad.constants import JOINED, JOINED_V1, uses_hcq2
from modelkiln.backends.tinygrad.internals.buffers import Array, copy_in, host_memory, to_array, to_tensor
from modelkiln.backends.tinygrad.loader import Watched, buffer_of
from modelkiln.native.driver import TABLE_AT
from modelkiln.native.schedule import ALIGNMENT

# From this size on, copying an array, or touching new pages for it, costs more than keeping track of its memory.
LARGE_BYTES = 96 << 10


class Port:
    """A tensor that is written or read at every call. `tensor` stays the same object unless `is_fixed` is false."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), dtype
        self._buffer = buffer = buffer_of(tensor)
        self._view: Array | None = None
        self._staging: Array | None = None
        self.size = tensor.numel() * dtype.itemsize
        self._spare: collections.deque[Array] = collections.deque(maxlen=1)
        # The arguments of a direct call that point into this port, each with its offset.
        self._pointers: list[tuple[ctypes.c_uint64, int]] = []
        self._destination: Array | None = None
        # What the address of a caller's array must be a multiple of, for the kernels to read it in place.
        self.alignment = ALIGNMENT
        if tensor.device in ("CPU", "NPY") and (memory := host_memory(buffer)) is not None:
            self._view = np.frombuffer(memory, dtype, tensor.numel()).reshape(self.shape)
        self._allocator = _copying_allocator(buffer)
        self._copies = tensor.device != "NPY" and (self._allocator is not None or hasattr(buffer, "copy_from"))
        self.is_fixed = self._view is not None or self._copies or not tensor.numel()

    @property
    def address(self) -> int:
        """Where it lies on a CUDA device."""
        return int(getattr(self._buffer._buf, "value", self._buffer._buf))

    def write(self, array: Array) -> None:
        """Take an array of the port's shape and dtype, which must outlast the call. The device must be idle."""
        if self._view is not None:
            is_in_place = self._pointers and array.flags.c_contiguous and not array.ctypes.data % self.alignment
            if self._pointers:
                self._point_at(array if is_in_place else self._view)
            if not is_in_place:
                self._view[...] = array
        elif self._copies:
            if self._staging is None:
                self._staging = np.empty(self.shape, self.dtype)  # the copy may outlast the caller's array
            self._staging[...] = array
            if self._allocator is None:
                copy_in(self._buffer, _bytes_of(self._staging))
            else:
                self._allocator._copyin(self._buffer._buf, _bytes_of(self._staging))
        elif array.size:
            self.tensor = to_tensor(array, self.tensor.device)

    def enable_zero_copy(self, call: Callable[[], Any] | None) -> bool:
        """Let the kernels use a large array of the caller's in place. If True, `redirect` an output before a call."""
        if isinstance(call, DirectCall) and self._view is not None and self.size >= LARGE_BYTES:
            offsets = ((pointer, pointer.value - self._view.ctypes.data) for pointer in call.pointers)
            self._pointers = [(pointer, offset) for pointer, offset in offsets if 0 <= offset < self.size]
        return bool(self._pointers)

    def redirect(self) -> None:
        """Have the next call write straight into the array that `read` will return."""
        self._destination = self._unused_array()
        self._point_at(self._destination)

    def _point_at(self, array: Array) -> None:
        start = array.ctypes.data
        for pointer, offset in self._pointers:
            pointer.value = start + offset

    def read(self) -> Array:
        """The contents, in an array that is the caller's to keep. The device must be idle."""
        if self._destination is not None:
            array, self._destination = self._destination, None
        elif self._view is not None:
            (array := self._unused_array())[...] = self._view
        elif self._allocator is not None:
            self._allocator._copyout(_bytes_of(array := self._unused_array()), self._buffer._buf)
        elif self._copies:
            array = np.frombuffer(self._buffer.as_memoryview(), self.dtype).reshape(self.shape)
        else:
            array = to_array(self.tensor)
        return array

    def _unused_array(self) -> Array:
        """An array that nobody else holds. A large one takes the memory of one that the caller has dropped."""
        if self.size < LARGE_BYTES:
            return np.empty(self.shape, self.dtype)
        memory = self._spare.pop() if self._spare else np.empty(self.size + ALIGNMENT, np.uint8)
        # Behind a memoryview, `flat` and not `memory` is the base that every later view keeps alive.
        flat = np.frombuffer(memory.data, self.dtype, math.prod(self.shape), -memory.ctypes.data % ALIGNMENT)
        weakref.finalize(flat, self._spare.append, memory).atexit = False  # the caller may still hold it then
        return flat.reshape(self.shape)


def _copying_allocator(buffer: Any) -> Any:
    """The buffer's allocator if it copies by itself, which is faster than the copy that `Buffer.copy_from` schedules.

    After 0.14 most GPUs copy through a queue, and their allocators inherit methods that only raise.
    """
    allocator = getattr(buffer, "allocator", None)
    methods = {getattr(allocator, name, None) for name in ("_copyin", "_copyout")}
    is_own = all(method and not method.__qualname__.startswith("Allocator.") for method in methods)
    return allocator if is_own and not uses_hcq2() and not hasattr(buffer, "get_storage") else None


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def is_misaligned(buffer: Any) -> bool:
    memory = host_memory(buffer) if getattr(buffer, "device", None) == "CPU" else None
    return memory is not None and np.frombuffer(memory, np.uint8).ctypes.data % ALIGNMENT != 0


def repeatable(function: Any, keywords: Mapping[str, Any]) -> Callable[[], Any]:
    """`function(**keywords)`, which has just succeeded. A TinyJit then need not examine its arguments again.

    If the result is a `DirectCall`, it bypasses the function's watchdog, so the caller must add that again.
    """
    if isinstance(function, Watched):
        unwatched = repeatable(function.watched_function, keywords)
        return unwatched if isinstance(unwatched, DirectCall) else functools.partial(function, **keywords)
    with contextlib.suppress(ImportError, AttributeError):
        from tinygrad.engine.jit import _prepare_jit_inputs

        jit, given = function, keywords
        if isinstance(function, functools.partial) and function.func.__name__ == "<lambda>":  # it only renames them
            jit, given = function.args[0], function.func(lambda **renamed: renamed, **keywords)
        if type(jit).__name__ in ("TinyJit", "_TinyJit"):
            inputs, variables = _prepare_jit_inputs((), given)[:2]
            if direct := _direct(jit.captured, inputs):
                return direct
            if list(inspect.signature(jit.captured).parameters) == ["input_uops", "var_vals"]:
                return functools.partial(jit.captured, inputs, variables)
    return functools.partial(function, **keywords)


class DirectCall:
    """A model's linked programs, called with addresses that are found once. tinygrad finds them at each call."""

    def __init__(self, result: Any) -> None:
        self.pointers: list[ctypes.c_uint64] = []
        # The most threads that the programs can keep busy.
        self.most_threads = 1
        self._result = result
        self._launches: list[tuple[Any, list[ctypes.c_uint64]]] = []
        # The code and the memory last as long as these.
        self._owners: list[Any] = []

    def add(self, name: str, runtime: Any, buffers: list[Any]) -> None:
        pointers = [ctypes.c_uint64(buffer._buf.va_addr) for buffer in buffers]
        self.pointers += pointers
        self._launches.append((runtime.fxn, pointers))
        self._owners += (runtime, buffers)
        if name == JOINED:
            table = (ctypes.cast(runtime.fxn, ctypes.c_void_p).value or 0) + TABLE_AT
            self.most_threads = max(self.most_threads, ctypes.c_uint64.from_address(table - 8).value)

    def __call__(self) -> Any:
        for program, pointers in self._launches:
            program(*pointers)
        return self._result

    def with_pool(self, pool: Any) -> Any:
        for program, pointers in self._launches:
            program(None, pool, *pointers)
        return self._result

    def serve(self, pool: Any, number: ctypes.c_long) -> None:
        """Work as one of the pool's helpers, until the pool is closed."""
        self._launches[0][0](None, None, pool, number)


def _direct(capture: Any, inputs: list[Any]) -> DirectCall | None:
    if helpers.DEBUG or helpers.PROFILE or uses_hcq2():
        return None
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        launches = (
            _linked_items(capture, inputs) if hasattr(capture, "input_replace") else _linked_calls(capture, inputs)
        )
        direct = DirectCall(capture.ret)
        for name, runtime, buffers in launches:
            direct.add(name, runtime, [buffer.ensure_allocated() for buffer in buffers])
        return direct if launches else None
    return None


def _linked_calls(capture: Any, inputs: list[Any]) -> list[tuple[str, Any, list[Any]]]:
    """The name, the runtime and the buffers of each launch, if all of them are linked programs."""
    from tinygrad.engine.realize import get_runtime, resolve_params

    if any(call.src[0].arg.name not in (JOINED, JOINED_V1) for call in capture.linear.src):
        return []
    return [
        (
            call.src[0].arg.name,
            get_runtime("CPU", call.src[0]),
            [uop.buffer for uop in resolve_params(call, tuple(inputs))],
        )
        for call in capture.linear.src
    ]


def _linked_items(capture: Any, inputs: list[Any]) -> list[tuple[str, Any, list[Any]]]:
    """The same until April 2026."""
    if capture.extra_view_inputs or any(item.prg.p.name not in (JOINED, JOINED_V1) for item in capture.jit_cache):
        return []
    given = {place: inputs[slot] for place, slot in capture.input_replace.items()}
    return [
        (item.prg.p.name, item.prg._prg, [given.get((number, at), buffer) for at, buffer in enumerate(item.bufs)])
        for number, item in enumerate(capture.jit_cache)
    ]


def is_synchronous(device: str) -> bool:
    """Whether a call on this device has finished when it returns, and uses no queue that other calls share."""
    if device == "NPY":
        return True
    return device == "CPU" and getattr(Device[device], "workers", None) == [] and not uses_hcq2()


def avoid_unusable_disk_cache() -> None:
    """Turn off tinygrad's cache of compiled code if it cannot be written. Opening the CPU device would fail."""
    with contextlib.suppress(AttributeError):
        folder = os.path.dirname(helpers.CACHEDB) or "."
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
        is_locked = os.path.exists(helpers.CACHEDB) and not os.access(helpers.CACHEDB, os.W_OK)
        if is_locked or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            helpers.CACHELEVEL.value = 0
