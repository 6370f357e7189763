"""Trace an ONNX graph on tinygrad tensors, folding constants and padding the sizes that depend on values."""

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import operators
from modelkiln.backends.tinygrad.recipes.footprint import amount
from modelkiln.backends.tinygrad.worker.onnx import control, folding, legacy, noise, structure
from modelkiln.backends.tinygrad.worker.onnx.bounded import dispatch
from modelkiln.backends.tinygrad.worker.onnx.bounded.computing import BROADCASTING
from modelkiln.backends.tinygrad.worker.onnx.bounded.step import Step
from modelkiln.backends.tinygrad.worker.onnx.live_slices import LiveSlices
from modelkiln.backends.tinygrad.worker.onnx.lowerings import LOWERINGS, Site
from modelkiln.backends.tinygrad.worker.onnx.refusals import Refusals
from modelkiln.backends.tinygrad.worker.onnx.scope import Item, NodeError, Scope
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.base.errors import KilnError
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Graph, Model, Node, byte_size
from modelkiln.onnx.noise import RANDOM
from modelkiln.onnx.order import needed_nodes
from modelkiln.onnx.parse import MAX_NESTING, MAX_NODES

# tinygrad fuses a run of elementwise nodes into one expression, and recurses over it.
_LONGEST_CHAIN = 32
# These expand to so long an expression that each counts as several.
_CHAIN_LINKS = dict.fromkeys(("Cos", "Mod", "Sin", "Tan"), 12) | dict.fromkeys(
    ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Mish", "Pow", "Softplus"), 3
)
# A constant from one of these, or from a reduction, is stored. Fused into its reader, every call would compute it.
_COSTLY = {"Cos", "Erf", "Exp", "Gelu", "Log", "Pow", "Sigmoid", "Sin", "Softplus", "Tanh"}
# How many elements they may have in all: this many, or for a large model an eighth of its float32 weights.
_STORED_ELEMENTS = 1 << 19
_GATHERS = ("Gather", "GatherElements", "GatherND")
_STRUCTURAL = structure.HANDLERS | control.HANDLERS | {"Reshape": noise.take_shape}


