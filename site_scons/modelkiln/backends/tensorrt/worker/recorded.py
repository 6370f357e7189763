"""Holds a plan to an expected-outputs file. The file travels with the plan, whose check then needs only numpy."""

import shlex
from dataclasses import replace

import numpy as np

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.recipes.points import Point, admits, points_of
from modelkiln.backends.tensorrt.worker.compare import ROUNDING_GAIN, Run, check_of, plan_tolerance
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json
from modelkiln.core.receipt import Check
from modelkiln.core.samples import RECORDED_SAMPLES
from modelkiln.onnx.graph import Model
from modelkiln.onnx.interface import Interface
from modelkiln.oracles import recording
from modelkiln.oracles.calls import Arrays, Call
from modelkiln.oracles.judge import judge
from modelkiln.oracles.metrics import accuracy, measured_outputs
from modelkiln.oracles.tolerance import Tolerance


def take_recording(model: Model, task: jobs.BuildPlan, details: Json) -> Json:
    """Refuse a file that is not for this model at each point, and copy it beside the plan. Returns more details."""
    from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
    from modelkiln.backends.tinygrad.worker.checks.recorded import recording_for

    spec, file = task.spec, task.expected
    assert file and spec.onnx and spec.recorded
    if names := details["shape_inputs"]:
        raise KilnError(f'"{names[0]}" is a shape input, whose values no recording can vary', "Leave out expected=")
    points, recorded = _distinct(points_of(details)), recording.shapes_in(file)
    if lacking := [point for point in points if point.shapes not in recorded]:
        words = ["modelkiln", "expect", display_path(spec.onnx), display_path(file), *_shape_flags(points, details)]
        words += [f"--output-name={name}" for name in spec.outputs]
        cause = f"{display_path(file)} has no calls at the shapes of the check {lacking[0].name}"
        raise KilnError(cause, f"Record it at each profile's min, opt and max: {shlex.join(words)}")
    others, origins, references = list[Json](), set[str](), set[str]()
    for shapes in recorded:
        profile = next((n for n, ranges in enumerate(details["profiles"]) if admits(ranges, shapes)), None)
        is_point = any(point.shapes == shapes for point in points)
        others += [{"profile": profile, "shapes": shapes}] * (profile is not None and not is_point)
        own = ModelSpec(
            spec.onnx, display_path(spec.onnx), shapes, {}, expected=file, interface=Interface(spec.outputs)
        )
        expected = recording_for(model, own).expected
        origins |= {call.origin for call in expected.calls}
        references |= {expected.reference} - {""}
    if spec.metric and "sample" not in origins:
        raise KilnError("accuracy is measured on real inputs", "Record the expected outputs with sample= (--sample)")
    chunks.joined_sha256(file, copy_to=spec.recorded)
    found = {
        "tolerance": vars(plan_tolerance(model, spec.settings, spec.rtol, spec.atol)),
        "points": others,
        "accuracy": bool(spec.metric or references),
    }
    return {"recorded": found, **({RECORDED_SAMPLES: True} if "sample" in origins else {})}


def _distinct(points: list[Point]) -> list[Point]:
    return list({repr(point.shapes): point for point in points}.values())


def _shape_flags(points: list[Point], details: Json) -> list[str]:
    """The flags of `modelkiln expect` for these points. Whole shapes in `--variant` go together, in order."""
    flag = "--variant" if len(points) > 1 else "--shape"
    shapes = {name: ["x".join(map(str, p.shapes[name])) for p in points] for name in (*details["profiles"], {})[0]}
    return [word for name, texts in shapes.items() for word in (flag, f"{name}={','.join(texts)}")]


class RecordedComparison:
    """As `Comparison`, with a recording in the oracle's place."""

    def __init__(self, spec: jobs.PlanSpec, details: Json) -> None:
        assert spec.recorded is not None
        self._file, self._metric, self._has_accuracy = spec.recorded, spec.metric, details["recorded"]["accuracy"]
        self._tolerance = Tolerance(**details["recorded"]["tolerance"])
        self.points = points_of(details)
        # By shapes, as a profile's points may coincide: each sample's call, and what the plan gave.
        self._samples: dict[str, list[tuple[Call, Arrays]]] = {}

    def at(self, point: Point, run: Run, where: str) -> Check:
        found = recording.read(self._file, point.shapes)
        self._expected = expected = replace(found.expected, oracle=f"{found.expected.oracle} (recorded)")
        # io_formats may have changed an output's type, and TensorRT narrows float64.
        floats = {n: a.dtype for call in expected.calls for n, a in call.outputs.items() if a.dtype.kind == "f"}
        actual = [{n: np.array(a, floats.get(n)) for n, a in run(call.inputs).items()} for call in expected.calls]
        samples = [(call, got) for call, got in zip(expected.calls, actual, strict=True) if call.origin == "sample"]
        self._samples[repr(point.shapes)] = samples
        if rounding := found.roundings.get(self._tolerance.arithmetic):
            noise = [{name: moved * ROUNDING_GAIN for name, moved in each.items()} for each in rounding.noise]
            rounding = replace(rounding, noise=noise)
        measured = measured_outputs(expected, actual[0], self._metric if samples else ())
        verdict = judge(expected, actual, self._tolerance, lambda is_brief: rounding, measured)
        return check_of(point, expected, verdict, where)

    @property
    def accuracy(self) -> list[Check]:
        """The check of the metrics, once every point has run."""
        pairs = [pair for samples in self._samples.values() for pair in samples]
        expected = replace(self._expected, calls=[call for call, _ in pairs])
        return accuracy(expected, [got for _, got in pairs], self._metric) if self._has_accuracy else []
