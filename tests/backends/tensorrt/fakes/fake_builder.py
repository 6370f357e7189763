"""The building half of the fake TensorRT. A plan is a pickle of the ONNX model and of all that the builder was told."""

import json
import os
import pickle
import time

import onnx
from fake_machine import FOLDER, Held, faults, gpu_name, real

DTYPES = {1: "FLOAT", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF"}
FORMATS = {}


class Port:
    def __init__(self, value, graph):
        self._value, self._graph = value, graph

    name = property(lambda self: self._value.name)
    dtype = property(lambda self: getattr(real.DataType, DTYPES[self._value.type.tensor_type.elem_type]))

    @dtype.setter
    def dtype(self, dtype):
        """Changes an input or an output as TensorRT does, with a cast at the edge."""
        nodes, inner, old = list(self._graph.node), f"{self.name}#", self._value.type.tensor_type.elem_type
        new = self._value.type.tensor_type.elem_type = {name: code for code, name in DTYPES.items()}[dtype.name]
        for names in [names for node in nodes for names in (node.input, node.output)]:
            names[:] = [inner if name == self.name else name for name in names]
        if self._value in self._graph.input:
            self._graph.node.insert(0, onnx.helper.make_node("Cast", [self.name], [inner], to=old))
        else:
            self._graph.node.append(onnx.helper.make_node("Cast", [inner], [self.name], to=new))

    shape = property(lambda self: real.Dims([d.dim_value or -1 for d in self._value.type.tensor_type.shape.dim]))

    @property
    def is_shape_tensor(self):
        return any(n.op_type in ("Reshape", "Expand") and n.input[1] == self.name for n in self._graph.node)


class ITensor(Port, Held):
    allowed_formats = property(None, lambda self, mask: FORMATS.update({self.name: mask}))


class INetworkDefinition(Held):
    num_inputs = property(lambda self: len(self._model.graph.input))
    num_outputs = property(lambda self: len(self._model.graph.output))

    def get_input(self, index):
        return ITensor(self._model.graph.input[index], self._model.graph)

    def get_output(self, index):
        return ITensor(self._model.graph.output[index], self._model.graph)


class ParserError(Held):
    def node(self):
        return 0

    def node_name(self):
        return ""

    def node_operator(self):
        return "MatMul"

    def desc(self):
        return "Assertion failed: no such luck"


class OnnxParser(Held):
    num_errors = 1

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        self._network._model = onnx.load(model)
        return not faults().get("unparsable")

    def get_error(self, index):
        return ParserError()


class IOptimizationProfile(Held):
    def set_shape(self, name, *points):
        self._ranges[name] = [list(point) for point in points]

    def set_shape_input(self, name, *points):
        self._ranges[f"values of {name}"] = [list(point) for point in points]


class ITimingCache(Held):
    def combine(self, other, ignore_mismatch):
        self._entries |= other._entries
        return True

    def serialize(self):
        return memoryview(json.dumps(sorted(self._entries)).encode())


class IBuilderConfig(Held):
    max_aux_streams, builder_optimization_level, hardware_compatibility_level = -1, 3, None
    _workspace = _timing = progress_monitor = default_device_type = DLA_core = None
    _sources, avg_timing_iterations = 0b11000, 1

    def get_tactic_sources(self):
        return self._sources

    def set_tactic_sources(self, sources):
        self._sources = sources
        return True

    def get_flag(self, flag):
        return flag.name in self._flags

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.remove(flag.name)

    def set_memory_pool_limit(self, pool, size):
        self._workspace = size

    def get_memory_pool_limit(self, pool):
        return self._workspace

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._ranges)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized):
        if serialized and faults().get("refuses_timings"):
            return None
        cache = ITimingCache()
        cache._entries = set(json.loads(bytes(serialized) or "[]"))
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timing = cache
        return True


class Builder(Held):
    num_DLA_cores = 2

    def __init__(self, logger):
        Builder._made = True

    def create_network(self, flags):
        network = INetworkDefinition()
        network._typed = bool(flags & 1 << int(real.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        return network

    def create_builder_config(self):
        config = IBuilderConfig()
        config._flags, config._profiles = {"TF32"}, []
        return config

    def create_optimization_profile(self):
        profile = IOptimizationProfile()
        profile._ranges = {}
        return profile

    def build_serialized_network(self, network, config):
        assert not (network._typed and "FP16" in config._flags), "a strongly typed network takes no precision flag"
        (FOLDER / "builder pid").write_text(str(os.getpid()))
        steps = faults().get("steps", 1)
        config.progress_monitor.phase_start("Building engine", None, steps)
        for step in range(steps):
            time.sleep(0.05 * bool(step))
            if not config.progress_monitor.step_complete("Building engine", step):
                return None
        config.progress_monitor.phase_finish("Building engine")
        known = sorted(config._timing._entries) if config._timing else None
        if config._timing:
            config._timing._entries |= {node.op_type for node in network._model.graph.node}
        plan = {
            "onnx": network._model.SerializeToString(),
            "version": real.__version__,
            "gpu": gpu_name(),
            "typed": network._typed,
            # TensorRT 10 has two names for one flag.
            "flags": sorted(name.replace("WEIGHTLESS", "STRIP_PLAN") for name in config._flags),
            "profiles": config._profiles,
            "workspace": config._workspace,
            "aux_streams": config.max_aux_streams,
            "level": config.builder_optimization_level,
            "hardware": getattr(config.hardware_compatibility_level, "name", None),
            "formats": FORMATS,
            "sources": config._sources,
            "dla": (getattr(config.default_device_type, "name", None), config.DLA_core),
            "iterations": config.avg_timing_iterations,
            "tf32 override": os.environ.get("NVIDIA_TF32_OVERRIDE"),
            "timings known": known,
        }
        return memoryview(pickle.dumps(plan))
