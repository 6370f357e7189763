"""The parts of a model's outputs: its `output_slices`, and the inputs of a final Concat."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Model, Node
from modelkiln.onnx.slices import decode_output_slices
from modelkiln.oracles.flow import MOVERS, flow_of, interpolates, is_quantizer

Shapes = Mapping[str, tuple[int, ...]]

# Operators through which the inputs of a Concat stay apart.
_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_KEEPERS = {"Cast", "Clip", "Contiguous", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose", *_RESHAPES}


@dataclass(frozen=True)
class Part:
    """A range along its output's axis."""

    name: str
    start: int
    stop: int
    # It does not depend on the inputs, so it is the same in every call by right.
    constant: bool = False


@dataclass(frozen=True)
class Layout:
    """How to judge one output. With no `parts`, it is one part."""

    # What its integers are: "labels", "levels" (rounded from floats), "steps" (a quantizer's) or "sums" (of steps).
    integers: str = "labels"
    constant: bool = False
    axis: int = 0
    parts: Sequence[Part] = ()


def layouts_of(
    model: Model, inputs: Collection[str], outputs: Mapping[str, Array], shapes_of: Callable[[list[str]], Shapes]
) -> dict[str, Layout]:
    """`shapes_of` gives the shapes of values inside the graph. It is called only if a Concat ends the graph."""
    producers = {name: node for node in model.graph.nodes for name in node.outputs}
    live = flow_of(model, inputs).live
    shapes = {name: array.shape for name, array in outputs.items()}
    if inner := sorted({name for output in outputs for name in _joined(output, producers)}):
        with contextlib.suppress(Exception):  # Each runtime has its own. Channels are still judged apart.
            shapes |= shapes_of(inner)
    sliced = "outputs" if "outputs" in outputs else next(iter(outputs), None)
    layouts = {}
    for name, array in outputs.items():
        axis, parts = _concatenated(name, producers, shapes, live)
        if name == sliced and array.ndim and "output_slices" in model.metadata:
            slices = decode_output_slices(model.metadata["output_slices"])
            axis, parts = array.ndim - 1, _with_slices(parts if axis == array.ndim - 1 else [], slices, array.shape[-1])
        layouts[name] = Layout(_integers(name, producers, live), name not in live, axis, parts)
    return layouts


def _joined(name: str, producers: Mapping[str, Node]) -> list[str]:
    """The values from the inputs of the final Concats to `name`, if it ends in one."""
    chain = []
    while (node := producers.get(name)) and node.op in _KEEPERS:
        chain.append(name := node.inputs[0])
    if node is None or node.op != "Concat":
        return []
    return [*chain, *node.inputs, *(inner for each in set(node.inputs) for inner in _joined(each, producers))]


def _concatenated(name: str, producers: Mapping[str, Node], shapes: Shapes, live: set[str]) -> tuple[int, list[Part]]:
    node = producers.get(name)
    if node is None or node.op not in {"Concat", *_KEEPERS} or node.inputs[0] not in shapes:
        return 0, []
    shape = shapes[name]
    if node.op == "Concat":
        axis, parts, start = node.attributes.get("axis", 1) % len(shape), list[Part](), 0
        for each in node.inputs:
            inner_axis, inner = _concatenated(each, producers, shapes, live)
            if inner_axis != axis or not inner:
                inner = [Part(each, 0, shapes[each][axis], each not in live)]
            parts += [Part(part.name, start + part.start, start + part.stop, part.constant) for part in inner]
            start += shapes[each][axis]
        return axis, parts
    axis, parts = _concatenated(node.inputs[0], producers, shapes, live)
    if parts and node.op == "Transpose":
        axis = list(node.attributes.get("perm") or reversed(range(len(shape)))).index(axis)
    elif parts and node.op in _RESHAPES:
        before = shapes[node.inputs[0]]
        for axis_after, size in enumerate(shape):
            if math.prod(shape[:axis_after]) == math.prod(before[:axis]) and size and size % before[axis] == 0:
                times = size // before[axis]
                return axis_after, [Part(p.name, p.start * times, p.stop * times, p.constant) for p in parts]
        return 0, []
    return axis, parts


def _with_slices(joined: list[Part], slices: Mapping[str, slice], size: int) -> list[Part]:
    named = [Part(name, *where.indices(size)[:2]) for name, where in slices.items()]
    edges = sorted({0, size, *(edge for part in (*named, *joined) for edge in (part.start, part.stop))})
    parts = []
    for start, stop in itertools.pairwise(edges):
        covering = [part for part in (*named, *joined) if part.start <= start < part.stop]
        parts.append(Part(covering[0].name if covering else "", start, stop, any(p.constant for p in covering)))
    return parts


def _integers(name: str, producers: Mapping[str, Node], live: set[str]) -> str:
    kind = "labels"
    while (node := producers.get(name)) is not None:
        if is_quantizer(node) or interpolates(node):
            return "steps" if name == node.outputs[0] else "labels"
        if node.op in ("ConvInteger", "MatMulInteger"):
            return "sums"
        if node.op in ("Cast", "Ceil", "Clip", "Floor", "Round") or node.op in MOVERS:
            kind = kind if node.op in MOVERS else "levels"
        else:
            return "labels" if node.op in ("ArgMax", "ArgMin", "TopK") else kind
        sources = [each for each in node.inputs if each in live] if node.op == "Concat" else node.inputs[:1]
        if len(sources) != 1:
            kinds = {_integers(each, producers, live) for each in set(sources)}
            return kinds.pop() if len(kinds) == 1 else kind
        name = sources[0]
    return kind
