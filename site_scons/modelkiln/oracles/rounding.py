"""Measure what honest rounding does to a model, by running the oracle with errors of that size. This imports onnx.

Decisions (an ArgMax, a TopK, a comparison) turn a small error into a large one. So one set of runs holds them as they
were, and gives each element's noise. Another sets them free, and gives the other ways in which near ties may fall.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Model
from modelkiln.oracles.calls import Arrays, Expected, Measure, Rounding
from modelkiln.oracles.disturb import disturb, element_types, errors_of
from modelkiln.oracles.flow import Flow, flow_of
from modelkiln.oracles.probes import expose
from modelkiln.oracles.runtimes import Runtime

_NOISE_RUNS, _TIE_RUNS = 4, 6
# Errors this much larger reach nearly every tie that a right artifact could break the other way.
TIE_GAIN = {"float32": 16, "float16": 3, "bfloat16": 2}


def measure(
    expected: Expected,
    model: Model,
    path: Path,
    constants: Mapping[str, Array],
    arithmetic: str,
    gain: float = 1,
) -> Measure:
    """A function that measures when it is called. It gives None if the oracle cannot run the edited graph."""
    runs = functools.cache(lambda: _Runs(expected, model, path, constants, arithmetic, gain))

    @functools.cache
    def measured(is_brief: bool) -> Rounding | None:
        with contextlib.suppress(Exception):  # Each runtime has exception types of its own.
            return runs().measure(is_brief) if expected.runtime else None
        return None

    return measured


class _Runs:
    def __init__(
        self, expected: Expected, model: Model, path: Path, constants: Mapping[str, Array], arithmetic: str, gain: float
    ) -> None:
        assert expected.runtime is not None
        self._expected, self._model, self._constants, self._arithmetic = expected, model, constants, arithmetic
        self._load, self._gain = functools.partial(expected.runtime, model, path), gain
        self._flow = flow_of(model, expected.calls[0].inputs, arithmetic)
        self._outputs = [port.name for port in model.graph.outputs if port.name in self._flow.inexact]
        self._choices = [node.outputs[-1] for node in self._flow.decisions]
        # The most that each element has moved, in that many runs.
        self._noise: list[Arrays] = [{} for _ in expected.calls]
        self._runs_made = 0

    def measure(self, is_brief: bool) -> Rounding:
        if not self._outputs:
            return Rounding(self._noise)
        held = [{f"{name} held": outputs[name] for name in self._choices} for outputs in self._plain]
        runs = range(self._runs_made, 1 if is_brief and not self._choices else _NOISE_RUNS)
        for run in self._disturbed(self._gain, runs, self._outputs, held):
            for peaks, outputs, before in zip(self._noise, run, self._plain, strict=True):
                for name, array in outputs.items():
                    if (moved := distance(array, before[name])).any():
                        peaks[name] = np.maximum(peaks.get(name, moved), moved)
            self._runs_made += 1
        return Rounding([dict(peaks) for peaks in self._noise], *self._ties)

    @functools.cached_property
    def _ties(self) -> tuple[list[list[Arrays]], dict[str, int]]:
        decided = [name for name in self._outputs if name in self._flow.decided]
        runs = self._disturbed(self._gain * TIE_GAIN[self._arithmetic], range(_TIE_RUNS if decided else 0), decided)
        return [list(run) for run in runs], _ranked(self._flow, decided, self._plain[0])

    @functools.cached_property
    def _plain(self) -> list[Arrays]:
        """With nothing to expose, these are questions that the oracle has already answered."""
        edit = functools.partial(expose, self._choices) if self._choices else None
        return list(self._run(self._load(edit), [*self._outputs, *self._choices], lambda _: {}))

    @functools.cached_property
    def _types(self) -> dict[str, str]:
        return element_types(self._model, self._load)

    def _disturbed(
        self, gain: float, runs: range, names: list[str], held: Sequence[Arrays] = ()
    ) -> Iterator[Iterator[Arrays]]:
        if runs:
            settings = self._model, self._flow, self._types, self._arithmetic, gain, held[0] if held else {}
            runtime = self._load(functools.partial(disturb, *settings))
        for run in runs:
            yield self._run(runtime, names, lambda call, run=run: errors_of(run, call) | (held[call] if held else {}))

    def _run(self, runtime: Runtime, names: list[str], more: Callable[..., Arrays]) -> Iterator[Arrays]:
        """Make the calls, each with `more` inputs. State is carried, so errors build up as they do in an artifact."""
        results: dict[str, Any] = {}
        for number, call in enumerate(self._expected.calls):
            carried = {name: results[self._model.successor_of(name)] for name in self._expected.state if call.follows}
            results = runtime.run({**call.inputs, **carried, **self._constants, **more(number)})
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
