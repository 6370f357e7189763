"""If, Loop and Scan. Both branches of a live If run. A loop stays a loop where the backend can, or is unrolled."""

import contextlib
import itertools
from typing import Any

import numpy as np

from modelkiln.compiler import backend
from modelkiln.compiler.interpreter import kept_loops
from modelkiln.compiler.interpreter.loop import Bound, Loop, step_number
from modelkiln.compiler.interpreter.scope import Handler, Item, NodeError, Scope, known
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.graph import Node
from modelkiln.onnx.operators import MAX_LOOP_STEPS, MAX_STEPS
from modelkiln.onnx.parse import MAX_NODES
from modelkiln.onnx.unsupported import ONLY_CPUS_LOOP, UNROLLING_FIX, frozen_message

# A loop of up to this many steps is unrolled, which spares copying its state.
_FEW_STEPS = 2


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


def _loop(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    limit, going, *first = inputs
    # Some exporters declare the step's number and the condition as vectors of one element.
    shapes = [(1,) * len(port.shape or ()) for port in node.attributes["body"].inputs[:2]]

    def arguments(number: Traced, carried: list[Any]) -> list[Any]:
        if shapes[0]:
            number = scope.apply("Reshape", node, number, Traced.of_array(np.array(shapes[0], np.int64)))
        return [number, Traced.of_array(np.full(shapes[1], True)), *carried]

    # With no first condition the standard ignores the body's too, but onnxruntime obeys it.
    return _results(Loop(scope, node, first, limit, going or Traced.of_array(np.array(True)), arguments))


def _scan(scope: Scope, node: Node, inputs: list[Any]) -> list[Item]:
    if scope.opsets[""] < 9:
        raise NotImplementedError("Scan needs opset 9 or later")
    count = node.attributes["num_scan_inputs"]
    first, scanned = inputs[:-count], _stored(scope, node, inputs[-count:])

    def each(side: str) -> Any:
        settings = (
            node.attributes.get(f"scan_{side}_{name}") or itertools.repeat(0) for name in ("axes", "directions")
        )
        return ({"axis": axis, "is_reversed": back} for axis, back in zip(*settings, strict=False))

    def arguments(number: Traced, carried: list[Any]) -> list[Any]:
        feeds = zip(scanned, each("input"), strict=False)
        return [*carried, *(scope.internal("ScanInput", node, value, number, **settings) for value, settings in feeds)]

    limit = step_number(scanned[0].shape[next(each("input"))["axis"]])
    results: list[Any] = _results(Loop(scope, node, first, limit, None, arguments))
    stacks = zip(results[len(first) :], each("output"), strict=False)
    return [
        *results[: len(first)],
        *(scope.internal("ScanOutput", node, rows, **settings) for rows, settings in stacks),
    ]


def _results(loop: Loop) -> list[Item]:
    """The last value of all that is carried, and then each kind of row, stacked along a new first axis."""
    most = known(loop.node, loop.limit) if loop.limit and not loop.limit.sources else None
    bound = Bound(most, not loop.going and most is not None)
    if most is not None and most <= _FEW_STEPS:
        return _unrolled(loop, bound, "it has few steps")
    can_keep = backend.current().repeat is not None
    reason = "its results decide a shape" if can_keep else ONLY_CPUS_LOOP
    try:
        changes, is_live = kept_loops.guess_changes(loop)
        bound = loop.bound(changes)
        # A loop over constants is folded, so that its results can be shapes.
        is_short = bound.most is not None and bound.most <= (_FEW_STEPS if is_live else MAX_STEPS)
        is_short &= bound.is_exact or not is_live
        if can_keep and loop.scope.interpreter.attempts.may_keep_loops and not is_short:
            if (bound.most or 0) <= MAX_LOOP_STEPS:
                return kept_loops.keep(loop, changes)
            reason = f"a loop stays one only up to {MAX_LOOP_STEPS:,} steps"
    except kept_loops.MustUnroll as obstacle:
        reason = obstacle.cause if can_keep else reason
    except NodeError:  # Unrolling gives the same error, unless the node needs a known step.
        reason = "one of its nodes takes a shape from the step" if can_keep else reason
    return _unrolled(loop, bound, reason)


def _stored(scope: Scope, node: Node, items: list[Any]) -> list[Any]:
    """Give each of a step's results a buffer, so that the next step does not compute it again."""

    def needs_buffer(item: Item) -> bool:
        return isinstance(item, Traced) and bool(item.sources) and not (item.offset_from or item.has_dynamic_size)

    return [scope.internal("Store", node, item) if needs_buffer(item) else item for item in items]


def _unrolled(loop: Loop, bound: Bound, reason: str) -> list[Item]:
    scope, node, carried, interpreter = loop.scope, loop.node, loop.first, loop.scope.interpreter
    going, before = loop.going or Traced.of_array(np.array(True)), interpreter.nodes_run
    has_rows, rows = len(loop.body.outputs) > (node.op == "Loop") + len(carried), list[list[Any]]()

    def not_static(live: Traced) -> NodeError:
        return NodeError(f"{frozen_message(node, live.sources)}.\nThe loop is unrolled because {reason}")

    if loop.limit and loop.limit.sources:
        raise not_static(loop.limit)
    for step in itertools.count():
        if (bound.most is not None and step >= bound.most) or (not going.sources and not known(node, going)):
            break
        if going.sources and (bound.most is None or has_rows):
            raise not_static(going)
        # The steps so far show what all would take, so a loop that is too long is refused at once.
        steps = bound.most if bound.most is not None and (bound.is_exact or going.sources) else step + 1
        nodes = before + (interpreter.nodes_run - before) * steps // max(step, 1)
        if steps > MAX_STEPS or nodes > MAX_NODES:
            size = f"more than {MAX_STEPS:,} steps" if steps > MAX_STEPS else f"more than {MAX_NODES:,} nodes"
            raise NodeError(f"{node.label} is unrolled because {reason}, and has {size}, the limit", UNROLLING_FIX)
        with interpreter.refusals.only_if(going) if going.sources else contextlib.nullcontext():
            again, updated, row = loop.run(step_number(step, is_weight=True), carried)
        if again and going.sources:
            try:
                updated = [_select(scope, node, going, *pair) for pair in zip(updated, carried, strict=True)]
            except NodeError:
                raise not_static(going) from None
            again = scope.internal("AllTrue", node, going, again)
        carried, going = _stored(scope, node, updated), again or going
        rows.append(_stored(scope, node, row))
    if has_rows and not rows:
        with interpreter.apart():
            shapes = [((0, *each.shape), each.dtype) for each in loop.run(step_number(0), carried).rows]
        return [*carried, *(Traced.of_array(np.empty(*each)) for each in shapes)]
    return [*carried, *(scope.internal("Stack", node, *column, axis=0) for column in zip(*rows, strict=True))]


HANDLERS: dict[str, Handler] = {"If": _if, "Loop": _loop, "Scan": _scan}
