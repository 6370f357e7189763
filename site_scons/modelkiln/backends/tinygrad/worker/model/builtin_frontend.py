"""Computes a model with our compiler, for `frontend="builtin"`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals import buffers, exact, graphs, launch
from modelkiln.backends.tinygrad.internals.contract import LINKING, uses
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.model.frontend import Results
from modelkiln.base.errors import KilnError
from modelkiln.compiler import tensors
from modelkiln.compiler.backend import Backend, using
from modelkiln.compiler.interpreter.dynamic_sizes.padding import live_axes, masked
from modelkiln.compiler.interpreter.refusals import refused_output
from modelkiln.compiler.model import Compiler, Emitted, exposed_output
from modelkiln.compiler.sizes import tensor_of
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Model, Port


def tinygrad_backend() -> Backend:
    machine = launch.machine()
    repeat = _repeat if machine.runs_c and uses(LINKING) else None
    questions = graphs.is_cast_from, graphs.is_in_memory, exact.renders
    return Backend(machine, launch.launch, buffers.upload, graphs.windows, *questions, repeat)


def _repeat(*arguments: Any) -> tuple[list[Tensor], list[Tensor]]:
    from modelkiln.backends.tinygrad.internals.loops import repeat  # older trees lack what this imports

    return repeat(*arguments)


class BuiltinFrontend:
    def __init__(
        self, spec: ModelSpec, model: Model, shapes: Mapping[str, tuple[int, ...]], constants: Mapping[str, Array]
    ) -> None:
        self._model, self.shapes = model, dict(shapes)
        folder, is_half = spec.source.parent, spec.arithmetic == "fp16"
        self.compiler = Compiler(
            model, folder, self.shapes, constants, spec.memory_ceiling, is_half, exposed=spec.exposed
        )
        if unsized := [name for name in model.noise if name not in {*shapes, *constants}]:
            self.shapes |= self.compiler.noise_shapes(tinygrad_backend(), unsized)

    def compute(self, inputs: Mapping[str, Tensor]) -> Results:
        with using(backend := tinygrad_backend()):
            return self.compiler.attempts.retrying(lambda: self._results(self._emit(backend, inputs), inputs))

    def intermediates(self, inputs: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        graph = replace(self._model.graph, outputs=tuple(Port(name, "unknown", None) for name in names))
        compiler = replace(self.compiler, model=replace(self._model, graph=graph), keeps_only_tensors=True)
        with using(backend := tinygrad_backend()):
            emitted = compiler.attempts.retrying(lambda: compiler.emit(backend, inputs))
            return {
                name: item.tensor for name, item in emitted.outputs.items() if item.size and not item.is_host_constant
            }

    def _emit(self, backend: Backend, inputs: Mapping[str, Tensor]) -> Emitted:
        launch.prepare([node.kernel for node in self.compiler.graph(backend).walk() if node.kernel])
        return self.compiler.emit(backend, inputs)

    def _results(self, emitted: Emitted, inputs: Mapping[str, Tensor]) -> Results:
        outputs = {port.name: _output(port, emitted.outputs[port.name]) for port in self._model.graph.outputs}
        results = Results(outputs, {}, emitted.refusals.messages, emitted.refusals.number(), emitted)
        olds = {self._model.successor_of(name): tensor for name, tensor in inputs.items()}
        for name, item in emitted.outputs.items():
            if item.extent and name in outputs:
                if item.slices and (name in olds or live_axes(item.extent)[1:]):
                    self.compiler.attempts.blame([item])
                    raise KilnError(f'output "{name}" needs a fixed size')
                self._add_count(name, item, results)
        if results.refusal_number is not None:
            is_refused = results.refusal_number.reshape(()) != 0
            for name, output in outputs.items():
                # State stays as it was, so that the next call can go on.
                is_state = name in olds and (olds[name].shape, olds[name].dtype) == (output.shape, output.dtype)
                outputs[name] = is_refused.where(olds[name] if is_state else refused_output(output), output)
        for name, view in self.compiler.views.items():
            added = exposed_output(name)
            outputs[added] = emitted.outputs[added].tensor.flatten()
            results.exposed[name] = added, view.base.dtype, [("reshape", view.base.shape), *view.moves]
        return results

    def _add_count(self, name: str, padded: Traced, results: Results) -> None:
        assert padded.extent
        axis, *others = live_axes(padded.extent)
        if others:
            raise KilnError(
                f'output "{name}" has more than one size that depends on values',
                "Leave it out with outputs= (--output-name), or pad it in the graph",
            )
        count = f"{name}_count"
        while count in results.outputs or count in self.shapes:
            count += "_"
        results.outputs[count] = tensor_of(padded.extent[axis])
        results.counts_of[name] = {"count": count, "axis": axis}


def _output(port: Port, item: Traced) -> Tensor:
    tensor = masked(item, 0).contiguous() if graphs.walks_every_path() else masked(item, 0)
    return tensor if port.dtype == "unknown" else tensor.cast(tensors.device_dtype(port.dtype))
