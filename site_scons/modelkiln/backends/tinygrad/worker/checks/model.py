"""Call a loaded model as its users do, and compare it with the oracle."""

import functools
import importlib.util
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from tinygrad import Device

from modelkiln.backends.tinygrad.internals.unpickle import unpickle
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.runtime.ports import variant_of
from modelkiln.backends.tinygrad.runtime.runner import call, call_in_sequence
from modelkiln.backends.tinygrad.worker.checks.edges import judge_edges
from modelkiln.backends.tinygrad.worker.checks.expectation import Expectation, expectation
from modelkiln.backends.tinygrad.worker.checks.stored_calls import StoredCalls, keep_for_the_device
from modelkiln.base.errors import CheckFailed, about, error_text
from modelkiln.core.receipt import NO_ORACLE, Check
from modelkiln.onnx.arrays import Array, is_float
from modelkiln.onnx.shapes import quoted
from modelkiln.oracles.calls import Arrays, Call, Expected, Measure, Rounding
from modelkiln.oracles.judge import judge
from modelkiln.oracles.metrics import accuracy, measured_outputs
from modelkiln.oracles.rounding import measure
from modelkiln.workers.process import context

if TYPE_CHECKING:
    from modelkiln.backends.tinygrad.worker.checks.held import Twin

_USE_A_RECORDING = "; `modelkiln expect` records its outputs on a machine with onnxruntime"


class Subject(Protocol):
    """What is checked: a pickle, or a C library. runtime/runner.py says what each method does."""

    def call(self, inputs: Arrays) -> Arrays: ...

    def call_in_sequence(self, calls: Sequence[Arrays], state: Collection[str]) -> list[Arrays]: ...


@dataclass(frozen=True)
class Pickled:
    loaded: Mapping[Any, Any]

    def call(self, inputs: Arrays) -> Arrays:
        return call(self.loaded, inputs)

    def call_in_sequence(self, calls: Sequence[Arrays], state: Collection[str]) -> list[Arrays]:
        return [*call_in_sequence(self.loaded, calls, state)]


def check(subject: Subject, spec: ModelSpec, for_device: Path | None) -> list[Check]:
    """Check a model. What a device needs to do the same is stored beside the artifact `for_device`, if any."""
    with (context.scratch / spec.expectation_file).open("rb") as file:
        return _checks(subject, pickle.load(file), spec, "outputs", for_device)


def check_model(loaded: Mapping[Any, Any], spec: ModelSpec, name: str) -> Check:
    """Check `{run, input_specs, output_specs}` against the ONNX file, with the oracle in this process."""
    inputs, outputs = (
        {n: tuple(port[0]) for n, port in loaded[key].items()} for key in ("input_specs", "output_specs")
    )
    outputs = {port: shape for port, shape in outputs.items() if port not in loaded.get("counts_of", ())}
    return _checks(Pickled(loaded), expectation(spec, inputs, outputs), spec, name, None)[0]


def outputs_of(subject: Subject, expected: Expected) -> list[Arrays]:
    """What the artifact returns in each call."""
    return [outputs for inputs in expected.sequences() for outputs in subject.call_in_sequence(inputs, expected.state)]


def _checks(
    subject: Subject, expectation: Expectation, spec: ModelSpec, name: str, for_device: Path | None
) -> list[Check]:
    if Device.DEFAULT in ("CPU", "CUDA"):
        expectation = replace(expectation, tolerance=replace(expectation.tolerance, may_flush=False))
    expected = expectation.expected
    actual, rounding = outputs_of(subject, expected), _rounding_of(expectation, spec)
    with about(spec.display_name):
        if not expected.has_outputs:
            _require_finite(actual[0])
            return [no_oracle(name, expected), *_accuracy(expected, actual, spec)]
        if (wanted := {key for each in expected.calls for key in each.outputs}) - actual[0].keys():
            raise CheckFailed(f"the artifact returns {quoted(actual[0])}, not {quoted(sorted(wanted))}")
        run = subject.call
        passed: Check | str = ""
        if spec.twin and (twin := _load_twin(spec.twin, spec.variant)):
            passed = check_held(twin, run, actual, expectation, spec, spec.twin.runs_the_same_kernels)
        if isinstance(passed, str):
            plain = with_edges(_judged(actual, expectation, spec, name, rounding), run, expectation, spec, rounding)
            passed = replace(plain, note="; ".join(filter(None, [plain.note, passed])))
        if Device.DEFAULT == "CUDA" and isinstance(subject, Pickled) and name == "outputs":
            from modelkiln.backends.tinygrad.worker.checks.as_graph import require_same_bits

            require_same_bits(subject.loaded, expected.calls, spec.source)
        checks = [passed, *_accuracy(expected, actual, spec)]
    if for_device:
        measured = measured_outputs(expected, actual[0], spec.metric)
        stored = StoredCalls(expected, expectation.tolerance, rounding(False), measured)
        keep_for_the_device(stored, for_device, spec.variant_number)
    return checks


def _load_twin(twin: jobs.Twin, variant: str) -> "Twin | None":
    from modelkiln.backends.tinygrad.worker.checks.held import twin_of

    if twin.is_cross_built:
        from modelkiln.backends.tinygrad.internals.cross_cpu import use_host_kernels

        use_host_kernels(twin.file.parent)
    return twin_of(loaded) if "exposed" in (loaded := dict(variant_of(unpickle(twin.file, None), variant))) else None


