"""Traces a model as `Interpreter` does, choosing faster forms where it can."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals import launch
from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.fusion import epilogues, images, operators, transposed
from modelkiln.backends.tinygrad.worker.onnx.fusion.heads import Heads
from modelkiln.backends.tinygrad.worker.onnx.fusion.norms import SpelledNorms
from modelkiln.backends.tinygrad.worker.onnx.fusion.pending import (
    Pending,
    channels_at,
    channels_last,
    folded_batch_norm,
)
from modelkiln.backends.tinygrad.worker.onnx.fusion.weights import Weights
from modelkiln.backends.tinygrad.worker.onnx.interpreter import Interpreter
from modelkiln.backends.tinygrad.worker.onnx.lowerings import LOWERINGS, Site, totals
from modelkiln.backends.tinygrad.worker.onnx.lowerings.registry import along
from modelkiln.backends.tinygrad.worker.onnx.scope import Item, Scope
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Graph, Model, Node

# Below this many elements, more kernels cost more than they save.
_LARGE = 4096
# Our CUDA kernels count elements in 32 bits.
_TOO_LARGE_ON_GPU = 1 << 30
_REWRITTEN = {
    "BatchNormalization",
    "Concat",
    "ConvTranspose",
    "GlobalAveragePool",
    "LayerNormalization",
    "MaxPool",
    "ReduceMean",
    "Softmax",
    *operators.PRODUCTS,
}


class FastInterpreter(Interpreter):
    """An interpreter that uses our kernels. With `halved`, products read float32 weights as float16."""

    def __init__(self, model: Model, folder: Path, memory: int | None, halved: bool = False) -> None:
        super().__init__(model, folder, memory)
        self._halved, self._weights = halved, Weights(model.weight_bytes, halved)
        self._native_types: tuple[str, ...] = ()
        if launch.is_available():
            # Without F16C, each half is converted by a call.
            has_halves = launch.cpu_level() not in ("x86-64", "x86-64-v2")
            self._native_types = ("float32", "float16") if has_halves else () if halved else ("float32",)
        elif launch.has_tensor_cores():
            self._native_types = ("float32", "float16")
        self._uses: Counter[str] = Counter()
        self._fusable: set[str] = set()
        # By a Pad's result: its input, and the zeros that a convolution can add in its place.
        self._padded: WeakKeyDictionary[Value, tuple[Value, list[int]]] = WeakKeyDictionary()
        self._spelled_norms = SpelledNorms()
        self._pending: WeakKeyDictionary[Value, Pending] = WeakKeyDictionary()
        self._channels_last: WeakSet[Value] = WeakSet()
        self._group_norms = images.SpelledGroupNorms()
        self._heads = Heads(self._weights, self._pending, halved)

    def run(self, graph: Graph, inputs: Mapping[str, Item], outer: Scope) -> list[Item]:
        reads = [
            (name, node.op)
            for node in graph.nodes
            if node.kind not in epilogues.READ_NO_VALUES
            for name in node.reads()
        ]
        kinds = Counter(name for name, _ in set(reads))
        self._weights.shared.update(self.stored(stored) for name, stored in graph.weights.items() if kinds[name] > 1)
        uses, self._uses = self._uses, Counter([name for name, _ in reads] + [port.name for port in graph.outputs])
        fusable, self._fusable = self._fusable, epilogues.fusable_values(graph, self._order(graph), self._uses)
        try:
            return super().run(graph, inputs, outer)
        finally:
            self._uses, self._fusable = uses, fusable

    def _lower(
        self, node: Node, inputs: list[Any], sources: frozenset[str], scope: Scope, readers: set[str]
    ) -> list[Item]:
        results = self._lowered(node, inputs, sources, scope, readers)
        if sources and isinstance(result := results[0], Value) and result.dtype in self._native_types and _fits(result):
            self._heads.follow(node, inputs, result, self._uses, scope.opsets.get(node.domain, 1))
            if pending := self._group_norms.follow(node, inputs, result, inputs[0] in self._channels_last):
                return [self._deferred(node, pending, result.dtype, sources)]
            return [self._spelled_norms.follow(node, inputs, result), *results[1:]]
        return results

    def _lowered(
        self, node: Node, inputs: list[Any], sources: frozenset[str], scope: Scope, readers: set[str]
    ) -> list[Item]:
        # Before opset 13, a Resize has an empty tensor for each input that it leaves out.
        given = [value for i, value in enumerate(inputs) if value and (value.size or not i or node.kind != "Resize")]
        if sources and all(value.size for value in given) and not any(node.outputs[1:]):
            if node.kind == "MatMul" and _fits(*given) and (tensor := self._heads.attended(*given)) is not None:
                return [replace(Value.of_tensor(tensor, sources), is_weight=True)]
            if (
                pending := self._fused(node, inputs)
                or self._product(node, inputs)
                or self._of_image(node, inputs, scope)
            ):
                return [self._deferred(node, pending, given[0].dtype, sources)]
            if (tensor := self._rewritten(node, inputs, scope, readers)) is not None:
                value = Value.of_tensor(tensor, sources)
                value.is_weight = any(other.is_weight for other in given)
                value.chain = 1 + given[0].chain if node.op == "BatchNormalization" else 0
                if node.kind == "ConvTranspose":
                    self._channels_last.add(value)
                return [self._laid_out(node, given, value)]
        results = super()._lower(node, inputs, sources, scope, readers)
        if node.kind == "Pad" and isinstance(results[0], Value) and (pads := operators.zero_pads(node, inputs)):
            results[0] = self._laid_out(node, given, results[0])
            self._padded[results[0]] = (given[0], pads)
            return results
        if not sources and self._weights.shared.intersection(given):
            self._weights.shared.update(result for result in results if isinstance(result, Value))
        return [self._laid_out(node, given, result) if isinstance(result, Value) else result for result in results]

    def _product(self, node: Node, inputs: list[Any]) -> Pending | None:
        if node.kind not in operators.PRODUCTS or not inputs[0].sources:
            return None
        if inputs[0].dtype not in self._native_types or any(v.dtype != inputs[0].dtype for v in inputs if v):
            return None
        attributes = node.attributes
        if node.kind == "Conv" and inputs[0] in self._padded and attributes.get("auto_pad", "NOTSET") == "NOTSET":
            x, pads = self._padded[inputs[0]]
            if len(own := attributes.get("pads") or [0] * len(pads)) == len(pads) and min(own) >= 0:
                inputs, attributes = [x, *inputs[1:]], {**attributes, "pads": np.add(pads, own).tolist()}
        is_between_heads = node.kind == "MatMul" and inputs[1].sources
        inputs, factors = self._heads.unscaled(inputs) if is_between_heads else (inputs, [])
        pending = operators.PRODUCTS[node.kind](self._weights, *inputs, **attributes)
        for text, factor in factors:
            pending = pending and pending.then(text, [pending, factor])
        return pending if pending and _fits(*inputs, pending) else None

    def _of_image(self, node: Node, inputs: list[Any], scope: Scope) -> Pending | None:
        if inputs[0] not in self._channels_last or inputs[0].dtype not in self._native_types or not _fits(inputs[0]):
            return None
        return images.pending(node, inputs, scope.opsets.get(node.domain, 1))

    def _fused(self, node: Node, inputs: list[Any]) -> Pending | None:
        """Fuse the node into the epilogue of the kernel that makes one of its inputs."""
        given = [value for value in inputs if value]
        for position, value in enumerate(inputs[:2]):
            if not value or not (pending := self._pending.get(value)) or node.inputs[position] not in self._fusable:
                continue
            fused, is_alone = None, self._uses[node.inputs[position]] == 1
            operands = [self._step_of(pending, other) or other for other in given]
            if node.kind == "Transpose":
                fused = pending.transposed(node.attributes.get("perm", ()))
            elif _is_plain_batch_norm(node, inputs) and position == 0 and pending.axis == 1:
                fused = pending.affine(*folded_batch_norm(inputs[1:], node.attributes.get("epsilon", 1e-5)))
            elif (text := epilogues.expression(node)) and all(other.dtype == value.dtype for other in given):
                if node.kind == "Add" and is_alone and isinstance(other := operands[1 - position], Value):
                    fused = pending.plus(other)
                else:
                    fused = pending.then(text, operands)
            if fused:
                return fused
        return None

    def _step_of(self, pending: Pending, value: Value) -> Pending | None:
        """The value as a step in the epilogue of `pending`'s kernel."""
        step = self._pending.get(value)
        is_same = step and (step.launch, step.shape, step.axis) == (pending.launch, pending.shape, pending.axis)
        return step if is_same else None

    def _deferred(self, node: Node, pending: Pending, dtype: str, sources: frozenset[str]) -> Value:
        value = Value(pending.shape, dtype, lambda: pending.tensor(dtype), sources=sources, is_weight=True)
        if node.outputs[0] in self._fusable:
            self._pending[value] = pending
        if pending.axis != len(pending.shape) - 1:
            self._channels_last.add(value)
        return value

    def _rewritten(self, node: Node, inputs: list[Any], scope: Scope, readers: set[str]) -> Tensor | None:
        if node.kind not in _REWRITTEN:
            return None
        x = inputs[0]
        is_native = x.dtype in self._native_types and _fits(x)
        is_generated = Device.DEFAULT == "CUDA" and not is_native and x.dtype == "float32"
        if node.kind == "GlobalAveragePool" and is_generated and x.size >= _LARGE:
            # Fused with the pool, the convolution before it would have one thread for each channel.
            return totals.mean(x.tensor.contiguous(), range(2, len(x.shape)))
        if _averages_images(node, x) and x in self._channels_last and is_native and Device.DEFAULT == "CPU":
            return operators.global_average(x)
        if node.kind == "ConvTranspose" and is_native and x.sources and all(v.dtype == x.dtype for v in inputs if v):
            return transposed.conv_transpose(self._weights, *inputs, **node.attributes)
        # tinygrad joins a Concat with the shuffle of channels that a Reshape begins.
        if node.kind == "Concat" and is_native and node.attributes["axis"] in (1, 1 - len(x.shape)):
            is_image = any(value in self._channels_last for value in inputs) and "Reshape" not in readers
            return images.concatenated(inputs) if is_image and all(value.sources for value in inputs) else None
        if node.kind == "MaxPool" and x in self._channels_last and is_native:
            return operators.max_pool(x, **node.attributes)
        if node.kind in ("LayerNormalization", "Softmax") and is_native and x.sources:
            return operators.along_rows(node, inputs, scope.opsets.get(node.domain, 1))
        if _is_plain_batch_norm(node, inputs) and x.dtype == "float32" and x.chain < 16:
            folded = folded_batch_norm(inputs[1:], node.attributes.get("epsilon", 1e-5))
            scale, bias = (along(tensors.buffer(vector.astype(np.float32)), 1, len(x.shape)) for vector in folded)
            return x.tensor * scale + bias
        if self._halved and node.kind in operators.PRODUCTS and x.dtype == "float32":
            halves = [Value.of_tensor(self._half(value), value.sources) for value in inputs[:2]] + inputs[2:]
            site = Site(
                scope.opsets.get(node.domain, 1), node.outputs, [v.dtype if v else None for v in halves], readers
            )
            result = replace(LOWERINGS[node.kind], widen=False).apply(node, halves, site)[0]
            return None if result is None else result.float()
        return None

    def _half(self, value: Value) -> Tensor:
        if value.is_on_host and self._weights.can_arrange(value):
            return self._weights.arranged(value, tuple(range(len(value.shape))))
        return value.tensor.half().contiguous() if value.sources else value.tensor.half()

    def _laid_out(self, node: Node, given: list[Value], value: Value) -> Value:
        """Keep a value channels-last after a channels-last kernel. tinygrad would store it in graph order."""
        if node.op in ("Transpose", "Reshape"):
            if self._native_types and _moves_to_channels_last(node, given[0], given[0] in self._channels_last, value):
                self._channels_last.add(value)
            return value
        if not value.size or not any(v in self._channels_last and len(v.shape) == len(value.shape) for v in given):
            return value
        if self._uses[node.outputs[0]] > 1 and node.op not in ("MaxPool", "Split"):
            stored = channels_at(channels_last(value.tensor).contiguous())
            value = replace(value, make_tensor=lambda: stored, chain=0)
        self._channels_last.add(value)
        return value


