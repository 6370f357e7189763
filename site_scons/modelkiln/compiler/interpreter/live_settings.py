"""Nodes whose axes or sizes are inputs. Where only a few values fit the declared shapes, each of them is computed."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modelkiln.compiler.interpreter.scope import Item, NodeError, Scope
from modelkiln.compiler.traced import Traced
from modelkiln.kernels.kernel import Shape
from modelkiln.onnx.graph import Node
from modelkiln.onnx.live_settings import AXES

_MOST_TRIED, _MOST_COMPUTED = 256, 8

# For each number of a setting, the ways to write it. The first is the plain one.
Spellings = Sequence[Sequence[int]]


def results(scope: Scope, node: Node, inputs: list[Any], position: int, declared: Sequence[Any]) -> list[Item] | None:
    """The node's results for whichever value the setting has. A call with any other value is refused."""
    setting, is_axes = inputs[position], node.kind in AXES

    def computed(spellings: Spellings) -> list[Any]:
        constant = np.array([each[0] for each in spellings], setting.dtype).reshape(setting.shape)
        given = [*inputs[:position], Traced.of_array(constant), *inputs[position + 1 :]]
        return list(scope.interpreter.apply(node, given, scope, frozenset()))

    def fits(spellings: Spellings) -> bool:
        with scope.interpreter.apart():
            try:
                pairs = zip(computed(spellings), declared, strict=False)
                return len(spellings) == setting.size and all(want in (None, got.shape) for got, want in pairs)
            except NodeError:
                return False

    possible = _axes(node, inputs[0], setting.size) if is_axes else _sizes(node, inputs, setting.size, declared)
    chosen = [*filter(fits, itertools.islice(possible, _MOST_TRIED))]
    if not 0 < len(chosen) <= _MOST_COMPUTED:
        return None
    flags = [scope.internal("Matches", node, setting, spellings=each, is_ordered=not is_axes) for each in chosen]
    valid = " or ".join(str([each[0] for each in spellings]) for spellings in chosen)
    scope.internal("RequireAny", node, *flags, message=f'{node.label} is built for "{node.inputs[position]}" = {valid}')
    found = computed(chosen[0])
    for flag, spellings in zip(flags[1:], chosen[1:], strict=True):
        found = [scope.internal("Select", node, flag, *pair) for pair in zip(computed(spellings), found, strict=True)]
    return found


def _axes(node: Node, x: Traced, count: int) -> Iterator[Spellings]:
    rank = len(x.shape) + count * (node.kind == "Unsqueeze")
    for axes in itertools.combinations(range(rank - (node.kind == "DFT")), count):
        yield [(axis, axis - rank) for axis in axes]


def _sizes(node: Node, inputs: Sequence[Any], count: int, declared: Sequence[Any]) -> Iterator[Spellings]:
    shape: Shape = declared[0]
    attributes, old = node.attributes, inputs[0].shape
    match node.kind:
        case "Reshape":
            kept = () if attributes.get("allowzero") else old
            inferred = [-1] * bool(math.prod(shape))
            yield [(size, *inferred, *[0] * (kept[axis : axis + 1] == (size,))) for axis, size in enumerate(shape)]
        case "Expand":
            pairs = itertools.zip_longest(shape[::-1], old[::-1])
            yield [(size, 1) if size == own else (size,) for size, own in pairs][:count][::-1]
        case "Tile":
            yield [(size // max(own, 1),) for size, own in zip(shape, old, strict=False)]
        case "Split" if all(declared):
            yield [(each[attributes.get("axis", 0)],) for each in declared]
        case "OneHot" | "TopK":
            yield [(shape[attributes.get("axis", -1)],)]
        case "ConstantOfShape" | "Resize" if attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            yield [(shape[axis],) for axis in attributes.get("axes", range(len(shape)))]
