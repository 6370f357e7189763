"""Compile one model, and judge it and its faulty copies as the two backends' checks do."""

import functools
import itertools
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import modelkiln
from modelkiln.backends.tensorrt.worker.compare import ROUNDING_GAIN, plan_tolerance
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.preflight import scan
from modelkiln.onnx.shapes import bind_shapes
from modelkiln.oracles.expected import expect
from modelkiln.oracles.judge import judge
from modelkiln.oracles.rounding import measure
from modelkiln.oracles.tolerance import tolerance_for
from tools.benchmarks.planted_faults import faults, models

RIGHT = "none"


@dataclass(frozen=True)
class Result:
    fault: str
    check: str
    is_large: bool
    # "refused", "weak" or "verified".
    outcome: str
    words: str


def compile_model(source: Path, artifact: Path, shapes: dict[str, int]) -> None:
    flags = [f"--shape={name}={size}" for name, size in shapes.items()]
    command = [sys.executable, "-m", "modelkiln", "model", str(source), str(artifact), "--no-verify", *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def trial(subject: models.Subject, source: Path, artifact: Path, seed: int, share: float = 1) -> Iterator[Result]:
    """The results for the right artifact, and then for a share of the faults."""
    model, random = scan(source), np.random.default_rng(seed)
    expected = expect(model, source, bind_shapes(model.graph.inputs, subject.shapes, set()))
    assert expected.runtime is not None
    name = model.graph.outputs[0].name
    right = np.stack([modelkiln.run(artifact, **call.inputs)[name] for call in expected.calls])
    wide = right.astype(np.float64)
    checks = {
        check: (
            tolerance,
            functools.cache(functools.partial(measure, expected, model, source, {}, tolerance.arithmetic, gain)),
        )
        for check, tolerance, gain in (
            ("tinygrad", tolerance_for(model), 1),
            ("plan", plan_tolerance(model, None, None, "float32"), ROUNDING_GAIN),
        )
    }

    def judged(fault: str, wrong: Array) -> Iterator[Result]:
        with np.errstate(all="ignore"):
            outputs = wrong.astype(right.dtype)
            is_large = faults.is_large(outputs.astype(np.float64), wide, subject.edges)
        for check, (tolerance, rounding) in checks.items():
            verdict = judge(expected, [{name: output} for output in outputs], tolerance, rounding)
            outcome = "refused" if verdict.failure else "weak" if verdict.weak else "verified"
            yield Result(fault, check, is_large, outcome, verdict.failure.detail if verdict.failure else verdict.weak)

    yield from judged(RIGHT, right)
    for (fault, plant), (start, stop) in itertools.product(
        faults.IN_OUTPUTS.items(), itertools.pairwise([0, *subject.edges, None])
    ):
        if random.random() < share:
            wrong = wide.copy()
            wrong[..., start:stop] = plant(wide[..., start:stop], random)
            yield from judged(fault, wrong)
    for fault, mutate in faults.IN_GRAPHS.items():
        if random.random() < share:
            mutate((proto := onnx.load(source)).graph, random)
            onnx.save(proto, path := source.with_name("mutant.onnx"))
            mutant = expected.runtime(scan(path), path)
            yield from judged(fault, np.stack([mutant.run(call.inputs)[name] for call in expected.calls]))
