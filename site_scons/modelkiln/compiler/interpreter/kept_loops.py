"""Records a loop's body once, as the graph of a `Repeat` node.

The first step suggests how each carried value changes. A step with a live number must then confirm that, which proves
it for all steps. Nodes that do not depend on the step move in front of the loop.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.compiler.interpreter.dynamic_sizes.padding import extent_of
from modelkiln.compiler.interpreter.folding import SMALL
from modelkiln.compiler.interpreter.loop import Bound, Change, Loop, Step, step_number
from modelkiln.compiler.interpreter.scope import Item, NodeError, Stacked
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.sizes import LARGEST, Length
from modelkiln.compiler.traced import Traced, sources_of
from modelkiln.onnx.operators import MAX_LOOP_STEPS


class MustUnroll(NodeError):
    """Its cause ends the sentence "It is unrolled because"."""


def guess_changes(loop: Loop) -> tuple[list[Change], bool]:
    """How the first step changes each carried value, and whether that step computes anything live."""
    with loop.scope.interpreter.apart():
        step = loop.run(step_number(0), loop.first)
        changes = [_guess(loop, position, result) for position, result in enumerate(step.carried)]
    results = (loop.limit, loop.going, step.again, *step.carried, *step.rows)
    return changes, any(each.sources for item in results for each in _tensors_in(item))


def _tensors_in(item: Any) -> list[Traced]:
    return [each for each in (item if isinstance(item, list) else [item]) if isinstance(each, Traced)]


def _guess(loop: Loop, position: int, result: Any) -> Change:
    first = loop.first[position]
    if _is_same(loop, first, result):
        return Change("same")
    if first == [] and _is_only_appended_to(loop, position):
        return Change("list")
    if not isinstance(first, Traced) or not isinstance(result, Traced):
        raise MustUnroll("its steps change a sequence, other than by appending to an empty one")
    if not first.sources and not result.sources and first.size == result.size == 1 and first.dtype in _INTEGERS:
        return Change("counter", stride=result.array.item() - first.array.item())
    return _as_tensor(first, result)


_INTEGERS = ("int32", "int64")


def _as_tensor(first: Any, result: Any) -> Change:
    if isinstance(first, Traced) and isinstance(result, Traced) and not first.extent and first.dtype == result.dtype:
        growth = tuple(new - old for old, new in zip(first.shape, result.shape, strict=False))
        if len(first.shape) == len(result.shape) and min(growth, default=0) >= 0:
            return Change("tensor", growth=growth)
    raise MustUnroll(_UNEVEN)


_UNEVEN = "its shapes do not grow by the same amount in each step"


def _is_same(loop: Loop, first: Any, result: Any) -> bool:
    if not isinstance(first, Traced) or not isinstance(result, Traced):
        return first is result
    if (first.shape, first.dtype) != (result.shape, result.dtype):
        return False
    if not first.size or loop.scope.interpreter.recorder.is_copy_of(result, first):
        return True
    are_listed = not first.sources and not result.sources and first.size <= SMALL
    return are_listed and first.array.tobytes() == result.array.tobytes()


def _is_only_appended_to(loop: Loop, position: int) -> bool:
    body, first_carried = loop.body, len(loop.body.inputs) - len(loop.first)
    name, kinds = body.inputs[first_carried + position].name, []
    while len(readers := [node for node in body.nodes if name in node.reads()]) == 1:
        kinds += [(readers[0].op, len([*filter(None, readers[0].inputs)]))] * (readers[0].op != "Identity")
        name = readers[0].outputs[0]
    return not readers and kinds == [("SequenceInsert", 2)] and name == body.outputs[1 + position].name


def keep(loop: Loop, changes: list[Change]) -> list[Item]:
    """The results of a loop that stays one. Its rows are stacked along a new first axis."""
    while True:
        bound = loop.bound(changes)
        most = bound.most or MAX_LOOP_STEPS
        revised = [_within_range(first, change, most) for first, change in zip(loop.first, changes, strict=True)]
        if revised == changes:
            going = _first_condition(loop, bound)
            with loop.scope.interpreter.apart(going) as nodes:
                inputs = [loop.placeholder((), "int32"), *loop.holders(changes, most)]
                number = loop.up_to(inputs[0], most - 1)
                step = loop.run(number, loop.after(number, changes, inputs[1:]))
                step = step._replace(again=_next_condition(loop, bound, step.again, inputs[0]))
            done = 1 + (number.sizes.item() if number.sizes is not None else 0)
            triples = zip(loop.first, changes, step.carried, strict=True)
            if (revised := [_confirmed(loop, *triple, done) for triple in triples]) == changes:
                return _record(loop, changes, bound, going, inputs, step, nodes)
        changes = revised


def _within_range(first: Any, change: Change, most: int) -> Change:
    is_too_large = change.kind == "counter" and abs(first.array.item()) + abs(change.stride) * most >= LARGEST
    return _as_tensor(first, first) if is_too_large else change


def _confirmed(loop: Loop, first: Any, change: Change, result: Any, done: Length) -> Change:
    """`change` if any step's result bears it out, and otherwise the plain tensor that the value must be."""
    if change.kind == "list" or (change.kind == "same" and _is_same(loop, first, result)):
        return change
    if change.kind == "counter" and result.shape == first.shape and (result.sizes is not None or not result.sources):
        count = (result.array if result.sizes is None else result.sizes).item()
        if count - done * change.stride == first.array.item():
            return change
    if change.kind != "tensor":
        return _as_tensor(first, first)
    wanted = [size + done * more for size, more in zip(first.shape, change.growth, strict=True)]
    if extent_of(result) != wanted or result.dtype != first.dtype:
        raise MustUnroll(_UNEVEN)
    return change


