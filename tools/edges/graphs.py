"""Random graphs on edge values.

A graph grows one node at a time, and onnxruntime runs each node as it is added. So shapes and types are known, and a
node whose result the standard leaves open on these values is never added. Every node but the last has one right
answer, so a graph's result can be held to the bit, or to the last node's own tolerance.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tools.edges.building import Arrays, model_of

SHAPE = (8, 16)
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
_TYPES = ("float32",) * 10 + ("float16",) * 3 + ("float64", "int32", "int64", "uint8", *_INTEGERS)
_FLOATS = (0, 1, 2, 3, 7, 41, 82, 255, 0.5, 1.5, 2.5, 0.1, 0.8, 1e-3, 2e-5, 1e-7, 1e-8, 1e-20, 20, 100, 6e4, 2**24, 3e9)
_EXTREME_FLOATS = (1e-40, 1e-38, 3e38, np.inf, np.nan)
_WHOLE = (0, 1, 2, 3, 5, 10, 48, 100, 105, 127, 128, 255, 256, 65535, 2**31 - 1, 2**31, 2**32, 2**53 + 1)

_ARITHMETIC = ("Add", "Add", "Sub", "Sub", "Mul", "Mul", "Div", "Div", "Mod", "Max", "Min")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ON_FLOATS = ("Abs", "Ceil", "Floor", "Neg", "Reciprocal", "Relu", "Round", "Sign", "Sqrt")
_ON_INTEGERS = ("Abs", "BitwiseNot", "Neg", "Sign")
_BITWISE = ("BitwiseAnd", "BitwiseOr", "BitwiseXor")
# With the absolute error that onnxruntime's own result has.
APPROXIMATED = {
    **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Exp", "Log"), 1e-37),
    **dict.fromkeys(("LeakyRelu", "Pow", "Sinh", "Softplus", "Softsign", "Tanh"), 1e-37),
    **dict.fromkeys(("Celu", "Cos", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Sigmoid", "Sin"), 1e-6),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare", "Softmax"), 1e-18),
}


def run_in_onnxruntime(model: onnx.ModelProto, inputs: Arrays) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([port.name for port in model.graph.output], session.run(None, inputs), strict=True))


@dataclass
class Graph:
    seed: int
    nodes: list[Any] = field(default_factory=list)
    inputs: Arrays = field(default_factory=dict)
    weights: Arrays = field(default_factory=dict)
    # Every value, with each node's result rounded to its type.
    values: Arrays = field(default_factory=dict)

    @property
    def has_halves(self) -> bool:
        return any(value.dtype == np.float16 for value in self.values.values())

    def unrounded(self) -> Any:
        """The result if every float16 is a float32."""
        values = {name: a.astype(np.float32) if a.dtype == np.float16 else a for name, a in self.values.items()}
        for node in (node for node in self.nodes if node.input):
            given = {name: values[name] for name in node.input}
            values |= run_in_onnxruntime(model_of([node], given, {node.output[0]: None}), given)
        return values[self.output]

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])


class _Grower:
    def __init__(self, seed: int, has_products: bool) -> None:
        self._has_products = has_products
        self.graph, self._random = Graph(seed), np.random.default_rng(seed)
        self._is_extreme = self._chance(0.4)
        self._live = [self._input(self._pick(_TYPES))]

    def grow(self) -> Graph:
        length = self._random.integers(2, 4 if self._value(self._live[0]).dtype == np.float16 else 8)
        while len(self._live) <= length:
            self._add(*self._exact_step(self._live[-1]))
        if self._value(last := self._live[-1]).dtype.kind == "f" and self._chance(0.4):
            op = self._pick(tuple(APPROXIMATED))
            self._add(op, [last, self._partner(last)] if op == "Pow" else [last], {})
        return self._pruned()

    def _exact_step(self, x: str) -> tuple[str, list[str], dict[str, Any]]:
        dtype, roll = self._value(x).dtype, self._random.random()
        if dtype.kind == "b":
            chosen = self._pick([name for name in self._live if self._value(name).dtype != bool])
            return ("Where", [x, chosen, self._partner(chosen)], {}) if roll < 0.7 else self._cast(x)
        if roll < 0.5:
            op = self._pick(_ARITHMETIC + _BITWISE * (dtype.kind != "f"))
            has_fmod = op == "Mod" and (dtype.kind == "f" or self._chance(0.5))
            return op, self._shuffled(x, self._partner(x)), {"fmod": 1} if has_fmod else {}
        if roll < 0.62:
            return self._pick(_COMPARISONS), self._shuffled(x, self._partner(x)), {}
        if roll < 0.78:
            return self._pick(_ON_FLOATS if dtype.kind == "f" else _ON_INTEGERS), [x], {}
        if roll < 0.86:
            return self._cast(x)
        if roll < 0.89:
            return "Clip", [x, *(self._constant(np.array(end)) for end in np.sort(self._numbers(dtype, (2,))))], {}
        if roll < 0.94 or not self._has_products:
            return self._pick(("ReduceMax", "ReduceMin")), [x, self._constant(np.array([-1]))], {}
        # A product that only reorders columns is exact, and what follows it is done in that kernel's epilogue.
        return "MatMul", [x, self._constant(self._random.permutation(np.eye(SHAPE[1], dtype=dtype)), True)], {}

    def _cast(self, x: str) -> tuple[str, list[str], dict[str, Any]]:
        # onnxruntime drops a float16 rounding between two float32 nodes.
        dtype = self._pick([name for name in _TYPES if name != "float16"])
        return "Cast", [x], {"to": onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}

    def _partner(self, x: str) -> str:
        """A second operand: a number in the code or in a weight, an earlier value, `x` itself or a new input."""
        dtype, roll = self._value(x).dtype, self._random.random()
        if roll < 0.55:
            return self._constant(self._numbers(dtype, () if roll < 0.45 else SHAPE[1:]), is_weight=roll > 0.38)
        alike = [name for name in self._live if self._value(name).dtype == dtype]
        return self._pick(alike) if roll < 0.85 else self._input(dtype)

    def _add(self, op: str, operands: list[str], attributes: dict[str, Any]) -> None:
        given, name = {operand: self._value(operand) for operand in operands}, self._fresh()
        if _is_left_open(op, [given[operand] for operand in operands], attributes):
            return
        node = onnx.helper.make_node(op, operands, [name], **attributes)
        try:
            self.graph.values |= run_in_onnxruntime(model_of([node], given, {name: None}), given)
        except Exception:  # It has no kernel for this type, or refuses the values.
            return
        self.graph.nodes.append(node)
        self._live.append(name)

    def _numbers(self, dtype: Any, shape: tuple[int, ...]) -> Any:
        if np.dtype(dtype).kind == "f":
            sizes = self._random.choice(_FLOATS + _EXTREME_FLOATS * self._is_extreme, shape)
            sizes = np.where(self._random.random(shape) < 0.15, self._random.random(shape), sizes)
            with np.errstate(over="ignore"):
                return np.asarray(np.where(self._random.random(shape) < 0.3, 0 - sizes, sizes), dtype)
        limits = np.iinfo(dtype)
        numbers = [end for size in _WHOLE for end in (size, -size, limits.max - size, limits.min + size)]
        return np.asarray(
            self._random.choice(np.array([n for n in numbers if limits.min <= n <= limits.max], dtype), shape)
        )

    def _input(self, dtype: Any) -> str:
        name, array = self._fresh(), self._numbers(dtype, SHAPE)
        array[0], array[1] = 0 if array.dtype.kind == "f" else 1, array[1, 0]
        self.graph.inputs[name] = self.graph.values[name] = array
        return name

    def _constant(self, array: Any, is_weight: bool = False) -> str:
        self.graph.values[name := self._fresh()] = array
        if is_weight:
            self.graph.weights[name] = array
        else:
            self.graph.nodes.append(
                onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))
            )
        return name

    def _pruned(self) -> Graph:
        graph, needed = self.graph, {self._live[-1]}
        for node in reversed(graph.nodes):
            needed.update(node.input if node.output[0] in needed else ())
        graph.nodes = [node for node in graph.nodes if node.output[0] in needed]
        graph.inputs, graph.weights = (
            {n: a for n, a in side.items() if n in needed} for side in (graph.inputs, graph.weights)
        )
        return graph

    def _value(self, name: str) -> Any:
        return self.graph.values[name]

    def _fresh(self) -> str:
        return f"g{self.graph.seed}_{len(self.graph.values)}"

    def _pick(self, choices: Any) -> Any:
        return choices[self._random.integers(len(choices))]

    def _chance(self, share: float) -> bool:
        return bool(self._random.random() < share)

    def _shuffled(self, a: str, b: str) -> list[str]:
        return [a, b] if self._chance(0.6) else [b, a]


def _is_left_open(op: str, operands: list[Any], attributes: dict[str, Any]) -> bool:
    """Whether the standard gives no one answer, or onnxruntime is known to stray from it."""
    x, is_float = operands[0], operands[0].dtype.kind == "f"
    if op in ("Div", "Mod") and not is_float:  # it crashes
        return x.dtype.kind == "i" and bool(((x == np.iinfo(x.dtype).min) & (operands[1] == -1)).any())
    if op == "Cast" and is_float and (target := onnx.helper.tensor_dtype_to_np_dtype(attributes["to"])).kind != "f":
        wide = x.astype(np.float64)
        return not ((wide > float(np.iinfo(target).min) - 1) & (wide < float(np.iinfo(target).max))).all()
    if op == "Sign" and x.dtype == np.float16:  # it gives 0 for NaN
        return bool(np.isnan(x).any())
    if op in ("Clip", "ReduceMax", "ReduceMin", "Softmax") and is_float:  # it drops NaN, and cuts infinities short
        return not all(np.isfinite(operand).all() for operand in operands)
    return False


def random_graph(seed: int, has_products: bool = True) -> Graph:
    return _Grower(seed, has_products).grow()
