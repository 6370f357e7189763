"""Works out from the graph what values an input may take: an index, a mask, a length, or anything."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelkiln.onnx.arrays import is_float, read_array
from modelkiln.onnx.graph import Model, Node, Port, StoredTensor
from modelkiln.onnx.live_settings import ARITHMETIC, longest_lengths
from modelkiln.oracles.flow import is_cast_to_integers

# Operators that hand their first input's values on, rearranged.
_CARRIERS = {
    "Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze",
}  # fmt: skip
_INDEXED_BY_SECOND = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
# For an operator's input, the input whose rows it counts.
_TABLES = {
    ("RoiAlign", 2): 0,
    ("com.microsoft.EmbedLayerNormalization", 0): 2,
    ("com.microsoft.EmbedLayerNormalization", 1): 4,
    ("com.microsoft.EmbedLayerNormalization", 8): 3,
}
_RECURRENT = {"GRU", "LSTM", "RNN"}
# Every runtime takes any integers in these: the first set passes them on, and the second ends their range's effect.
_WRAPPING = {
    "Abs", "Add", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Clip", "Max", "Min", "Mul", "Neg",
    "ReduceMax", "ReduceMin", "Relu", "Sign", "Sub", "Where",
}  # fmt: skip
_ORDERINGS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_TESTING = _ORDERINGS | {"ArgMax", "ArgMin", "Equal", "Gather", "Shape"}


@dataclass(frozen=True)
class Role:
    """Whole numbers from `low` to `high`. A mask is padding-like: never all zeros along a row."""

    low: int
    high: int
    mask: bool = False


class Roles:
    def __init__(self, model: Model, folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._folder, self._frames = folder, set(model.cameras)
        self._uses: dict[str, list[tuple[Node, int]]] = {}
        self._stored = {name: t for name, t in model.graph.weights.items() if isinstance(t, StoredTensor)}
        self._producers: dict[str, Node] = {}
        for node in model.graph.walk():
            self._producers |= dict.fromkeys(node.outputs, node)
            for position, name in enumerate(node.inputs):
                self._uses.setdefault(name, []).append((node, position))
            if node.op == "Constant" and isinstance(node.attributes.get("value"), StoredTensor):
                self._stored[node.outputs[0]] = node.attributes["value"]
            for graph in node.subgraphs:
                self._stored |= {name: t for name, t in graph.weights.items() if isinstance(t, StoredTensor)}
        self._longest = longest_lengths(model.graph)
        # The size that the longest of a batch's lengths should have. The check tries each axis of the inputs.
        self.longest = 1
        self._shapes = {name: tensor.shape for name, tensor in self._stored.items()} | dict(shapes)

    def of(self, port: Port) -> Role | None:
        """An input's role, or None when nothing restricts it."""
        if port.name in self._frames:
            return None
        uses = self._final_uses(port.name)
        if re.search("mask", port.name, re.IGNORECASE):
            return Role(0, 1, mask=True)
        if is_float(port.dtype):
            return None
        if self.is_length(port.name):
            return Role(1, self.longest)
        limits = [limit for node, position in uses if (limit := self._limit(node, position))]
        if limits:
            return Role(max(limit.low for limit in limits), min(limit.high for limit in limits))
        if port.dtype in ("int32", "int64") and any(self._is_inverted(node, position) for node, position in uses):
            return Role(0, 1, mask=True)
        return None

    def is_length(self, name: str) -> bool:
        """Whether a size is computed from an input's largest value, or a range with a fixed start ends at it."""
        return any(
            node in self._longest or (node.op == "Range" and position == 1 and self._scalar(node.inputs[0]) is not None)
            for node, position in self._final_uses(name, ARITHMETIC)
        )

    def span_compared_with(self, name: str) -> tuple[float, float] | None:
        """The least and the greatest of the constants with which an input is compared, if it is a limit on those."""
        others = [node.inputs[1 - position] for node, position in self._final_uses(name) if node.op in _ORDERINGS]
        stored = [self._stored[origin] for other in others if (origin := self._origin(other)) in self._stored]
        arrays = [read_array(tensor, self._folder).astype(np.float64).ravel() for tensor in stored]
        finite = (values := np.concatenate([[], *arrays]))[np.isfinite(values)]
        return (float(finite.min()), float(finite.max())) if finite.size else None

    def _origin(self, name: str) -> str:
        while name not in self._stored and (node := self._producers.get(name)) and node.op in _CARRIERS:
            name = node.inputs[0]
        return name

    def is_free(self, port: Port) -> bool:
        """Whether any values of its role will do: it is a mask, or only looks rows up."""
        role = self.of(port)
        return bool(role and (role.mask or all(node.op == "Gather" for node, _ in self._final_uses(port.name))))

    def compared_with(self, name: str) -> list[int]:
        """The constants that an integer input is tested against: the values that switch its branches."""
        tests = [node.inputs[1 - position] for node, position in self._final_uses(name) if node.op == "Equal"]
        return [int(value) for other in tests if (value := self._scalar(other)) is not None and math.isfinite(value)]

    def met_by(self, name: str) -> list[float]:
        """The single numbers with which an input is combined or compared."""
        pairs = [node.inputs[1 - position] for node, position in self._final_uses(name) if len(node.inputs) == 2]
        return [value for other in pairs if (value := self._scalar(other)) is not None and math.isfinite(value)]

    def is_scale(self, name: str) -> bool:
        """Whether an input may be a quantizer's scale, which must be positive."""
        return any(
            position and re.search("Q(uantize|Linear|Gemm)", node.op) for node, position in self._final_uses(name)
        )

    def takes_any_integer(self, name: str) -> bool:
        """Whether the graph has one answer for every value of an integer input. The oracle may crash on others."""
        pending, seen = [name], {name}
        while pending:
            for node, position in self._uses.get(pending.pop(), ()):
                is_carried = node.op == "Concat" or (node.op in _CARRIERS and position == 0)
                is_divided = node.op == "Div" and position == 0 and (self._scalar(node.inputs[1]) or 0) > 0
                if node.op == "Cast" and not is_cast_to_integers(node):
                    continue
                # Up to 1.30, onnxruntime takes an integer's `fmod` in floats.
                is_divided |= node.op == "Mod" and not node.attributes.get("fmod")
                is_carried |= node.op.startswith("Scatter") and position != 1
                if is_carried or is_divided or node.op in _WRAPPING:
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)
                elif node.op not in _TESTING:
                    return False
        return True

    def _final_uses(self, name: str, passing: Collection[str] = ("Concat",)) -> list[tuple[Node, int]]:
        found, pending, seen = [], [name], {name}
        while pending:
            for node, position in self._uses.get(pending.pop(), ()):
                if node.op in passing or (node.op in _CARRIERS and position == 0):
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)
                else:
                    found.append((node, position))
        return found

    def _limit(self, node: Node, position: int) -> Role | None:
        if node.op in ("Div", "Mod") and position == 1 and node.inputs[1] in self._shapes:
            return Role(1, 9)
        if node.op == "OneHotEncoder" and (categories := node.attributes.get("cats_int64s")):
            return Role(min(categories), max(categories))
        table = _TABLES.get((node.kind, position))
        shape = self._shape(node.inputs[table or 0])
        if not shape:
            return None
        if table is not None:
            return Role(0, shape[0] - 1)
        if node.op in _INDEXED_BY_SECOND and position == 1:
            size = min(shape) if node.op.endswith("ND") else shape[node.attributes.get("axis", 0) % len(shape)]
            return Role(0, max(size - 1, 0))
        if node.op == "GatherBlockQuantized" and position == 1:
            return Role(0, shape[node.attributes.get("gather_axis", 0)] - 1)
        if node.op in _RECURRENT and position == 4:
            return Role(1, shape[node.attributes.get("layout", 0)])
        if node.op == "Slice" and position == 1:
            return Role(0, max(shape) // 2)
        if node.op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss") and position == 1:
            return Role(0, shape[1] - 1)
        return None

    def _shape(self, name: str) -> tuple[int, ...] | None:
        while name not in self._shapes and name in self._producers:
            if self._producers[name].op not in ("Cast", "DequantizeLinear", "Identity"):
                return None
            name = self._producers[name].inputs[0]
        return self._shapes.get(name)

    def _is_inverted(self, node: Node, position: int) -> bool:
        """Whether the use is `1 - x` or a logical one, as exporters treat masks."""
        if node.op == "Sub":
            return position == 1 and self._scalar(node.inputs[0]) == 1
        return node.op in ("And", "Not") or (node.op == "Where" and position == 0)

    def _scalar(self, name: str) -> float | None:
        tensor = self._stored.get(name)
        if tensor is None or math.prod(tensor.shape) != 1 or not tensor.nbytes:
            return None
        return float(read_array(tensor, self._folder).item())