def check_held(
    twin: "Twin",
    run: Callable[[Arrays], Arrays],
    actual: list[Arrays],
    plain: Expectation,
    spec: ModelSpec,
    runs_the_same_kernels: bool,
) -> Check | str:
    """Check a quantized model layer by layer. Or say why that settles nothing, so that the plain check must decide."""
    from modelkiln.backends.tinygrad.worker.checks.held import Holding

    try:
        held = (holding := Holding(twin, actual, plain, spec)).expectation()
        rounding = _rounding_of(held, spec)
        return with_edges(_judged(actual, held, spec, "outputs", rounding), run, held, spec, rounding)
    except CheckFailed:
        if holding.is_decisive(run, runs_the_same_kernels):
            raise
        return "the check by layers failed, but does not settle this model"
    except MemoryError:
        raise
    except Exception as error:  # Each runtime has exception types of its own.
        return f"the check by layers could not run ({error_text(str(error))[:200] or type(error).__name__})"


def compare_with_oracle(
    actual: list[Arrays], expectation: Expectation, spec: ModelSpec, name: str, sampled_from: str
) -> tuple[Check, bool]:
    """Judge a model's outputs. Also says whether they missed the strict tolerance, so that rounding was measured."""
    rounding = _rounding_of(expectation, spec)
    return _judged(actual, expectation, spec, name, rounding, sampled_from), rounding.cache_info().currsize > 0


def with_edges(
    passed: Check,
    run: Callable[[Arrays], Arrays],
    expectation: Expectation,
    spec: ModelSpec,
    rounding: Measure | None = None,
    may_differ: bool = False,
) -> Check:
    """Add the edge calls to a check that has passed. With `may_differ`, a difference only makes it weak."""
    verdict = judge_edges(run, expectation, spec, rounding or _rounding_of(expectation, spec))
    oracle = expectation.expected.oracle
    if not verdict.failed:
        return replace(passed, note=f"{passed.note}; also on {', '.join(verdict.passed)}") if verdict.passed else passed
    edge, failure = verdict.failed
    cause = f"output {failure.subject} differs from {oracle} on inputs of {edge.style}: {failure.detail}"
    if may_differ:
        return replace(passed, weak="; ".join(filter(None, [passed.weak, f"under the script's tinygrad, {cause}"])))
    raise _differing(cause, Call(edge.inputs, edge.outputs), expectation, spec)


def _differing(cause: str, failed: Call, expectation: Expectation, spec: ModelSpec) -> CheckFailed:
    where = "A build with onnxruntime and no expected= names the first node that diverges"
    if expectation.is_held:
        where = "The fault lies after the last quantizers, which all agree"
    elif (runtime := expectation.expected.runtime) is not None:
        from modelkiln.backends.tinygrad.worker.checks.divergence import first_divergence

        where = first_divergence(spec, runtime, failed, expectation.tolerance)
    return CheckFailed(
        f"{cause}. {where}",
        "Nothing was published. If the inputs do not suit the model, give sample= (--sample); if the error is "
        "acceptable, rtol= and atol= (--rtol, --atol)",
    )


def no_oracle(name: str, expected: Expected, model: str = "this model") -> Check:
    advice = "" if importlib.util.find_spec("onnxruntime") else _USE_A_RECORDING
    return Check(name, "not run", f"no oracle can run {model} ({expected.oracle}){advice}", gap=NO_ORACLE)


def _rounding_of(expectation: Expectation, spec: ModelSpec) -> "functools._lru_cache_wrapper[Rounding | None]":
    expected, arithmetic = expectation.expected, expectation.tolerance.arithmetic
    measured = functools.cache(lambda: measure(expected, spec.scan(), spec.source, expectation.constants, arithmetic))

    @functools.cache
    def rounding(is_brief: bool) -> Rounding | None:
        if expected.runtime is None:
            return expectation.rounding
        context.progress("measuring its rounding")
        return measured()(is_brief)

    return rounding


def _judged(
    actual: list[Arrays],
    expectation: Expectation,
    spec: ModelSpec,
    name: str,
    rounding: Measure,
    sampled_from: str = "",
) -> Check:
    expected, tolerance = expectation.expected, expectation.tolerance
    verdict = judge(expected, actual, tolerance, rounding, measured_outputs(expected, actual[0], spec.metric))
    if failure := verdict.failure:
        cause = f"output {failure.subject} differs from {expected.oracle}: {failure.detail} ({verdict.note})"
        raise _differing(cause, expected.calls[failure.number], expectation, spec)
    note = f"{expected.oracle} on {expected.describe_calls(sampled_from)}; {verdict.note}"
    return Check(name, "passed", note, verdict.largest, verdict.weak)


def _accuracy(expected: Expected, actual: list[Arrays], spec: ModelSpec) -> list[Check]:
    if spec.variants and spec.sample and all(call.origin != "sample" for call in expected.calls):
        return []  # the samples have other variants' shapes
    checks = accuracy(expected, actual, spec.metric)
    if checks and checks[0].status == "failed":
        raise CheckFailed(
            f"it is not accurate enough: {checks[0].note}",
            "Nothing was published. Calibrate the model better, or set another metric= (--metric)",
        )
    return checks


def _require_finite(outputs: Mapping[str, Array]) -> None:
    for name, array in outputs.items():
        if is_float(array.dtype.name) and not np.isfinite(array).all():
            raise CheckFailed(
                f'output "{name}" is not finite, and no oracle can say whether it should be',
                "Give inputs that suit the model with sample= (--sample), or verify=False (--no-verify)",
            )
