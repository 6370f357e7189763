"""The graph that the passes rewrite. Functions are inlined, shapes are known, and a loop is one node or unrolled."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from modelkiln.kernels.epilogue import Expression
from modelkiln.kernels.kernel import Kernel, Shape
from modelkiln.onnx import graph as onnx
from modelkiln.onnx.arrays import Array

# A node whose sizes depend on values has this prefix on its kind, so that no pass matches it.
PADDED = "padded "


@dataclass(eq=False)
class Value:
    """A tensor on an edge of the graph."""

    shape: Shape
    dtype: str
    name: str = ""
    # For a constant, the function that reads or computes its elements. The result is not kept.
    load: Callable[[], Array] | None = None
    # For a weight in the ONNX file, the function that reads its bytes in blocks.
    blocks: Callable[[], Iterable[bytes | memoryview]] | None = None
    # Whether it comes from weights. Weights reach kernels as data, never as code, so new weights need no new kernel.
    is_weight: bool = False
    # Whether it depends on the values of the model's inputs.
    is_live: bool = False
    # Its layout: whether its second axis lies last in memory.
    is_channels_last: bool = False
    # `Graph` keeps these three up to date. A node that reads a value twice is listed twice.
    producer: "Node | None" = field(default=None, repr=False)
    readers: list["Node"] = field(default_factory=list, repr=False)
    is_output: bool = False

    @staticmethod
    def constant(shape: Shape, dtype: str, load: Callable[[], Array]) -> "Value":
        """A new weight. `load` runs only when the weight is uploaded."""
        return Value(shape, dtype, load=load, is_weight=True)

    @staticmethod
    def of_array(array: Array) -> "Value":
        return Value.constant(array.shape, array.dtype.name, lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_host_constant(self) -> bool:
        """Whether it is a constant that only has to be read. Other constants are computed on the device."""
        return self.load is not None and self.producer is None

    @property
    def uses(self) -> int:
        return len(self.readers) + self.is_output

    @property
    def array(self) -> Array:
        assert self.load is not None, "only a constant has elements at build time"
        return self.load()

    def made_by(self, *kinds: str) -> "Node | None":
        """Its producer, if that node has one of these kinds."""
        return self.producer if self.producer and self.producer.kind in kinds else None


@dataclass(eq=False)
class Node:
    """One operation. An optional input or output that is left out is None."""

    # An ONNX operator such as "Conv", one of `interpreter/internal.py`, "Kernel" or "Repeat".
    kind: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    # The nodes in the ONNX file whose work this node does.
    sources: tuple[onnx.Node, ...] = ()
    opset: int = 1
    # The operators that read its first output in the ONNX file. Some lowerings round with more care for some readers.
    read_by: frozenset[str] = frozenset()
    # None, unless the node can refuse a call, as a Gather can. Then, the conditions of the If nodes around it, if any.
    tested_if: Sequence[Value] | None = None
    # The kind of kernel that was chosen, such as "winograd". With none, tinygrad generates the code.
    implementation: str | None = None
    why_no_kernel: str = ""
    # The elementwise nodes that the kernel has absorbed. The expression's arrays are values.
    epilogue: Expression | None = None
    # The axis of the output that the kernel writes last in memory.
    channel_axis: int = -1
    kernel: Kernel | None = None
    # For a "Repeat", the graph of one step. It shares no value with the graph around it.
    body: "Graph | None" = None

    @property
    def output(self) -> Value:
        first: Value = self.outputs[0]
        return first

    @property
    def reads(self) -> list[Value]:
        others = [*(self.epilogue.arrays if self.epilogue else ()), *(self.tested_if or ())]
        return [value for value in (*self.inputs, *others) if value]

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def setting(self, position: int, attribute: str, default: Any = None) -> Any:
        """A constant input as Python numbers. Older operator sets give the same setting as an attribute."""
        value = self.input(position)
        return value.array.tolist() if value else self.attributes.get(attribute, default)

    def absorbing(self, *others: "Node", **changes: Any) -> "Node":
        """A changed copy that also does the work of other nodes."""
        sources = dict.fromkeys(source for node in (self, *others) for source in node.sources)
        return replace(self, sources=tuple(sources), **changes)


@dataclass(eq=False)
class Graph:
    """Nodes in the order in which they run. Making a graph drops the nodes that nothing needs, and links the rest."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Mapping[str, Value]
    # The size of the model's weights, which limits how much larger packing may make them.
    weight_bytes: int = 0
    # Whether products read float32 weights as float16, as `precision="fp16"` asks.
    uses_float16: bool = False
    # Whether each quantizer's bytes must be stored, so that a check can compare them. On a CPU they always are.
    stores_all_bytes: bool = False
    # For a model with variants, how the largest of them has laid out its weights. The others must do the same.
    layouts: dict[Any, Any] | None = None

    def __post_init__(self) -> None:
        needed, kept = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if node.tested_if is not None or not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        self.nodes = kept[::-1]
        for value in needed.union(*(filter(None, node.outputs) for node in kept)):
            value.readers, value.is_output = [], False
        for node in self.nodes:
            _claim_outputs(node)
            for value in node.reads:
                value.readers.append(node)
        for value in self.outputs.values():
            value.is_output = True

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those in their bodies."""
        for node in self.nodes:
            yield node
            yield from node.body.walk() if node.body else ()

    def rewritten(self, rewrite: Callable[[Node], Sequence[Node] | None]) -> "Graph":
        """A graph with each node replaced by what `rewrite` returns for it, or kept where that is None.

        The replacement must write the same output values. To replace a pattern, replace its last node: the others are
        then dropped unless something else reads them. The values move to the new graph, so stop using this one.
        """
        nodes: list[Node] = []
        for node in self.nodes:
            for each in rewrite(node) or [node]:
                _claim_outputs(each)
                nodes.append(each)
        return replace(self, nodes=nodes)


def _claim_outputs(node: Node) -> None:
    for value in filter(None, node.outputs):
        value.producer = node
