"""If, Loop and Scan. A capture is a fixed list of kernels, so loops are unrolled and live branches are both run."""

import contextlib
import itertools
from typing import Any

import numpy as np

from modelkiln.compiler.interpreter.scope import Handler, Item, NodeError, Scope, known
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.graph import Node
from modelkiln.onnx.operators import MAX_STEPS
from modelkiln.onnx.unsupported import frozen_message


def _select(scope: Scope, node: Node, condition: Traced, chosen: Item, otherwise: Item) -> Traced:
    if not isinstance(chosen, Traced) or not isinstance(otherwise, Traced):
        raise NodeError(frozen_message(node, condition.sources))
    is_padded = (chosen.extent or otherwise.extent) and len(chosen.shape) == len(otherwise.shape)
    if not is_padded and chosen.shape != otherwise.shape:
        raise NodeError(frozen_message(node, condition.sources))
    return scope.internal("Select", node, condition, chosen, otherwise)


def _if(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    condition, branches = inputs[0], [node.attributes["then_branch"], node.attributes["else_branch"]]
    if not condition.sources:
        return scope.run(branches[0 if known(node, condition) else 1])
    try:
        results = []
        for branch, is_taken in zip(branches, (condition, scope.internal("IsFalse", node, condition)), strict=True):
            with scope.interpreter.refusals.only_if(is_taken):
                results.append(scope.run(branch))
    except NodeError as error:
        # Typically the branch was written for other shapes, and is never taken with these.
        raise NodeError(f"{frozen_message(node, condition.sources)}.\nOne of its branches fails: {error}") from error
    return [_select(scope, node, condition, *pair) for pair in zip(*results, strict=True)]


def _stored(scope: Scope, node: Node, items: list[Any]) -> list[Any]:
    """Give each of a step's results a buffer, so that the next step does not compute it again."""

    def needs_buffer(item: Item) -> bool:
        return isinstance(item, Traced) and bool(item.sources) and not (item.offset_from or item.has_dynamic_size)

    return [scope.internal("Store", node, item) if needs_buffer(item) else item for item in items]


def _too_long(node: Node) -> NodeError:
    return NodeError(f"{node.label} runs more than {MAX_STEPS:,} steps, the limit", "Give the model a shorter sequence")


def _loop(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    limit, condition, *carried = inputs
    body, count = node.attributes["body"], known(node, limit) if limit else None
    going = condition or Traced.of_array(np.array(True))
    rows: list[list[Any]] = []
    for step in itertools.count():
        if (count is not None and step >= count) or (not going.sources and not known(node, going)):
            break
        if going.sources and (count is None or count > MAX_STEPS or len(body.outputs) > 1 + len(carried)):
            raise NodeError(frozen_message(node, going.sources))
        if step == MAX_STEPS:
            raise _too_long(node)
        with scope.interpreter.refusals.only_if(going) if going.sources else contextlib.nullcontext():
            number = Traced.of_array(np.array(step, np.int64), is_weight=True)
            again, *results = scope.run(body, [number, going, *carried])
        updated = results[: len(carried)]
        if going.sources:
            updated = [_select(scope, node, going, *pair) for pair in zip(updated, carried, strict=True)]
            again = scope.internal("BothTrue", node, going, again)
        carried, going = _stored(scope, node, updated), again if condition else going
        rows.append(_stored(scope, node, results[len(carried) :]))
    return [*carried, *(scope.internal("Stack", node, *column, axis=0) for column in zip(*rows, strict=True))]


def _scan(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    if scope.opsets[""] < 9:
        raise NotImplementedError("Scan needs opset 9 or later")
    count = node.attributes["num_scan_inputs"]
    carried, scanned = inputs[:-count], _stored(scope, node, inputs[-count:])

    def each(attribute: str) -> Any:
        return node.attributes.get(attribute) or itertools.repeat(0)

    feeds = list(zip(scanned, each("scan_input_axes"), each("scan_input_directions"), strict=False))
    steps = scanned[0].shape[feeds[0][1]]
    if steps > MAX_STEPS:
        raise _too_long(node)
    rows = []
    for step in range(steps):
        slices = [
            scope.internal("ScanInput", node, value, axis=axis, step=steps - 1 - step if back else step)
            for value, axis, back in feeds
        ]
        results = _stored(scope, node, scope.run(node.attributes["body"], [*carried, *slices]))
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    columns = zip(zip(*rows, strict=True), each("scan_output_axes"), each("scan_output_directions"), strict=False)
    ordered = ((column[::-1] if back else column, axis) for column, axis, back in columns)
    return [*carried, *(scope.internal("Stack", node, *column, axis=axis) for column, axis in ordered)]


HANDLERS: dict[str, Handler] = {"If": _if, "Loop": _loop, "Scan": _scan}
