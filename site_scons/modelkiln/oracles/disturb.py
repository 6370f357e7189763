"""Edit a graph so that it makes random errors of the size of its arithmetic's rounding."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Model, Node, dtype_name
from modelkiln.onnx.operators import LAYERS
from modelkiln.oracles.flow import Flow, interpolates, is_quantizer
from modelkiln.oracles.probes import expose
from modelkiln.oracles.runtimes import Edit, OnnxRuntime, Runtime

# The largest relative error of one operation. That of float32 covers a long sum in another order.
_RELATIVE = {"float32": 4e-6, "float16": 1e-3, "bfloat16": 8e-3}
# Where a function is approximated or subtracts from one, its error near zero is absolute.
_ABSOLUTE = {"float32": 3e-7, "float16": 5e-4, "bfloat16": 4e-3}
_APPROXIMATED = {
    "Acos", "Asin", "Asinh", "Atanh", "BiasGelu", "Celu", "Cos", "Elu", "Erf", "FastGelu", "GRU", "Gelu", "HardSigmoid",
    "HardSwish", "If", "LSTM", "Log", "LogSoftmax", "Loop", "Mish", "QuickGelu", "RNN", "Scan", "Selu", "Sin", "Sinh",
    "Softplus", "Tanh",
}  # fmt: skip
# Of those, onnxruntime's keep their relative accuracy.
_ACCURATE_NEAR_ZERO = {"Asin", "Asinh", "Atanh", "Sinh"}
# No rounding takes these out of their range, which ends at 1.
_LEAST_VALUES = dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), 0.0) | dict.fromkeys(("Cos", "Sin", "Tanh"), -1.0)
# A float16 sigmoid ends at 1 / 65504, and any float16 at its smallest step.
_SIGMOID = {"float32": 2e-7, "float16": 1e-5, "bfloat16": 2e-7}
_SMALLEST = {"float32": 0.0, "float16": 6e-8, "bfloat16": 0.0}
# Enough to round about one value in a hundred the other way.
_BEFORE_A_QUANTIZER = 2e-4
_FLIPPED_STEPS = 0.02
_LARGEST_DISTURBED_WEIGHT = 1 << 23
_SUMS = LAYERS | {
    "AveragePool", "BatchNormalization", "CumSum", "DFT", "GlobalAveragePool", "GroupNormalization",
    "InstanceNormalization", "LayerNormalization", "MeanVarianceNormalization", "ReduceMean", "ReduceSum", "Resize",
    "STFT",
}  # fmt: skip
# onnxruntime adds the terms of these one after another in float32. Over millions, it drifts by this much for each.
_DRIFTING = {"GlobalAveragePool", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_DRIFT, _MOST_DRIFT = 2.0**-30, 0.01
# The error in any bin of onnxruntime's Fourier transform, as a share of the largest bin.
_FLOOR = 1e-4
_FLOATS = ("float16", "bfloat16", "float32", "float64")
# The edited graph's two further inputs. It repeats the table of random numbers, so the length is a prime.
_TABLE, _SIGN, _TABLE_LENGTH = "disturbance table", "disturbance sign", 65521


def errors_of(run: int, call: int = 0) -> dict[str, Array]:
    """The inputs that choose an edited graph's errors. Each odd run has those of the run before, turned round."""
    table = np.random.default_rng([run // 2, call]).random(_TABLE_LENGTH, np.float32) * 2 - 1
    return {_TABLE: table, _SIGN: np.array(-1 if run % 2 else 1, np.float32)}


def element_types(model: Model, load: Callable[[Edit], Runtime]) -> dict[str, str]:
    """The type of each value in the main graph, as the oracle has it."""
    import onnx

    types: dict[str, str] = {}

    def infer(proto: Any) -> None:
        graph = onnx.shape_inference.infer_shapes(proto).graph
        ports = (*graph.input, *graph.value_info, *graph.output)
        types.update({p.name: dtype_name(kind) for p in ports if (kind := p.type.tensor_type.elem_type)})
        types.update({tensor.name: dtype_name(tensor.data_type) for tensor in graph.initializer})
        expose([name for node in model.graph.nodes for name in node.outputs if name and name not in types], proto)

    runtime = load(infer)
    # onnx does not know onnxruntime's own operators.
    return (runtime.output_types() if isinstance(runtime, OnnxRuntime) else {}) | types


def disturb(
    model: Model,
    flow: Flow,
    types: Mapping[str, str],
    arithmetic: str,
    gain: float,
    held: Mapping[str, Array],
    proto: Any,
) -> None:
    """Add the errors that `errors_of` chooses, times `gain`.

    A decision `x` with "x held" in `held` is replaced by an input of that name.
    """
    from onnx import helper

    rounding, decisions = ({node.outputs: node for node in nodes} for nodes in (flow.rounding, flow.decisions))
    originals = [type(node).FromString(node.SerializeToString()) for node in proto.graph.node]
    editor = _Editor(types, gain, proto.graph, model.opsets.get("", 0))
    for entry in originals:
        outputs = tuple(entry.output)
        if held and (node := decisions.get(outputs)):
            given = f"{outputs[-1]} held"
            proto.graph.input.append(
                helper.make_tensor_value_info(given, ELEMENT_NUMBERS[held[given].dtype.name], None)
            )
            editor.nodes.append(helper.make_node("Identity", [given], outputs[-1:]))
            if node.op == "TopK":
                axis = node.attributes.get("axis", -1)
                editor.nodes.append(helper.make_node("GatherElements", [node.inputs[0], given], outputs[:1], axis=axis))
        elif (node := rounding.get(outputs)) and node.op == entry.op_type:  # `held.py` replaces some nodes
            _disturb_node(editor, entry, node, model, flow, arithmetic)
        else:
            editor.nodes.append(entry)
    del proto.graph.node[:]
    proto.graph.node.extend(editor.nodes)


def _disturb_node(editor: "_Editor", entry: Any, node: Node, model: Model, flow: Flow, arithmetic: str) -> None:
    relative = _RELATIVE[arithmetic]
    for position, name in enumerate(node.inputs):
        if editor.types.get(name) not in _FLOATS:
            continue
        weight = model.graph.weights.get(name)
        is_weight = arithmetic != "float32" and node.op in LAYERS and name not in flow.live
        if is_quantizer(node) and position == 0:
            entry.input[position] = editor.noisy(name, _BEFORE_A_QUANTIZER, 0)
        elif (node.op in _SUMS and name in flow.live and (position == 0 or node.op in LAYERS)) or (
            is_weight and (weight is None or math.prod(weight.shape) <= _LARGEST_DISTURBED_WEIGHT)
        ):
            entry.input[position] = editor.noisy(name, relative, 0)
    editor.nodes.append(entry)
    is_approximated = node.op in _APPROXIMATED and not (flow.is_strict and node.op in _ACCURATE_NEAR_ZERO)
    absolute = (_ABSOLUTE if is_approximated else _SIGMOID if node.op == "Sigmoid" else _SMALLEST)[arithmetic]
    if node.op in ("Add", "Sub"):
        absolute = 0  # A sum that should be zero is exactly zero, as in `1 - mask`.
    # A quantizer's other outputs are its scale and zero point.
    for position, name in enumerate(node.outputs[:1] if is_quantizer(node) else node.outputs):
        dtype, exact = editor.types.get(name), f"{name} exact"
        if dtype in _FLOATS:
            entry.output[position], editor.types[exact] = exact, dtype
            exact = editor.drifted(exact, node.inputs[0]) if node.op in _DRIFTING and dtype == "float32" else exact
            exact = editor.with_floor(exact, node) if node.op in ("DFT", "STFT") else exact
            editor.add("Identity", editor.noisy(exact, relative, absolute, _LEAST_VALUES.get(node.op)), output=name)
        elif dtype in ("int8", "uint8") and (interpolates(node) or node.op.startswith(("QLinear", "QGemm"))):
            entry.output[position] = exact
            editor.stepped(exact, dtype, 0.5 if interpolates(node) else _FLIPPED_STEPS, name)


class _Editor:
    def __init__(self, types: Mapping[str, str], gain: float, graph: Any, opset: int) -> None:
        from onnx import helper

        self.types, self.nodes, self._gain, self._graph = dict(types), list[Any](), gain, graph
        self._opset = opset
        self._slice = "Slice" if opset >= 10 else "DynamicSlice"
        self._number, self._integer = functools.cache(self._constant), functools.cache(self._stored)
        self._factors = functools.cache(self._factors_near_one)
        for name, shape in ((_TABLE, [_TABLE_LENGTH]), (_SIGN, [])):
            graph.input.append(helper.make_tensor_value_info(name, ELEMENT_NUMBERS["float32"], shape))

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        from onnx import helper

        output = output or f"disturbance {len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def noisy(self, name: str, relative: float, absolute: float, least: float | None = None) -> str:
        """`x * (1 + relative * u) + absolute * u`, with u uniform from -1 to 1. With `least`, it is at most 1."""
        is_single = self.types[name] == "float32"
        wide = name if is_single else self.add("Cast", name, to=ELEMENT_NUMBERS["float32"])
        factors = self._spread(self._factors(relative), wide)
        if absolute:  # Spreading takes one core, so both errors come from the same factors.
            shift = self._number(absolute / relative)
            result = self.add("Sub", self.add("Mul", self.add("Add", wide, shift), factors), shift)
        else:
            result = self.add("Mul", wide, factors)
        if least is not None:
            result = self.add("Min", self.add("Max", result, self._number(least)), self._number(1.0))
        return result if is_single else self.add("Cast", result, to=ELEMENT_NUMBERS[self.types[name]])

    def with_floor(self, spectrum: str, node: Node) -> str:
        """A transform's error follows its largest bin. So a part that should be zero may have either sign."""
        axes = [-2 if node.op == "STFT" else node.attributes.get("axis", 1 if self._opset < 20 else -2), -1]
        listed = [self.add("Concat", *map(self._integer, axes), axis=0)] if self._opset >= 18 else []
        settings: dict[str, Any] = {} if listed else {"axes": axes}
        peak = self.add("ReduceMax", self.add("Abs", spectrum), *listed, **settings)
        errors = self.add("Sub", self._spread(self._factors(_FLOOR), spectrum), self._number(1.0))
        floor = self.add("Mul", self.add("CastLike", errors, peak), peak)
        self.types[result := self.add("Add", spectrum, floor)] = self.types[spectrum]
        return result

    def drifted(self, total: str, terms: str) -> str:
        """A float32 sum, with a relative error that grows with its number of terms. The gain does not scale it."""
        size, count = (
            self.add("Cast", self.add("Size", name), to=ELEMENT_NUMBERS["float32"]) for name in (terms, total)
        )
        share = self.add(
            "Min", self.add("Mul", self.add("Div", size, count), self._number(_DRIFT)), self._number(_MOST_DRIFT)
        )
        result = self.add("Add", total, self.add("Mul", total, self.add("Mul", share, _SIGN)))
        self.types[result] = "float32"
        return result

    def stepped(self, name: str, dtype: str, share: float, output: str) -> None:
        """Move a share of an 8-bit tensor's elements by one."""
        wide, low = self.add("Cast", name, to=ELEMENT_NUMBERS["float32"]), -128.0 if dtype == "int8" else 0.0
        chosen = self.add("Floor", self.add("Add", self.add("Abs", _TABLE), self._number(share)))
        moved = self.add("Add", wide, self._spread(self.add("Mul", chosen, _SIGN), wide))
        clipped = self.add("Min", self.add("Max", moved, self._number(low)), self._number(low + 255))
        self.add("Cast", clipped, to=ELEMENT_NUMBERS[dtype], output=output)

    def _factors_near_one(self, relative: float) -> str:
        errors = self.add("Mul", _TABLE, self.add("Mul", _SIGN, self._number(relative * self._gain)))
        return self.add("Add", errors, self._number(1.0))

    def _spread(self, table: str, like: str) -> str:
        """A table repeated in a value's shape, from a starting place of its own.

        onnxruntime's own random numbers take longer than the model does, and their state would bar the cache.
        """
        start, length = self._integer(len(self.nodes) * 40503 % _TABLE_LENGTH), self._integer(_TABLE_LENGTH)
        end = self.add("Add", self.add("Size", like), start)
        repeated = self.add("Tile", table, self.add("Add", self.add("Div", end, length), self._integer(1)))
        return self.add("Reshape", self.add(self._slice, repeated, start, end), self.add("Shape", like))

    def _stored(self, value: int) -> str:
        """Before opset 9, a Constant holds only floats."""
        from onnx import helper

        self._graph.initializer.append(
            helper.make_tensor(f"disturbance of {value}", ELEMENT_NUMBERS["int64"], [1], [value])
        )
        return f"disturbance of {value}"

    def _constant(self, value: float) -> str:
        from onnx import helper

        return self.add("Constant", value=helper.make_tensor("", ELEMENT_NUMBERS["float32"], [], [value]))