class Interpreter:
    """An ONNX interpreter. It uploads each weight once, however often the model is traced."""

    def __init__(self, model: Model, folder: Path, memory: int | None) -> None:
        self._model, self._memory = model, memory
        self._watch: Callable[[Node, str, Item], None] | None = None
        self._traced = self._room = 0
        self._calls = 0
        self.refusals = Refusals()
        self.live_slices = LiveSlices()
        self.stored = functools.cache(lambda tensor, is_weight=True: Value.of_stored(tensor, folder, is_weight))
        self._order = functools.cache(needed_nodes)

    def run_model(self, inputs: Mapping[str, Item], watch: Callable[[Node, str, Item], None] | None) -> list[Item]:
        """Trace the model. `watch` is called with each output of the main graph's nodes, in order."""
        self._watch, self._traced = watch, 0
        self.refusals = Refusals()
        self._room = max(_STORED_ELEMENTS, self._model.weight_bytes // 32)
        return self.run(self._model.graph, inputs, Scope(self, ChainMap(), self._model.opsets, {}))

    def run(self, graph: Graph, inputs: Mapping[str, Item], outer: Scope) -> list[Item]:
        names: MutableMapping[str, Item] = {"": None, **{name: self.stored(t) for name, t in graph.weights.items()}}
        scope = replace(outer, names=outer.names.new_child({**names, **inputs}))
        nodes = self._order(graph)
        readers: dict[str, set[str]] = {}
        for node in nodes:
            for name in node.inputs:
                readers.setdefault(name, set()).add(node.op)
        for node in nodes:
            self._traced += 1
            if self._traced > MAX_NODES:
                raise NodeError(f"it has more than {MAX_NODES:,} nodes with its loops unrolled, the limit")
            results = self._explained(scope.resolved(node), scope, readers)
            for name, result in zip(node.outputs, results, strict=False):
                if name:
                    self._require_memory(node, result)
                    scope.names[name] = result
                    if self._watch and graph is self._model.graph and not getattr(result, "extent", None):
                        self._watch(node, name, result)
        return [scope.names[port.name] for port in graph.outputs]

    def _require_memory(self, node: Node, result: Item) -> None:
        if (
            self._memory
            and isinstance(result, Value)
            and (size := byte_size(result.dtype, result.shape)) > self._memory
        ):
            raise NodeError(
                f"{node.label} makes a tensor of shape {result.shape}, which takes {amount(size)} of memory; the "
                f"limit here is {amount(self._memory)}",
                "Use smaller shapes",
            )

    def _explained(self, node: Node, scope: Scope, readers: Mapping[str, set[str]]) -> Sequence[Item]:
        inputs = [scope.names[name] for name in node.inputs]
        try:
            results = self._node(node, inputs, scope, readers.get(node.outputs[0], set()))
            if any(name in readers for name in node.outputs[len(results) :] if name):
                raise KilnError(f"only its first {len(results)} outputs are supported")
            self.refusals.test_values(node, inputs, results)
            if self.live_slices.clamped and results:
                self.live_slices.follow(inputs, results)
                self.refusals.test_sizes(node, inputs, results, node.kind in (*BROADCASTING, "Expand"))
            return results
        except (NodeError, MemoryError):
            self.live_slices.blame(inputs)
            raise
        except Exception as error:  # tinygrad and numpy reject a bad shape with whichever exception is nearest.
            self.live_slices.blame(inputs)
            given = ", ".join(f"{item.dtype} {item.shape}" for item in inputs if isinstance(item, Value))
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
            raise NodeError(
                f"{node.label} cannot be compiled for inputs {given or 'none'}: {cause}",
                "Check the shapes given, or export the model without this form of the operator",
            ) from error

    def _node(self, node: Node, inputs: list[Any], scope: Scope, readers: set[str]) -> Sequence[Item]:
        if node.kind in self._model.functions:
            return self._call(self._model.functions[node.kind], node, inputs, scope)
        if node.op == "CastLike":
            node, inputs = structure.as_cast(node, inputs[1]), inputs[:1]
        if (opset := scope.opsets.get(node.domain, 1)) < 7 and not node.domain:
            node, inputs = legacy.modernized(node, inputs)
        has_live_sizes = any(isinstance(item, Value) and (item.extent or item.sizes is not None) for item in inputs)
        if has_live_sizes or node.kind in operators.BOUNDED:
            step = Step(node, inputs, opset, lambda node, inputs: self._static(node, inputs, scope, readers))
            if (results := dispatch.trace(step)) is not None:
                return results
        return self._static(node, inputs, scope, readers)

    def _static(self, node: Node, inputs: list[Any], scope: Scope, readers: set[str]) -> Sequence[Item]:
        if node.kind in _STRUCTURAL and (handled := _STRUCTURAL[node.kind](scope, node, inputs)) is not None:
            return handled
        sources = frozenset().union(*(value.sources for value in inputs if value))
        if not sources and (folded := folding.fold(node, inputs)):
            return [folded]
        for position in operators.STATIC_INPUTS.get(node.kind, ()):
            if position < len(inputs) and inputs[position] and inputs[position].sources:
                raise NodeError(operators.frozen_message(node, inputs[position].sources))
        if node.kind in _GATHERS and inputs[0].sources and inputs[0].chain and inputs[1].sources:
            # Fused into a lookup, an expression such as Round sends tinygrad's rewriter into a loop.
            inputs = [Value.of_tensor(inputs[0].tensor.contiguous(), inputs[0].sources), inputs[1]]
        lowering = LOWERINGS.get(node.kind)
        if lowering and lowering.accepts(node):
            return self._lower(node, inputs, sources, scope, readers)
        from modelkiln.backends.tinygrad.worker.onnx import standard

        if body := standard.function_body(node, inputs, scope.opsets):
            return self._call(body, node, inputs, scope)
        if not sources and node.op not in RANDOM:
            is_weight = any(value.is_weight for value in inputs if value)
            return [Value.of_array(array, is_weight) for array in _on_host(node, inputs, scope.opsets)]
        if lowering:
            raise KilnError(f"its attribute {', '.join(lowering.unknown(node))} is not supported")
        raise NodeError(operators.refusal(node, sources))

    def _lower(
        self, node: Node, inputs: list[Value | None], sources: frozenset[str], scope: Scope, readers: set[str]
    ) -> list[Item]:
        lowering, given = LOWERINGS[node.kind], [value for value in inputs if value]
        site = Site(scope.opsets.get(node.domain, 1), node.outputs, [v.dtype if v else None for v in inputs], readers)
        links = _CHAIN_LINKS.get(node.op, 1) + max((value.chain for value in given), default=0)
        chain = 0 if lowering.reduces else links
        host = functools.cache(lambda: _on_host(node, inputs, scope.opsets))
        results: list[Item] = []
        for index, tensor in enumerate(lowering.apply(node, inputs, site)):
            if tensor is None:
                results.append(None)
                continue
            cut = chain >= _LONGEST_CHAIN
            if not sources and (lowering.reduces or node.op in _COSTLY) and 1 < tensor.numel() <= self._room:
                cut, self._room = True, self._room - int(tensor.numel())
            value = Value.of_tensor(tensor.contiguous() if cut else tensor, sources)
            value.chain, value.is_weight = 0 if cut else chain, any(other.is_weight for other in given)
            value.offset_from = structure.offset_from(node, given, value)
            if not sources:
                value.make_array = functools.partial(lambda i: host()[i], index)
            results.append(value)
        return results

    def _call(self, body: Graph, node: Node, inputs: list[Item], scope: Scope) -> list[Item]:
        if self._calls >= MAX_NESTING:
            raise NodeError(f"its functions call each other more than {MAX_NESTING} deep, the limit")
        arguments = {port.name: inputs[i] if i < len(inputs) else None for i, port in enumerate(body.inputs)}
        inner = Scope(self, ChainMap(), {**scope.opsets, **body.opsets}, {**body.defaults, **node.attributes})
        wanted = tuple(port for port, name in zip(body.outputs, node.outputs, strict=False) if name)
        self._calls += 1
        try:
            results = iter(self.run(replace(body, outputs=wanted), arguments, inner))
        finally:
            self._calls -= 1
        return [next(results) if name else None for name in node.outputs]


def _on_host(node: Node, inputs: Sequence[Value | None], opsets: Mapping[str, int]) -> list[Array]:
    arrays = [value.array if value else None for value in inputs]
    if (result := folding.exactly(node, arrays)) is not None:
        return [result]
    from modelkiln.backends.tinygrad.worker.onnx import standard

    return standard.evaluate(node, arrays, opsets)
