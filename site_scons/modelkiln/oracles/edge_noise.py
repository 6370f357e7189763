"""Measure whether an edge call has one right answer, and how far rounding may move it. This imports onnx."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.onnx.arrays import Array, is_float, numpy_dtype
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Model
from modelkiln.oracles.calls import Arrays, Expected
from modelkiln.oracles.disturb import disturb, element_types, errors_of
from modelkiln.oracles.flow import flow_of, is_cast_to_integers
from modelkiln.oracles.probes import expose
from modelkiln.oracles.rounding import TIE_GAIN, distance
from modelkiln.oracles.runtimes import Runtime

_RUNS = 4
_HALF_OVERFLOW = 65520.0
_UNSTEADY = 0.05


class EdgeNoise:
    """Zeros and equal values make ties and cancellations that ordinary inputs never do, so this is a wider measure."""

    def __init__(self, expected: Expected, model: Model, path: Path, constants: Mapping[str, Array], arithmetic: str):
        assert expected.runtime is not None
        self._model, self._constants, self._arithmetic = model, constants, arithmetic
        self._load, self._ordinary = functools.partial(expected.runtime, model, path), expected.calls[0].inputs
        self._flow = flow_of(model, self._ordinary, arithmetic, is_strict=True)
        self._has_hidden_nodes = any(node.subgraphs or node.kind in model.functions for node in self._flow.rounding)

    def of(self, inputs: Arrays) -> Arrays | None:
        """The most that each element moves. None if the graph leaves the result open, or it cannot be measured."""
        try:
            return self._measure({**inputs, **self._constants})
        except Exception:  # Each runtime has exception types of its own.
            return None

    def _measure(self, inputs: Arrays) -> Arrays | None:
        plain = self._inspected.run(inputs)
        if self._overflowing(plain) - self._always_overflowing or not self._casts_fit(plain):
            return None
        noise: Arrays = {}
        for run in range(_RUNS if self._flow.rounding else 0):
            results = self._disturbed.run(inputs | errors_of(run))
            if not all(np.array_equal(results[name], plain[name]) for name in self._decisions):
                return None
            for name in (port.name for port in self._model.graph.outputs):
                if is_float(results[name].dtype.name) and not np.isfinite(results[name]).all():
                    return None
                noise[name] = np.maximum(noise.get(name, np.float32(0)), distance(results[name], plain[name]))
        # No error is added inside a function or a subgraph, so what shows of its conditioning must count for more.
        if self._has_hidden_nodes and any(
            moved.max(initial=0) > _UNSTEADY * np.abs(plain[name].astype(float)).max(initial=0)
            for name, moved in noise.items()
        ):
            return None
        return {name: np.asarray(moved) for name, moved in noise.items() if moved.any()}

    @functools.cached_property
    def _types(self) -> dict[str, str]:
        return element_types(self._model, self._load)

    @functools.cached_property
    def _decisions(self) -> list[str]:
        """The values that jump where rounding tips them: those of `Floor` and the like, and all that are no floats."""
        jumping = {name for node in self._flow.decisions for name in node.outputs if node.op != "TopK"}
        typed = sorted(self._flow.inexact & self._types.keys())
        return [name for name in typed if name in jumping or not is_float(self._types[name])]

    @functools.cached_property
    def _casts(self) -> list[tuple[str, str]]:
        """Each float that is cast to an integer, and its new type."""
        nodes = (node for node in self._model.graph.nodes if is_cast_to_integers(node))
        pairs = ((node.inputs[0], self._types[node.outputs[0]]) for node in nodes if node.inputs[0] in self._flow.live)
        return [(name, dtype) for name, dtype in pairs if is_float(self._types[name]) and dtype != "bool"]

    def _casts_fit(self, values: Arrays) -> bool:
        """The standard does not say what a float out of an integer's range becomes."""
        wide = ((values[name].astype(np.float64), np.iinfo(numpy_dtype(dtype))) for name, dtype in self._casts)
        return all(((x > float(limits.min) - 1) & (x < float(limits.max) + 1)).all() for x, limits in wide)

    @functools.cached_property
    def _floats(self) -> list[str]:
        return [name for name in sorted(self._flow.live) if is_float(self._types.get(name, ""))]

    def _overflowing(self, values: Arrays) -> set[str]:
        """The values that hold NaN or overflow. Runtimes differ in what comes of those."""
        return {name for name in self._floats if not values[f"{name} is in range"]}

    @functools.cached_property
    def _always_overflowing(self) -> set[str]:
        """Such as the minus infinity of an attention mask."""
        return self._overflowing(self._inspected.run({**self._ordinary, **self._constants}))

    @functools.cached_property
    def _inspected(self) -> Runtime:
        return self._load(self._add_range_tests)

    def _add_range_tests(self, proto: Any) -> None:
        from onnx import helper

        def add(op: str, inputs: list[str], output: str, **attributes: Any) -> str:
            proto.graph.node.append(helper.make_node(op, inputs, [output], **attributes))
            return output

        single, end = ELEMENT_NUMBERS["float32"], _HALF_OVERFLOW if self._arithmetic == "float16" else np.inf
        limit = add("Constant", [], "range limit", value=helper.make_tensor("", single, [], [end]))
        tests = []
        for name in self._floats:
            size = add("Abs", [add("Cast", [name], f"{name} wide", to=single)], f"{name} size")
            flags = add("Cast", [add("Less", [size, limit], f"{name} is less")], f"{name} flags", to=single)
            tests.append(add("ReduceMin", [flags], f"{name} is in range", keepdims=0))
        expose([*tests, *self._decisions, *(name for name, _ in self._casts)], proto)

    @functools.cached_property
    def _disturbed(self) -> Runtime:
        def edit(proto: Any) -> None:
            disturb(self._model, self._flow, self._types, self._arithmetic, TIE_GAIN[self._arithmetic], {}, proto)
            expose(self._decisions, proto)

        return self._load(edit)
