"""Compares a plan, or a converted graph, with the oracle's outputs for the original ONNX or its int8 graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.recipes.points import Point, admits, points_of, usual_point
from modelkiln.backends.tensorrt.recipes.settings import Settings
from modelkiln.backends.tensorrt.worker.network import parsable_path
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.receipt import NEEDS_HARDWARE, NO_ORACLE, WAIVED, Check, weaknesses
from modelkiln.core.requirements import INT8_QUANTIZATION
from modelkiln.onnx.arrays import Array, numpy_dtype
from modelkiln.onnx.graph import Model
from modelkiln.onnx.preflight import scan
from modelkiln.oracles.calls import Arrays, Expected
from modelkiln.oracles.expected import expect, with_given_outputs, with_reference
from modelkiln.oracles.judge import Verdict, judge
from modelkiln.oracles.metrics import accuracy, measured_outputs
from modelkiln.oracles.rounding import measure
from modelkiln.oracles.runtimes import Edit
from modelkiln.oracles.samples import Sample, fitted, load_samples
from modelkiln.oracles.tolerance import Tolerance, tolerance_for

Run = Callable[[Mapping[str, Array]], Mapping[str, Array]]

# TensorRT may also add up a product's terms in 16 bits, so it rounds more than one error for each node.
ROUNDING_GAIN = 3


def plan_tolerance(model: Model, settings: Settings, rtol: float | None = None, atol: float | None = None) -> Tolerance:
    # TF32 keeps as many bits of a product's factors as fp16 does.
    precision = "float16" if settings.precision == "fp16" or settings.tf32 else "float32"
    tolerance = tolerance_for(model, rtol, atol, precision)
    # Roundings add up over a deep graph: in fp16, MiniLM's worst element is 25 times its typical error.
    return replace(tolerance, is_spread=tolerance.precision != "float32")


def check_of(point: Point, expected: Expected, verdict: Verdict, where: str) -> Check:
    if failure := verdict.failure:
        note = f"output {failure.subject} differs from {expected.oracle} {where}: {failure.detail}"
        return Check(point.name, "failed", note)
    note = f"against {expected.oracle} {where}; {verdict.note}"
    return Check(point.name, "passed", note, verdict.largest, verdict.weak)


class Comparison:
    def __init__(self, model: Model, spec: jobs.PlanSpec, details: Json) -> None:
        assert spec.onnx is not None
        self._model, self._path, self._spec = model, spec.onnx, spec
        self._reference = spec.reference
        if spec.quantized:
            self._model, self._path = scan(spec.quantized), spec.quantized
        self._tolerance = plan_tolerance(self._model, spec.settings, spec.rtol, spec.atol)
        self.points, self.usual_point = points_of(details), usual_point(details)
        # The samples, in groups that have the same shapes.
        self._groups: list[tuple[Point, list[Sample]]] = []
        # The check of the metrics, once the samples have run.
        self.accuracy: list[Check] = []
        if spec.sample:
            samples = load_samples(spec.sample, model)
            # The samples' outputs may be a metric's baseline. They are never what an int8 graph should give.
            if spec.quantized and (spec.reference or not spec.metric or not all(each.outputs for each in samples)):
                samples = [replace(each, outputs={}) for each in samples]
                self._reference = spec.reference or parsable_path(model, spec.onnx)
            self._group(samples, details["profiles"])
            self.points.append(self._groups[0][0])

    def at(self, point: Point, run: Run, where: str) -> Check:
        if point.uses_sample:
            return self._at_samples(run, where)
        try:
            expected = self._expected(point, [])
        except KilnError as error:
            if not self._groups:
                raise
            return Check(point.name, "not run", error.problem, gap=WAIVED)
        return self._judge(point, expected, self._outputs(point, expected, run), where)

    def of_converted(self, path: Path, edit: Edit) -> Check:
        """Check the fp16 graph on the CPU, which works even on a machine that cannot run the plan."""
        point, samples = self._groups[0] if self._groups else (self.usual_point, [])
        point = replace(point, name="fp16 conversion")
        expected = self._expected(point, samples[:1])
        if expected.runtime is None:
            return Check(point.name, "not run", f"no oracle runs this model ({expected.oracle})", gap=NEEDS_HARDWARE)
        try:
            actual = self._outputs(point, expected, expected.runtime(scan(path), path, edit).run)
        except Exception as error:  # Each runtime has exception types of its own.
            cause = str(error).partition("\n")[0][:200].replace(str(path), "it")
            return Check(
                point.name, "not run", f"{expected.oracle} cannot run the converted graph ({cause})", gap=NEEDS_HARDWARE
            )
        return self._judge(point, expected, actual, "on the CPU")

    def of_quantized(self) -> Check:
        """Hold the int8 graph to the metrics on the CPU, which works even on a machine that cannot run the plan."""
        groups = [self._with_baselines(point, samples) for point, samples in self._groups]
        calls = [call for expected in groups for call in expected.calls]
        (check,) = accuracy(replace(groups[0], calls=calls), [call.outputs for call in calls], self._spec.metric)
        return replace(check, name=INT8_QUANTIZATION, note=f"on the CPU, {check.note}")

    def _with_baselines(self, point: Point, samples: Sequence[Sample]) -> Expected:
        expected, reference = self._expected(point, samples), self._reference
        expected = with_given_outputs(expected, self._model, samples, bool(self._spec.metric) and not reference)
        return with_reference(expected, reference, self._values(point)) if reference else expected

    def _at_samples(self, run: Run, where: str) -> Check:
        spec, checks, calls, results = self._spec, [], [], []
        for point, samples in self._groups:
            expected = self._with_baselines(point, samples)
            actual = self._outputs(point, expected, run)
            checks.append(self._judge(point, expected, actual, where))
            calls += expected.calls
            results += actual
        self.accuracy = accuracy(replace(expected, calls=calls), results, spec.metric)
        if unmet := [check for status in ("failed", "not run") for check in checks if check.status == status]:
            return unmet[0]
        return replace(checks[0], largest_error=max(c.largest_error or 0 for c in checks), weak=weaknesses(checks))

    def _values(self, point: Point) -> Arrays:
        dtypes = {port.name: port.dtype for port in self._model.graph.inputs}
        return {
            name: np.array(values, numpy_dtype(dtypes[name])).reshape(point.shapes[name])
            for name, values in point.values.items()
        }

    def _expected(self, point: Point, samples: Sequence[Sample]) -> Expected:
        shapes = {name: shape for name, shape in point.shapes.items() if name not in point.values}
        values, precision = self._values(point), self._tolerance.arithmetic
        return expect(self._model, self._path, shapes, values, fitted(samples, shapes), precision=precision)

    def _outputs(self, point: Point, expected: Expected, run: Run) -> list[Arrays]:
        # io_formats may have changed an output's type, and TensorRT narrows float64.
        floats = {p.name: p.dtype for p in self._model.graph.outputs if p.dtype in ("float16", "float32", "float64")}
        results = (run({**call.inputs, **self._values(point)}) for call in expected.calls)
        return [{name: np.array(array, floats.get(name)) for name, array in outputs.items()} for outputs in results]

    def _judge(self, point: Point, expected: Expected, actual: list[Arrays], where: str) -> Check:
        if not expected.has_outputs:
            note = f"it runs {where}, but no oracle runs this model ({expected.oracle})"
            # Samples that hold outputs take the oracle's place, and their own point says whether they do.
            return Check(
                point.name, "not run", note, gap=WAIVED if self._groups and not point.uses_sample else NO_ORACLE
            )
        arguments = (expected, self._model, self._path, self._values(point), self._tolerance.arithmetic, ROUNDING_GAIN)
        measured = measured_outputs(expected, actual[0], self._spec.metric if self._groups else ())
        verdict = judge(expected, actual, self._tolerance, measure(*arguments), measured)
        return check_of(point, expected, verdict, where)

    def _group(self, samples: Sequence[Sample], profiles: list[Json]) -> None:
        """Take the samples at their own shapes, under the first profile that admits them all."""
        outside = ""
        for base in (point for point in self.points if point.name.endswith(("opt", "outputs"))):
            ranges, groups = profiles[base.profile] if profiles else {}, dict[str, tuple[Point, list[Sample]]]()
            for sample in samples:
                arrays = sample.inputs
                values = {name: tuple(arrays[name].ravel().tolist()) for name in base.values if name in arrays}
                shapes = {name: arrays[name].shape for name in ranges if name in arrays and name not in base.values}
                if not admits(ranges, shapes | values):
                    outside = sample.name
                    break
                point = Point("sample", base.profile, base.shapes | shapes, base.values | values, uses_sample=True)
                groups.setdefault(repr(point), (point, []))[1].extend(fitted([sample], point.shapes))
            else:
                self._groups = list(groups.values())
                return
        cause = "lie outside every profile" + " that admits the other samples" * (len(samples) > 1)
        raise KilnError(f"the shapes in sample {outside} {cause}", "Widen one, or change the sample")
