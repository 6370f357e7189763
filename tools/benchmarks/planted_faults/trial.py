"""Compile one model, and judge it and its faulty copies as the two backends' checks do."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

import modelkiln
from modelkiln.backends.tensorrt.recipes.settings import Settings
from modelkiln.backends.tensorrt.worker.compare import ROUNDING_GAIN, plan_tolerance
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.runtime.runner import call
from modelkiln.backends.tinygrad.worker.checks.expectation import expectation
from modelkiln.backends.tinygrad.worker.checks.held import Twin, twin_of
from modelkiln.backends.tinygrad.worker.checks.model import check_held
from modelkiln.base.errors import CheckFailed
from modelkiln.core.session import Session
from modelkiln.core.workspace import workspace
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.preflight import scan
from modelkiln.onnx.shapes import bind_shapes
from modelkiln.oracles.calls import Arrays
from modelkiln.oracles.judge import judge
from modelkiln.oracles.probes import expose
from modelkiln.oracles.rounding import measure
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


class Trial:
    """A model, compiled for the CPU as a build does, with its twin if it has quantizers."""

    def __init__(self, subject: models.Subject, source: Path, session: Session) -> None:
        recipe = ModelRecipe(
            output=source.with_suffix(".pkl"), source=source, target=Target("cpu"), shapes=subject.shapes
        )
        self._subject, self._source, self._spec, model = subject, source, recipe.spec(session), scan(source)
        found = expectation(self._spec, bind_shapes(model.graph.inputs, subject.shapes, set()), {})
        self._expected = expected = replace(found.expected, edges=())
        self._expectation, self._name = replace(found, expected=expected), model.graph.outputs[0].name
        self._twin: Twin | None = None
        with workspace(recipe.output, session) as work:
            details = recipe.compile(resolved := recipe.resolve(session), work)
            artifact = modelkiln.load(work.artifact, verify=False)
            self._right = np.stack([call(artifact, each.inputs)[self._name] for each in expected.calls])
            if found.holdable:
                twin = recipe.compile_twin(resolved, work, details, found.holdable)
                assert twin
                self._twin = _remembering(twin_of(modelkiln.load(twin.file, verify=False)))
                self._is_same = twin.runs_the_same_kernels
        self._plain = {
            check: (tolerance, measure(expected, model, source, {}, tolerance.arithmetic, gain))
            for check, tolerance, gain in (
                ("tinygrad", found.tolerance, 1),
                ("plan", plan_tolerance(model, Settings()), ROUNDING_GAIN),
            )
        }

    def results(self, seed: int, share: float = 1) -> Iterator[Result]:
        """The results for the right artifact, and then for a share of the faults."""
        random, wide, parts = (
            np.random.default_rng(seed),
            self._right.astype(np.float64),
            [0, *self._subject.edges, None],
        )
        yield from self._judged(RIGHT, self._right, self._right, self._twin)
        for (fault, plant), (start, stop) in itertools.product(faults.IN_OUTPUTS.items(), itertools.pairwise(parts)):
            if random.random() < share:
                wrong = wide.copy()
                wrong[..., start:stop] = plant(wide[..., start:stop], random)
                yield from self._judged(fault, wrong, self._right, self._twin)
        calls = self._expected.calls
        for fault, mutate in faults.IN_GRAPHS.items():
            if random.random() < share and mutate((proto := onnx.load(self._source)).graph, random):
                mutant = self._mutant(proto)
                wrong = np.stack([mutant(each.inputs)[0][self._name] for each in calls])
                right = np.stack([each.outputs[self._name] for each in calls])
                yield from self._judged(fault, wrong, right, self._twin and mutant)

    def _mutant(self, proto: onnx.ModelProto) -> Twin:
        """The oracle on a faulty graph. It stands for both the artifact and the twin of a faulty compiler."""
        assert self._expected.runtime is not None
        names = self._expectation.holdable
        onnx.save(proto, path := self._source.with_name("mutant.onnx"))
        runtime = self._expected.runtime(scan(path), path, functools.partial(expose, names))
        return _remembering(lambda inputs: ((results := runtime.run(inputs)), {name: results[name] for name in names}))

    def _judged(self, fault: str, wrong: Array, right: Array, twin: Twin | None) -> Iterator[Result]:
        with np.errstate(all="ignore"):
            outputs = wrong.astype(right.dtype)
            is_large = faults.is_large(outputs.astype(np.float64), right.astype(np.float64), self._subject.edges)
        actual = [{self._name: output} for output in outputs]
        for check in self._plain:
            failure, weak = self._verdict(check, actual, twin)
            yield Result(
                fault, check, is_large, "refused" if failure else "weak" if weak else "verified", failure or weak
            )

    def _verdict(self, check: str, actual: list[Arrays], twin: Twin | None) -> tuple[str, str]:
        """The words of the failure, and those of the weakness."""
        if twin and check == "tinygrad":
            try:
                # With no edge calls, the artifact is not run again.
                held = check_held(twin, dict, actual, self._expectation, self._spec, self._is_same)
                if not isinstance(held, str):
                    return "", held.weak
            except CheckFailed as error:
                return error.cause, ""
        verdict = judge(self._expected, actual, *self._plain[check])
        return verdict.failure.detail if verdict.failure else "", verdict.weak


def _remembering(run: Callable[[Arrays], tuple[Arrays, Arrays]]) -> Twin:
    """Each fault asks the twin for the same few calls."""
    known: dict[bytes, tuple[Arrays, Arrays]] = {}

    def remembered(inputs: Arrays) -> tuple[Arrays, Arrays]:
        if (key := b"".join(inputs[name].tobytes() for name in sorted(inputs))) not in known:
            known[key] = run(inputs)
        return known[key]

    return remembered
