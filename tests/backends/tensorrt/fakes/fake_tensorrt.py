"""A TensorRT that runs plans with onnxruntime. Enums and callback classes are those of the real bindings."""

import ctypes
import os
import pickle

import numpy as np
import onnx
from fake_builder import Builder, OnnxParser, Port
from fake_machine import Held, faults, gpu_name, real

__all__ = ["Builder", "OnnxParser", "OnnxParserRefitter", "Refitter", "Runtime"]
ERROR = real.ILogger.Severity.ERROR


def __getattr__(name):
    return getattr(real, name)


if hasattr(real, "init_libnvinfer_plugins"):

    def init_libnvinfer_plugins(logger, namespace):
        return True


class IPluginCreatorV3One(Held):
    name, plugin_namespace, plugin_version = "Scale", "kiln", "1"


class IPluginRegistry(Held):
    all_creators = ()

    def load_library(self, path):
        IPluginRegistry.all_creators = [IPluginCreatorV3One()]


def get_plugin_registry():
    return IPluginRegistry()


class Runtime(Held):
    engine_host_code_allowed, DLA_core = False, 0

    def __init__(self, logger):
        assert not hasattr(Builder, "_made"), "the check must run in a process with no builder"
        self._logger = logger

    def get_engine_validity(self, plan):
        if gpu_name() == "Fake H100":
            return real.EngineValidity.INVALID, int(real.EngineInvalidityDiagnostics.UNSUPPORTED_CC)
        return real.EngineValidity.VALID, 0

    def deserialize_cuda_engine(self, serialized):
        plan = pickle.loads(serialized)
        compatible = "VERSION_COMPATIBLE" in plan["flags"]
        if compatible and not self.engine_host_code_allowed:
            return self._logger.log(ERROR, "Cannot deserialize engine with lean runtime")
        if faults().get("unloadable"):
            return self._logger.log(ERROR, "IRuntime::deserializeCudaEngine: Error Code 1: Serialization (bad magic)")
        engine = ICudaEngine()
        engine._plan, engine._has_weights = plan, "STRIP_PLAN" not in plan["flags"]
        engine._graph = graph = onnx.ModelProto.FromString(plan["onnx"]).graph
        engine._tensors = {value.name: Port(value, graph) for value in (*graph.input, *graph.output)}
        return engine


class ICudaEngine(Held):
    num_io_tensors = property(lambda self: len(self._tensors))
    device_memory_size = device_memory_size_v2 = 1 << 20

    def get_tensor_format(self, name):
        return real.TensorFormat(self._plan["formats"].get(name, 1).bit_length() - 1)

    def get_aliased_input_tensor(self, name):
        return faults().get("aliases", {}).get(name)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in [v.name for v in self._graph.input] else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self._tensors[name].dtype

    def get_tensor_location(self, name):
        return real.TensorLocation.HOST if self._tensors[name].is_shape_tensor else real.TensorLocation.DEVICE

    def create_execution_context(self):
        if os.environ.get("NVIDIA_TF32_OVERRIDE") != self._plan["tf32 override"]:  # as users report of TensorRT
            return None
        context = IExecutionContext()
        context._engine, context._profile = self, 0
        context._shapes, context._addresses, context._allocators = {}, {}, {}
        return context


class Refitter(Held):
    def __init__(self, engine, logger):
        self._engine, self._read = engine, False

    def refit_cuda_engine(self):
        self._engine._has_weights = self._read
        return self._read


class OnnxParserRefitter(Held):
    def __init__(self, refitter, logger):
        self._refitter = refitter

    def refit_from_file(self, model):
        self._refitter._read = onnx.load(model).SerializeToString() == self._refitter._engine._plan["onnx"]
        return self._refitter._read


class IExecutionContext(Held):
    def set_optimization_profile_async(self, index, stream):
        self._profile = index
        return index < max(len(self._engine._plan["profiles"]), 1)

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        low, _, high = (self._engine._plan["profiles"] or [{}])[self._profile].get(name, [shape] * 3)
        return all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self._allocators[name], self._given = allocator, {}
        return True

    def get_tensor_shape(self, name):
        data_dependent = any(node.op_type == "NonZero" and name in node.output for node in self._engine._graph.node)
        return self._engine._tensors[name].shape if data_dependent else real.Dims(self._results()[name].shape)

    def execute_async_v3(self, stream):
        for name, result in self._results().items():
            if source := faults().get("aliases", {}).get(name):
                assert self._addresses[name] == self._addresses[source], f"{name} must be bound to {source}'s memory"
            if allocator := self._allocators.get(name):
                address = allocator.reallocate_output_async(name, 0, result.nbytes, 512, stream)
                assert address % 512 == 0 and self._given.setdefault((name, result.nbytes), address) == address
                self._addresses[name] = address
                allocator.notify_shape(name, real.Dims(result.shape))
            wrong = not self._engine._has_weights or list(result.shape) == faults().get("wrong_at")
            self._view(name, result.shape)[...] = result + wrong
        return True

    def _view(self, name, shape):
        tensor = self._engine._tensors[name]
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor._value.type.tensor_type.elem_type))
        address, size = self._addresses[name], int(np.prod(shape)) * dtype.itemsize
        on_device = ctypes.CDLL("libcuda.so.1").fakeIsDeviceMemory(ctypes.c_uint64(address), ctypes.c_size_t(size))
        assert on_device != tensor.is_shape_tensor, f"{name} is in the wrong kind of memory"
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)

    def _results(self):
        import onnxruntime

        session = onnxruntime.InferenceSession(self._engine._plan["onnx"])
        results = session.run(None, {name: self._view(name, shape) for name, shape in self._shapes.items()})
        return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}
