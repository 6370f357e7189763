"""Models that are written straight as ONNX, with seeded random weights."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class _Graph:
    """A graph under construction, whose input is `x`."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, array: Any) -> str:
        self._weights.append(numpy_helper.from_array(array, f"weight_{len(self._weights)}"))
        return self._weights[-1].name

    def weight(self, *shape: int, deviation: float, mean: float = 0) -> str:
        return self.constant(mean + deviation * self._random.standard_normal(shape, np.float32))

    def model(self, output: str, shape: tuple[int, ...]) -> onnx.ModelProto:
        """The model, whose output has the shape of its input."""
        x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in ("x", output))
        graph = helper.make_graph(self._nodes, "main", [x], [y], self._weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def decoder(width: int = 1024, hidden: int = 2816, layers: int = 8) -> onnx.ModelProto:
    """One token through the products of a Llama with 103 million weights. A gate stands in for attention."""
    graph, x = _Graph(), "x"

    def linear(value: str, rows: int = width, columns: int = width) -> str:
        return graph.add("MatMul", value, graph.weight(rows, columns, deviation=rows**-0.5))

    def norm(value: str) -> str:
        mean = graph.add("ReduceMean", graph.add("Pow", value, graph.constant(np.array(2, "f4"))), axes=[-1])
        root = graph.add("Sqrt", graph.add("Add", mean, graph.constant(np.array(1e-5, "f4"))))
        return graph.add("Mul", graph.add("Div", value, root), graph.weight(width, deviation=0.05, mean=1))

    for _ in range(layers):
        query, key, value = map(linear, [norm(x)] * 3)
        x = graph.add("Add", x, linear(graph.add("Mul", graph.add("Sigmoid", graph.add("Mul", query, key)), value)))
        gate, up = (linear(each, width, hidden) for each in [norm(x)] * 2)
        gated = graph.add("Mul", graph.add("Mul", gate, graph.add("Sigmoid", gate)), up)
        x = graph.add("Add", x, linear(gated, hidden, width))
    return graph.model(norm(x), (1, 1, width))


def lstm(width: int = 256, steps: int = 64, layers: int = 2) -> onnx.ModelProto:
    graph, x = _Graph(), "x"
    for _ in range(layers):
        weights = [graph.weight(1, 4 * width, width, deviation=width**-0.5) for _ in range(2)]
        states = graph.add("LSTM", x, *weights, graph.weight(1, 8 * width, deviation=0.05), hidden_size=width)
        x = graph.add("Squeeze", states, graph.constant(np.array([1])))
    return graph.model(x, (steps, 1, width))


GRAPHS = {"decoder": decoder, "lstm": lstm}
