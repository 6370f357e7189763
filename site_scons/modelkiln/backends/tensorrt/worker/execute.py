"""Runs a deserialized plan on arrays."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from modelkiln.backends.tensorrt.recipes.settings import Settings
from modelkiln.backends.tensorrt.runtime.api import Api, dtype_name
from modelkiln.backends.tensorrt.runtime.cuda import Gpu
from modelkiln.backends.tensorrt.runtime.engine import CannotRunError
from modelkiln.onnx.arrays import Array, numpy_dtype

Drive = Callable[[Callable[[], None]], None]


class Executor:
    def __init__(self, api: Api, gpu: Gpu, engine: Any, context: Any, settings: Settings) -> None:
        self._settings = settings
        self._api, self._gpu, self._engine, self._context = api, gpu, engine, context

    def select(self, profile: int) -> None:
        selected = self._context.set_optimization_profile_async(profile, self._gpu.stream)
        self._api.require(selected, f"cannot select profile {profile}")

    def run(self, inputs: Mapping[str, Array], drive: Drive = lambda launch: launch()) -> dict[str, Array]:
        """`drive` gets a function that runs the plan once on the bound buffers."""
        api, engine, context = self._api, self._engine, self._context
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        input_names = [name for name in names if engine.get_tensor_mode(name) == api.trt.TensorIOMode.INPUT]
        if hasattr(api.trt, "TensorFormat"):
            layouts = {name: engine.get_tensor_format(name).name for name in names}
        else:  # tensorrt-lean cannot name a format
            layouts = {name: text.partition(":")[2].upper() for name, text in self._settings.io_formats.items()}
        for name, layout in layouts.items():
            if layout not in ("LINEAR", "CHW"):
                raise CannotRunError(f'"{name}" has the format {layout}, and modelkiln runs only linear tensors')
        with contextlib.ExitStack() as held:

            def allocate(size: int) -> int:
                return held.enter_context(self._gpu.memory(size))

            # Kept until the run ends: TensorRT reads shape inputs from host memory.
            arrays = {name: np.array(inputs[name], self._dtype(name), order="C") for name in input_names}
            for name, array in arrays.items():
                api.require(context.set_input_shape(name, array.shape), f'refuses the shape {array.shape} of "{name}"')
                address = self._bind(name, array, allocate)
                if array.nbytes and address != array.ctypes.data:
                    self._gpu.upload(address, array.ctypes.data, array.nbytes)

            outputs: dict[str, Array] = {}
            addresses: dict[str, int] = {}
            allocator = self._allocator(allocate, outputs, addresses)
            for name in (name for name in names if name not in arrays):
                shape = tuple(context.get_tensor_shape(name))
                if -1 in shape:
                    api.require(context.set_output_allocator(name, allocator), f'cannot allocate "{name}"')
                else:
                    outputs[name] = np.empty(shape, self._dtype(name))
                    addresses[name] = self._bind(name, outputs[name], allocate)

            drive(self._launch)
            for name, array in outputs.items():
                if array.nbytes and addresses[name] != array.ctypes.data:
                    self._gpu.download(array.ctypes.data, addresses[name], array.nbytes)
        return outputs

    def _launch(self) -> None:
        self._api.require(self._context.execute_async_v3(self._gpu.stream), "cannot run the plan")
        self._gpu.wait()

    def _dtype(self, name: str) -> Any:
        return numpy_dtype(dtype_name(self._engine.get_tensor_dtype(name)))

    def _bind(self, name: str, array: Array, allocate: Callable[[int], int]) -> int:
        on_host = self._engine.get_tensor_location(name) == self._api.trt.TensorLocation.HOST
        address = array.ctypes.data if on_host else allocate(array.nbytes)
        self._api.require(self._context.set_tensor_address(name, address), f'cannot bind "{name}"')
        return address

    def _allocator(self, allocate: Callable[[int], int], outputs: dict[str, Array], addresses: dict[str, int]) -> Any:
        """An allocator for outputs whose shape is known only during the run."""
        base, dtype = self._api.trt.IOutputAllocator, self._dtype

        class Allocator(base):  # type: ignore[misc, valid-type]
            def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
                addresses[tensor_name] = allocate(size)
                return addresses[tensor_name]

            def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
                return self.reallocate_output(name, memory, size, alignment)

            def notify_shape(self, tensor_name: str, shape: Any) -> None:
                outputs[tensor_name] = np.empty(tuple(shape), dtype(tensor_name))

        return Allocator()
