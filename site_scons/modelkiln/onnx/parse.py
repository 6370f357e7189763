"""Turns the bytes of a ModelProto into a `Model`. The field numbers are those of onnx.proto."""

import struct
from typing import Any

from modelkiln.base import wire
from modelkiln.base.errors import KilnError
from modelkiln.base.wire import Data, Span
from modelkiln.onnx.graph import External, Graph, Model, Node, Port, Reference, SparseTensor, StoredTensor, dtype_name

MAX_NODES = 50_000
MAX_NESTING = 32

_OTHER_TYPES = {4: "sequence", 5: "map", 8: "sparse tensor", 9: "optional"}
_Message = dict[int, list[Any]]


class LimitError(KilnError):
    """The model is past a stated limit."""


class Parser:
    def __init__(self, data: Data) -> None:
        self.data = data
        self.tensors: list[StoredTensor] = []
        self._nodes = 0
        self._nesting = 0

    def model(self) -> Model:
        message = self._message((0, len(self.data)))
        if 7 not in message:
            raise wire.CutShortError if 1 in message else wire.MalformedError
        graph = self.graph(message[7][-1])
        functions = dict(self.function(span) for span in message.get(25, ()))
        metadata = self._pairs(message.get(14, []))
        return Model(graph, self._opsets(message.get(8, [])), functions, metadata, tuple(self.tensors), self.data)

    def graph(self, span: Span) -> Graph:
        message = self._message(span)
        nodes = self._body(message.get(1, []))
        weights: dict[str, StoredTensor | SparseTensor] = {t.name: t for t in map(self.tensor, message.get(5, ()))}
        weights |= {sparse.values.name: sparse for sparse in map(self._sparse, message.get(15, ()))}
        inputs = tuple(port for port in map(self._port, message.get(11, ())) if port.name not in weights)
        return Graph(nodes, inputs, tuple(map(self._port, message.get(12, ()))), weights)

    def function(self, span: Span) -> tuple[str, Graph]:
        """A function's body, under the `Node.kind` of its callers."""
        message = self._message(span)
        inputs, outputs = (tuple(Port(name, "unknown", None) for name in self._texts(message, n)) for n in (4, 5))
        defaults = dict(map(self._attribute, message.get(11, ())))
        body = Graph(self._body(message.get(7, [])), inputs, outputs, {}, self._opsets(message.get(9, [])), defaults)
        return ".".join(filter(None, (self._domain(message, 10), self._name(message, 1, 13)))), body

    def tensor(self, span: Span) -> StoredTensor:
        message = self._message(span)
        external = None
        if message.get(14, [0])[-1] == 1:
            entries = self._pairs(message.get(13, []))
            length = int(entries["length"]) if "length" in entries else None
            external = External(entries.get("location", ""), int(entries.get("offset", 0)), length)
        fixed = message.get(9) or message.get(4) or message.get(10) or []
        varints = message.get(5) or message.get(7) or message.get(11) or []
        raw = fixed[0] if len(fixed) == 1 else None
        tensor = StoredTensor(
            self._text(message, 8),
            dtype_name(message.get(2, [0])[-1]),
            tuple(wire.integers(self.data, message.get(1, ()))),
            self.data,
            raw,
            () if raw else tuple(fixed or varints),
            varints=bool(varints and not fixed),
            external=external,
        )
        self.tensors.append(tensor)
        return tensor

    def _body(self, spans: list[Span]) -> tuple[Node, ...]:
        self._nodes += len(spans)
        self._nesting += 1
        if self._nodes > MAX_NODES:
            raise LimitError(f"it has more than {MAX_NODES:,} nodes, the limit. Split the model")
        if self._nesting > MAX_NESTING:
            raise LimitError(f"its subgraphs nest more than {MAX_NESTING} deep, the limit. Flatten the model")
        nodes = tuple(map(self._node, spans))
        self._nesting -= 1
        return nodes

    def _node(self, span: Span) -> Node:
        message = self._message(span)
        inputs, outputs = self._texts(message, 1), self._texts(message, 2)
        attributes = dict(map(self._attribute, message.get(5, ())))
        op, domain = self._name(message, 4, 8), self._domain(message, 7)
        return Node(op, domain, self._text(message, 3), inputs, outputs, attributes, self.data, span)

    def _attribute(self, span: Span) -> tuple[str, Any]:
        message = self._message(span)
        name = self._text(message, 1)
        if 21 in message:
            return name, Reference(self._text(message, 21))
        # Writers may omit a zero value, and the oldest omit the type, so either one identifies the attribute.
        kind = message[20][-1] if 20 in message else next((n - 1 for n in range(2, 11) if n in message), 0)
        values = message.get(22 if kind == 11 else kind + 1, [])
        match kind:
            case 1 | 6:
                packed = b"".join(self.data[start:end] for start, end in values)
                floats = struct.unpack(f"<{len(packed) // 4}f", packed)
                return name, floats if kind == 6 else (floats or (0.0,))[-1]
            case 2:
                return name, (values or [0])[-1]
            case 3:
                return name, self._text(message, 4)
            case 4:
                return name, self.tensor(values[-1])
            case 5:
                return name, self.graph(values[-1])
            case 7:
                return name, tuple(wire.integers(self.data, values))
            case 8:
                return name, self._texts(message, 9)
            case 9:
                return name, tuple(map(self.tensor, values))
            case 11:
                return name, self._sparse(values[-1])
        return name, None

    def _sparse(self, span: Span) -> SparseTensor:
        message = self._message(span)
        shape = tuple(wire.integers(self.data, message.get(3, ())))
        return SparseTensor(self.tensor(message[1][-1]), self.tensor(message[2][-1]), shape)

    def _port(self, span: Span) -> Port:
        message = self._message(span)
        name = self._text(message, 1)
        kinds = self._message(message[2][-1]) if 2 in message else {}
        # An optional tensor is passed as a tensor, and so is always there.
        if 9 in kinds and 1 in (inner := self._message(self._message(kinds[9][-1]).get(1, [(0, 0)])[-1])):
            kinds = inner
        if 1 not in kinds:
            return Port(name, next((word for number, word in _OTHER_TYPES.items() if number in kinds), "unknown"), None)
        tensor = self._message(kinds[1][-1])
        shape = tuple(map(self._dimension, self._message(tensor[2][-1]).get(1, ()))) if 2 in tensor else None
        element_type = tensor.get(1, [0])[-1]
        return Port(name, dtype_name(element_type) if element_type else "unknown", shape)

    def _dimension(self, span: Span) -> int | str | None:
        message = self._message(span)
        if 1 in message:
            return int(message[1][-1]) if message[1][-1] >= 0 else None
        name = self._text(message, 2)
        return None if name in ("", "?", "-1", "None") else name

    def _opsets(self, spans: list[Span]) -> dict[str, int]:
        return {self._domain(message, 1): message.get(2, [1])[-1] for message in map(self._message, spans)}

    def _pairs(self, spans: list[Span]) -> dict[str, str]:
        return {self._text(message, 1): self._text(message, 2) for message in map(self._message, spans)}

    def _name(self, message: _Message, name: int, overload: int) -> str:
        return ":".join(filter(None, (self._text(message, name), self._text(message, overload))))

    def _domain(self, message: _Message, number: int) -> str:
        domain = self._text(message, number)
        return "" if domain == "ai.onnx" else domain

    def _message(self, span: Span) -> _Message:
        return wire.grouped(self.data, span)

    def _text(self, message: _Message, number: int) -> str:
        return wire.text(self.data, message[number][-1]) if number in message else ""

    def _texts(self, message: _Message, number: int) -> tuple[str, ...]:
        return tuple(wire.text(self.data, span) for span in message.get(number, ()))
