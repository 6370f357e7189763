"""Graphs of the kind that comma ships, with random weights: uint8 frames in, float16 throughout, one sliced output."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.onnx_models import pickled_slices

HALF, FLOAT, BYTE = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.UINT8


class Graph:
    def __init__(self, seed=0):
        self.nodes, self.weights, self.inputs, self.outputs = [], [], [], []
        self._random = np.random.default_rng(seed)

    def input(self, name, dtype, *shape):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name, value, dtype, *shape):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, dtype, shape))

    def constant(self, value, dtype=np.float16):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape, scale=1.0, mean=0.0):
        return self.constant(self._random.standard_normal(shape) * scale + mean)

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(helper.make_node(kind, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def slice(self, x, start, end, axis):
        return self.op("Slice", x, *(self.constant([number], np.int64) for number in (start, end, axis)))

    def conv(self, x, before, after, kernel=1, stride=1, group=1):
        weight = self.weight(after, before // group, kernel, kernel, scale=(before // group * kernel**2) ** -0.5)
        placement = {"strides": [stride] * 2, "pads": [(kernel - 1) // 2] * 4, "group": group}
        return self.op("Conv", x, weight, self.weight(after, scale=0.1), **placement)

    def linear(self, x, before, after):
        product = self.op("MatMul", x, self.weight(before, after, scale=before**-0.5))
        return self.op("Add", product, self.weight(after, scale=0.1))

    def gemm(self, x, before, after):
        weight, bias = self.weight(after, before, scale=before**-0.5), self.weight(after, scale=0.1)
        return self.op("Gemm", x, weight, bias, transB=1)

    def gelu(self, x):
        return self.op("Gelu", x, approximate="tanh")

    def layer_norm(self, x, width):
        return self.op("LayerNormalization", x, self.weight(width, scale=0.1, mean=1), self.weight(width, scale=0.1))

    def pixels(self, frames):
        centred = self.op("Sub", self.op("Cast", frames, to=HALF), self.constant(127.5))
        return self.op("Div", centred, self.constant(63.75))

    def fastvit_block(self, x, width):
        x = self.conv(x, width, width, 3, group=width)
        y = self.conv(
            self.gelu(self.conv(self.conv(x, width, width, 7, group=width), width, 2 * width)), 2 * width, width
        )
        return self.op("Add", x, self.op("Mul", y, self.weight(width, 1, 1, scale=0.1, mean=0.5)))

    def convnext_block(self, x, width):
        y = self.layer_norm(self.op("Transpose", self.conv(x, width, width, 7, group=width), perm=[0, 2, 3, 1]), width)
        y = self.linear(self.gelu(self.linear(y, width, 2 * width)), 2 * width, width)
        scaled = self.op("Mul", y, self.weight(width, scale=0.1, mean=0.5))
        return self.op("Add", x, self.op("Transpose", scaled, perm=[0, 3, 1, 2]))

    def attention(self, x, length, width, heads=2):
        packed = self.linear(self.layer_norm(x, width), width, 3 * width)
        q, k, v = (
            self.op("Transpose", self.reshape(self.slice(packed, at, at + width, 2), 1, length, heads, -1), perm=order)
            for at, order in ((0, [0, 2, 1, 3]), (width, [0, 2, 3, 1]), (2 * width, [0, 2, 1, 3]))
        )
        scores = self.op("Softmax", self.op("Mul", self.op("MatMul", q, k), self.constant((width / heads) ** -0.5)))
        mixed = self.reshape(self.op("Transpose", self.op("MatMul", scores, v), perm=[0, 2, 1, 3]), 1, length, width)
        return self.op("Add", x, self.linear(mixed, width, width))

    def pooled(self, x):
        return self.op("Flatten", self.op("GlobalAveragePool", x))

    def save(self, path, slices):
        graph = helper.make_graph(self.nodes, "comma", self.inputs, self.outputs, self.weights)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("org.tinygrad", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        helper.set_model_props(model, pickled_slices(slices))
        onnx.save(model, path)
        return path


def driving(path, height=128, width=256, seed=0):
    """A FastViT trunk on two frames, then attention over a queue of past features. Both queues are state."""
    g = Graph(seed)
    image, previous = (g.input(name, BYTE, 1, 6, height, width) for name in ("img", "img_queue"))
    desire, past = g.input("desire", HALF, 1, 8), g.input("features", HALF, 1, 24, 32)
    x = g.gelu(g.conv(g.pixels(g.op("Concat", previous, image, axis=1)), 12, 16, 3, stride=4))
    x = g.gelu(g.conv(g.fastvit_block(x, 16), 16, 32, 3, stride=2))
    newest = g.op("Contiguous", g.gemm(g.pooled(x), 32, 32), domain="org.tinygrad")
    queue = g.op("Concat", g.slice(past, 1, 24, 1), g.reshape(newest, 1, 1, 32), axis=1)
    latest = g.reshape(g.slice(g.attention(queue, 24, 32), 23, 24, 1), 1, 32)
    plan = g.gemm(g.op("Relu", g.gemm(g.op("Concat", latest, desire, axis=1), 40, 64)), 64, 88)
    g.output("outputs", g.op("Cast", g.op("Concat", plan, newest, axis=1), to=FLOAT), FLOAT, 1, 120)
    g.output("next_img_queue", image, BYTE, 1, 6, height, width)
    g.output("next_features", queue, HALF, 1, 24, 32)
    return g.save(path, {"plan": slice(0, 88), "hidden_state": slice(-32, None)})


def monitoring(path, height=960, width=1440):
    """Driver monitoring's interface: one flat luma frame and a calibration, through a ConvNeXt trunk."""
    g = Graph()
    frame, calibration = g.input("input_img", BYTE, 1, height * width), g.input("calib", FLOAT, 1, 3)
    x = g.conv(g.conv(g.pixels(g.reshape(frame, 1, 1, height, width)), 1, 16, 4, stride=4), 16, 16, 4, stride=4)
    features = g.op("Concat", g.pooled(g.convnext_block(x, 16)), g.op("Cast", calibration, to=HALF), axis=1)
    g.output("outputs", g.op("Cast", g.gemm(features, 19, 553), to=FLOAT), FLOAT, 1, 553)
    return g.save(path, {"faces": slice(0, 41), "features": slice(41, None)})


def vision(path, height=128, width=256):
    """A FastViT trunk with squeeze-and-excitation and a residual head, and no state."""
    g = Graph()
    frames = [g.input(name, BYTE, 1, 12, height, width) for name in ("img", "big_img")]
    x = g.gelu(g.conv(g.pixels(g.op("Concat", *frames, axis=1)), 24, 32, 3, stride=2))
    x = g.fastvit_block(g.gelu(g.conv(x, 32, 32, 3, stride=2, group=32)), 32)
    gate = g.op("Sigmoid", g.conv(g.op("Relu", g.conv(g.op("GlobalAveragePool", x), 32, 8)), 8, 32))
    hidden = g.gemm(g.pooled(g.gelu(g.op("Mul", x, gate))), 32, 64)
    hidden = g.op("Relu", g.op("Add", hidden, g.gemm(g.op("Relu", g.gemm(hidden, 64, 128)), 128, 64)))
    g.output("outputs", g.op("Concat", g.gemm(hidden, 64, 55), g.gemm(hidden, 64, 12), axis=1), HALF, 1, 67)
    return g.save(path, {"meta": slice(0, 55), "pose": slice(55, None)})