def _first_condition(loop: Loop, bound: Bound) -> Traced:
    """In a branch that is not taken, a loop that might never end does not start."""
    others = [] if bound.is_exact else loop.scope.interpreter.refusals.conditions
    return _next_condition(loop, bound, loop.going, step_number(-1), *others)


def _next_condition(loop: Loop, bound: Bound, again: Traced | None, step: Traced, *others: Traced) -> Traced:
    if bound.is_exact:
        return Traced.of_array(np.array(True))
    terms = [*filter(None, [again]), *others]
    terms += [loop.scope.internal("HasMoreSteps", loop.node, loop.limit, step)] if loop.limit else []
    return loop.scope.internal("AllTrue", loop.node, *terms)


def _record(
    loop: Loop, changes: list[Change], bound: Bound, going: Traced, inputs: list[Traced], step: Step, nodes: list[Node]
) -> list[Item]:
    interpreter, most = loop.scope.interpreter, bound.most or MAX_LOOP_STEPS
    recorder, kinds = interpreter.recorder, [change.kind for change in changes]
    firsts, carried = (
        [item for item, kind in zip(items, kinds, strict=True) if kind == "tensor"]
        for items in (loop.first, step.carried)
    )
    rows = [*(item[0] for item, kind in zip(step.carried, kinds, strict=True) if kind == "list"), *step.rows]
    if not all(isinstance(row, Traced) and not row.extent for row in rows):
        raise MustUnroll("the rows that it returns differ in shape")
    if bound.most is None and (rows or any(any(change.growth) for change in changes)):
        raise MustUnroll(
            "its results grow, and its steps have no constant limit, such as a trip count of Min(count, 100)"
        )
    results = [step.again, *carried, *rows]
    own_inputs, own_outputs = ([*map(recorder.value, items)] for items in (inputs, results))
    body, fixed = _split(nodes, own_inputs, own_outputs, recorder)
    sources = sources_of([going, *firsts, *results]) - loop.step_sources or loop.step_sources
    shapes = [((), "int32"), *((each.shape, each.dtype) for each in inputs[1:])]
    shapes += [((most, *row.shape), row.dtype) for row in rows]
    returned = [replace(loop.placeholder(*each), sources=sources) for each in shapes]
    count, *outputs = returned
    has_tests = bound.most is None or any(node.tested_if is not None for node in body.nodes)
    recorder.nodes.append(
        Node(
            "Repeat",
            [*map(recorder.value, (going, *firsts)), *fixed],
            [*map(recorder.value, returned)],
            {"most": most, "carried": len(carried), "is_bounded": bound.most is not None},
            (loop.node,),
            tested_if=[*map(recorder.value, interpreter.refusals.conditions)] if has_tests else None,
            body=body,
        )
    )
    interpreter.attempts.has_kept_a_loop = True
    count = step_number(most) if bound.is_exact else loop.up_to(count, most)
    stacks = [
        each if bound.is_exact else loop.grown(each, count, (0, *each.shape[1:]), (1, *[0] * len(each.shape[1:])))
        for each in outputs[len(carried) :]
    ]
    lasts = zip(loop.after(count, changes, outputs[: len(carried)]), kinds, strict=True)
    return [*[Stacked(stacks.pop(0)) if kind == "list" else last for last, kind in lasts], *stacks]


def _split(
    nodes: Sequence[Node], inputs: list[Value], outputs: list[Value], recorder: Any
) -> tuple[Graph, list[Value]]:
    """The body's graph, and the live values that it reads from outside. The other nodes go to the outer graph.

    The body gets its own copy of each constant, and of the nodes that compute one, so that the passes can pack it.
    """
    own: dict[Value, Value] = {value: value for value in inputs}
    inner: list[Node] = []
    fixed: list[Value] = []

    def inside(value: Any) -> Any:
        if value and value not in own:
            if producer := None if value.is_live else recorder.producers.get(value):
                add(producer, [each and replace(each, readers=[]) for each in producer.outputs])
            else:
                own[value] = replace(value, readers=[])
                fixed.extend([value] * value.is_live)
        return value and own[value]

    def add(node: Node, results: Sequence[Any]) -> None:
        tested_if = None if node.tested_if is None else [*map(inside, node.tested_if)]
        inner.append(replace(node, inputs=[*map(inside, node.inputs)], outputs=results, tested_if=tested_if))
        own.update(pair for pair in zip(node.outputs, results, strict=True) if pair[0])

    varying = set(inputs)
    for node in nodes:
        if varying.isdisjoint(node.reads):
            recorder.nodes.append(node)
        else:
            varying.update(filter(None, node.outputs))
            add(node, node.outputs)
    named = {f"result {number}": inside(value) for number, value in enumerate(outputs)}
    return Graph([*inputs, *map(own.__getitem__, fixed)], inner, named), fixed
