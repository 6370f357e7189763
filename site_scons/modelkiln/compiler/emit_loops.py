"""Turns a `Repeat` node into tensors. Its body is emitted once, on tensors that the backend provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.interpreter.dynamic_sizes.padding import fitted
from modelkiln.compiler.interpreter.interpreter import Interpreter
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.lowerings.loops import Tensors, repeated
from modelkiln.compiler.sizes import Count, Size
from modelkiln.compiler.traced import Traced, sources_of

Emit = Callable[[Graph, Mapping[Value, Traced], dict[Value, Traced], Interpreter], Mapping[Value, Traced]]


def emit_loop(node: Node, inputs: Sequence[Traced], interpreter: Interpreter, emit: Emit) -> list[Traced]:
    """The node takes its first condition, the first carried values and the fixed ones. Its body takes the step's number
    in place of the condition, and returns the next condition, the carried values and the rows.
    """
    assert node.body
    body, most, end = node.body, node.attributes["most"], 1 + node.attributes["carried"]
    sources, messages = sources_of(inputs) or frozenset(["a loop"]), list[str]()
    outer: Sequence[Traced] = inputs[end:]
    counts = list(dict.fromkeys(count for each in outer for size in _sizes_in(each) for count, _ in size.terms))

    def traced(tensor: Tensor, like: Value) -> Traced:
        return replace(Traced.of_tensor(tensor, sources), dtype=like.dtype)

    def as_carried(items: Sequence[Traced]) -> list[Tensor]:
        return [fitted(item.tensor, value.shape) for item, value in zip(items, body.inputs[1:end], strict=True)]

    def step(number: Tensor, carried: Tensors, fixed: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        own_counts = {old: Count(new, old.low, old.high) for old, new in zip(counts, fixed[len(outer) :], strict=True)}
        given = [*map(traced, [number, *carried[1:], *fixed], body.inputs)]
        given[end:] = [_like(old, new, own_counts) for old, new in zip(outer, given[end:], strict=True)]
        with interpreter.apart():
            interpreter.refusals.conditions = []
            values = emit(body, dict(zip(body.inputs, given, strict=True)), {}, interpreter)
            refusal, messages[:] = interpreter.refusals.number(), interpreter.refusals.messages
        again, *results = (values[value] for value in body.outputs.values())
        going = again.tensor if refusal is None else again.tensor.reshape(1) & (refusal == 0)
        updated = [carried[0] if refusal is None else refusal, *as_carried(results[: end - 1])]
        return going, updated, [each.tensor for each in results[end - 1 :]]

    first = [tensors.filled((1,), 0, "int32"), *as_carried(inputs[1:end])]
    result = repeated(
        step, inputs[0].tensor, first, [each.tensor for each in outer] + [each.tensor for each in counts], most
    )
    for number, message in enumerate(messages, 1):
        interpreter.refusals.add(message, result.carried[0] == number)
    if not node.attributes["is_bounded"]:
        interpreter.refusals.add(f"{node.sources[0].label} ran {most:,} steps, the limit", result.is_unfinished)
    return [*map(traced, [result.steps, *result.carried[1:], *result.stacks], node.outputs)]


def _sizes_in(item: Traced) -> list[Size]:
    lengths = [*(item.extent or ()), *(() if item.sizes is None else item.sizes.flat)]
    return [each for each in lengths if isinstance(each, Size)]


def _like(outer: Traced, inner: Traced, counts: Mapping[Count, Count]) -> Traced:
    """The body's input, with all that the interpreter knows of the outer value."""

    def own(size: Any) -> Any:
        return Size(size.constant, tuple((counts[c], n) for c, n in size.terms)) if isinstance(size, Size) else size

    return replace(
        inner,
        extent=outer.extent and tuple(map(own, outer.extent)),
        sizes=None if outer.sizes is None else np.array(np.frompyfunc(own, 1, 1)(outer.sizes), object),
        offset_from=outer.offset_from or (outer, 0),
        slices=outer.slices,
    )
