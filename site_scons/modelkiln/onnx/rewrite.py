"""Applies an `Interface` to a model's bytes. Weights are not copied: the result points into the mapped file."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelkiln.base import wire
from modelkiln.base.errors import KilnError
from modelkiln.onnx import encode, noise
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Graph, Model, Port
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.operators import RANDOM
from modelkiln.onnx.order import needed_nodes
from modelkiln.onnx.parse import Parser
from modelkiln.onnx.shapes import check_names, quoted

_GRAPH = 7
_NODE, _WEIGHT, _INPUT, _OUTPUT, _VALUE_INFO, _SPARSE_WEIGHT = 1, 5, 11, 12, 13, 15
_LARGEST_COPY = 1 << 20


@dataclass(frozen=True)
class _View:
    """A part of the original file."""

    data: wire.Data
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, int):
            return self.data[self.start + at]
        return self.data[self.start + at.start : min(self.start + at.stop, self.end)] if at.start < len(self) else b""


def rewritten(model: Model, interface: Interface) -> Model:
    """The model with only the chosen outputs, the given shapes declared, noise as inputs, and tensors for maps."""
    outputs = {port.name for port in model.graph.outputs}
    maps = [node for node in model.graph.nodes if node.kind == "ai.onnx.ml.ZipMap" and node.outputs[0] in outputs]
    if interface == Interface() and not maps:
        return model
    graph = _chosen(model.graph, interface.outputs)
    for name in interface.state.values():
        if name in {port.name for port in model.graph.outputs if port not in graph.outputs}:
            raise KilnError(f'state names "{name}", which outputs leaves out', f"Add it (--output-name {name})")
    if interface.outputs or interface.reshaped or interface.random_inputs or maps:
        taken = {name for node in graph.walk() for name in (*node.inputs, *node.outputs)}
        taken |= {port.name for port in graph.inputs}
        names = (name for number in itertools.count() if (name := f"noise_{number}") not in taken)
        random = [node for node in graph.nodes if interface.random_inputs and node.kind in RANDOM]
        replaced = {node.span: noise.Replacement(node, next(names), graph, model.opsets[""]) for node in random}
        message = wire.grouped(model.data, (0, len(model.data)))
        body = list(_graph_fields(model, message.pop(_GRAPH)[-1], graph, interface, replaced))
        head = [piece for n, values in message.items() for value in values for piece in _kept(model.data, n, value)]
        data = _joined([*head, wire.encode_header(_GRAPH, sum(map(len, body))), *body])
        drawn = {replaced[node.span].port.name: noise.distribution_of(node) for node in random}
        model = replace(Parser(data).model(), is_rewritten=True, noise=drawn)
    _check_state(model.graph, interface)
    return replace(model, state=dict(interface.state))


def _chosen(graph: Graph, outputs: Sequence[str]) -> Graph:
    """The graph without the nodes and inputs that only its other outputs need."""
    _check_outputs("outputs", outputs, graph)
    kept = replace(graph, outputs=tuple(port for port in graph.outputs if not outputs or port.name in outputs))
    kept = replace(kept, nodes=tuple(needed_nodes(kept)))
    dropped = _read_by(graph) - _read_by(kept) if outputs else set()
    return replace(kept, inputs=tuple(port for port in graph.inputs if port.name not in dropped))


def _read_by(graph: Graph) -> set[str]:
    return {name for node in graph.nodes for name in node.reads()} | {port.name for port in graph.outputs}


def _check_outputs(what: str, given: Sequence[str], graph: Graph) -> None:
    valid = [port.name for port in graph.outputs]
    for name in given:
        if name not in valid:
            raise KilnError(f'{what} names "{name}", which is not an output', f"The outputs are: {quoted(valid)}")


def _check_state(graph: Graph, interface: Interface) -> None:
    check_names("state", interface.state, graph.inputs)
    _check_outputs("state", list(interface.state.values()), graph)


def _graph_fields(
    model: Model, span: wire.Span, kept: Graph, interface: Interface, replaced: dict[wire.Span, noise.Replacement]
) -> Iterator[bytes | _View]:
    data, read = model.data, _read_by(kept)
    made = {name for node in kept.nodes for name in node.outputs}
    ports = {_INPUT: {port.name: port for port in kept.inputs}, _OUTPUT: {port.name: port for port in kept.outputs}}

    def name_in(message: wire.Span, number: int = 1) -> str:
        return wire.text(data, wire.grouped(data, message).get(number, [(0, 0)])[-1])

    # A ZipMap only gives each column of probabilities its label.
    tables = {node.outputs[0] for node in kept.nodes if node.kind == "ai.onnx.ml.ZipMap"} & ports[_OUTPUT].keys()
    for node in kept.nodes:
        if node.outputs[0] in tables:
            yield wire.encode_field(_NODE, encode.node("Identity", node.inputs, node.outputs[0]))
        elif node.span in replaced:
            yield from (wire.encode_field(_NODE, each) for each in replaced[node.span].nodes)
        else:
            yield from _kept(data, _NODE, node.span)
    for number, value in wire.fields(data, span):
        if number in ports and (port := ports[number].get(name_in(value))):
            if number == _OUTPUT and port.name in tables:
                yield wire.encode_field(number, encode.port(Port(port.name, "float32", None)))
                continue
            changed = _resized(port, interface) if number == _INPUT else replace(port, shape=None)
            if interface.reshaped and port.dtype in ELEMENT_NUMBERS:
                yield wire.encode_field(number, encode.port(changed))
                continue
            keep = True
        elif number == _INPUT:
            keep = name_in(value) in read  # a weight that an old exporter listed
        elif number == _WEIGHT:
            keep = name_in(value, 8) in read
        elif number == _SPARSE_WEIGHT:
            keep = name_in(wire.grouped(data, value)[1][-1], 8) in read
        elif number == _VALUE_INFO:
            keep = not interface.reshaped and name_in(value) in made - tables
        else:
            keep = number not in (_NODE, _OUTPUT)
        if keep:
            yield from _kept(data, number, value)
    yield from (wire.encode_field(_INPUT, encode.port(each.port)) for each in replaced.values())


def _resized(port: Port, interface: Interface) -> Port:
    """An input with the given sizes in place of its fixed ones. Names stay, as they reach other inputs."""
    given = interface.reshaped.get(port.name)
    shape = (given,) if isinstance(given, int) else given
    if shape is None or port.shape is None or len(shape) != len(port.shape):
        return port
    sizes = zip(port.shape, shape, strict=True)
    return replace(port, shape=tuple(new if isinstance(old, int) else old for old, new in sizes))


def _kept(data: wire.Data, number: int, value: int | wire.Span) -> Iterator[bytes | _View]:
    if isinstance(value, int):
        yield wire.encode_field(number, value)
        return
    start, end = value
    yield wire.encode_header(number, end - start)
    yield _View(data, start, end) if end - start > _LARGEST_COPY else bytes(data[start:end])


def _joined(pieces: Sequence[Any]) -> wire.Data:
    parts: list[Any] = []
    for is_copied, run in itertools.groupby(pieces, lambda piece: isinstance(piece, bytes)):
        found = list(run)
        parts += [b"".join(found)] if is_copied else found
    return wire.Joined(parts)
