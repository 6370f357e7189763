"""Run an ONNX file on an oracle, as one side of `modelkiln diff` or for `modelkiln run`. It imports no tinygrad."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from modelkiln.backends.tinygrad.recipes.diff_jobs import STATEFUL_STEPS, CallOnnx, Observed, ObserveOnnx, inputs_path
from modelkiln.backends.tinygrad.worker.diff.steps import step_path, write_step
from modelkiln.backends.tinygrad.worker.samples import samples_for
from modelkiln.base.errors import KilnError, about
from modelkiln.onnx.graph import Model
from modelkiln.onnx.npz import described, write_npz
from modelkiln.onnx.preflight import scan
from modelkiln.onnx.shapes import bind_shapes, quoted
from modelkiln.oracles.calls import Arrays
from modelkiln.oracles.expected import expect, first_line
from modelkiln.oracles.inputs import constant_inputs
from modelkiln.oracles.runtimes import RUNTIMES, Runtime
from modelkiln.oracles.samples import Sample, load_samples
from modelkiln.workers.process import context


def observe_onnx(task: ObserveOnnx) -> Observed:
    """Also leave each step's inputs for the other side, as only the graph shows which values are valid."""
    spec = task.model
    model = spec.scan()
    try:
        shapes, samples = _shapes_and_samples(model, task)
    except KilnError as error:
        if not spec.sample:
            raise KilnError(error.cause, "Give inputs with --sample.") from None
        return Observed(bad_sample=str(error))
    if lacking := [port.name for port in model.passed_inputs if port.name not in {*shapes, *spec.constants}]:
        raise KilnError(f"it takes {quoted(lacking)}, which the other side does not")
    constants = constant_inputs(model, spec.constants, spec.shapes)
    dtypes = {port.name: port.dtype for port in model.graph.inputs}
    values = {name: np.array(sizes, dtypes[name]).reshape(shapes[name]) for name, sizes in task.values.items()}
    first = [replace(each, inputs=values | each.inputs) for each in samples[:1] or [Sample("", {})] * bool(values)]
    expected = expect(model, spec.source, shapes, constants, first)
    if expected.runtime is None:
        raise KilnError(f"no oracle runs it: {expected.oracle}")
    runtime, carried = expected.runtime(model, spec.source), Arrays()
    usual = [call.inputs for call in expected.calls if call.origin != "extra"]
    steps = task.steps or len(samples) or (STATEFUL_STEPS if expected.state else len(usual))
    for step in range(steps):
        context.progress(f"step {step + 1} of {steps}")
        inputs = usual[step % len(usual)] | values | (samples[step % len(samples)].inputs if samples else {}) | carried
        outputs = _outputs(runtime, inputs | constants)
        carried = {name: outputs[model.successor_of(name)] for name in expected.state}
        write_npz(inputs_path(task.folder, task.side, step), inputs)
        write_step(step_path(task.folder, task.side, step), outputs)
    return Observed(
        ports=described(inputs, "input ") | described(outputs, "output "),
        metadata=model.metadata,
        state=expected.state,
        sampled=sorted({name for each in samples for name in each.inputs}),
        oracle=expected.oracle,
        steps=steps,
    )


def _shapes_and_samples(model: Model, task: ObserveOnnx) -> tuple[Mapping[str, tuple[int, ...]], list[Sample]]:
    if task.shapes is not None:
        shapes = {name: tuple(shape) for name, shape in task.shapes.items()}
        return shapes, samples_for(task.model, model, shapes)
    samples = load_samples(task.model.sample, model)
    given = {name: array.shape for each in samples[:1] for name, array in each.inputs.items()}
    return bind_shapes(model.graph.inputs, {**task.model.shapes, **given}), samples


def call_onnx(task: CallOnnx) -> dict[str, str]:
    path, failures = task.asked.artifact, list[str]()
    model = scan(path)
    with about(path):
        (sample,) = load_samples(task.asked.inputs, model)
        for port in (port for port in model.graph.inputs if port.name not in sample.inputs):
            raise KilnError(f'input "{port.name}" is missing', f"Add it to {task.asked.inputs.name}")
        bind_shapes(model.graph.inputs, {name: array.shape for name, array in sample.inputs.items()})
        for kind in (kind for kind in RUNTIMES if kind.suits(model)):
            try:
                runtime = kind(model, path)
            except Exception as error:  # Each runtime has exception types of its own.
                failures.append(first_line(error))
                continue
            write_npz(task.asked.outputs, outputs := _outputs(runtime, sample.inputs))
            return described(outputs)
        raise KilnError(f"no oracle runs it ({failures[0]})", "Install onnxruntime, or build the model and run that")


def _outputs(runtime: Runtime, inputs: Arrays) -> Arrays:
    try:
        outputs = runtime.run(inputs)
    except Exception as error:  # Each runtime has exception types of its own.
        raise KilnError(f"{runtime.name} fails on these inputs ({first_line(error)})") from None
    if others := [name for name, value in outputs.items() if not isinstance(value, np.ndarray | np.generic)]:
        raise KilnError(f"the output {quoted(others)} is no tensor")
    return {name: np.asarray(value) for name, value in outputs.items()}
