"""The programs that can say what an ONNX model computes: onnxruntime, and onnx's reference evaluator."""

import contextlib
import copy
import functools
import importlib.util
import os
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from modelkiln.base.chunks import parts
from modelkiln.base.files import sha256_file
from modelkiln.onnx.arrays import Array, blocks, in_whole_bytes, numpy_dtype
from modelkiln.onnx.graph import Model
from modelkiln.oracles.answers import Answers
from modelkiln.oracles.camera import preprocessed
from modelkiln.oracles.legacy import unsqueeze_operands
from modelkiln.oracles.unsigned import make_weights_unsigned, may_saturate

Edit = Callable[[Any], None]

_FLOAT, _HALF = 1, 10
# A weight this large is left in its file when the graph is edited.
_LEFT_IN_PLACE = 1 << 16
_MOST_THREADS = 16
# The seconds that a loop gets in the first call, and in later ones: a few, and a multiple of an earlier call's time.
_FIRST_PATIENCE, _LEAST_PATIENCE, _PATIENCE_FACTOR = 120.0, 3.0, 100


class Runtime(Protocol):
    """An oracle with a model loaded. `edit` changes the ModelProto first. An input with a camera takes frames."""

    name: str

    def __init__(self, model: Model, path: Path, edit: Edit | None = None) -> None: ...

    @staticmethod
    def suits(model: Model) -> bool:
        """Whether it is worth trying on the model."""
        return True

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Any]: ...


