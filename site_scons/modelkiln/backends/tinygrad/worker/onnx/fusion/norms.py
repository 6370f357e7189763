"""Recognizes a layer normalization that is spelled out, as exporters write it before opset 17."""

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from modelkiln.backends.tinygrad.internals.launch import has_tensor_cores
from modelkiln.backends.tinygrad.worker.kernels import rows
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Node

# (x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) * scale + bias
_STEPS = ("ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add")


@dataclass(frozen=True)
class _Match:
    x: Value
    # The other input of each step so far, if it has one.
    others: tuple[Any, ...] = ()


class SpelledNorms:
    """Follows the steps as they are traced, and swaps the last one's result. Unread steps then cost nothing."""

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[Value, _Match] = WeakKeyDictionary()

    def follow(self, node: Node, inputs: list[Any], result: Value) -> Value:
        if node.kind not in _STEPS or (node.kind == "ReduceMean" and not _is_along_rows(inputs[0].shape, result)):
            return result
        for position, value in enumerate(inputs[:2]):
            other = inputs[1 - position] if len(inputs) == 2 else None
            if value and (match := self._matches.get(value)) and self._is_next(match, node, position, other):
                match = replace(match, others=(*match.others, other))
                if len(match.others) < len(_STEPS):
                    self._matches[result] = match
                    return result
                return _normalized(match, result)
        if node.kind == "ReduceMean":
            self._matches[result] = _Match(inputs[0], (None,))
        return result

    def _is_next(self, match: _Match, node: Node, position: int, other: Any) -> bool:
        step = len(match.others)
        if node.kind != _STEPS[step] or (node.attributes and node.kind != "ReduceMean"):
            return False
        if node.kind == "Sub":
            return position == 1 and other is match.x
        if node.kind == "Div":
            centred = self._matches.get(other)
            return position == 1 and centred is not None and centred.x is match.x and len(centred.others) == 2
        if node.kind in ("ReduceMean", "Sqrt"):
            return position == 0
        if step > 4:
            return not other.sources and other.shape == match.x.shape[-1:]
        if not other.is_on_host or other.shape not in ((), (1,)):
            return False
        return bool(position == 0 and other.array.item() == 2 if node.kind == "Pow" else 0 <= other.array.item() < 1)


def _normalized(match: _Match, result: Value) -> Value:
    epsilon, scale, bias = (match.others[step] for step in (4, 7, 8))
    scale, bias = (each.tensor if has_tensor_cores() else each.tensor.float() for each in (scale, bias))
    tensor = rows.layer_norm(match.x.tensor, scale, bias, epsilon.array.item())
    return replace(result, make_tensor=lambda: tensor, chain=0)


def _is_along_rows(shape: tuple[int, ...], result: Value) -> bool:
    return bool(shape) and 1 < shape[-1] <= rows.WIDEST_ON_GPU and result.shape == (*shape[:-1], 1)
