"""Chooses an oracle and inputs that it accepts, and records what a right artifact returns for them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from modelkiln.base.errors import KilnError
from modelkiln.cameras.inputs import CameraInput
from modelkiln.onnx.accuracy import DECLARED_STATE_STEPS, STATE_STEPS
from modelkiln.onnx.arrays import Array, is_float
from modelkiln.onnx.graph import Model
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.preflight import scan
from modelkiln.oracles import edge_inputs
from modelkiln.oracles.calls import Arrays, Call, EdgeCall, Expected
from modelkiln.oracles.camera import preprocessed
from modelkiln.oracles.inputs import EXTRA_STYLES, STYLES, Generator, converted
from modelkiln.oracles.judge import blind_parts
from modelkiln.oracles.parts import layouts_of
from modelkiln.oracles.probes import intermediates
from modelkiln.oracles.runtimes import RUNTIMES, OnnxRuntime, ReferenceEvaluator, Runtime
from modelkiln.oracles.samples import Sample
from modelkiln.oracles.tolerance import tolerance_for

CALLS = 3
# Of each extra style.
_EXTRA_CALLS = 2
# Better inputs are sought for a part that would be blind at this many times the tolerance.
_MARGIN = 4
_GIVE_A_SAMPLE = 'Supply real inputs: sample="inputs.npz" or --sample inputs.npz. Or freeze a setting with constants='


class _UnsuitableError(Exception):
    """The oracle ran, but its outputs are no basis for a check."""


def expect(
    model: Model,
    path: Path,
    shapes: Mapping[str, tuple[int, ...]],
    constants: Mapping[str, Array] | None = None,
    samples: Sequence[Sample] = (),
    output_shapes: Mapping[str, tuple[int, ...]] | None = None,
    runtimes: Sequence[type[Runtime]] = RUNTIMES,
    generator: Generator | None = None,
    precision: str = "float32",
    with_edges: bool = False,
) -> Expected:
    """Run an oracle on the samples and on generated inputs. `shapes` covers the inputs that are not frozen."""
    generator = generator or Generator(model, path.parent, shapes)
    generator.resemble([sample.inputs for sample in samples])
    complete = bool(samples) and all(sample.inputs.keys() >= shapes.keys() for sample in samples)
    unable: list[str] = []
    unsuitable = None
    for kind in runtimes:
        if not kind.suits(model):
            continue
        try:
            runtime = kind(model, path)
        except Exception as error:  # Each runtime has exception types of its own.
            unable.append(f"{_title(kind)}: {first_line(error)}")
            continue
        script = _Script(model, path, runtime, generator, constants or {}, output_shapes or {})
        for style in STYLES[:1] if complete else generator.attempts(STYLES):
            try:
                calls = script.beside(samples, style) if samples else script.generated(style)
            except _UnsuitableError as error:
                unsuitable = unsuitable or f"{runtime.name} {error}"
            except Exception as error:
                failure = first_line(error)
                # A kernel that rejects the values; not a type that onnxruntime's Python API cannot pass.
                if kind is OnnxRuntime and "Status Message" in str(error):
                    unsuitable = unsuitable or f"{runtime.name} fails ({failure})"
                unable.append(f"{_title(kind)}: {failure}")
            else:
                del runtime
                edges = script.edges(calls[0].inputs) if with_edges else []
                return replace(script.strengthened(calls, precision), edges=edges)
        if unsuitable and not samples:
            break
    if unsuitable and samples:
        raise KilnError(f"cannot check it: on the sample, {unsuitable}", "Correct the sample or the shapes")
    if unsuitable:
        raise KilnError(f"cannot check it: on generated inputs, {unsuitable}", _GIVE_A_SAMPLE)
    reasons = "; ".join({reason.split(":")[0]: reason for reason in reversed(unable)}.values())
    calls = [Call(generator.inputs("unit", 0) | sample.inputs, {}, "sample") for sample in samples]
    return Expected(None, reasons, calls or [Call(generator.inputs("unit", 0), {})])


def with_given_outputs(expected: Expected, model: Model, samples: Sequence[Sample], as_baselines: bool) -> Expected:
    """Take in the outputs that the samples hold: for a metric to measure against, or in the oracle's place."""
    calls = list(expected.calls)
    for number, sample in enumerate(samples):
        if as_baselines:
            calls[number] = replace(calls[number], baseline=sample.outputs)
        else:
            given = {
                p.name: converted(sample.outputs[p.name], p, "output")
                for p in model.graph.outputs
                if p.name in sample.outputs
            }
            calls[number] = replace(calls[number], outputs=calls[number].outputs | given)
    if as_baselines or not any(sample.outputs for sample in samples):
        return replace(expected, calls=calls)
    oracle = f"the sample's own outputs and {expected.oracle}" if expected.runtime else "the sample's own outputs"
    first = next(call.outputs for call in calls if call.outputs)
    layouts = expected.layouts or layouts_of(model, calls[0].inputs, first, lambda names: {})
    return replace(expected, oracle=oracle, calls=calls, layouts=layouts)


