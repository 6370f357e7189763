"""The models that node.c links."""

import numpy as np
import onnx

from tests.onnx_models import floats, model, save

IMAGE = floats(1, 16, 64, 64)


def save_net(path):
    """It is heavy enough for threads, and has state, an index that may be refused, and a padded output."""
    text = """(float[1,16,64,64] image, float[8] h, int64[3] ids)
        => (float[1,64,64,64] features, float[8] next_h, float[3] picked, int64[1,N] positive) {
            features = Conv<pads=[1,1,1,1]>(image, w)
            next_h = Add(h, step)
            picked = Gather(next_h, ids)
            is_positive = Greater(picked, zero)
            positive = NonZero(is_positive)
        }"""
    return save(path, text, w=floats(64, 16, 3, 3) / 12, step=np.float32([1, -1, 2, 0, 0, 0, 0, 0]), zero=np.float32(0))


def save_other(path):
    """Its names are no C names. On the oldest x86-64, rounding down is a call to libm."""
    graph = model("(float[5] x) => (float[5] y, float[5] z) { y = Floor(x)  z = Identity(x) }")
    names = {"x": "class", "y": '*/ #error "??/', "z": "gr\u00f6\u00dfe\n"}
    for port in (*graph.graph.input, *graph.graph.output):
        port.name = names[port.name]
    for node in graph.graph.node:
        node.input[0], node.output[0] = names[node.input[0]], names[node.output[0]]
    onnx.save(graph, path)
    return path
