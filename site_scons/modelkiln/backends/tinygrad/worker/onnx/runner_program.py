"""An ONNX file as the compiler tree's own `OnnxRunner` computes it, for `frontend="tinygrad"`."""

import inspect
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals import exact
from modelkiln.backends.tinygrad.internals.graphs import onnx_module
from modelkiln.backends.tinygrad.recipes.admission import admit
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.program import OnnxProgram, Spec
from modelkiln.backends.tinygrad.worker.onnx.scope import Item
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError, about
from modelkiln.onnx.graph import Node
from modelkiln.onnx.order import needed_nodes
from modelkiln.oracles.inputs import constant_inputs
from modelkiln.workers.process import context

_USE_OURS = 'Use frontend="builtin"'


class RunnerProgram(OnnxProgram):
    def __init__(self, spec: ModelSpec) -> None:
        exact.install()
        self.path, self.display_name, self.model = spec.source, spec.display_name, spec.scan()
        with about(self.display_name):
            self.shapes = admit(self.model, spec.shapes, spec.constants, any_operator=True)
            self.constants = constant_inputs(self.model, spec.constants, spec.shapes)
            self._runner = _runner_for(self._private_copy())
        ports = [port for port in self.model.graph.inputs if port.name in self.shapes]
        self.input_specs = {port.name: (self.shapes[port.name], port.dtype, Device.DEFAULT) for port in ports}
        self.output_names = [port.name for port in self.model.graph.outputs]
        self._frozen = {name: tensors.buffer(array) for name, array in self.constants.items()}
        self._output_specs: dict[str, Spec] | None = None

    def __call__(
        self, inputs: Mapping[str, Tensor], watch: Callable[[Node, str, Item], None] | None = None
    ) -> dict[str, Tensor]:
        with about(self.display_name):
            results = _explained(lambda: self._runner({**inputs, **self._frozen}))
        values = getattr(self._runner, "graph_values", {})
        for node in needed_nodes(self.model.graph):
            for name in node.outputs:
                if watch and isinstance(values.get(name), Tensor):
                    watch(node, name, Value.of_tensor(values[name], frozenset(inputs)))
        outputs = {
            port.name: results[port.name].to(Device.DEFAULT).cast(_dtype(port.dtype, results[port.name]))
            for port in self.model.graph.outputs
        }
        self._output_specs = {
            name: (tuple(map(int, tensor.shape)), tensors.dtype_of(tensor), Device.DEFAULT)
            for name, tensor in outputs.items()
        }
        return outputs

    def _private_copy(self) -> Path:
        """The model and its external data, unchunked. tinygrad opens them for writing, which a source may forbid."""
        folder = Path(context.cleanup.enter_context(tempfile.TemporaryDirectory()))
        for name in (self.path.name, *self.model.external_files):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            chunks.joined_sha256(self.path.parent / name, copy_to=folder / name)
        return folder / self.path.name


def _dtype(declared: str, result: Tensor) -> Any:
    return result.dtype if declared == "unknown" else tensors.device_dtype(declared)


def _runner_for(path: Path) -> Any:
    if (runner := getattr(onnx_module(), "OnnxRunner", None)) is None:
        raise KilnError("this tinygrad tree has no OnnxRunner in tinygrad.nn.onnx or tinygrad.frontend.onnx", _USE_OURS)
    if "model" not in inspect.signature(runner).parameters:
        return _explained(lambda: runner(path))
    import onnx  # before 0.11, it takes the parsed file

    return _explained(lambda: runner(getattr(onnx_module(), "onnx_load", onnx.load)(str(path))))


def _explained(step: Callable[[], Any]) -> Any:
    try:
        return step()
    except (KilnError, MemoryError, OSError):
        raise
    except Exception as error:  # the runner refuses a model with whichever exception is nearest
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise KilnError(f"the tree's OnnxRunner failed with {type(error).__name__}: {cause}", _USE_OURS) from error
