"""The compiler's entry point. The flow is: record the model as a graph, run the passes, emit tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.base.errors import KilnError
from modelkiln.compiler import tensors
from modelkiln.compiler.backend import Backend, using
from modelkiln.compiler.camera import with_cameras
from modelkiln.compiler.emit import emit
from modelkiln.compiler.interpreter.attempts import Attempts
from modelkiln.compiler.interpreter.interpreter import Interpreter
from modelkiln.compiler.interpreter.noise import Unsized
from modelkiln.compiler.interpreter.recorder import Recorder
from modelkiln.compiler.interpreter.refusals import Refusals
from modelkiln.compiler.interpreter.scope import Item
from modelkiln.compiler.ir import PADDED, Graph, Value
from modelkiln.compiler.passes.order import run_passes
from modelkiln.compiler.traced import Traced
from modelkiln.compiler.views import View, view_of
from modelkiln.kernels.kernel import Shape
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.arrays import Array, numpy_dtype
from modelkiln.onnx.graph import Model


@dataclass(frozen=True)
class Emitted:
    """One call of a model on tensors."""

    graph: Graph
    values: dict[Value, Traced]
    refusals: Refusals

    @cached_property
    def outputs(self) -> dict[str, Traced]:
        return {name: self.values[value] for name, value in self.graph.outputs.items()}


@dataclass
class Compiler:
    """Compiles one model. `shapes` are those of its live inputs, and `constants` are its frozen inputs."""

    model: Model
    # The folder that holds the model's external data.
    folder: Path
    shapes: Mapping[str, Shape]
    constants: Mapping[str, Array] = field(default_factory=dict)
    # A tensor of more bytes than this is refused.
    memory: int | None = None
    uses_float16: bool = False
    # Whether an output that is no tensor, such as a sequence, is dropped. Otherwise it is an error.
    keeps_only_tensors: bool = False
    # The names of values that the graph also returns. They are added after the passes, and so change no kernel.
    exposed: Sequence[str] = ()
    # See `Graph.layouts`.
    layouts: dict[Any, Any] | None = None
    # For each exposed value that the passes kept, where it lies in the output that `exposed_output` names.
    views: dict[str, View] = field(default_factory=dict, init=False)
    attempts: Attempts = field(default_factory=Attempts, init=False)
    _graphs: dict[tuple[Machine, int], Graph] = field(default_factory=dict, init=False)
    _uploaded: dict[Value, Traced] = field(default_factory=dict, init=False)

    def record(self, backend: Backend, others: Mapping[str, Item] | None = None) -> Graph:
        """Interpret the model on tensors with no contents, and write down each node with its shapes."""
        recorder, graph = Recorder(), self.model.graph
        interpreter = self._interpreter(recorder)
        with using(backend.for_shapes_only()):
            live = {port.name: _placeholder(port.name, self.shapes, port.dtype) for port in graph.inputs}
            frozen = {name: Traced.of_array(array) for name, array in self.constants.items()}
            inputs = {name: item for name, item in live.items() if item} | frozen | dict(others or {})
            self.attempts.longest_axis = max((size for shape in self.shapes.values() for size in shape), default=1)
            results = interpreter.run(graph, inputs, interpreter.scope({}))
        for message in self.attempts.unconfirmed.values():
            raise KilnError(message)
        outputs = {}
        for port, result in zip(graph.outputs, results, strict=True):
            if isinstance(result, Traced):
                outputs[port.name] = recorder.value(result)
            elif not self.keeps_only_tensors:
                raise KilnError(f'output "{port.name}" is not a tensor', "Export the model with tensors as its outputs")
        live_values = [recorder.value(item) for item in live.values() if item and item.sources]
        recorded = Graph(live_values, recorder.nodes, outputs, self.model.weight_bytes, self.uses_float16)
        recorded.layouts = self.layouts
        return with_cameras(recorded, self.model.cameras, backend.machine) if self.model.cameras else recorded

    def noise_shapes(self, backend: Backend, names: list[str]) -> dict[str, Shape]:
        """The shapes of the noise inputs that take their shape from another tensor."""
        unsized = {name: Unsized(name) for name in names}
        self.attempts.retrying(lambda: self.record(backend, unsized))
        return {name: noise.shape for name, noise in unsized.items()}

    def graph(self, backend: Backend, show: Callable[[str, Graph], None] | None = None) -> Graph:
        """The graph after all passes. `show` is called with each pass's name and result."""
        key = backend.machine, self.attempts.failures
        if key not in self._graphs or show:
            graph, machine = self.record(backend), backend.machine
            self._graphs[key] = self._exposing(graph, machine) if self.exposed else run_passes(graph, machine, show)
        return self._graphs[key]

    def _exposing(self, recorded: Graph, machine: Machine) -> Graph:
        """Run the passes, and then make an output of the buffer in which each exposed value lies."""
        wanted, values = set(self.exposed), dict[str, Value]()
        # A function or a subgraph may use the same names.
        spans = {node.span for node in self.model.graph.nodes}

        def collect(_: str, graph: Graph) -> None:
            for node in graph.nodes:
                if any(source.span in spans for source in node.sources) and not node.kind.startswith(PADDED):
                    values.update({value.name: value for value in node.outputs if value and value.name in wanted})

        graph = run_passes(replace(recorded, stores_all_bytes=True), machine, collect)
        computed = {value for node in graph.nodes for value in node.outputs}
        self.views = {name: view for name, value in values.items() if (view := view_of(value)).base in computed}
        added = {exposed_output(name): view.base for name, view in self.views.items()}
        return replace(graph, outputs={**graph.outputs, **added})

    def emit(self, backend: Backend, inputs: Mapping[str, Tensor]) -> Emitted:
        """Call the model on tensors. The caller must hold `using(backend)` while it reads the results."""
        graph, interpreter = self.graph(backend), self._interpreter(None)
        given = {
            value: replace(Traced.of_tensor(inputs[value.name], frozenset([value.name])), dtype=value.dtype)
            for value in graph.inputs
        }
        return Emitted(graph, emit(graph, given, self._uploaded, interpreter), interpreter.refusals)

    def _interpreter(self, recorder: Recorder | None) -> Interpreter:
        return Interpreter(self.model, self.folder, self.memory, self.attempts, recorder)


def exposed_output(name: str) -> str:
    return f"{name} (exposed)"


def _placeholder(name: str, shapes: Mapping[str, Shape], dtype: str) -> Traced | None:
    """A live input. An integer narrower than a byte arrives in a byte, but keeps its declared type and range."""
    if (shape := shapes.get(name)) is None:
        return None
    if 0 in shape:
        return Traced.of_array(np.empty(shape, numpy_dtype(dtype)))
    return Traced(shape, dtype, lambda: tensors.upload(shape, dtype, []), sources=frozenset([name]))