def _moves_to_channels_last(node: Node, x: Value, is_channels_last: bool, result: Value) -> bool:
    """Whether the second axis of a Transpose's or a Reshape's result is the last in memory."""
    rank = len(result.shape)
    if rank not in (3, 4) or not x.sources:
        return False
    if node.op == "Reshape":
        return is_channels_last and result.shape[:2] == x.shape[:2]
    return not is_channels_last and list(node.attributes.get("perm", ())) == [0, rank - 1, *range(1, rank - 1)]


def _averages_images(node: Node, x: Value) -> bool:
    if len(x.shape) != 4 or x.shape[1] > _LARGE:
        return False
    if node.kind == "ReduceMean" and node.attributes.get("keepdims", 1):
        return sorted(node.attributes.get("axes", ())) in ([2, 3], [-2, -1])
    return node.kind == "GlobalAveragePool"


def _fits(*values: Value | Pending | None) -> bool:
    return Device.DEFAULT != "CUDA" or all(math.prod(value.shape) < _TOO_LARGE_ON_GPU for value in values if value)


def _is_plain_batch_norm(node: Node, inputs: list[Any]) -> bool:
    if (
        node.kind != "BatchNormalization"
        or node.attributes.get("training_mode")
        or not node.attributes.get("spatial", 1)
    ):
        return False
    return len(inputs) == 5 and all(v and v.is_on_host and v.shape == inputs[0].shape[1:2] for v in inputs[1:])
