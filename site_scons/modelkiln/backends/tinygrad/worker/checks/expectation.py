"""Get a model's expected outputs from the oracle, in a process that runs no tinygrad."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from modelkiln.backends.tinygrad.constants import HAS_SAMPLES
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.samples import samples_for
from modelkiln.base.errors import KilnError, about
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.interface import Interface
from modelkiln.oracles.calls import EdgeCall, Expected, Rounding
from modelkiln.oracles.edge_inputs import TINY
from modelkiln.oracles.expected import expect, with_given_outputs, with_reference
from modelkiln.oracles.inputs import constant_inputs
from modelkiln.oracles.quantizers import decided_by, live_quantizers
from modelkiln.oracles.runtimes import RUNTIMES, Runtime
from modelkiln.oracles.samples import Sample
from modelkiln.oracles.tolerance import Tolerance, tolerance_for
from modelkiln.workers.process import context


@dataclass(frozen=True)
class Expectation:
    expected: Expected
    tolerance: Tolerance
    constants: Mapping[str, Array]
    # What an expected-outputs file says of this arithmetic's rounding.
    rounding: Rounding | None = None
    # The names of the quantizers' integers to which the oracle can be held, and whether it is.
    holdable: Sequence[str] = ()
    is_held: bool = False

    def leaves_out(self, edge: EdgeCall) -> bool:
        """A device that flushes subnormal float16 values has no one right answer for tiny inputs."""
        return edge.style == TINY and self.tolerance.may_flush and self.tolerance.arithmetic == "float16"


def ask_oracle(task: jobs.AskOracle) -> jobs.Asked:
    inputs, outputs = ({name: tuple(shape) for name, shape in side.items()} for side in (task.inputs, task.outputs))
    try:
        found = expectation(task.model, inputs, outputs, RUNTIMES[:1] if task.onnxruntime_only else RUNTIMES)
    except KilnError:
        if not (task.onnxruntime_only and task.model.sample):
            raise
        return jobs.Asked(False)
    with (context.scratch / task.model.expectation_file).open("wb") as file:
        pickle.dump(found, file, protocol=5)
    if any(call.origin == "sample" for call in found.expected.calls):
        (context.scratch / HAS_SAMPLES).touch()
    return jobs.Asked(found.expected.runtime is not None or task.model.expected is not None, found.holdable)


def expectation(
    spec: ModelSpec,
    inputs: Mapping[str, tuple[int, ...]],
    outputs: Mapping[str, tuple[int, ...]],
    runtimes: Sequence[type[Runtime]] = RUNTIMES,
    observed: Sequence[Sample] = (),
) -> Expectation:
    """`observed` has the inputs that a script gave the model."""
    path = spec.source
    model = spec.scan()
    tolerance = tolerance_for(model, spec.rtol, spec.atol, spec.precision)
    if spec.expected:
        from modelkiln.backends.tinygrad.worker.checks.recorded import recording_for

        found = recording_for(model, spec)
        expected = replace(found.expected, oracle=f"{found.expected.oracle} (recorded)")
        return Expectation(expected, tolerance, {}, found.roundings.get(tolerance.arithmetic))
    with about(spec.display_name):
        constants = constant_inputs(model, spec.constants, spec.shapes)
        samples = [*samples_for(spec, model, inputs), *observed]
        expected = expect(
            model, path, inputs, constants, samples, outputs, runtimes, precision=spec.precision, with_edges=True
        )
        as_baselines = spec.is_calibrated or (bool(spec.metric) and not spec.reference)
        expected = with_given_outputs(expected, model, samples, as_baselines)
        if spec.reference:
            interface = Interface(reshaped=spec.interface.reshaped) if spec.is_calibrated else None
            expected = with_reference(expected, spec.reference, constants, interface, model.cameras)
    # Outputs that a sample gives must be matched as they are.
    can_hold = expected.runtime is not None and (as_baselines or not any(sample.outputs for sample in samples))
    holdable = [name for node in live_quantizers(model, inputs) for name in decided_by(node)] if can_hold else []
    return Expectation(expected, tolerance, constants, holdable=holdable)
