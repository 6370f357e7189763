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

            def place(name: str, array: Array) -> int:
                on_host = engine.get_tensor_location(name) == api.trt.TensorLocation.HOST
                return array.ctypes.data if on_host else held.enter_context(self._gpu.memory(array.nbytes))

            # Kept until the run ends: TensorRT reads shape inputs from host memory.
            arrays = {name: np.array(inputs[name], self._dtype(name), order="C") for name in input_names}
            addresses: dict[str, int] = {}
            for name, array in arrays.items():
                api.require(context.set_input_shape(name, array.shape), f'refuses the shape {array.shape} of "{name}"')
                addresses[name] = self._bind(name, place(name, array))
                if array.nbytes and addresses[name] != array.ctypes.data:
                    self._gpu.upload(addresses[name], array.ctypes.data, array.nbytes)

            outputs: dict[str, Array] = {}
            allocator = _allocator(api, self._gpu, held)
            for name in (name for name in names if name not in arrays):
                if -1 in (shape := tuple(context.get_tensor_shape(name))):
                    api.require(context.set_output_allocator(name, allocator), f'cannot allocate "{name}"')
                    held.callback(context.set_output_allocator, name, None)
                    continue
                outputs[name] = array = np.empty(shape, self._dtype(name))
                # An output such as a KV cache is its input, updated in place. TensorRT 10.0 has none.
                source = hasattr(engine, "get_aliased_input_tensor") and engine.get_aliased_input_tensor(name)
                addresses[name] = self._bind(name, addresses[source] if source else place(name, array))

            drive(self._launch)
            outputs |= {name: np.empty(shape, self._dtype(name)) for name, shape in allocator.shapes.items()}
            addresses |= allocator.addresses
            for name, array in outputs.items():
                if array.nbytes and addresses[name] != array.ctypes.data:
                    self._gpu.download(array.ctypes.data, addresses[name], array.nbytes)
        return {name: outputs[name] for name in names if name in outputs}

    def _launch(self) -> None:
        self._api.require(self._context.execute_async_v3(self._gpu.stream), "cannot run the plan")
        self._gpu.wait()

    def _dtype(self, name: str) -> Any:
        return numpy_dtype(dtype_name(self._engine.get_tensor_dtype(name)))

    def _bind(self, name: str, address: int) -> int:
        self._api.require(self._context.set_tensor_address(name, address), f'cannot bind "{name}"')
        return address


def _allocator(api: Api, gpu: Gpu, held: contextlib.ExitStack) -> Any:
    """An allocator for outputs whose shape is known only during a launch. Its memory is freed with `held`.

    TensorRT asks at every launch. A block that is large enough is given again, so a timed launch allocates nothing.
    """
    blocks, sizes = dict[str, contextlib.ExitStack](), dict[str, int]()

    class Allocator(api.trt.IOutputAllocator):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.addresses, self.shapes = dict[str, int](), dict[str, tuple[int, ...]]()

        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            if tensor_name not in blocks:
                blocks[tensor_name] = held.enter_context(contextlib.ExitStack())
            if size > sizes.get(tensor_name, -1):
                blocks[tensor_name].close()
                start = blocks[tensor_name].enter_context(gpu.memory(size + alignment))
                self.addresses[tensor_name], sizes[tensor_name] = start + -start % max(alignment, 1), size
            return self.addresses[tensor_name]

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shapes[tensor_name] = tuple(shape)

    return Allocator()
