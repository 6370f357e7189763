"""Kinds of faults: in a part of an artifact's output, or in the graph that it computes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from modelkiln.onnx.arrays import Array

Random = np.random.Generator
SIZE = 0.05


def _rms(values: Array, axis: Any = None) -> Any:
    return np.sqrt(np.mean(np.square(values), axis))


def _where(index: Callable[[Array, Random], Any], change: Callable[[Array], Any]) -> Callable[[Array, Random], Array]:
    def plant(part: Array, random: Random) -> Array:
        wrong, at = part.copy(), index(part, random)
        wrong[at] = change(part[at])
        return wrong

    return plant


def _channel(part: Array, random: Random) -> Any:
    return (..., random.integers(part.shape[-1]))


# Each takes one part in float64, with the calls as its first axis.
IN_OUTPUTS: dict[str, Callable[[Array, Random], Array]] = {
    "zeroed": lambda part, _: part * 0,
    "negated": lambda part, _: -part,
    "5% too large": lambda part, _: part * 1.052,
    "5% too small": lambda part, _: part * 0.948,
    "shifted by 5%": lambda part, _: part + 0.052 * _rms(part),
    "noise of 5%": lambda part, random: part + random.choice([-0.052, 0.052], part.shape) * _rms(part),
    "stuck at the first call": lambda part, _: part[:1].repeat(len(part), 0),
    "one call late": lambda part, _: np.roll(part, 1, 0),
    "channels rotated": lambda part, _: np.roll(part, 1, -1),
    "rows reversed": lambda part, _: np.flip(part, -2 if part.shape[-2] > 1 else -1),
    "clipped": lambda part, _: np.minimum(part, np.quantile(part, 0.8)),
    "a channel zeroed": _where(_channel, lambda values: 0),
    "a channel 5% off": _where(_channel, lambda values: values * 1.052),
    "the last channels zeroed": _where(lambda part, _: (..., slice(part.shape[-1] * 3 // 4, None)), lambda values: 0),
    "the last row zeroed": _where(lambda part, _: (..., -1, slice(None)), lambda values: 0),
    "a row repeated": lambda part, _: np.concatenate([part[..., :1, :], part[..., :-1, :]], -2),
    "one element off": _where(lambda part, r: tuple(r.integers(part.shape)), lambda value: -value - 1),
}


def _in_a_weight(change: Callable[[Array], Array]) -> Callable[[onnx.GraphProto, Random], bool]:
    def plant(graph: onnx.GraphProto, random: Random) -> bool:
        weights = [tensor for tensor in graph.initializer if 16 <= np.prod(tensor.dims) <= 1 << 20]
        tensor = weights[random.integers(len(weights))]
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(change(array).astype(array.dtype), tensor.name))
        return True

    return plant


def _without_an_activation(graph: onnx.GraphProto, random: Random) -> bool:
    nodes = [node for node in graph.node if node.op_type in ("Erf", "Relu", "Sigmoid", "Tanh")]
    if nodes:
        nodes[random.integers(len(nodes))].op_type = "Identity"
    return bool(nodes)


# Each says whether the graph had a place for its fault.
IN_GRAPHS: dict[str, Callable[[onnx.GraphProto, Random], bool]] = {
    "a weight dropped": _in_a_weight(np.zeros_like),
    "a weight read backwards": _in_a_weight(np.flip),
    "a weight's tail dropped": _in_a_weight(
        lambda w: np.where(np.arange(w.size).reshape(w.shape) < w.size * 0.9, w, 0)
    ),
    "an activation skipped": _without_an_activation,
}


def is_large(wrong: Array, right: Array, edges: Sequence[int]) -> bool:
    """Whether a part or a channel moved by 5% of its root mean square, or an element by 5% of its part's largest."""
    for start, stop in itertools.pairwise([0, *edges, None]):
        part, moved = right[..., start:stop], np.nan_to_num((wrong - right)[..., start:stop], nan=np.inf)
        rows = tuple(range(part.ndim - 1))
        if _rms(moved) > SIZE * _rms(part) or np.abs(moved).max() > SIZE * np.abs(part).max():
            return True
        if part.size >= 8 * part.shape[-1] and (_rms(moved, rows) > SIZE * _rms(part, rows)).any():
            return True
    return False
