"""Check a quantized model layer by layer, with the oracle's quantizers held to the integers that its twin returns."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.runtime.runner import call
from modelkiln.backends.tinygrad.worker.checks.expectation import Expectation
from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.oracles.calls import Arrays, EdgeCall, Expected
from modelkiln.oracles.edge_noise import EdgeNoise
from modelkiln.oracles.held import HeldOracle, Stray
from modelkiln.oracles.quantizers import holds_all
from modelkiln.oracles.tolerance import TOLERANCES, overridden
from modelkiln.workers.process import context

# onnxruntime takes no narrower integer as an input, and 8-bit floats have no even steps.
_INTEGERS = ("int8", "uint8", "int16", "uint16")

# The twin's outputs for a call's inputs: the model's own, and the integers of its quantizers.
Twin = Callable[[Arrays], tuple[Arrays, Arrays]]


def twin_of(loaded: Mapping[Any, Any]) -> Twin:
    def run(inputs: Arrays) -> tuple[Arrays, Arrays]:
        outputs, integers = call(loaded, inputs), {}
        for name, (output, dtype, moves) in loaded["exposed"].items():
            array = outputs.pop(output)
            for method, argument in moves:
                array = getattr(array, method)(argument)
            if dtype in _INTEGERS:
                integers[name] = np.array(array, order="C")
        return outputs, integers

    return run


class Holding:
    """One model's held check. `actual` has the artifact's outputs for each of the oracle's calls."""

    def __init__(self, twin: Twin, actual: Sequence[Arrays], plain: Expectation, spec: ModelSpec) -> None:
        assert plain.expected.runtime is not None
        self._twin, self._actual, self._plain, self._spec, self._model = twin, actual, plain, spec, spec.scan()
        first = plain.expected.calls[0].inputs
        dtypes = {name: array.dtype.name for name, array in twin(first)[1].items()}
        self._arithmetic, self._holds_all = plain.tolerance.arithmetic, holds_all(self._model, first, dtypes)
        self._oracle = HeldOracle(
            plain.expected.runtime,
            self._model,
            spec.source,
            plain.constants,
            self._arithmetic,
            dtypes,
            lambda inputs: twin(inputs)[1],
        )

    def is_decisive(self, run: Callable[[Arrays], Arrays], runs_the_same_kernels: bool) -> bool:
        """Whether a failure shows that the artifact is wrong. Otherwise the plain check must decide."""
        if not self._holds_all or self._spec.rtol is not None or self._spec.atol is not None:
            return False
        if runs_the_same_kernels:
            return True
        for edge in self._plain.expected.edges:
            with contextlib.suppress(KilnError):  # The model refuses this call.
                if not _are_equal(self._twin(edge.inputs)[0], run(edge.inputs)):
                    return False
        calls = zip(self._inputs(), self._actual, strict=True)
        return all(_are_equal(self._twin(inputs)[0], outputs) for inputs, outputs in calls)

    def expectation(self) -> Expectation:
        """What the artifact must return, given its integers. Raises CheckFailed if a quantizer's integers are wrong."""
        plain, calls = self._plain.expected, []
        for number, (each, inputs) in enumerate(zip(plain.calls, self._inputs(), strict=True)):
            context.progress(f"checking the quantizers, call {number + 1} of {len(plain.calls)}")
            outputs, stray = self._oracle.answer(inputs, self._twin(inputs)[1])
            # Inputs of an unusual range may overflow a right artifact's 16-bit floats.
            if stray and (each.origin != "extra" or self._arithmetic == "float32"):
                raise self._refusal(stray, "")
            calls.append(replace(each, inputs=inputs, outputs=outputs, follows=False))
        oracle = f"{plain.oracle} (layer by layer)"
        held = replace(plain, runtime=self._oracle.runtime, oracle=oracle, calls=calls)
        tolerance = self._plain.tolerance
        if self._holds_all:
            floats = replace(TOLERANCES[self._arithmetic], may_flush=tolerance.may_flush)
            tolerance = overridden(floats, self._spec.rtol, self._spec.atol)
        held = replace(held, edges=self._edges(held))
        return replace(self._plain, expected=held, tolerance=tolerance, is_held=True)

    def _edges(self, held: Expected) -> list[EdgeCall]:
        """The edge calls with the held oracle's outputs, less those that have no one right answer."""
        edges, noise = [], EdgeNoise(held, self._model, self._spec.source, self._plain.constants, self._arithmetic)
        for edge in self._plain.expected.edges:
            if self._plain.leaves_out(edge):
                continue
            try:
                integers = self._twin(edge.inputs)[1]
            except KilnError:
                continue
            outputs, stray = self._oracle.answer(edge.inputs, integers)
            if not stray:
                edges.append(replace(edge, outputs=outputs))
            elif noise.of(edge.inputs) is not None:
                raise self._refusal(stray, f" on inputs of {edge.style}")
        return edges

    def _inputs(self) -> list[Arrays]:
        """Each call's inputs, with the state that the artifact itself handed on."""
        expected, successor = self._plain.expected, self._model.successor_of
        return [
            each.inputs | {name: self._actual[number - 1][successor(name)] for name in expected.state if each.follows}
            for number, each in enumerate(expected.calls)
        ]

    def _refusal(self, stray: Stray, where: str) -> CheckFailed:
        return CheckFailed(
            f"{stray.node.label} differs from {self._plain.expected.oracle}{where}: {stray.detail}. The fault lies "
            "between the quantizers before it and this one",
            "Nothing was published. If the error is acceptable, give rtol= and atol= (--rtol, --atol)",
        )


def _are_equal(first: Arrays, second: Arrays) -> bool:
    return all(first[name].tobytes() == array.tobytes() for name, array in second.items())