class OnnxRuntime(Runtime):
    def __init__(self, model: Model, path: Path, edit: Edit | None = None) -> None:
        import onnxruntime

        self.name = f"onnxruntime {onnxruntime.__version__}"
        self._model, self._path, self._graph, self._threads = model, path, b"", _threads(model)
        self._patience = _FIRST_PATIENCE
        if may_saturate(model) and importlib.util.find_spec("onnx"):
            edit = functools.partial(_with_exact_products, edit)
        is_plain = not model.is_rewritten and not _has_markers(model) and _plainly_stored(model, path)
        if edit or not is_plain or parts(path) != [path]:
            self._graph = _without_large_weights(model, path, edit)
        # This file has the session's options.
        version = f"{self.name} {onnxruntime.get_build_info()} {sha256_file(__file__)} {self._threads}"
        self._answers = Answers(version, model, path, self._graph)
        # This fails if onnxruntime refuses the graph.
        self._types = self._answers.to("types", {}, lambda: {o.name: o.type for o in self._session.get_outputs()})

    @functools.cached_property
    def _session(self) -> Any:
        import onnxruntime

        onnxruntime.set_default_logger_severity(4)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self._threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Within a run, an arena saves the page faults of each new tensor. It holds no weights, and is emptied after.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        # The graph as written: fusions change rounding, and packing holds a second copy of the weights.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        source: str | bytes = str(self._path)
        if self._graph:
            self._folder = tempfile.TemporaryDirectory(prefix="oracle")
            source, self._graph = _relocated(self._graph, self._model, self._path, Path(self._folder.name)), b""
            root = self._path.resolve().anchor
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", root)
        return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        return self._run(preprocessed(self._model.cameras, inputs))

    def _run(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        def ask() -> dict[str, Any]:
            import onnxruntime

            (options := onnxruntime.RunOptions()).add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            session, started = self._session, time.monotonic()
            with self._ending_endless_loops(options):
                results = session.run(list(self._types), dict(inputs), options)
            self._patience = min(self._patience, _LEAST_PATIENCE + _PATIENCE_FACTOR * (time.monotonic() - started))
            # An array that onnxruntime returns would keep its part of the arena.
            return {name: copy.copy(result) for name, result in zip(self._types, results, strict=True)}

        results = self._answers.to("outputs", inputs, ask)
        as_bytes = (port for port in self._model.graph.outputs if port.dtype.startswith("float8"))
        return results | {
            port.name: in_whole_bytes(results[port.name].view(numpy_dtype(port.dtype))) for port in as_bytes
        }

    @contextlib.contextmanager
    def _ending_endless_loops(self, options: Any) -> Iterator[None]:
        """On inputs that do not suit it, a loop may never end. The call then fails."""
        if not any(node.op == "Loop" for node in self._model.walk()):
            yield
            return
        (timer := threading.Timer(self._patience, setattr, (options, "terminate", True))).start()
        try:
            yield
        finally:
            timer.cancel()

    def output_types(self) -> dict[str, str]:
        types = {name: kind.removeprefix("tensor(")[:-1] for name, kind in self._types.items()}
        return {name: {"float": "float32", "double": "float64"}.get(kind, kind) for name, kind in types.items()}


class Float32Copy(OnnxRuntime):
    """onnxruntime on a copy of the model in which each float16 is a float32, for a graph that it refuses as it is."""

    def __init__(self, model: Model, path: Path, edit: Edit | None = None) -> None:
        def widen(proto: Any) -> None:
            for body in (proto.graph, *proto.functions):
                _widen_halves(body)
            if edit:
                edit(proto)

        super().__init__(model, path, widen)
        self.name += " on a float32 copy"
        self._halves = [port.name for port in model.graph.outputs if port.dtype == "float16"]

    @staticmethod
    def suits(model: Model) -> bool:
        stored = (*model.graph.inputs, *model.graph.outputs, *model.tensors)
        casts = (node.attributes.get("to") for node in model.walk())
        return any(getattr(each, "dtype", "") == "float16" for each in stored) or _HALF in casts

    def _run(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        results = super()._run({n: a.astype(np.float32) if a.dtype == np.float16 else a for n, a in inputs.items()})
        with np.errstate(over="ignore"):
            return results | {name: results[name].astype(np.float16) for name in self._halves}


class ReferenceEvaluator(Runtime):
    def __init__(self, model: Model, path: Path, edit: Edit | None = None) -> None:
        import onnx
        import onnx.reference
        from onnx.reference.ops.op_slice import Slice_10

        self.name = f"onnx {onnx.__version__} reference evaluator"
        self._cameras, proto = model.cameras, _proto(model, edit)
        self._answers = Answers(self.name, model, path, proto.SerializeToString())
        stored = {tensor.external: tensor for tensor in model.tensors if tensor.external}
        places = {(place.location, place.offset): tensor for place, tensor in stored.items()}
        for tensor in onnx.external_data_helper._get_all_tensors(proto):
            if onnx.external_data_helper.uses_external_data(tensor):
                info = onnx.external_data_helper.ExternalDataInfo(tensor)
                tensor.raw_data = b"".join(blocks(places[info.location, info.offset or 0], path.parent))
                tensor.data_location = onnx.TensorProto.DEFAULT
        # `disturb.py` needs this where Slice has no inputs yet.
        dynamic_slice = type("DynamicSlice", (Slice_10,), {"op_domain": ""})
        self._evaluator = onnx.reference.ReferenceEvaluator(proto, new_ops=[dynamic_slice])

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        inputs = preprocessed(self._cameras, inputs)
        return self._answers.to("outputs", inputs, lambda: self._evaluated(inputs))

    def _evaluated(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            results = self._evaluator.run(None, {name: array.copy() for name, array in inputs.items()})
        results = [in_whole_bytes(each) if isinstance(each, np.ndarray) else each for each in results]
        return dict(zip(self._evaluator.output_names, results, strict=True))


RUNTIMES: tuple[type[Runtime], ...] = (OnnxRuntime, Float32Copy, ReferenceEvaluator)


def _proto(model: Model, edit: Edit | None) -> Any:
    import onnx

    proto = onnx.ModelProto.FromString(model.data[0 : len(model.data)])
    if _has_markers(model):
        for body in (proto.graph, *proto.functions):
            _markers_to_identities(body)
    if any({"axis", "broadcast"} <= node.attributes.keys() for node in model.graph.nodes):
        unsqueeze_operands(proto)
    if edit:
        edit(proto)
    return proto


def _with_exact_products(edit: Edit | None, proto: Any) -> None:
    if edit:
        edit(proto)
    make_weights_unsigned(proto.graph, {})


def _widen_halves(body: Any) -> None:
    """Make a graph or a function compute in float32. Stored halves stay, each with a Cast after it."""
    from onnx import helper

    def cast(name: str) -> Any:
        return helper.make_node("Cast", [f"{name} half"], [name], to=_FLOAT)

    nodes = []
    if hasattr(body, "initializer"):
        halves = {tensor.name: tensor for tensor in body.initializer if tensor.data_type == _HALF}
        for port in [port for port in body.input if port.name in halves]:
            body.input.remove(port)
        for name, tensor in halves.items():
            nodes.append(cast(name))
            tensor.name = f"{name} half"
        for port in (*body.input, *body.output):
            if port.type.tensor_type.elem_type == _HALF:
                port.type.tensor_type.elem_type = _FLOAT
    del body.value_info[:]
    for node in body.node:
        is_half = False
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _widen_halves(attribute.g)
            elif attribute.name in ("to", "dtype", "output_dtype") and attribute.i == _HALF:
                attribute.i = _FLOAT
            is_half |= attribute.t.data_type == _HALF
        nodes.append(own := type(node).FromString(node.SerializeToString()))
        if is_half:
            nodes.append(cast(node.output[0]))
            own.output[0] += " half"
    del body.node[:]
    body.node.extend(nodes)


def _has_markers(model: Model) -> bool:
    return any(node.kind == "org.tinygrad.Contiguous" for node in model.walk())


def _markers_to_identities(body: Any) -> None:
    """Replace `org.tinygrad.Contiguous`, which only says where tinygrad stores a value."""
    for node in body.node:
        if (node.domain, node.op_type) == ("org.tinygrad", "Contiguous"):
            node.domain, node.op_type = "", "Identity"
        for attribute in node.attribute:
            _markers_to_identities(attribute.g)


def _plainly_stored(model: Model, path: Path) -> bool:
    """Whether onnxruntime can read the external data: no chunks, and no symlink out of the folder."""
    files = [path.parent / location for location in model.external_files]
    return all(parts(file) == [file] and file.resolve().is_relative_to(path.parent.resolve()) for file in files)


def _without_large_weights(model: Model, path: Path, edit: Edit | None) -> bytes:
    """The edited model. Its large weights are external data, whose location is empty for the model's own file."""
    import onnx

    proto = _proto(model, None)
    if parts(path) == [path] and not model.is_rewritten:
        for tensor in proto.graph.initializer:
            span = getattr(model.graph.weights.get(tensor.name), "raw", None)
            if span and span[1] - span[0] >= _LEFT_IN_PLACE:
                tensor.ClearField("raw_data")
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in (("location", ""), ("offset", span[0]), ("length", span[1] - span[0])):
                    tensor.external_data.add(key=key, value=str(value))
    if edit:
        edit(proto)
    encoded: bytes = proto.SerializeToString()
    return encoded


def _relocated(graph: bytes, model: Model, path: Path, scratch: Path) -> bytes:
    """The model with its external data named by real paths. A hard link would look like a changed source."""
    import onnx

    files = {name: _whole(path.parent / name, scratch / str(i)) for i, name in enumerate(model.external_files)}
    files[""], proto = path, onnx.ModelProto.FromString(graph)
    for tensor in onnx.external_data_helper._get_all_tensors(proto):
        for entry in tensor.external_data:
            if entry.key == "location" and entry.value in files:
                entry.value = str(files[entry.value].resolve().relative_to(path.resolve().anchor))
    encoded: bytes = proto.SerializeToString()
    return encoded


def _threads(model: Model) -> int:
    """onnxruntime's number of threads. It changes the last digits of sums, so it must not depend on `-j`."""
    # Each thread of a quantized LSTM would round its own rows, and the order of a forest's sum decides its tied votes.
    needs_one = any(node.op in ("DynamicQuantizeLSTM", "TreeEnsembleClassifier") for node in model.walk())
    return 1 if needs_one else min(os.cpu_count() or 1, _MOST_THREADS)


def _whole(path: Path, spare: Path) -> Path:
    if len(pieces := parts(path)) == 1:
        return pieces[0]
    with spare.open("wb") as joined:
        for piece in pieces:
            with piece.open("rb") as file:
                shutil.copyfileobj(file, joined)
    return spare