def with_reference(
    expected: Expected,
    path: Path,
    constants: Mapping[str, Array],
    interface: Interface | None = None,
    cameras: Mapping[str, CameraInput] | None = None,
) -> Expected:
    """Give each sample the reference model's outputs as its baseline."""
    model, failures = scan(path, interface=interface), []
    for kind in (kind for kind in RUNTIMES if kind.suits(model)):
        try:
            runtime, calls = kind(model, path), list(expected.calls)
            for number, call in enumerate(calls):
                if call.origin == "sample":
                    given = {**preprocessed(cameras or {}, call.inputs), **constants}
                    results = runtime.run(
                        {p.name: converted(given[p.name], p) for p in model.graph.inputs if p.name in given}
                    )
                    calls[number] = replace(call, baseline={name: np.asarray(a) for name, a in results.items()})
            return replace(expected, calls=calls, reference=path.name)
        except Exception as error:  # Each runtime has exception types of its own.
            failures.append(f"{_title(kind)}: {first_line(error)}")
    raise KilnError(
        f"the reference {path.name} does not run on the sample ({failures[0]})",
        "Give a model with the same inputs and outputs, and install onnxruntime",
    )


@dataclass
class _Script:
    model: Model
    path: Path
    runtime: Runtime | None
    generator: Generator
    constants: Mapping[str, Array]
    output_shapes: Mapping[str, tuple[int, ...]]
    state: list[str] = field(default_factory=list)

    def generated(self, style: str, given: Arrays | None = None) -> list[Call]:
        origin = "generated" if given is None else "repeated"
        calls = [self._call(style, 0, given or {}, origin)]
        inputs, outputs, successor = calls[0].inputs, calls[0].outputs, self.model.successor_of
        self.state = [name for name, array in inputs.items() if _alike(array, outputs.get(successor(name)))]
        steps = DECLARED_STATE_STEPS if self.model.state else STATE_STEPS
        for turn in range(1, steps if self.state else CALLS if given is None else 1):
            carried = {name: calls[-1].outputs[successor(name)] for name in self.state}
            calls.append(replace(self._call(style, turn, (given or {}) | carried, origin), follows=bool(carried)))
        return calls

    def beside(self, samples: Sequence[Sample], style: str) -> list[Call]:
        """A call for each sample, and then generated ones, if any suit the model."""
        calls = [self._call(style, turn, sample.inputs, "sample") for turn, sample in enumerate(samples)]
        for other in self.generator.attempts(STYLES):
            try:
                return calls + self.generated(other)
            except Exception:  # The samples alone must do.
                continue
        repeated = self.generated(style, samples[0].inputs)
        return calls + (repeated if self.state else [])

    def strengthened(self, calls: list[Call], precision: str) -> Expected:
        """Add calls on other inputs, where those show a part that the first ones left blind."""
        assert self.runtime is not None
        kind, feeds = type(self.runtime), {**calls[0].inputs, **self.constants}

        def shapes_of(names: list[str]) -> dict[str, tuple[int, ...]]:
            self.runtime = None  # so that the weights are not held twice
            return {name: np.shape(a) for name, a in intermediates(kind, self.model, self.path, feeds, names).items()}

        name = self.runtime.name
        expected = Expected(
            kind, name, calls, self.state, layouts_of(self.model, calls[0].inputs, calls[0].outputs, shapes_of)
        )
        tolerance = tolerance_for(self.model, precision=precision).strict()
        tolerance = replace(tolerance, rtol=_MARGIN * tolerance.rtol)
        blind = blind_parts(expected, tolerance)
        for style in EXTRA_STYLES:
            if not blind:
                break
            try:
                self.runtime = self.runtime or kind(self.model, self.path)
                extra = [self._call(style, turn, {}, "extra") for turn in range(_EXTRA_CALLS)]
            except Exception:  # These inputs do not suit the model.
                continue
            better = replace(expected, calls=expected.calls + extra)
            if (still := blind_parts(better, tolerance)) < blind:
                expected, blind = better, still
        return expected

    def edges(self, ordinary: Arrays) -> list[EdgeCall]:
        """A call in each edge style that the oracle accepts, if need be with the integers left as they were."""
        found: list[EdgeCall] = []
        tried = [ordinary]
        for style in edge_inputs.STYLES:
            for floats_only in (False, True):
                inputs = self.generator.edge_inputs(style, ordinary, floats_only)
                if any(
                    all(np.array_equal(array, earlier[name]) for name, array in inputs.items()) for earlier in tried
                ):
                    break
                tried.append(inputs)
                with contextlib.suppress(Exception):  # These inputs do not suit the model.
                    found.append(EdgeCall(style, inputs, self._answered(inputs, "generated").outputs))
                    break
        return found

    def _call(self, style: str, turn: int, given: Arrays, origin: str) -> Call:
        return self._answered(self.generator.inputs(style, turn, given), origin)

    def _answered(self, inputs: Arrays, origin: str) -> Call:
        assert self.runtime is not None
        results = self.runtime.run({**inputs, **self.constants})
        outputs = {name: np.array(value) for name, value in results.items()}
        for name, array in outputs.items():
            # A sample may hold infinities on purpose. The artifact must then put them in the same places.
            if origin in ("generated", "extra") and is_float(array.dtype.name) and not np.isfinite(array).all():
                raise _UnsuitableError(f'gives values that are not finite in output "{name}"')
            if array.shape != (shape := self.output_shapes.get(name, array.shape)):
                raise _UnsuitableError(f'gives output "{name}" the shape {array.shape}, not {shape}')
        return Call(inputs, outputs, origin)


def _alike(array: Array, other: Array | None) -> bool:
    return other is not None and (array.shape, array.dtype) == (other.shape, other.dtype)


def _title(kind: type[Runtime]) -> str:
    return "onnx's reference evaluator" if kind is ReferenceEvaluator else "onnxruntime"


def first_line(error: Exception) -> str:
    text = str(error).rpartition("Status Message: ")[2].rpartition(" failed:")[2].strip()
    return (text.splitlines() or [type(error).__name__])[0][:200].rstrip(". ")
