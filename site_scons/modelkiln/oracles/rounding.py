"""Measure what honest rounding does to a model, by running the oracle with errors of that size. This imports onnx.

Decisions (an ArgMax, a TopK, a comparison) turn a small error into a large one. So one set of runs holds them as they
were, and gives each element's noise. Another sets them free, and gives the other ways in which near ties may fall.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Model
from modelkiln.oracles.calls import Arrays, Expected, Rounding
from modelkiln.oracles.disturb import disturb, element_types
from modelkiln.oracles.flow import Flow, flow_of
from modelkiln.oracles.probes import expose
from modelkiln.oracles.runtimes import Edit, Runtime

# Each is run with its errors one way, and then the opposite way.
_NOISE_RUNS = 2
_TIE_RUNS = 3
# Errors this much larger reach nearly every tie that a right artifact could break the other way.
TIE_GAIN = {"float32": 16, "float16": 3, "bfloat16": 2}


def measure(
    expected: Expected, model: Model, path: Path, constants: Mapping[str, Array], arithmetic: str, gain: float = 1
) -> Rounding | None:
    """None if there is no oracle, or it cannot run the edited graph."""
    if expected.runtime is not None:
        with contextlib.suppress(Exception):  # Each runtime has exception types of its own.
            return _Runs(expected, model, path, constants, arithmetic).measure(gain)
    return None


class _Runs:
    def __init__(self, expected: Expected, model: Model, path: Path, constants: Mapping[str, Array], arithmetic: str):
        assert expected.runtime is not None
        self._expected, self._model, self._constants, self._arithmetic = expected, model, constants, arithmetic
        self._load = functools.partial(expected.runtime, model, path)
        self._flow = flow_of(model, expected.calls[0].inputs, arithmetic)
        self._outputs = [port.name for port in model.graph.outputs if port.name in self._flow.inexact]

    def measure(self, gain: float) -> Rounding:
        flow = self._flow
        noise: list[Arrays] = [{} for _ in self._expected.calls]
        if not self._outputs:
            return Rounding(noise)
        self._types = element_types(self._model, self._load)
        choices = [node.outputs[-1] for node in flow.decisions]
        plain = list(self._run(self._load(functools.partial(expose, choices)), [*self._outputs, *choices]))
        held = [{f"{name} held": outputs[name] for name in choices} for outputs in plain]
        for run in self._disturbed(gain, _NOISE_RUNS, self._outputs, held):
            for peaks, outputs, before in zip(noise, run, plain, strict=True):
                for name, array in outputs.items():
                    if (moved := distance(array, before[name])).any():
                        peaks[name] = np.maximum(peaks.get(name, moved), moved)
        decided = [name for name in self._outputs if name in flow.decided]
        runs = self._disturbed(gain * TIE_GAIN[self._arithmetic], _TIE_RUNS, decided) if decided else ()
        return Rounding(noise, [list(run) for run in runs], _ranked(flow, decided, plain[0]))

    def _disturbed(
        self, gain: float, count: int, names: list[str], held: Sequence[Arrays] = ()
    ) -> Iterator[Iterator[Arrays]]:
        for sign in (1, -1):
            edit: Edit = functools.partial(
                disturb, self._model, self._flow, self._types, self._arithmetic, sign * gain, held[0] if held else {}
            )
            runtime = self._load(edit)
            for _ in range(count):
                yield self._run(runtime, names, held)

    def _run(self, runtime: Runtime, names: list[str], held: Sequence[Arrays] = ()) -> Iterator[Arrays]:
        """Make the calls. State is carried, so errors build up in it as they do in an artifact's."""
        results: dict[str, Any] = {}
        for number, call in enumerate(self._expected.calls):
            carried = {name: results[self._model.successor_of(name)] for name in self._expected.state if call.follows}
            results = runtime.run({**call.inputs, **carried, **self._constants, **(held[number] if held else {})})
            yield {name: np.asarray(results[name]) for name in names}


def distance(first: Array, second: Array) -> Array:
    """The absolute difference in float32, cut to a few digits so that it compresses."""
    with np.errstate(all="ignore"):
        moved = np.abs(first.astype(np.float64) - second.astype(np.float64)).astype(np.float32)
    bits = np.nan_to_num(np.array(moved), nan=0, posinf=0).view(np.uint32)
    return np.asarray(bits & np.uint32(0xFFF00000)).view(np.float32)


def _ranked(flow: Flow, names: list[str], values: Arrays) -> dict[str, int]:
    axes = {}
    for name in names:
        if (node := flow.decided[name]) is None or not (shape := values[name].shape):
            continue
        if node.op != "TopK":
            axes[name] = int(np.argmax(shape))
            continue
        chosen = values[node.outputs[1]].shape
        axis = node.attributes.get("axis", -1) % len(chosen)
        if shape[: axis + 1] == chosen[: axis + 1]:
            axes[name] = axis
        elif chosen[axis] in shape:
            axes[name] = shape.index(chosen[axis])
    return axes
