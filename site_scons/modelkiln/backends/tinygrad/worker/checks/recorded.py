"""Record an oracle's calls in an expected-outputs file, and take them from one in place of an oracle."""

import importlib.util
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.samples import samples_for
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError, about
from modelkiln.base.files import sha256_bytes
from modelkiln.base.paths import display_path
from modelkiln.cameras.inputs import CameraInput
from modelkiln.core.job import Json
from modelkiln.onnx.graph import Model
from modelkiln.onnx.shapes import bind_shapes
from modelkiln.oracles import recording
from modelkiln.oracles.calls import Arrays, EdgeCall
from modelkiln.oracles.edge_noise import EdgeNoise
from modelkiln.oracles.expected import expect, with_given_outputs, with_reference
from modelkiln.oracles.inputs import PortableGenerator, constant_inputs
from modelkiln.oracles.recording import RECORD_AGAIN, Recording, Subject
from modelkiln.oracles.rounding import measure
from modelkiln.oracles.samples import Sample
from modelkiln.oracles.tolerance import tolerance_for

# The arithmetic that a target can have. One file serves both.
_PRECISIONS = ("float32", "float16")


def record(task: jobs.RecordExpected) -> Json:
    spec = task.model
    assert spec.expected is not None
    path = spec.source
    model = spec.scan()
    with about(spec.display_name):
        if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime")):
            raise KilnError(
                "recording its outputs needs onnx and onnxruntime",
                f"Install them for {sys.executable}, or record on a machine that has them and copy the file",
            )
        shapes, constants, samples = _options(model, spec)
        generator = PortableGenerator(model, path.parent, shapes)
        expected = expect(
            model, path, shapes, constants, samples, generator=generator, precision=_PRECISIONS[-1], with_edges=True
        )
        expected = with_given_outputs(expected, model, samples, as_baselines=False)
        if not expected.has_outputs:
            raise KilnError(f"no oracle can run this model ({expected.oracle}), so there is nothing to record")
        if spec.reference:
            expected = with_reference(expected, spec.reference, constants, cameras=model.cameras)
        kinds = sorted({tolerance_for(model, precision=precision).arithmetic for precision in _PRECISIONS})
        roundings = {kind: found for kind in kinds if (found := measure(expected, model, path, constants, kind)(False))}
        measures = {kind: EdgeNoise(expected, model, path, constants, kind) for kind in kinds if expected.edges}
        expected = replace(expected, edges=[_with_noise(edge, measures) for edge in expected.edges])
        subject = _subject(model, path, shapes, constants)
        recording.write(spec.expected, Recording(subject, expected, roundings), generator.draws, spec.variant_number)
    return {"oracle": expected.oracle, "calls": len(expected.calls), "state": expected.state}


def _with_noise(edge: EdgeCall, measures: Mapping[str, EdgeNoise]) -> EdgeCall:
    measured = {kind: measure.of(edge.inputs) for kind, measure in measures.items()}
    return replace(edge, noise={kind: noise for kind, noise in measured.items() if noise is not None})


def recording_for(model: Model, spec: ModelSpec) -> Recording:
    """The file's calls, provided that they are those of this model under these options."""
    file = spec.expected
    assert file is not None
    with about(spec.display_name):
        shapes, constants, samples = _options(model, spec)
        found = recording.read(file, shapes)
        if cause := _mismatch(found, _subject(model, spec.source, shapes, constants), samples):
            raise KilnError(f"{display_path(file)} was recorded {cause}", RECORD_AGAIN)
        expected, names = found.expected, {port.name for port in model.graph.outputs}
        last = expected.calls[-1]
        # Only a sample may lack some outputs.
        is_other = last.outputs.keys() - names or (last.origin != "sample" and names - last.outputs.keys())
        if is_other or model.state.keys() - expected.state:
            raise KilnError(f"{display_path(file)} was recorded with other outputs or state", RECORD_AGAIN)
    return found


def _options(model: Model, spec: ModelSpec) -> tuple[dict[str, tuple[int, ...]], Arrays, list[Sample]]:
    """The normalized shapes, constants and sample."""
    shapes = model.passed_shapes(bind_shapes(model.graph.inputs, spec.shapes, set(spec.constants)))
    constants = constant_inputs(model, spec.constants, spec.shapes)
    return shapes, constants, samples_for(spec, model, shapes)


def _subject(model: Model, path: Path, shapes: Mapping[str, tuple[int, ...]], constants: Arrays) -> Subject:
    files = {"onnx": path, **{f"external {name}": path.parent / name for name in sorted(model.external_files)}}
    return Subject(
        path.name,
        {role: chunks.joined_sha256(file) for role, file in files.items()},
        {name: list(shape) for name, shape in shapes.items()},
        {name: sha256_bytes(repr(array.shape).encode() + array.tobytes()) for name, array in constants.items()},
        {name: _settings_of(camera) for name, camera in model.cameras.items()},
    )


def _settings_of(camera: CameraInput) -> Json:
    """What decides the picture. Numbers that are computed are left out, as their last bits may vary by machine."""
    numbers = camera.calibration and json.dumps(vars(camera.calibration)).encode()
    return {**camera.steps.settings(), "shape": [*camera.shape], "camera_info": numbers and sha256_bytes(numbers)}


def _mismatch(found: Recording, ours: Subject, samples: Sequence[Sample]) -> str | None:
    theirs = found.subject
    if (then := theirs.files.get("onnx", "")) != (now := ours.files["onnx"]):
        return f"for another model: {theirs.name} with SHA-256 {then:.12}, where this one has {now:.12}"
    for role, digest in ours.files.items():
        if theirs.files.get(role) != digest:
            return f"with other weights in {role.removeprefix('external ')}"
    for name in sorted({*theirs.constants, *ours.constants}):
        if theirs.constants.get(name) != ours.constants.get(name):
            how = "live" if name not in theirs.constants else "frozen"
            return f'with input "{name}" {how}' + " at another value" * (
                name in theirs.constants and name in ours.constants
            )
    for name in sorted(theirs.preprocess.keys() ^ ours.preprocess.keys()):
        return f'with{"out" * (name in ours.preprocess)} preprocess for input "{name}"'
    for name, settings in ours.preprocess.items():
        if changed := [key for key, value in settings.items() if theirs.preprocess[name].get(key) != value]:
            return f'with another {changed[0]} in the preprocess of input "{name}"'
    for name, shape in ours.shapes.items():
        if (recorded := tuple(theirs.shapes.get(name, ()))) != tuple(shape):
            return f'with input "{name}" of shape {recorded}, not {tuple(shape)}'
    # The file holds its sample, so a build need not give one. One that does must give the same.
    held = [call.inputs for call in found.expected.calls if call.origin == "sample"]
    for sample, inputs in zip(samples, [*held, *[found.expected.calls[0].inputs] * len(samples)], strict=False):
        for name, array in sample.inputs.items():
            if inputs[name].tobytes() != array.tobytes():
                return f'with other values for input "{name}" than sample {sample.name} has'
    return None
