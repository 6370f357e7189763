"""Judge a model's calls on edge values. Each stands alone, so that it changes no scale of the ordinary calls."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.checks.expectation import Expectation
from modelkiln.base.errors import KilnError
from modelkiln.onnx.arrays import is_float
from modelkiln.oracles import scales
from modelkiln.oracles.calls import Arrays, Call, EdgeCall, Rounding
from modelkiln.oracles.edge_inputs import TINY
from modelkiln.oracles.edge_noise import EdgeNoise
from modelkiln.oracles.judge import Failure, failure_of
from modelkiln.workers.process import context

# Of the tolerance for an output's ordinary size, this share is allowed where the output is near zero.
_SHARE_NEAR_ZERO = 0.01


@dataclass(frozen=True)
class EdgeVerdict:
    # The styles of the calls that matched.
    passed: list[str]
    failed: tuple[EdgeCall, Failure] | None = None


def judge_edges(run: Callable[[Arrays], Arrays], expectation: Expectation, spec: ModelSpec) -> EdgeVerdict:
    """`run` raises a KilnError for a call that the model refuses."""
    expected, tolerance = expectation.expected, expectation.tolerance

    @functools.cache
    def measure() -> EdgeNoise:
        context.progress("measuring its rounding at the edges")
        return EdgeNoise(expected, spec.scan(), spec.source, expectation.constants, tolerance.arithmetic)

    passed: list[str] = []
    for edge in expected.edges:
        if edge.style == TINY and tolerance.may_flush and tolerance.arithmetic == "float16":
            continue
        try:
            actual = run(edge.inputs)
        except KilnError:
            continue
        if failure := _failure(edge, actual, expectation, None):
            noise = measure().of(edge.inputs) if expected.runtime else edge.noise.get(tolerance.arithmetic)
            if noise is None:
                continue
            if failure := _failure(edge, actual, expectation, Rounding([noise])):
                return EdgeVerdict(passed, (edge, failure))
        passed.append(edge.style)
    return EdgeVerdict(passed)


def _failure(edge: EdgeCall, actual: Arrays, expectation: Expectation, rounding: Rounding | None) -> Failure | None:
    alone = replace(expectation.expected, calls=[Call(edge.inputs, edge.outputs)])
    strict = expectation.tolerance.strict()
    for name, array in edge.outputs.items():
        ordinary = [call.outputs[name] for call in expectation.expected.calls[-1:] if name in call.outputs]
        is_sized = bool(ordinary and ordinary[0].size) and is_float(array.dtype.name)
        size = float(scales.rms(scales.without_fills(np.abs(ordinary[0].astype(np.float64)))).item()) if is_sized else 0
        tolerance = replace(strict, atol=strict.atol + _SHARE_NEAR_ZERO * strict.rtol * size)
        if failure := failure_of(
            name, alone, [actual], replace(tolerance, fixed=False) if rounding else tolerance, rounding
        ):
            return failure
    return None
