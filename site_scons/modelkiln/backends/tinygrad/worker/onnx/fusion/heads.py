"""Recognizes attention: heads that are split from products and scaled, and a softmax between two more products."""

from collections import Counter
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import has_tensor_cores
from modelkiln.backends.tinygrad.worker.kernels import attention
from modelkiln.backends.tinygrad.worker.kernels.finish import Finish
from modelkiln.backends.tinygrad.worker.onnx.fusion import operators
from modelkiln.backends.tinygrad.worker.onnx.fusion.pending import Pending
from modelkiln.backends.tinygrad.worker.onnx.fusion.weights import Weights
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Node

# Whether it is a transposition, and its axes or the new shape.
Move = tuple[bool, tuple[int, ...]]
# The text of a term, and the number that is its second argument.
Factor = tuple[str, Value]


class Heads:
    """Follows the steps as they are traced. Those that one kernel then replaces are unread, and cost nothing."""

    def __init__(self, weights: Weights, pending: "WeakKeyDictionary[Value, Pending]", halved: bool) -> None:
        self._weights, self._pending, self._halved = weights, pending, halved
        self._moved: WeakKeyDictionary[Value, tuple[Pending, tuple[Move, ...]]] = WeakKeyDictionary()
        self._scaled: WeakKeyDictionary[Value, tuple[Value, Factor]] = WeakKeyDictionary()
        # By a softmax's result, the product that makes its scores.
        self._scores: WeakKeyDictionary[Value, Pending] = WeakKeyDictionary()

    def follow(self, node: Node, inputs: list[Any], result: Value, uses: Counter[str], opset: int) -> None:
        if not inputs or not (x := inputs[0]) or not uses[node.inputs[0]] == uses[node.outputs[0]] == 1:
            return
        if node.kind in ("Reshape", "Transpose"):
            if earlier := (self._pending[x], ()) if x in self._pending else self._moved.get(x):
                order = node.attributes.get("perm", range(len(x.shape))[::-1])
                move = (True, tuple(order)) if node.kind == "Transpose" else (False, result.shape)
                self._moved[result] = (earlier[0], (*earlier[1], move))
        elif node.kind in ("Div", "Mul") and not node.attributes:
            if not (factor := inputs[1]).sources and _is_moderate(factor) and result.shape == x.shape:
                self._scaled[result] = (x, ("{0} * {1}" if node.kind == "Mul" else "{0} / {1}", factor))
        elif node.kind == "Softmax" and x in self._pending and operators.is_along_rows(node, x, opset):
            self._scores[result] = self._pending[x]

    def unscaled(self, operands: list[Value]) -> tuple[list[Value], list[Factor]]:
        """A product's operands as they were before they were scaled, and the factors, for its epilogue."""
        found = [self._scaled.get(value, (value, None)) for value in operands]
        return [value for value, _ in found], [factor for _, factor in found if factor]

    def attended(self, shares: Value, values: Value) -> Tensor | None:
        """`shares @ values` as one kernel, with the softmax and the product that the shares come from."""
        scores = self._scores.get(shares)
        if not scores or not scores.operands or not has_tensor_cores() or scores.axis != len(scores.shape) - 1:
            return None
        operands = [*scores.operands, values]
        if any(value.shape[:-2] != shares.shape[:-2] or len(value.shape) < 2 for value in operands):
            return None
        if values.shape[-2] != shares.shape[-1] or shares.shape[-1] > attention.MOST_KEYS:
            return None
        dtype = dtypes.float16 if self._halved else values.tensor.dtype
        q, k, v = (tensor.cast(dtype) for tensor in self._projected(operands) or [each.tensor for each in operands])
        return attention.attend(q, k, v, Finish(scores.term, values.tensor.dtype))

    def _projected(self, operands: list[Value]) -> list[Tensor] | None:
        """The queries, keys and values from one product, where each is a product of the same input."""
        found = [self._moved[value] for value in operands if value in self._moved]
        pairs = [each.operands for each, _ in found if each.operands and not each.steps]
        if len(pairs) < len(operands) or any(each.axis != len(each.shape) - 1 for each, _ in found):
            return None
        x, parts = pairs[0][0], [weight for _, weight in pairs]
        if any(a is not x or not b.is_on_host or len(b.shape) != 2 or b in self._weights.shared for a, b in pairs):
            return None
        if not (whole := operators.matmul(self._weights, x, self._weights.side_by_side(tuple(parts)))):
            return None

        def joined(name: str, neutral: float) -> Any:
            vectors = [getattr(each, name) for each, _ in found]
            if all(vector is None for vector in vectors):
                return None
            sized = zip(vectors, parts, strict=True)
            return np.concatenate([np.full(part.shape[1], neutral) if own is None else own for own, part in sized])

        tensor = replace(whole, scale=joined("scale", 1), bias=joined("bias", 0)).tensor(x.dtype)
        heads = list(tensor.split([part.shape[1] for part in parts], -1))
        for i, (_, moves) in enumerate(found):
            for is_transposition, axes in moves:
                heads[i] = heads[i].permute(axes) if is_transposition else heads[i].reshape(axes)
        return heads


def _is_moderate(factor: Value) -> bool:
    """Whether a factor may wait until after a product. An extreme one may be there to keep the product in range."""
    return factor.size == 1 and (not factor.is_on_host or 2**-16 <= abs(factor.array.item()) <= 2**16)
