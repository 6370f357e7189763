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
from modelkiln.oracles.calls import Arrays, Call, EdgeCall, Measure, Rounding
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


def judge_edges(
    run: Callable[[Arrays], Arrays], expectation: Expectation, spec: ModelSpec, ordinary: Measure
) -> EdgeVerdict:
    """`run` raises a KilnError for a call that the model refuses. `ordinary` gives the other calls' rounding."""
    expected, tolerance = expectation.expected, expectation.tolerance

    @functools.cache
    def measure() -> EdgeNoise:
        context.progress("measuring its rounding at the edges")
        return EdgeNoise(expected, spec.scan(), spec.source, expectation.constants, tolerance.arithmetic)

    passed: list[str] = []
    for edge in expected.edges:
        if expectation.leaves_out(edge):
            continue
        try:
            actual = run(edge.inputs)
        except KilnError:
            continue
        failure = _failure(edge, actual, expectation, None)
        if failure and tolerance.arithmetic != "float32" and (known := ordinary(True)):
            failure = _failure(edge, actual, expectation, _at_its_size(known, edge, expected.calls[-1]))
        if failure:
            noise = measure().of(edge.inputs) if expected.runtime else edge.noise.get(tolerance.arithmetic)
            if noise is None:
                continue
            if failure := _failure(edge, actual, expectation, Rounding([noise])):
                return EdgeVerdict(passed, (edge, failure))
        passed.append(edge.style)
    return EdgeVerdict(passed)


def _failure(edge: EdgeCall, actual: Arrays, expectation: Expectation, rounding: Rounding | None) -> Failure | None:
    """Faults at the edges are gross, so the arithmetic's whole `rtol` applies, which spares most measuring."""
    alone, given = replace(expectation.expected, calls=[Call(edge.inputs, edge.outputs)]), expectation.tolerance
    for name in edge.outputs:
        atol = given.strict().atol + _SHARE_NEAR_ZERO * given.rtol * _size_of(expectation.expected.calls[-1], name)
        tolerance = replace(given, atol=atol, fixed=rounding is None)
        if failure := failure_of(name, alone, [actual], tolerance, rounding):
            return failure
    return None


def _at_its_size(known: Rounding, edge: EdgeCall, last: Call) -> Rounding:
    """The last ordinary call's rounding, and less of it where the edge call's outputs are smaller."""
    sizes = {name: (_size_of(edge, name), _size_of(last, name)) for name in known.noise[-1]}
    return Rounding(
        [{name: known.noise[-1][name] * min(own / usual, 1) for name, (own, usual) in sizes.items() if usual}]
    )


def _size_of(call: Call | EdgeCall, name: str) -> float:
    output = call.outputs.get(name)
    if output is None or not output.size or not is_float(output.dtype.name):
        return 0
    return float(scales.rms(scales.without_fills(np.abs(output.astype(np.float64)))).item())
