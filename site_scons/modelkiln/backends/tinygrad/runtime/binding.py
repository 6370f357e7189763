"""A loaded model or warp with buffers of its own, which every call reuses."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals.buffers import (
    Array,
    alias,
    allocate,
    can_alias,
    numpy_dtype,
    to_array,
    to_tensor,
)
from modelkiln.backends.tinygrad.internals.calls import DirectCall, Port, is_synchronous, repeatable
from modelkiln.backends.tinygrad.internals.cuda_calls import Observer, context_handle
from modelkiln.backends.tinygrad.loader import Watched
from modelkiln.backends.tinygrad.runtime.device_arrays import Borrowed, borrowed
from modelkiln.backends.tinygrad.runtime.forking import TINYGRAD, Turns
from modelkiln.backends.tinygrad.runtime.on_gpu import Context, GraphCall
from modelkiln.backends.tinygrad.runtime.ports import (
    frames_wanted,
    refusals_of,
    refuse_if_invalid,
    state_pairs,
    trimmed,
)
from modelkiln.backends.tinygrad.runtime.runner import conform, require_names
from modelkiln.backends.tinygrad.runtime.threads import Team
from modelkiln.base.errors import KilnError
from modelkiln.native import cuda_driver
from modelkiln.native.cuda_graph import Copy, Launch


class Binding:
    def __init__(
        self,
        path: Path,
        artifact: Mapping[Any, Any],
        details: Mapping[str, Any],
        carries_state: bool,
        turns: Turns | None = None,
    ) -> None:
        self._turns = turns or Turns(artifact)
        with self._turns.allocating():
            self._allocate(artifact, state_pairs(artifact, details) if carries_state else {})
        self._path, self._function = path, artifact["run"]
        self._counts_of = details.get("counts_of") or artifact.get("counts_of")
        self._refusals, self._frames_wanted = refusals_of(artifact), frames_wanted(details)
        self._takes_unaligned = details.get("takes_unaligned", False)
        self._output_names = list(artifact.get("output_specs", ["output"]))
        self._required = self.inputs.keys() - self.state.keys()
        # Set after the first call. `_is_private` says that a call then touches nothing that another artifact uses.
        self._repeat: Callable[[], Any] | None = None
        # If set, this replaces `_repeat`. It adds helper threads, the watchdog, or both.
        self._in_threads: Callable[[int | None], Any] | None = None
        self._is_private = False
        self._busy_devices: list[Any] = []
        self._redirected: list[Port] = []
        self._refusal_number: Port | None = None
        is_on_cuda = any(port.tensor.device == "CUDA" for port in self.inputs.values())
        self._gpu = Context(handle) if is_on_cuda and (handle := context_handle()) else None
        self._counts = {padding["count"] for padding in (self._counts_of or {}).values()}
        # If set, this replaces all of `_call`.
        self._graph_call: Callable[[list[tuple[Port, Any]], bool], dict[Any, Any]] | None = None

    def _allocate(self, artifact: Mapping[Any, Any], state: Mapping[str, str]) -> None:
        self.state = state
        self.inputs = {
            name: Port(to_tensor(np.zeros(shape, numpy_dtype(dtype)), device), numpy_dtype(dtype))
            for name, (shape, dtype, device) in artifact["input_specs"].items()
        }
        # On a tree that cannot give two tensors one buffer, state is copied back after each call.
        shares = {name for name in self.state if (own := self.inputs[name].tensor).numel() and can_alias(own.device)}
        self._shared = {name: output for name, output in self.state.items() if name in shares}
        self._copied = [(self.inputs[name], output) for name, output in self.state.items() if name not in shares]
        self._returns_output = "output_specs" not in artifact
        self._outputs = {
            name: Port(allocate(shape, dtype, device), numpy_dtype(dtype))
            for name, (shape, dtype, device) in artifact.get("output_specs", {}).items()
            if name not in self._shared.values()
        }

    def call(self, arrays: Mapping[str, Any], threads: int | None) -> dict[str, Any]:
        try:
            self._turns.refuse_if_lost()
            given = self._conformed(arrays)
            with self._turns.lock:
                if self._gpu:
                    with cuda_driver.current(self._gpu.handle):
                        outputs = self._call_on_gpu(self._gpu, given)
                elif self._is_private:
                    outputs = self._call(given, threads)
                else:
                    with TINYGRAD, contextlib.nullcontext() if self._repeat else self._turns.allocating():
                        outputs = self._call(given, threads)
            return trimmed(outputs, self._counts_of) if self._counts_of else outputs
        except KilnError as error:
            raise error.about(self._path) from None

    def read_state(self, names: Sequence[str] = ()) -> dict[str, Array]:
        self._turns.refuse_if_lost()
        with self._turns.lock, TINYGRAD:
            return {name: self.inputs[name].read() for name in names or self.state}

    def reset(self) -> None:
        self._turns.refuse_if_lost()
        with self._turns.lock, TINYGRAD:
            for port in map(self.inputs.__getitem__, self.state):
                port.write(np.zeros(port.shape, port.dtype))
                Device[port.tensor.device].synchronize()

    def _conformed(self, arrays: Mapping[str, Any]) -> list[tuple[Port, Any]]:
        """Every input is examined before any is written, so that a refused call leaves the state as it was."""
        if arrays.keys() != self._required:
            require_names("input", self.inputs, {**arrays, **self.state})
        given = []
        for name, array in arrays.items():
            port = self.inputs[name]
            if type(array) is not np.ndarray and (on_gpu := borrowed(name, array, port.shape, port.dtype)):
                if not self._gpu:
                    raise KilnError(f'input "{name}" is on a GPU', "Copy it to the host, or build for the cuda target.")
                array = on_gpu
            elif type(array) is not np.ndarray or array.shape != port.shape or array.dtype != port.dtype:
                array = conform(name, array, port.shape, port.dtype.name, self._frames_wanted.get(name, ""))
            given.append((port, array))
        return given

    def _call_on_gpu(self, gpu: Context, given: list[tuple[Port, Any]]) -> dict[str, Any]:
        """If any input is on the GPU, the outputs stay there."""
        stays = any(type(array) is Borrowed for _, array in given)
        if self._graph_call:
            outputs = self._graph_call(given, stays)
            if self._refusal_number:
                refuse_if_invalid(self._refusals, outputs.pop(None))
            return outputs
        if stays:
            gpu.wait_for_callers_arrays()
        with TINYGRAD:
            outputs = self._call([(port, a.numpy() if type(a) is Borrowed else a) for port, a in given], None)
        return {name: gpu.uploaded(a) if stays and name not in self._counts else a for name, a in outputs.items()}

    def _repeat_as_graph(self, gpu: Context, steps: Sequence[Launch | Copy]) -> None:
        outputs: dict[Any, Port] = {name: self._outputs[name] for name in self._output_names}
        outputs |= {None: self._refusal_number} if self._refusal_number else {}
        self._graph_call = GraphCall(gpu, steps, self.inputs.values(), outputs, {None, *self._counts})
        if isinstance(self._function, Watched):
            self._graph_call = self._function.around(self._graph_call)

    def _call(self, given: list[tuple[Port, Array]], threads: int | None) -> dict[str, Array]:
        for port, array in given:
            port.write(array)
        for port in self._redirected:
            port.redirect()
        result = self._in_threads(threads) if self._in_threads else (self._repeat or self._call_afresh)()
        for device in self._busy_devices:
            device.synchronize()
        if not self._outputs and self._returns_output:
            return {"output": to_array(result)}
        outputs = {name: self._outputs[name].read() for name in self._output_names}
        for port, output in self._copied:
            port.write(outputs[output])
            Device[port.tensor.device].synchronize()
        if self._refusal_number:
            refuse_if_invalid(self._refusals, self._refusal_number.read())
        return outputs

    def _call_afresh(self) -> Any:
        """A call through tinygrad's public API, which examines its arguments. Later ones skip that if they can."""
        keywords: dict[str, Any] = {name: port.tensor for name, port in self.inputs.items()}
        for name, output in self._shared.items():
            self._outputs[output] = Port(alias(self.inputs[name].tensor), self.inputs[name].dtype)
        if not self._returns_output:
            keywords["output_buffers"] = {name: self._outputs[name].tensor for name in self._output_names}
        observer = Observer()
        with observer.observing() if self._gpu and not self._repeat else contextlib.nullcontext():
            result = self._function(**keywords)
        if self._returns_output and not isinstance(result, Tensor):
            raise KilnError("this capture returns no single Tensor", "Use modelkiln.load, and call it yourself.")
        if self._refusals:
            self._refusal_number = Port(result, np.dtype(np.int32))
        if all(port.is_fixed for port in self.inputs.values()):
            self._repeat = repeatable(self._function, keywords)
            unshared = (port for name, port in self._outputs.items() if name not in self._shared.values())
            self._redirected = [port for port in unshared if port.enable_zero_copy(self._repeat)]
            for port in map(self.inputs.__getitem__, self._required):
                port.alignment = port.dtype.itemsize if self._takes_unaligned else port.alignment
                port.enable_zero_copy(self._repeat)
            if self._returns_output and result is getattr(getattr(self._function, "captured", None), "ret", None):
                self._outputs["output"] = Port(result, to_array(result).dtype)
        ports = [*self.inputs.values(), *self._outputs.values(), *filter(None, [self._refusal_number])]
        devices = {port.tensor.device for port in ports}
        self._busy_devices = [Device[name] for name in sorted(devices) if not is_synchronous(name)]
        if self._gpu and observer.steps and devices == {"CUDA"} and self._repeat and self._outputs and not self._copied:
            self._repeat_as_graph(self._gpu, observer.steps)
        if isinstance(self._repeat, DirectCall):  # from now on, no call goes through the device's queue
            while self._busy_devices:
                self._busy_devices.pop().synchronize()
            self._in_threads = Team(self._repeat).run if self._repeat.most_threads > 1 else None
            if isinstance(self._function, Watched):
                direct = self._repeat
                self._in_threads = self._function.around(self._in_threads or (lambda _: direct()))
        self._is_private = bool(self._outputs) and not self._busy_devices and all(port.is_fixed for port in ports)
        return result
