"""An ONNX model as plain values. A tensor records where its bytes are instead of holding them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from modelkiln.base.wire import Data, Span
from modelkiln.cameras.inputs import CameraInput

# ONNX's element type numbers, as numpy and ml_dtypes name them, with their width in bits.
ELEMENT_TYPES = {
    1: ("float32", 32), 2: ("uint8", 8), 3: ("int8", 8), 4: ("uint16", 16), 5: ("int16", 16), 6: ("int32", 32),
    7: ("int64", 64), 8: ("string", 0), 9: ("bool", 8), 10: ("float16", 16), 11: ("float64", 64), 12: ("uint32", 32),
    13: ("uint64", 64), 14: ("complex64", 64), 15: ("complex128", 128), 16: ("bfloat16", 16),
    17: ("float8_e4m3fn", 8), 18: ("float8_e4m3fnuz", 8), 19: ("float8_e5m2", 8), 20: ("float8_e5m2fnuz", 8),
    21: ("uint4", 4), 22: ("int4", 4), 23: ("float4_e2m1fn", 4), 24: ("float8_e8m0fnu", 8), 25: ("uint2", 2),
    26: ("int2", 2),
}  # fmt: skip
BITS = dict(ELEMENT_TYPES.values())
ELEMENT_NUMBERS = {name: number for number, (name, _) in ELEMENT_TYPES.items()}


def dtype_name(element_type: int) -> str:
    return ELEMENT_TYPES[element_type][0] if element_type in ELEMENT_TYPES else f"element type {element_type}"


def byte_size(dtype: str, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * BITS.get(dtype, 0) // 8)


@dataclass(frozen=True)
class External:
    location: str
    offset: int
    length: int | None


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Where a tensor's data lies: `raw` for bytes, or `listed` for fields that hold its numbers."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: Data = field(repr=False)
    raw: Span | None = None
    listed: tuple[int | Span, ...] = ()
    varints: bool = False
    external: External | None = None

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.shape)


@dataclass(frozen=True)
class SparseTensor:
    values: StoredTensor
    indices: StoredTensor
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Reference:
    """In a function body, an attribute that the caller supplies."""

    name: str


@dataclass(frozen=True)
class Port:
    """A graph's input or output. A dimension is a size, a name, or None; `shape` is None when the rank is unknown.

    `dtype` is a numpy name, or "sequence", "optional", "map" or "unknown" for what is not a plain tensor.
    """

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    data: Data = field(repr=False)
    span: Span

    @property
    def kind(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def title(self) -> str:
        """Its name, or its first output's if it has none."""
        return self.name or next(iter(self.outputs), "")

    @property
    def label(self) -> str:
        return f'node "{self.title}" ({self.op})'

    @property
    def subgraphs(self) -> list["Graph"]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    def reads(self) -> list[str]:
        """Its inputs, and the names that its subgraphs use."""
        inner = [name for graph in self.subgraphs for node in graph.nodes for name in node.reads()]
        returned = [port.name for graph in self.subgraphs for port in graph.outputs]
        return [name for name in (*self.inputs, *inner, *returned) if name]


@dataclass(frozen=True, eq=False)
class Graph:
    """A graph, or with `defaults` a function. `inputs` leaves out the weights that old exporters list."""

    nodes: tuple[Node, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: Mapping[str, StoredTensor | SparseTensor]
    opsets: Mapping[str, int] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()


@dataclass(frozen=True, eq=False)
class Model:
    """A parsed model. `tensors` has every stored tensor, in attributes, subgraphs and functions too."""

    graph: Graph
    opsets: Mapping[str, int]
    functions: Mapping[str, Graph]
    metadata: Mapping[str, str]
    tensors: tuple[StoredTensor, ...]
    data: Data = field(repr=False)
    # Whether `data` differs from the file, which a runtime must then not read by its path.
    is_rewritten: bool = False
    # The inputs that replace random operators, each "normal" or "uniform".
    noise: Mapping[str, str] = field(default_factory=dict)
    # The pairs that the user declared as state.
    state: Mapping[str, str] = field(default_factory=dict)
    # The inputs that are made from a camera's frame.
    cameras: Mapping[str, CameraInput] = field(default_factory=dict)

    @property
    def passed_inputs(self) -> list[Port]:
        """The inputs as a caller passes them, with a frame's bytes in place of the picture that is made from them."""
        frames = {name: Port(name, "uint8", (camera.steps.frame.size,)) for name, camera in self.cameras.items()}
        return [frames.get(port.name, port) for port in self.graph.inputs]

    def passed_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """The same for the shapes of the graph's inputs."""
        return {**shapes, **{name: (camera.steps.frame.size,) for name, camera in self.cameras.items()}}

    def successor_of(self, name: str) -> str:
        """The output that would hold an input's next value. It is empty if another input has declared that one."""
        usual = f"next_{name}"
        return self.state.get(name, "" if usual in self.state.values() else usual)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def external_files(self) -> list[str]:
        """Locations relative to the model's folder, sorted."""
        return sorted({tensor.external.location for tensor in self.tensors if tensor.external})

    def walk(self) -> Iterator[Node]:
        for graph in (self.graph, *self.functions.values()):
            yield from graph.walk()
