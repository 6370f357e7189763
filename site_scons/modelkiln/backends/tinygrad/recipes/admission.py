"""Refuses, from the graph alone, a model that cannot become a capture. Every cause is listed at once."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError, about
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json
from modelkiln.core.memo import Watch
from modelkiln.onnx import unsupported
from modelkiln.onnx.accuracy import DECLARED_STATE_STEPS, STATE_STEPS
from modelkiln.onnx.graph import Graph, Model, Node, byte_size
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.live_settings import choosable_position, declared_shapes, longest_lengths
from modelkiln.onnx.operators import properties_of
from modelkiln.onnx.order import needed_nodes
from modelkiln.onnx.preflight import scan
from modelkiln.onnx.shapes import Shapes, bind_shapes, check_names

MAX_DEPTH = 10_000

_PORT_TYPES = {
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64",
    "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
    "int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float8_e8m0fnu",
}  # fmt: skip


def survey(
    path: Path,
    shapes: Shapes,
    constants: Collection[str],
    ours: bool,
    watch: Watch,
    interface: Interface | None = None,
    any_operator: bool = False,
) -> Json:
    """Check a model and return the sizes that a build needs. Operators are checked only if `ours`."""
    model = scan(path, display_path(path), interface)
    for file in (path.parent / name for name in model.external_files):
        for part in (file, chunks.manifest_path(file), *chunks.parts(file)):
            watch(part)
    with about(display_path(path)):
        bound = admit(model, shapes, constants, any_operator) if ours else bind_shapes(model.graph.inputs, shapes)
    return {
        "external": model.external_files,
        "weight_bytes": model.weight_bytes,
        "input_bytes": sum(
            byte_size(port.dtype, bound[port.name]) for port in model.graph.inputs if port.name in bound
        ),
        "state_bytes": sum(
            byte_size(port.dtype, bound[port.name])
            for port in model.graph.inputs
            if port.name in bound and any(model.successor_of(port.name) == other.name for other in model.graph.outputs)
        ),
        "state_steps": DECLARED_STATE_STEPS if model.state else STATE_STEPS,
        "expands": any(properties_of(node.kind).support == "expanded" for node in model.walk()),
    }


def input_bytes(model: Model, shapes: Shapes, constants: Collection[str]) -> int:
    """The size of the live inputs, noise aside."""
    bound = bind_shapes(model.graph.inputs, shapes, {*constants, *model.noise})
    return sum(byte_size(port.dtype, bound[port.name]) for port in model.graph.inputs if port.name in bound)


def admit(
    model: Model, shapes: Shapes, constants: Collection[str], any_operator: bool = False
) -> dict[str, tuple[int, ...]]:
    """Refuse a model that cannot compile. Return the shape of each input that is not frozen.

    Noise that has the shape of another value is left out, unless `shapes` has it.
    """
    check_names("constants", constants, model.graph.inputs)
    if frozen := [name for name in model.state if name in constants]:
        raise KilnError(f'input "{frozen[0]}" is both state and a constant', "Make it one of the two")
    nodes = needed_nodes(model.graph)
    problems = [
        *_port_problems(model.graph),
        *(() if any_operator else _operator_problems(model)),
        *_depth_problems(nodes),
    ]
    live = [port.name for port in model.graph.inputs if port.name not in constants and 0 not in (port.shape or ())]
    problems += _value_problems(model.graph, nodes, live)
    bound, unusable = {}, [port.name for port in model.graph.inputs if port.dtype not in _PORT_TYPES]
    unsized = [port.name for port in model.graph.inputs if port.name in model.noise and port.shape is None]
    try:
        bound = bind_shapes(model.graph.inputs, shapes, {*constants, *unusable, *(set(unsized) - set(shapes))})
    except KilnError as error:
        problems.append(str(error))
    if problems:
        raise KilnError("\n".join(problems))
    return bound


def _port_problems(graph: Graph) -> Iterator[str]:
    for role, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for port in ports:
            if port.dtype not in _PORT_TYPES and (role, port.dtype) != ("output", "unknown"):
                yield (
                    f'{role} "{port.name}" is of type {port.dtype}, which an artifact cannot pass. '
                    "Export the model with tensors of numbers as its inputs and outputs"
                    + ", or leave this one out with outputs= (--output-name)"
                    * (role == "output")
                )
    if any(port.name == "output_buffers" for port in graph.inputs):
        yield 'an input is named "output_buffers", the argument through which a model returns its outputs. Rename it'


def _operator_problems(model: Model) -> Iterator[str]:
    if tied := [node for node in model.walk() if unsupported.is_for_one_processor(node)]:
        yield unsupported.one_processor_message(tied[0])
    elif nodes := _unsupported(model, model.graph):
        alone = {port.name: replace(model.graph, outputs=(port,)) for port in model.graph.outputs}
        unaffected = [name for name, graph in alone.items() if not _unsupported(model, graph)]
        yield unsupported.unsupported_message(nodes, unaffected)


def _unsupported(model: Model, graph: Graph) -> list[Node]:
    found, pending, called = [], [graph], set()
    while pending:
        for node in needed_nodes(pending.pop()):
            pending += node.subgraphs
            if node.kind in model.functions:
                pending += [] if node.kind in called else [model.functions[node.kind]]
                called.add(node.kind)
            elif not properties_of(node.kind).support:
                found.append(node)
    return found


def _depth_problems(nodes: list[Node]) -> Iterator[str]:
    depths: dict[str, int] = {}
    for node in nodes:
        depths |= dict.fromkeys(node.outputs, 1 + max((depths.get(name, 0) for name in node.reads()), default=0))
    if (depth := max(depths.values(), default=0)) > MAX_DEPTH:
        yield f"its longest path has {depth:,} nodes, and the limit is {MAX_DEPTH:,}. Split the model"


def _value_problems(graph: Graph, nodes: list[Node], live: list[str]) -> list[str]:
    """Find shapes that depend on input values. Tracing finds the rest, in subgraphs, slices and ranges."""
    sources = {name: frozenset([name]) for name in live}
    problems: dict[str | frozenset[str], str] = {}
    predicted, declared, lengths = set[str](), declared_shapes(graph), longest_lengths(graph)
    for node in nodes:
        reads = [sources.get(name, frozenset()) for name in node.inputs]
        operator = properties_of(node.kind)
        is_predicted = not predicted.isdisjoint(node.inputs)
        static = set(operator.static_inputs) - {choosable_position(node, node.outputs[0] in declared)}
        if node.kind in ("Compress", "NonMaxSuppression", "Slice") or (node.kind == "Range" and not is_predicted):
            static = set()
        if deciding := frozenset().union(*(reads[position] for position in static if position < len(reads))):
            hopeless = len(deciding) == len(live) and is_predicted
            message = unsupported.predicted_message if hopeless else unsupported.frozen_message
            problems.setdefault(deciding, message(node, deciding))
        elif operator.has_unbounded_size and (deciding := frozenset().union(*reads)):
            problems.setdefault(node.kind, unsupported.refusal(node, deciding))
        # What flows out of a branch, a function or a sequence is known only by tracing it.
        opaque = (
            node.subgraphs or not operator.support or "Sequence" in node.op or (node in lengths and not is_predicted)
        )
        if not opaque and not operator.reads_no_values:
            sources |= dict.fromkeys(node.outputs, frozenset().union(*reads[: 1 if node.op == "CastLike" else None]))
            if any(reads) and (operator.is_layer or is_predicted):
                predicted.update(node.outputs)
    return list(problems.values())
