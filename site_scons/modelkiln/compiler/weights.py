"""Limits on rearranging weights at build time, so that neither the build's memory nor the artifact grows much."""

from collections.abc import Hashable
from typing import TypeVar

from modelkiln.compiler.declining import require
from modelkiln.compiler.ir import Graph, Value
from modelkiln.kernels.packing import PANEL
from modelkiln.onnx.graph import byte_size

Answer = TypeVar("Answer")

# Rearranging a weight briefly takes several copies of it. Up to this size, or a tenth of the model, that is acceptable.
_SMALL_WEIGHT = 64 << 20
# A weight that is rearranged on the device keeps its original alive. In a model up to this size that is acceptable.
_SMALL_MODEL = 256 << 20
# Padding to whole panels may always grow a weight by 5% and 8 KiB.
_GROWTH, _SLACK_BYTES = 1.05, 8192
# Total extra padding allowed beyond that: 5% of the model's size, or 64 KiB if that is more.
_SPARE_SHARE, _SPARE_BYTES = 0.05, 64 << 10
_LARGEST_WINOGRAD_FILTER = 9 * 256 * 256
_TOO_LARGE = "its weights are over 64 MiB and over a tenth of the model, too large to repack"


class WeightLimits:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._extra_padding: dict[Value, int] = {}
        # Weights that operators of different kinds read, such as tied embeddings, and constants computed from those.
        self._shared: set[Value] = set()
        for value in {value for node in graph.nodes for value in node.inputs if value and value.is_host_constant}:
            if len({reader.sources[0].op for reader in value.readers if value in reader.inputs}) > 1:
                self._shared.add(value)
        for node in graph.nodes:
            if any(value in self._shared and value.is_weight for value in node.inputs):
                self._shared.update(value for value in node.outputs if value and not value.is_live)

    def obstacle(self, value: Value) -> str:
        """Why an operand may not be rearranged, or "" if it may."""
        if value.is_live:
            return ""
        if value in self._shared:
            return "operators of other kinds read its weights too, so packing would store them twice"
        if not value.is_host_constant:
            is_small = self._graph.weight_bytes <= _SMALL_MODEL
            return "" if is_small else "its weights are computed in the graph, and the model is over 256 MiB"
        return "" if self._is_small(value) else _TOO_LARGE

    def require_small_enough(self, value: Value) -> None:
        """For quantized weights. Those are worth packing even if another operator, such as a Gather, reads them too."""
        require(self._is_small(value), _TOO_LARGE)

    def _is_small(self, value: Value) -> bool:
        return byte_size(value.dtype, value.shape) <= max(_SMALL_WEIGHT, self._graph.weight_bytes // 10)

    def require_rearrangeable(self, value: Value) -> None:
        require(not (obstacle := self.obstacle(value)), obstacle)

    def reserve_padding(self, value: Value, channels: int) -> bool:
        """Whether an operand may be padded to whole panels. Large padding is deducted from the model's allowance."""
        size = byte_size(value.dtype, value.shape)
        padded = size // channels * (channels + -channels % PANEL)
        if padded <= size * (4 if value.is_live else _GROWTH) + _SLACK_BYTES:
            return True
        spare = max(self._graph.weight_bytes * _SPARE_SHARE, _SPARE_BYTES) - sum(self._extra_padding.values())
        if not value.is_live and padded - size <= spare:
            self._extra_padding.setdefault(value, padded - size)
        return value in self._extra_padding

    def once(self, weights: Value, question: Hashable, answer: Answer) -> Answer:
        """A choice of layout that depends on the activations' size. All variants get the largest one's answer."""
        if self._graph.layouts is None or weights.is_live:
            return answer
        first: Answer = self._graph.layouts.setdefault((weights.name, weights.shape, question), answer)
        return first

    def may_grow(self, value: Value) -> bool:
        """Whether a filter is small enough for Winograd's transform, which makes it larger."""
        return self._graph.weight_bytes <= _SMALL_MODEL and value.size <= _LARGEST_WINOGRAD_FILTER

    def allows_winograd(self, value: Value) -> bool:
        """Transformed floats need the digits of float32."""
        is_float32 = value.dtype == "float32" and not self._graph.uses_float16
        return is_float32 and value.is_host_constant and self.may_grow(value)
