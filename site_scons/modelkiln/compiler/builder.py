"""Builds the nodes that replace one node in a pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.compiler.ir import Node, Value
from modelkiln.compiler.shapes import Ints, reshaped
from modelkiln.compiler.views import view_of
from modelkiln.kernels.cpu import images
from modelkiln.kernels.kernel import Kernel, Shape
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.graph import byte_size

# The operator set in which the added nodes are written.
_OPSET = 18


def integers(numbers: Ints) -> Value:
    """A constant input that describes a node, such as a shape."""
    return Value((len(numbers),), "int64", load=lambda: np.array(numbers, np.int64))


class Builder:
    """Each method adds a node and returns its output. A step that would change nothing adds no node."""

    def __init__(self, original: Node) -> None:
        self.original = original
        self.nodes: list[Node] = []

    def add(self, kind: str, inputs: Sequence[Any], shape: Ints, dtype: str = "", /, **attributes: Any) -> Value:
        given = [value for value in inputs if value]
        output = Value(tuple(shape), dtype or given[0].dtype, is_live=any(value.is_live for value in given))
        output.producer = Node(kind, inputs, [output], attributes, self.original.sources[:1], _OPSET)
        self.nodes.append(output.producer)
        return output

    def replacement(self, result: Value) -> list[Node]:
        """All the nodes, with the last one writing the original node's output. That output must equal `result`."""
        if not self.nodes or self.nodes[-1].output is not result:
            self.add("Reshape", [result, integers(result.shape)], result.shape)
        return [*self.nodes[:-1], replace(self.nodes[-1], outputs=[self.original.output])]

    def write(self, result: Value, output: Value | None) -> None:
        """For a node with several outputs: make `result` one of them."""
        if output:
            self.add("Reshape", [result, integers(result.shape)], result.shape)
            self.nodes[-1].outputs = [output]

    def kernel(self, kernel: Kernel, *inputs: Value) -> Value:
        """Launch a kernel. Each input is converted to its argument's type, and copied unless it is already dense."""
        operands = [self.convert(value, dtype) for value, dtype in zip(inputs, kernel.inputs.values(), strict=True)]
        buffers = [view.base if (view := view_of(value)).is_dense else value for value in operands]
        if kernel.grid:
            # READ_EARLY has 64 bits, of which the output takes one.
            pairs = zip(kernel.inputs, buffers[:63], strict=False)
            stored = {name: each for name, each in pairs if not each.is_live}
            kernel = replace(kernel, stored={name: byte_size(v.dtype, v.shape) for name, v in stored.items()})
        output = self.add("Kernel", buffers, kernel.shape, kernel.dtype)
        self.nodes[-1].kernel, self.nodes[-1].sources = kernel, self.original.sources
        return output

    def convert(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.add("Convert", [x], x.shape, dtype, to=dtype)

    def store(self, x: Value) -> Value:
        return self.add("Store", [x], x.shape)

    def reshape(self, x: Value, shape: Ints) -> Value:
        sizes = tuple(reshaped(x.shape, shape, allowzero=1))
        return x if sizes == x.shape else self.add("Reshape", [x, integers(sizes)], sizes)

    def transpose(self, x: Value, order: Ints) -> Value:
        if list(order) == list(range(x.rank)):
            return x
        return self.add("Transpose", [x], [x.shape[axis] for axis in order], perm=tuple(order))

    def channels_last(self, x: Value, axis: int = 1) -> Value:
        return self.transpose(x, [*(other for other in range(x.rank) if other != axis), axis])

    def channels_at(self, x: Value, axis: int = 1) -> Value:
        """The inverse of `channels_last`."""
        return self.transpose(x, [*range(axis), x.rank - 1, *range(axis, x.rank - 1)])

    def slice(self, x: Value, axis: int, taken: range) -> Value:
        if taken == range(x.shape[axis]):
            return x
        settings = (integers([number]) for number in (taken.start, taken[-1] + 1, axis, taken.step))
        return self.add("Slice", [x, *settings], _with_size(x.shape, axis, len(taken)))

    def pad(self, x: Value, widths: Sequence[tuple[int, int]]) -> Value:
        """Pad with zeros. `widths` has an entry for each axis."""
        if not any(map(any, widths)):
            return x
        shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
        return self.add("Pad", [x, integers([width[end] for end in (0, 1) for width in widths])], shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = _with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add("Concat", parts, shape, axis=axis) if parts[1:] else parts[0]

    def contiguous(self, x: Value, machine: Machine) -> Value:
        """`x`, copied by our transposing kernel if `x` is a large stored matrix that is read transposed."""
        if not machine.runs_c or x.dtype != "float32" or not (view := view_of(x)).is_base_in_memory:
            return x
        if not (sizes := view.transposed_matrices()) or not images.transposing_pays(*sizes):
            return x
        return self.reshape(self.kernel(images.transpose(*sizes), view.base), x.shape)


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if other == axis % len(shape) else old for other, old in enumerate(shape))
