"""Runs ONNX nodes on tinygrad tensors. It inlines functions, folds constants and finds every shape."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.base.quantities import format_size
from modelkiln.compiler.interpreter import control, folding, legacy, live_positions, live_settings, noise, structure
from modelkiln.compiler.interpreter.attempts import Attempts
from modelkiln.compiler.interpreter.dynamic_sizes import dispatch
from modelkiln.compiler.interpreter.dynamic_sizes.padding import UNPADDING, PaddedNode
from modelkiln.compiler.interpreter.internal import INTERNAL
from modelkiln.compiler.interpreter.recorder import Recorder
from modelkiln.compiler.interpreter.refusals import Refusals
from modelkiln.compiler.interpreter.scope import Item, NodeError, Scope
from modelkiln.compiler.ir import PADDED
from modelkiln.compiler.lowerings import LOWERINGS, Site
from modelkiln.compiler.lowerings.loops import TooLong
from modelkiln.compiler.sizes import high
from modelkiln.compiler.traced import Traced, sources_of
from modelkiln.onnx import unsupported
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Graph, Model, Node, StoredTensor, byte_size
from modelkiln.onnx.live_settings import choosable_position, declared_shapes, longest_lengths
from modelkiln.onnx.operators import properties_of
from modelkiln.onnx.order import needed_nodes
from modelkiln.onnx.parse import MAX_NESTING, MAX_NODES
from modelkiln.onnx.unsupported import UNROLLING_FIX

# tinygrad fuses a run of elementwise nodes into one expression and recurses over it, so longer runs are cut.
_LONGEST_CHAIN = 32
# Costly constants are stored, up to this many elements in total, or an eighth of the model's weights if that is more.
_STORED_ELEMENTS = 1 << 19
_GATHERS = ("Gather", "GatherElements", "GatherND")
_HANDLERS = structure.HANDLERS | control.HANDLERS | live_positions.HANDLERS | {"Reshape": noise.take_shape}


class Interpreter:
    """One pass over a model. With a `recorder`, each node that computes something is written down."""

    def __init__(
        self, model: Model, folder: Path, memory: int | None, attempts: Attempts, recorder: Recorder | None = None
    ) -> None:
        self._model, self._folder, self._memory, self.recorder = model, folder, memory, recorder
        self.refusals, self.attempts = Refusals(), attempts
        self.nodes_run = self._call_depth = 0
        self._room_for_constants = max(_STORED_ELEMENTS, model.weight_bytes // 32)
        self._stored: dict[Any, Traced] = {}
        self._order, self._lengths = functools.cache(needed_nodes), functools.cache(longest_lengths)
        self._declared = functools.cache(lambda: declared_shapes(model.graph))

    def stored(self, tensor: Any, is_weight: bool = True) -> Traced:
        """A tensor of the ONNX file. Each step of a loop gets the same one."""
        if (tensor, is_weight) not in self._stored:
            self._stored[tensor, is_weight] = Traced.of_stored(tensor, self._folder, is_weight)
        return self._stored[tensor, is_weight]

    def scope(self, opsets: Mapping[str, int]) -> Scope:
        return Scope(self, ChainMap(), {**self._model.opsets, **opsets}, {})

    @contextlib.contextmanager
    def apart(self, condition: Traced | None = None) -> Iterator[list[Any]]:
        """Record the nodes that follow in a list of their own, and keep their tests from the call's."""
        recorder, refusals, nodes_run = self.recorder or Recorder(), self.refusals, self.nodes_run
        nodes, recorder.nodes, self.refusals = recorder.nodes, [], Refusals()
        self.refusals.conditions = [*refusals.conditions, *([condition] if condition and condition.sources else [])]
        try:
            yield recorder.nodes
        finally:
            recorder.nodes, self.refusals, self.nodes_run = nodes, refusals, nodes_run

    def run(self, graph: Graph, inputs: Mapping[str, Item], outer: Scope) -> list[Item]:
        names: MutableMapping[str, Item] = {"": None}
        scope, nodes = replace(outer, names=outer.names.new_child(names)), self._order(graph)
        for name, item in (
            {name: self.stored(tensor) for name, tensor in graph.weights.items()} | dict(inputs)
        ).items():
            self._define(scope, name, item)
        readers: dict[str, set[str]] = {}
        for node in nodes:
            for name in node.inputs:
                readers.setdefault(name, set()).add(node.op)
        for original in nodes:
            node, self.nodes_run = scope.resolved(original), self.nodes_run + 1
            if self.nodes_run > MAX_NODES:
                raise NodeError(
                    f"it has more than {MAX_NODES:,} nodes with its loops unrolled, the limit", UNROLLING_FIX
                )
            given, read_by = [scope.names[name] for name in node.inputs], frozenset(readers.get(node.outputs[0], ()))
            results = self.apply(node, given, scope, read_by)
            if original in self._lengths(graph):
                results = [live_positions.as_length(scope, node, results[0])]
            if any(name in readers for name in node.outputs[len(results) :] if name):
                raise _cannot_compile(node, given, f"only its first {len(results)} outputs are supported")
            for name, result in zip(node.outputs, results, strict=False):
                if name:
                    self._require_memory(node, result)
                    self._define(scope, name, result)
        return [scope.names[port.name] for port in graph.outputs]

    def _define(self, scope: Scope, name: str, item: Item) -> None:
        scope.names[name] = item
        if self.recorder and isinstance(item, Traced):
            self.recorder.value(item, name)

    def _require_memory(self, node: Node, result: Item) -> None:
        if not self._memory or not isinstance(result, Traced):
            return
        if (size := byte_size(result.dtype, result.shape)) > self._memory:
            raise NodeError(
                f"{node.label} makes a tensor of shape {result.shape}, which takes {format_size(size)} of memory; the "
                f"limit here is {format_size(self._memory)}",
                "Use smaller shapes",
            )

    def apply(self, node: Node, inputs: list[Any], scope: Scope, read_by: frozenset[str]) -> Sequence[Item]:
        """The results of one node. An error names the node."""
        try:
            if node.op == "CastLike" and node.kind not in self._model.functions:
                node, inputs = structure.as_cast(node, inputs[1]), inputs[:1]
            if (opset := scope.opsets.get(node.domain, 1)) < 7 and not node.domain:
                node, inputs = legacy.modernized(scope, node, inputs)
            results = self._evaluate(node, inputs, scope, read_by)
            self.refusals.test_values(node, inputs, results)
            self._follow_slices(node, inputs, results)
        except (NodeError, MemoryError):
            self.attempts.blame(inputs)
            raise
        except TooLong as error:
            raise NodeError(f"{node.label} {error}", UNROLLING_FIX) from None
        except Exception as error:  # tinygrad and numpy reject a bad shape with any kind of exception
            self.attempts.blame(inputs)
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
            raise _cannot_compile(node, inputs, cause) from error
        is_padded = any(isinstance(item, Traced) and item.has_dynamic_size for item in (*inputs, *results))
        self._record(PADDED * is_padded + node.kind, node, inputs, results, node.attributes, opset, read_by)
        return results

    def internal(self, kind: str, node: Node, inputs: Sequence[Any], **attributes: Any) -> list[Traced]:
        """The results of an internal operator that does part of `node`'s work."""
        if kind == "Unpad":
            results = dispatch.unpadded(PaddedNode(node, list(inputs), attributes["opset"], lambda *_: ()))
            self._follow_slices(node, inputs, results[:1])
        elif kind == "RequireAny":
            holds = functools.reduce(lambda a, b: a | b, (flag.tensor for flag in inputs))
            self.refusals.add(attributes["message"], holds.logical_not())
            results = [Traced.of_tensor(holds, sources_of(inputs))]
        else:
            results = [INTERNAL[kind](*inputs, **attributes)]
            self.attempts.follow(inputs, results)
        self._record(kind, node, inputs, results, attributes, 1, frozenset())
        return results

    def _follow_slices(self, node: Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        if (self.attempts.clamped or self.attempts.bounds) and results:
            self.attempts.follow(inputs, results)
            for own, wanted in self.refusals.test_sizes(node, inputs, results):
                self.attempts.need(inputs, high(own), wanted)

    def _record(
        self,
        kind: str,
        node: Node,
        inputs: Sequence[Any],
        results: Sequence[Item],
        attributes: Mapping[str, Any],
        opset: int,
        read_by: frozenset[str],
    ) -> None:
        if self.recorder:
            conditions = self.refusals.conditions if self.refusals.has_new_tests() else None
            self.recorder.add(kind, node, inputs, results, attributes, conditions, opset=opset, read_by=read_by)

    def _evaluate(self, node: Node, inputs: list[Any], scope: Scope, read_by: frozenset[str]) -> Sequence[Item]:
        if node.kind in self._model.functions:
            return self._call(self._model.functions[node.kind], node, inputs, scope)
        opset, given = scope.opsets.get(node.domain, 1), [item for item in inputs if isinstance(item, Traced)]
        if node.kind in UNPADDING and any(value.extent for value in given):
            # Recorded as three nodes, so that the passes can give the middle one a kernel.
            true_sizes, *operands = self.internal("Unpad", node, inputs, opset=opset)
            return self.internal("Repad", node, [self.apply(node, operands, scope, read_by)[0], true_sizes])
        if any(value.has_dynamic_size for value in given) or properties_of(node.kind).has_padded_output:
            padded = PaddedNode(node, inputs, opset, lambda node, inputs: self._static(node, inputs, scope, read_by))
            if (results := dispatch.apply_rule(padded)) is not None:
                return results
        return self._static(node, inputs, scope, read_by, may_inline=True)

    def _static(
        self, node: Node, inputs: list[Any], scope: Scope, read_by: frozenset[str], may_inline: bool = False
    ) -> Sequence[Item]:
        """The results of a node whose shapes are all static."""
        if node.kind in _HANDLERS and (handled := _HANDLERS[node.kind](scope, node, inputs)) is not None:
            return handled
        sources, operator = sources_of(inputs), properties_of(node.kind)
        if not sources and (folded := folding.fold(node, inputs)):
            return [folded]
        if live := [at for at in operator.static_inputs if at < len(inputs) and inputs[at] and inputs[at].sources]:
            declared = [
                self._declared().get(name) if node in self._model.graph.nodes else None for name in node.outputs
            ]
            is_choosable = live == [choosable_position(node, declared[0] is not None)] and may_inline
            if is_choosable and (chosen := live_settings.results(scope, node, inputs, live[0], declared)):
                return chosen
            raise NodeError(unsupported.frozen_message(node, inputs[live[0]].sources))
        if node.kind in _GATHERS and inputs[0].sources and inputs[0].chain and inputs[1].sources:
            # tinygrad's rewriter loops forever if an expression such as Round is fused into a lookup.
            inputs = [INTERNAL["Store"](inputs[0]), inputs[1]]
        lowering = LOWERINGS.get(node.kind)
        if lowering and not lowering.unknown_attributes(node):
            return self._lower(node, inputs, scope, read_by)
        from modelkiln.compiler.interpreter import standard

        if may_inline and (body := standard.function_body(node, inputs, scope.opsets)):
            return self._call(body, node, inputs, scope)
        if not sources and not operator.is_random:
            is_weight = any(value.is_weight for value in inputs if value)
            return [Traced.of_array(array, is_weight) for array in _on_host(node, inputs, scope.opsets)]
        if lowering:
            raise KilnError(f"its attribute {', '.join(lowering.unknown_attributes(node))} is not supported")
        raise NodeError(unsupported.refusal(node, sources))

    def _lower(self, node: Node, inputs: list[Traced | None], scope: Scope, read_by: frozenset[str]) -> list[Item]:
        lowering, operator = LOWERINGS[node.kind], properties_of(node.kind)
        given, sources = [value for value in inputs if value], sources_of(inputs)
        site = Site(scope.opsets.get(node.domain, 1), node.outputs, [v.dtype if v else None for v in inputs], read_by)
        chain = 0 if lowering.reduces else operator.length + max((value.chain for value in given), default=0)
        on_host = functools.cache(lambda: _on_host(node, inputs, scope.opsets))
        results: list[Item] = []
        arrays = {
            name: self.stored(each).array for name, each in node.attributes.items() if isinstance(each, StoredTensor)
        }
        lower = functools.partial(lowering.apply, replace(node, attributes={**node.attributes, **arrays}), inputs, site)
        for index, tensor in enumerate(self.recorder.results(node, given, lower) if self.recorder else lower()):
            if tensor is None:
                results.append(None)
                continue
            is_stored = chain >= _LONGEST_CHAIN
            is_costly_constant = not sources and (lowering.reduces or operator.is_costly)
            if is_costly_constant and 1 < tensor.numel() <= self._room_for_constants:
                is_stored = True
                self._room_for_constants -= int(tensor.numel())
            value = Traced.of_tensor(tensor.contiguous() if is_stored else tensor, sources)
            value.chain, value.is_weight = 0 if is_stored else chain, any(other.is_weight for other in given)
            value.offset_from = live_positions.offset_from(node, given, value)
            if not sources:
                value.make_array = functools.partial(lambda i: on_host()[i], index)
            results.append(value)
        return results

    def _call(self, body: Graph, node: Node, inputs: list[Item], scope: Scope) -> list[Item]:
        if self._call_depth >= MAX_NESTING:
            raise NodeError(f"its functions call each other more than {MAX_NESTING} deep, the limit")
        arguments = {port.name: inputs[i] if i < len(inputs) else None for i, port in enumerate(body.inputs)}
        inner = Scope(self, ChainMap(), {**scope.opsets, **body.opsets}, {**body.defaults, **node.attributes})
        wanted = tuple(port for port, name in zip(body.outputs, node.outputs, strict=False) if name)
        self._call_depth += 1
        try:
            results = iter(self.run(replace(body, outputs=wanted), arguments, inner))
        finally:
            self._call_depth -= 1
        return [next(results) if name else None for name in node.outputs]


def _cannot_compile(node: Node, inputs: Sequence[Item], cause: str) -> NodeError:
    given = ", ".join(f"{item.dtype} {item.shape}" for item in inputs if isinstance(item, Traced))
    return NodeError(
        f"{node.label} cannot be compiled for inputs {given or 'none'}: {cause}",
        "Check the shapes given, or export the model without this form of the operator",
    )


def _on_host(node: Node, inputs: Sequence[Traced | None], opsets: Mapping[str, int]) -> list[Array]:
    arrays = [value.array if value else None for value in inputs]
    if (result := folding.exact_result(node, arrays)) is not None:
        return [result]
    from modelkiln.compiler.interpreter import standard

    return standard.evaluate(node, arrays, opsets)
