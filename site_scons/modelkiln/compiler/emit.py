"""Turns a rewritten graph into tinygrad tensors: our kernels are launched, and all other nodes are interpreted."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from modelkiln.compiler import backend
from modelkiln.compiler.emit_loops import emit_loop
from modelkiln.compiler.interpreter.internal import INTERNAL
from modelkiln.compiler.interpreter.interpreter import Interpreter
from modelkiln.compiler.ir import PADDED, Graph, Node, Value
from modelkiln.compiler.traced import Traced, sources_of


def emit(
    graph: Graph, inputs: Mapping[Value, Traced], constants: MutableMapping[Value, Traced], interpreter: Interpreter
) -> dict[Value, Traced]:
    """A traced tensor for each value. `constants` lasts from call to call, so that each weight is uploaded once."""
    traced = dict(inputs)

    def of(value: Value) -> Traced:
        if value not in traced:
            assert value.is_host_constant and value.load, "a value is read before it is made"
            new = Traced.constant(value.shape, value.dtype, value.load, value.is_weight, value.blocks)
            traced[value] = constants.setdefault(value, new)
        return traced[value]

    for node in graph.nodes:
        interpreter.refusals.conditions = [*map(of, node.tested_if or ())]
        results = _run(node, [value and of(value) for value in node.inputs], interpreter)
        for value, result in zip(node.outputs, results, strict=False):
            if value:
                # A kernel that got another shape than it was built for would read past its input.
                assert result.shape == value.shape, f"{node.kind} gave {result.shape}, not {value.shape}"
                traced[value] = result
    return traced | {value: of(value) for value in graph.outputs.values()}


def _run(node: Node, inputs: list[Any], interpreter: Interpreter) -> Sequence[Any]:
    if node.kernel:
        tensor = backend.current().launch(node.kernel, [value.tensor for value in inputs])
        return [Traced.of_tensor(tensor, sources_of(inputs))]
    if node.body:
        return emit_loop(node, inputs, interpreter, emit)
    source = node.sources[0]
    if node.kind in INTERNAL or node.kind in ("RequireAny", "Unpad"):
        return interpreter.internal(node.kind, source, inputs, **node.attributes)
    domain, _, op = node.kind.removeprefix(PADDED).rpartition(".")
    if (domain, op) != (source.domain, source.op):
        source = replace(source, domain=domain, op=op, outputs=source.outputs[:1])
    scope = interpreter.scope({domain: node.opset})
    return interpreter.apply(replace(source, attributes=node.attributes), inputs, scope, node.read_by)
