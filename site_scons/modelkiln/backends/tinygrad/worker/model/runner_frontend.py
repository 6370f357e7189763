"""Computes a model with the compiler tree's own `OnnxRunner`, for `frontend="tinygrad"`."""

import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals.buffers import to_tensor
from modelkiln.backends.tinygrad.internals.graphs import onnx_module
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.model.frontend import Results
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.compiler.tensors import device_dtype
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Model
from modelkiln.workers.process import context

_USE_OURS = 'Use frontend="builtin"'


class RunnerFrontend:
    def __init__(
        self, spec: ModelSpec, model: Model, shapes: Mapping[str, tuple[int, ...]], constants: Mapping[str, Array]
    ) -> None:
        self._ports, self.shapes = model.graph.outputs, shapes
        self._runner = _runner_for(_private_copy(spec.source, model))
        self._frozen = {name: to_tensor(array) for name, array in constants.items()}

    def compute(self, inputs: Mapping[str, Tensor]) -> Results:
        results = _explained(lambda: self._runner({**inputs, **self._frozen}))
        outputs = {port.name: results[port.name].to(Device.DEFAULT) for port in self._ports}
        typed = {p.name: outputs[p.name].cast(device_dtype(p.dtype)) for p in self._ports if p.dtype != "unknown"}
        return Results(outputs | typed)

    def intermediates(self, inputs: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        self.compute(inputs)
        values = getattr(self._runner, "graph_values", {})
        return {name: values[name] for name in names if isinstance(values.get(name), Tensor) and values[name].numel()}


def _private_copy(path: Path, model: Model) -> Path:
    """The model and its external data, unchunked. tinygrad opens them for writing, which a source may forbid."""
    folder = Path(context.cleanup.enter_context(tempfile.TemporaryDirectory()))
    for name in (path.name, *model.external_files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        chunks.joined_sha256(path.parent / name, copy_to=folder / name)
    return folder / path.name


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
