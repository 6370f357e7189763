"""A Loop or a Scan in one form, and what can be known of its steps without running them all."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from modelkiln.compiler import tensors
from modelkiln.compiler.interpreter.scope import NodeError, Scope, known
from modelkiln.compiler.sizes import high
from modelkiln.compiler.traced import Traced
from modelkiln.kernels.kernel import Shape
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Graph, Node, Port
from modelkiln.onnx.operators import MAX_LOOP_STEPS

_BOOL = ELEMENT_NUMBERS["bool"]


class Step(NamedTuple):
    """The results of one step."""

    # Whether to go on, or None in a Scan.
    again: Traced | None
    carried: list[Any]
    rows: list[Any]


class Change(NamedTuple):
    """How a carried value changes in each step.

    A "counter" is a known integer that grows by `stride`. A "tensor" is live, and its shape grows by `growth`.
    A "list" is a sequence that gets one more item.
    """

    kind: Literal["same", "counter", "tensor", "list"]
    stride: int = 0
    growth: Shape = ()


class Bound(NamedTuple):
    # None if nothing limits the steps.
    most: int | None
    # Whether every call runs just that many.
    is_exact: bool


@dataclass(frozen=True)
class Loop:
    scope: Scope
    node: Node
    first: list[Any]
    limit: Traced | None
    # The condition for the first step. A Scan has none.
    going: Traced | None
    # The body's inputs, from the step's number and the carried values.
    arguments: Callable[[Traced, list[Any]], list[Any]]

    @property
    def body(self) -> Graph:
        body: Graph = self.node.attributes["body"]
        return body

    @property
    def step_sources(self) -> frozenset[str]:
        """What stands for the model's inputs in a value that is live only because it differs from step to step."""
        return frozenset([f"the step of {self.node.title}"])

    def run(self, number: Traced, carried: list[Any]) -> Step:
        results = self.scope.run(self.body, self.arguments(number, carried))
        again = results.pop(0) if self.node.op == "Loop" else None
        return Step(again, results[: len(carried)], results[len(carried) :])

    def placeholder(self, shape: Shape, dtype: str, sources: frozenset[str] = frozenset()) -> Traced:
        return Traced(shape, dtype, lambda: tensors.upload(shape, dtype, []), sources=sources | self.step_sources)

    def holder(self, first: Traced, change: Change, steps: int) -> Traced:
        """A placeholder for a carried tensor, with room for its size after so many steps."""
        shape = tuple(size + more * steps for size, more in zip(first.shape, change.growth, strict=True))
        return self.placeholder(shape, first.dtype, first.sources)

    def after(self, steps: Traced, changes: Sequence[Change], holders: Sequence[Traced]) -> list[Any]:
        """The carried values after a number of steps, which may be live. `holders` has one for each "tensor"."""
        values, tensors_left = [], iter(holders)
        for first, change in zip(self.first, changes, strict=True):
            if change.kind == "counter":
                settings = {"start": first.array.item(), "stride": change.stride, "shape": first.shape}
                first = self.scope.internal("Counter", self.node, steps, dtype=first.dtype, **settings)
            elif change.kind == "tensor":
                first = self.grown(next(tensors_left), steps, first.shape, change.growth)
            values.append(first)
        return values

    def grown(self, holder: Traced, steps: Traced, start: Shape, growth: Shape) -> Traced:
        if not any(growth):
            return holder
        return self.scope.internal("Grown", self.node, holder, steps, start=start, growth=growth)

    def up_to(self, number: Traced, most: int) -> Traced:
        """A live number as a size from 0 to `most`, so that arithmetic on it keeps its bounds."""
        return self.scope.internal("Bounded", self.node, number, most=most)

    def holders(self, changes: Sequence[Change], steps: int) -> list[Traced]:
        pairs = zip(self.first, changes, strict=True)
        return [self.holder(first, change, steps) for first, change in pairs if change.kind == "tensor"]

    def bound(self, changes: Sequence[Change]) -> Bound:
        """Find the first step whose condition is false whatever the inputs are. That takes a logarithmic search."""
        most, limit = MAX_LOOP_STEPS + 1, self.limit
        if limit and (not limit.sources or limit.sizes is not None):
            most = min(most, high(limit.sizes.item()) if limit.sizes is not None else known(self.node, limit))
        elif limit:
            most = min([most, *self._caps_on(limit)])
        if most <= 0 or (self.going and not self.going.sources and not known(self.node, self.going)):
            return Bound(0, True)
        parts = self._condition_parts()
        tests = {name: functools.partial(self._holds, part, changes) for name, part in parts.items()}
        static = [test for test in tests.values() if test(0) is not None]
        # TorchScript writes `a and b` as an If, which is known only in the steps where `a` is false.
        chosen = {name for node in self.body.nodes if node.kind == "If" for name in node.outputs}
        for test in dict.fromkeys([*static, *(test for name, test in tests.items() if name in chosen)]):
            most = min(_first(lambda step, test=test: test(step) is False, most) + 1, most)  # type: ignore[misc]
        is_exact = len(static) == len(tests) and not any(each and each.sources for each in (limit, self.going))
        is_exact = is_exact and (most < 2 or all(test(most - 2, is_range=True) for test in static))
        return Bound(most, is_exact) if most <= MAX_LOOP_STEPS or is_exact else Bound(None, False)

    def _caps_on(self, limit: Traced) -> list[int]:
        """The constants with which a Min or a Clip caps a live number of steps."""
        recorder = self.scope.interpreter.recorder
        node = recorder.producers.get(recorder.value(limit))
        while node and node.kind in ("Cast", "Identity", "Reshape", "Squeeze") and node.output.dtype == "int64":
            node = recorder.producers.get(node.inputs[0]) if "int" in node.inputs[0].dtype else None
        caps = {"Min": node.inputs, "Clip": node.inputs[2:]}.get(node.kind, ()) if node else ()
        return [int(cap.array.item()) for cap in caps if cap and cap.is_host_constant]

    def _condition_parts(self) -> dict[str, Graph]:
        """The body, cut down to each of the terms that its condition joins with And."""
        producers = {name: node for node in self.body.nodes for name in node.outputs}
        waiting, names = [self.body.outputs[0].name] if self.going else [], []
        while waiting:
            node = producers.get(name := waiting.pop())
            if node and (node.kind in ("And", "Identity") or (node.kind == "Cast" and node.attributes["to"] == _BOOL)):
                waiting += node.inputs
            else:
                names.append(name)
        return {name: replace(self.body, outputs=(Port(name, "bool", None),)) for name in names}

    def _holds(self, part: Graph, changes: Sequence[Change], step: int, is_range: bool = False) -> bool | None:
        """A term's value in one step, or in all steps up to that one. None if that is not known."""
        with self.scope.interpreter.apart():
            try:
                number = self.up_to(self.placeholder((), "int32"), step) if is_range else step_number(step)
                carried = self.after(number, changes, self.holders(changes, step))
                (result,) = self.scope.run(part, self.arguments(number, carried))
            except NodeError:
                return None
            return None if result.sources else bool(known(self.node, result))


def step_number(step: int, is_weight: bool = False) -> Traced:
    return Traced.of_array(np.array(step, np.int64), is_weight)


def _first(is_true: Callable[[int], bool], end: int) -> int:
    """A number below `end` at which `is_true` turns true, or else `end`. Small numbers are tried first."""
    low, top = 0, 1
    while top < end and not is_true(top - 1):
        low, top = top, 2 * top
    return bisect.bisect_left(range(end), True, low, min(top, end), key=is_true)
