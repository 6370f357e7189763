"""Seeded random models that reach our kernels."""

import json
import random
import re

import numpy as np
import onnx
from onnx import numpy_helper

from tests.onnx_models import floats, model, save

ACTIVATIONS = ["Elu", "Erf", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"]
BINARY, SPELLED_OUT = ["Add", "Div", "Mul", "PRelu", "Sub"], ["Clip", "GELU", "SiLU", "twice"]


class Graph:
    """Many independent branches in one model, which costs less than a model each."""

    def __init__(self, seed):
        self.draw, self.lines, self.weights, self.inputs, self.outputs = random.Random(seed), [], {}, {}, []

    def input(self, *shape):
        self.inputs[name := f"x{len(self.inputs)}"] = floats(*shape, seed=len(self.inputs))
        return name

    def weight(self, *shape, positive=False):
        array = floats(*shape, seed=len(self.weights)) / 2
        self.weights[name := f"w{len(self.weights)}"] = np.abs(array) + 0.5 if positive else array
        return name

    def node(self, op, *inputs, **attributes):
        spelled = ", ".join(f"{key}={json.dumps(value)}" for key, value in attributes.items())
        self.lines.append(f"v{len(self.lines)} = {op}{f'<{spelled}>' if spelled else ''}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def constant(self, number):
        return self.node("Constant", value_float=float(number))

    def last_steps(self, value, channels, ones):
        """Some of the nodes that a kernel can absorb, in any order; sometimes a value on the way is kept too."""
        for step in self.draw.choices([*ACTIVATIONS, *BINARY, *SPELLED_OUT, "keep"], k=self.draw.randint(0, 4)):
            if step in BINARY:
                operands = [value, self.weight(*self.draw.choice([(channels, *ones), (1,)]), positive=step == "Div")]
                value = self.node(step, *(operands if step in ("Div", "PRelu") else self.draw.sample(operands, 2)))
            elif step == "Clip":
                value = self.node(step, value, self.draw.choice(['""', self.constant(-1)]), self.constant(2))
            elif step == "SiLU":
                value = self.node("Mul", value, self.node("Sigmoid", value))
            elif step == "GELU":
                erf = self.node("Erf", self.node("Div", value, self.constant(2**0.5)))
                value = self.node("Mul", value, self.node("Add", erf, self.constant(1)))
            elif step == "keep":
                self.outputs.append(self.node("Identity", value))
            else:
                value = self.node("Add", value, value) if step == "twice" else self.node(step, value)
        self.outputs.append(value)

    def convolution(self):
        pick, rank = self.draw.choice, self.draw.choice([1, 2, 2, 2])
        depth, is_depthwise = pick([1, 3, 8, 20]), pick([True, False, False])
        channels, kernel = (
            depth * pick([1, 1, 2, 3]) if is_depthwise else pick([5, 16, 40]),
            [pick([1, 2, 3]) for _ in range(rank)],
        )
        x = self.input(pick([1, 2]), depth, *(pick([5, 8, 11]) for _ in range(rank)))
        weights = [self.weight(channels, 1 if is_depthwise else depth, *kernel), self.weight(channels)][: pick([1, 2])]
        placement = {name: [pick([1, 1, 2]) for _ in range(rank)] for name in ("strides", "dilations")}
        placement |= {"pads": [pick([0, 1, 2]) for _ in range(2 * rank)], "group": depth if is_depthwise else 1}
        if pick([True, False]):
            widths = [width for _ in range(2) for width in (0, 0, *(pick([0, 1]) for _ in range(rank)))]
            x = self.node("Pad", x, self.node("Constant", value_ints=widths))
        value = self.node("Conv", x, *weights, **placement)
        if pick([True, False]):
            value = self.node("BatchNormalization", value, *(self.weight(channels, positive=True) for _ in range(4)))
        if pick([True, False]):
            value = self.node("Add", self.node("Conv", x, *weights, **placement), value)
        if pick([True, False]):
            pooling = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * 2 * rank}
            value = self.node("MaxPool", value, **pooling, ceil_mode=pick([0, 1]))
        self.last_steps(value, channels, [1] * rank)

    def product(self):
        pick = self.draw.choice
        rows, depth, channels = pick([1, 7, 13]), pick([1, 9, 32]), pick([5, 16, 40])
        if pick([True, False]):
            flips = {"transA": pick([0, 1]), "transB": pick([0, 1])}
            a = self.input(*(rows, depth)[:: 1 - 2 * flips["transA"]])
            b = self.weight(*(depth, channels)[:: 1 - 2 * flips["transB"]])
            value = self.node("Gemm", a, b, pick([self.weight(channels), self.input(rows, channels)]), **flips)
        else:
            batch = pick([(), (3,), (2, 2)])
            b = pick([self.weight, self.input])(*pick([(), batch]), depth, channels)
            value = self.node("MatMul", self.input(*batch, rows, depth), b)
        if (row := pick([None, None, "Softmax", "LayerNormalization"])) and depth > 1:
            value = self.node(row, value, *([] if row == "Softmax" else [self.weight(channels) for _ in range(2)]))
        self.last_steps(value, channels, [])

    def attention(self, tokens, heads, width):
        x, whole = self.input(2, tokens, 8), heads * width
        split, merged = (self.node("Constant", value_ints=[2, tokens, *tail]) for tail in ([heads, width], [whole]))
        q, k, v = (
            self.node(
                "Transpose", self.node("Reshape", self.node("MatMul", x, self.weight(8, whole)), split), perm=order
            )
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.node("MatMul", self.node("Mul", q, self.constant(0.25)), self.node("Div", k, self.constant(3)))
        shares = self.node("Softmax", self.node("Add", scores, self.input(tokens, tokens)))
        joined = self.node("Reshape", self.node("Transpose", self.node("MatMul", shares, v), perm=[0, 2, 1, 3]), merged)
        self.outputs.append(self.spelled_layer_norm(self.node("MatMul", joined, self.weight(whole, 8)), 8))

    def spelled_layer_norm(self, x, width):
        centred = self.node("Sub", x, self.node("ReduceMean", x, axes=[-1]))
        variance = self.node("ReduceMean", self.node("Pow", centred, self.constant(2)), axes=[-1])
        standard = self.node("Div", centred, self.node("Sqrt", self.node("Add", variance, self.constant(0.25))))
        return self.node("Add", self.node("Mul", standard, self.weight(width)), self.weight(width))

    def save(self, path):
        inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in self.inputs.items())
        outputs = ", ".join(f"float[] {name}" for name in self.outputs)
        body = "\n".join(self.lines)
        return save(path, model(f"({inputs}) => ({outputs}) {{ {body} }}", **self.weights))


def kind_of(name):
    """A kernel's name without its sizes."""
    return re.sub(r"_\d.*", "", name)


def kernel_kinds(cli, artifact):
    kernels = json.loads(cli("bench", artifact, "--seconds", 0, "--json").out)["captures"]["run"]["kernels"]
    return [kind_of(kernel["name"]) for kernel in kernels for _ in range(kernel["launches"])]


def add_transposed_convolutions(graph, x):
    forms = [
        ([2, 2], {"strides": [2, 2]}),
        ([4, 3], {"strides": [2, 2], "pads": [1, 0, 2, 1], "output_padding": [0, 1]}),
        ([2, 3], {"strides": [3, 1], "output_padding": [2, 0]}),
        ([3, 4], {"strides": [2, 1], "auto_pad": "SAME_UPPER"}),
        ([3, 4], {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
    ]
    for kernel, placement in forms:
        graph.outputs.append(graph.node("ConvTranspose", x, graph.weight(12, 5, *kernel), graph.weight(5), **placement))
    signal = graph.input(1, 3, 9)
    graph.outputs.append(graph.node("ConvTranspose", signal, graph.weight(3, 2, 8), strides=[4], pads=[2, 3]))


def add_average_pools(graph, x):
    for counts_pads, ceil_mode in ((0, 0), (1, 0), (0, 1), (1, 1)):
        placement = {"strides": [2, 2], "pads": [1, 0, 0, 1], "count_include_pad": counts_pads, "ceil_mode": ceil_mode}
        graph.outputs.append(graph.node("Relu", graph.node("AveragePool", x, kernel_shape=[3, 3], **placement)))


def one_of_each_kind():
    """A graph that reaches every kernel for networks, on a CPU or on a GPU."""
    graph = Graph(0)
    x = graph.node("Relu", graph.node("Conv", graph.input(1, 3, 18, 20), graph.weight(48, 3, 3, 3), graph.weight(48)))
    norm = graph.node("InstanceNormalization", x, graph.weight(48), graph.weight(48))
    graph.outputs += [
        graph.node("Conv", x, graph.weight(48, 48, 3, 3), pads=[1] * 4),
        graph.node("Tanh", graph.node("Conv", x, graph.weight(48, 1, 3, 3), group=48, strides=[2, 2])),
        graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2]),
        graph.node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]),
        graph.node("GlobalAveragePool", graph.node("Concat", x, norm, axis=1)),
        graph.node("Resize", x, '""', graph.node("Constant", value_floats=[1.0, 1.0, 2.0, 2.0]), mode="linear"),
        graph.node("Softmax", graph.input(3, 21)),
    ]
    graph.attention(6, 2, 8)
    return graph


def in_halves(path):
    proto = onnx.load(path)
    for weight in proto.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float16), weight.name))
    for port in (*proto.graph.input, *proto.graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for attribute in (each for node in proto.graph.node for each in node.attribute if each.name == "value_float"):
        attribute.CopyFrom(onnx.helper.make_attribute("value", numpy_helper.from_array(np.float16(attribute.f))))
    onnx.save(proto, path)
