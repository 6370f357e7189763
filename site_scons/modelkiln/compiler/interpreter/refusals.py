"""Run-time tests for input values that have no result, such as an index out of range. onnxruntime raises for those.

A capture cannot raise. So it computes the number of the first test that fails, and fills its outputs with NaN.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.interpreter.dynamic_sizes.padding import extent_of, live_axes, present
from modelkiln.compiler.sizes import Length, low, minimum, tensor_of
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.graph import Node
from modelkiln.onnx.operators import properties_of

# A kernel takes few arguments, so the number is stored after this many tests.
_TESTS_IN_A_KERNEL = 6
_ALONG_AN_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
# For an operator, each input that holds indices, and the input whose rows they count.
_ROW_INDICES = {"RoiAlign": {2: 0}, "com.microsoft.EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}}


class Refusals:
    """The tests in one call of a model. `messages[0]` describes failure number 1, and so on."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._number: Tensor | None = None
        self._tests = self._tests_reported = 0
        # A test counts only if all of these are true.
        self.conditions: list[Traced] = []

    @contextlib.contextmanager
    def only_if(self, condition: Traced) -> Iterator[None]:
        """Add a condition. Both branches of an If are computed, but only the one that is taken may refuse a call."""
        self.conditions.append(condition)
        try:
            yield
        finally:
            self.conditions.pop()

    def has_new_tests(self) -> bool:
        """Whether a test was added since this was last asked."""
        earlier, self._tests_reported = self._tests_reported, self._tests
        return earlier < self._tests

    def add(self, message: str, is_wrong: Tensor) -> None:
        if not is_wrong.numel():
            return
        if message not in self.messages:
            self.messages.append(message)
        conditions = (condition.tensor.reshape(()) for condition in self.conditions)
        fails = functools.reduce(Tensor.bitwise_and, conditions, is_wrong.any())
        number = fails.int() * (self.messages.index(message) + 1)
        number = number if self._number is None else (self._number != 0).where(self._number, number)
        self._tests += 1
        self._number = number if self._tests % _TESTS_IN_A_KERNEL else number.contiguous()

    def number(self) -> Tensor | None:
        """One int32, which is 0 for a valid call. None if every call is valid."""
        return None if self._number is None else self._number.reshape(1).contiguous()

    def test_values(self, node: Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        for position, sizes, counts_from_end in _index_ranges(node, inputs, results):
            if (indices := _given(inputs, position)) and (indices.sources or live_axes(sizes)):
                if indices.sizes is not None and all(
                    low(n) >= 0 and low(e - n) > 0 for n in indices.sizes.flat for e in sizes
                ):
                    continue  # a loop's counter, say
                wide = indices.tensor.cast(dtypes.int64) if indices.tensor.dtype.itemsize < 4 else indices.tensor
                ends = Tensor.stack(*map(tensor_of, sizes)) if sizes[1:] else tensor_of(sizes[0])
                outside = (wide >= ends) | (wide < (-ends if counts_from_end else 0))
                self.add(f"{node.label} got an index out of range", _where_present(indices, outside))
        if node.kind in ("Div", "Mod") and inputs[1].sources and "int" in inputs[1].dtype:
            self.add(f"{node.label} divides an integer by zero", _where_present(inputs[1], inputs[1].tensor == 0))
        if node.kind == "ai.onnx.ml.OneHotEncoder" and not node.attributes.get("zeros", 1):
            self.add(f"{node.label} got an unknown category", results[0].tensor.sum(-1) == 0)

    def test_sizes(self, node: Node, inputs: Sequence[Any], results: Sequence[Any]) -> list[tuple[Length, int]]:
        """Test that a node's live sizes fit each other. Returns those that must have a fixed value, with the value."""
        broadcasts = properties_of(node.kind).is_elementwise or node.kind == "Expand"
        given = [extent_of(value) for value in inputs if isinstance(value, Traced)]
        if not isinstance(results[0], Traced) or not any(map(live_axes, [*given, extent_of(results[0])])):
            return []
        fixed = []
        for own, wanted in _matching_sizes(node, given, extent_of(results[0]), broadcasts):
            if own != wanted and live_axes([own, wanted]):
                differs = tensor_of(own) != tensor_of(wanted)
                is_wrong = differs & (tensor_of(own) != 1) if broadcasts else differs
                self.add(f"{node.label} got shapes that do not fit, after a slice or a length out of range", is_wrong)
                fixed += [(a, b) for a, b in ((own, wanted), (wanted, own)) if isinstance(b, int)]
        return fixed


def refused_output(output: Tensor) -> Tensor:
    """What a refused call returns: NaN, or the integer that is furthest from zero."""
    dtype = output.dtype
    extreme = (
        False if dtype == dtypes.bool else tensors.most(dtype) if dtypes.is_unsigned(dtype) else tensors.least(dtype)
    )
    return tensors.filled_like(output, math.nan if output.is_floating_point() else extreme)


def _given(inputs: Sequence[Any], position: int) -> Any:
    return inputs[position] if position < len(inputs) and inputs[position] and inputs[position].size else None


def _where_present(value: Traced, flags: Tensor) -> Tensor:
    return flags & present(value.extent) if value.extent else flags


def _index_ranges(
    node: Node, inputs: Sequence[Any], results: Sequence[Any]
) -> Iterator[tuple[int, list[Length], bool]]:
    """For each input of indices: its position, the end of each column's range, and whether they may be negative."""
    kind, attributes = node.kind, node.attributes
    if not inputs or not isinstance(inputs[0], Traced):
        return
    data = extent_of(inputs[0])
    if kind in _ALONG_AN_AXIS:
        yield 1, [data[attributes.get("axis", 0)]], True
    elif kind == "com.microsoft.GatherBlockQuantized":
        yield 1, [data[attributes.get("gather_axis", 0)]], True
    elif kind in ("GatherND", "ScatterND"):
        yield 1, data[attributes.get("batch_dims", 0) :][: inputs[1].shape[-1]], True
    elif kind == "MaxUnpool":
        yield 1, [results[0].size], False
    elif kind == "ReverseSequence":
        yield 1, [data[attributes.get("time_axis", 0)] + 1], False
    elif kind in ("GRU", "LSTM", "RNN", "com.microsoft.DynamicQuantizeLSTM"):
        yield 4, [data[attributes.get("layout", 0)] + 1], False
    elif kind == "TensorScatter" and attributes.get("mode", "linear") == "linear":
        yield 2, [data[axis := attributes.get("axis", -2)] - inputs[1].shape[axis] + 1], False
    elif kind == "com.microsoft.RotaryEmbedding":  # one position is that of the sequence's first step
        yield 1, [inputs[2].shape[0] - (data[-2] - 1 if len(inputs[1].shape) < 2 else 0)], False
    elif kind == "com.microsoft.GroupQueryAttention":
        tables = [table.shape[0] for table in [_given(inputs, 7)] if table and attributes.get("do_rotary")]
        yield 5, [min([results[1].shape[2], *tables])], False
        yield from [(9, tables, False)] * bool(tables)
    elif kind == "ai.onnx.ml.ArrayFeatureExtractor":
        yield 1, [data[-1]], False
    for position, table in _ROW_INDICES.get(kind, {}).items():
        if _given(inputs, table):
            yield position, extent_of(inputs[table])[:1], False


def _matching_sizes(
    node: Node, given: list[list[Length]], result: list[Length], broadcasts: bool
) -> Iterator[tuple[Length, Length]]:
    if broadcasts:
        for extent in given[:1] if node.kind == "Expand" else given:
            yield from (pair for pair in zip(extent[::-1], result[::-1], strict=False) if pair[0] != 1)
    elif node.kind in ("Reshape", "Squeeze"):
        yield math.prod(given[0]), math.prod(result)
    elif node.kind == "Concat":
        axis = node.attributes["axis"] % len(result)
        yield from ((size, result[other]) for each in given for other, size in enumerate(each) if other != axis)
    elif node.kind == "MatMul":
        yield given[0][-1], given[1][-2:][0]
    elif node.kind == "Gemm":
        yield given[0][not node.attributes.get("transA")], given[1][bool(node.attributes.get("transB"))]
    elif node.kind == "TopK":
        size, count = given[0][axis := node.attributes.get("axis", -1)], result[axis]
        yield minimum(size, count), count
    elif node.kind == "ScatterND":
        yield from zip(given[1][:-1], given[2], strict=False)
    elif node.kind in ("Scatter", "ScatterElements"):
        yield from zip(given[1], given[2], strict=True)
