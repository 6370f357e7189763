"""If, Loop and Scan. A capture is a fixed list of kernels, so loops are unrolled and live branches are both run."""

import contextlib
import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.recipes.operators import MAX_STEPS, frozen_message
from modelkiln.backends.tinygrad.worker.onnx import sizes
from modelkiln.backends.tinygrad.worker.onnx.bounded.step import extent_of, fitted, live_axes
from modelkiln.backends.tinygrad.worker.onnx.lowerings.indexing import step_of
from modelkiln.backends.tinygrad.worker.onnx.scope import Handler, Item, NodeError, Scope, known
from modelkiln.backends.tinygrad.worker.onnx.structure import derived, stacked
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Node


def _choose(node: Node, condition: Value, chosen: Item, otherwise: Item) -> Value:
    if not isinstance(chosen, Value) or not isinstance(otherwise, Value):
        raise NodeError(frozen_message(node, condition.sources))
    is_padded = (chosen.extent or otherwise.extent) and len(chosen.shape) == len(otherwise.shape)
    if not is_padded and chosen.shape != otherwise.shape:
        raise NodeError(frozen_message(node, condition.sources))
    taken = condition.tensor.reshape(())
    extent = [sizes.either(taken, *pair) for pair in zip(extent_of(chosen), extent_of(otherwise), strict=True)]
    tensor = taken.where(fitted(chosen.tensor, extent), fitted(otherwise.tensor, extent))
    value = Value.of_tensor(tensor, condition.sources | chosen.sources | otherwise.sources)
    return replace(value, extent=tuple(extent)) if live_axes(extent) else value


def _if(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    condition, branches = inputs[0], [node.attributes["then_branch"], node.attributes["else_branch"]]
    if not condition.sources:
        return scope.run(branches[0 if known(node, condition) else 1])
    try:
        results = []
        for branch, is_taken in zip(branches, (condition.tensor, condition.tensor.logical_not()), strict=True):
            with scope.interpreter.refusals.only_if(is_taken):
                results.append(scope.run(branch))
    except NodeError as error:
        # Typically the branch was written for other shapes, and is never taken with these.
        raise NodeError(f"{frozen_message(node, condition.sources)}.\nOne of its branches fails: {error}") from error
    return [_choose(node, condition, *pair) for pair in zip(*results, strict=True)]


def _settled(item: Any) -> Any:
    """Store a step's result, so that the next step does not compute it again."""
    if isinstance(item, Value) and item.sources and not (item.offset_from or item.extent or item.sizes is not None):
        return Value.of_tensor(item.tensor.contiguous(), item.sources)
    return item


def _too_long(node: Node) -> NodeError:
    return NodeError(f"{node.label} runs more than {MAX_STEPS:,} steps, the limit", "Give the model a shorter sequence")


def _loop(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    limit, condition, *carried = inputs
    body, count = node.attributes["body"], known(node, limit) if limit else None
    going = condition or Value.of_array(np.array(True))
    rows: list[list[Any]] = []
    for step in itertools.count():
        if (count is not None and step >= count) or (not going.sources and not known(node, going)):
            break
        if going.sources and (count is None or count > MAX_STEPS or len(body.outputs) > 1 + len(carried)):
            raise NodeError(frozen_message(node, going.sources))
        if step == MAX_STEPS:
            raise _too_long(node)
        with scope.interpreter.refusals.only_if(going.tensor) if going.sources else contextlib.nullcontext():
            number = Value.of_array(np.array(step, np.int64), is_weight=True)
            again, *results = scope.run(body, [number, going, *carried])
        updated = results[: len(carried)]
        if going.sources:
            updated = [_choose(node, going, *pair) for pair in zip(updated, carried, strict=True)]
            again = Value.of_tensor(going.tensor.reshape(()) & again.tensor.reshape(()), going.sources | again.sources)
        carried, going = [_settled(item) for item in updated], again if condition else going
        rows.append([_settled(item) for item in results[len(carried) :]])
    return [*carried, *(stacked(column, 0) for column in zip(*rows, strict=True))]


def _step(value: Value, axis: int, step: int) -> Value:
    return derived(step_of(value.tensor, step, axis), [value], lambda array: array.take(step, axis))


def _scan(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    if scope.opsets[""] < 9:
        raise NotImplementedError("Scan needs opset 9 or later")
    count = node.attributes["num_scan_inputs"]
    carried, scanned = inputs[:-count], [_settled(item) for item in inputs[-count:]]

    def each(attribute: str) -> Any:
        return node.attributes.get(attribute) or itertools.repeat(0)

    feeds = list(zip(scanned, each("scan_input_axes"), each("scan_input_directions"), strict=False))
    steps = scanned[0].shape[feeds[0][1]]
    if steps > MAX_STEPS:
        raise _too_long(node)
    rows = []
    for step in range(steps):
        slices = [_step(value, axis, steps - 1 - step if back else step) for value, axis, back in feeds]
        results: list[Any] = [_settled(item) for item in scope.run(node.attributes["body"], [*carried, *slices])]
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    columns = zip(zip(*rows, strict=True), each("scan_output_axes"), each("scan_output_directions"), strict=False)
    return [*carried, *(stacked(column[::-1] if back else column, axis) for column, axis, back in columns)]


HANDLERS: dict[str, Handler] = {"If": _if, "Loop": _loop, "Scan": _scan}
