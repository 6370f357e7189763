"""Models that are large enough to reach a GPU's pipelined kernels."""

import re

import numpy as np

from tests.kernels.graphs import Graph
from tests.kernels.quantized_graphs import QuantizedGraph
from tests.onnx_models import floats, model


def large_floats():
    """Ragged tiles of each form: split sums, two teams, folded pictures, and operands that are read in place."""
    graph = Graph(0)

    def weight(*shape, terms):
        graph.weights[name := graph.weight(*shape)] *= 2 / np.sqrt(terms)
        return name

    def conv(x, depth, channels, size, **placement):
        return graph.node(
            "Conv", x, weight(channels, depth, size, size, terms=depth * size**2), graph.weight(channels), **placement
        )

    for rows, depth, channels in [(70, 8200, 72), (197, 200, 1000), (9001, 136, 520), (3000, 1032, 168), (2000, 8, 8)]:
        product = graph.node("MatMul", graph.input(rows, depth), weight(depth, channels, terms=depth))
        graph.last_steps(graph.node("Add", product, graph.input(rows, channels)), channels, [])
    stem = graph.node("Relu", conv(graph.input(2, 3, 131, 150), 3, 48, 7, strides=[2, 2], pads=[3, 2, 3, 1]))
    first, second = (
        graph.node("Slice", stem, *(graph.node("Constant", value_ints=[n]) for n in (at, at + 24, 1))) for at in (0, 24)
    )
    inner = graph.node("Add", conv(second, 24, 24, 3, pads=[2] * 4, dilations=[2, 2]), second)
    joined = graph.node("Relu", graph.node("Concat", first, inner, stem, axis=1))
    gate = graph.node("Sigmoid", conv(graph.node("GlobalAveragePool", joined), 96, 96, 1))
    small = conv(graph.node("Mul", joined, gate), 96, 40, 3, strides=[2, 2], pads=[1] * 4)
    scales = graph.node("Constant", value_floats=[1.0, 1.0, 2.0, 2.0])
    graph.outputs += [graph.node("Resize", small, '""', scales, mode=mode) for mode in ("nearest", "linear")]
    graph.outputs.append(graph.node("Conv", small, weight(40, 1, 7, 7, terms=49), group=40, pads=[3] * 4))
    graph.outputs.append(conv(graph.input(1, 3, 160, 176), 3, 64, 16, strides=[16, 16]))
    graph.attention(900, 2, 40)
    return graph


def large_integers():
    graph = QuantizedGraph(0)
    for form, dtype, depth, channels, size in [
        ("QDQ", "uint8", 3, 32, 7), ("QDQ", "int8", 24, 40, 3), ("QDQ", "uint8", 144, 72, 1),
        ("QLinearConv", "uint8", 64, 200, 3), ("ConvInteger", "uint8", 320, 16, 3),
    ]:  # fmt: skip
        x = graph.steps(dtype, 2, depth, 67, 70)
        w = graph.weights_of(
            "uint8" if form == "ConvInteger" else "int8", (channels, depth, size, size), channels, form != "ConvInteger"
        )
        placement = {"pads": [size // 2] * 4, "strides": [1 + size // 7] * 2}
        if form == "ConvInteger":
            graph.outputs.append(graph.node(form, x[0], w[0], x[2], w[2], **placement))
        elif form == "QLinearConv":
            graph.outputs.append(graph.node(form, *x, *w, *graph.encoding(0.02, dtype), **placement))
        else:
            reals = graph.node("DequantizeLinear", *x), graph.node("DequantizeLinear", *w, axis=0)
            graph.requantized(graph.node("Conv", *reals, **placement), 0.02, dtype)
    for form, sizes in [
        ("MatMulInteger", (70, 12304, 72)),
        ("QGemm", (5000, 48, 520)),
        ("DynamicQuantizeMatMul", (600, 264, 264)),
    ]:
        graph.product(form, *sizes)
    # From 0 to 255 less a zero point of 0, the weights are the sum of three int8 ones.
    x = graph.steps("uint8", 5000, 32)
    graph.outputs.append(graph.node("MatMulInteger", x[0], graph.integers("uint8", 32, 64), x[2]))
    return graph


def quantized_block(dtype):
    """A convolution, a SiLU, a depthwise one and a residual sum, with a quantizer after each node."""
    graph = QuantizedGraph(0)

    def rounded(real):
        encoding = graph.encoding(0.03, dtype)
        return graph.node("DequantizeLinear", graph.node("QuantizeLinear", real, *encoding), *encoding)

    def conv(x, channels, depth, size, **placement):
        w = graph.node(
            "DequantizeLinear", *graph.weights_of("int8", (channels, depth, size, size), channels, True), axis=0
        )
        return rounded(graph.node("Conv", x, w, pads=[size // 2] * 4, **placement))

    x = conv(rounded(graph.input(2, 16, 50, 51)), 32, 16, 3)
    wide = conv(x, 96, 32, 1)
    wide = conv(rounded(graph.node("Mul", wide, rounded(graph.node("Sigmoid", wide)))), 96, 1, 3, group=96)
    graph.outputs.append(rounded(graph.node("Add", x, conv(wide, 32, 96, 1))))
    return graph


def masked_attention(dtype):
    """Each form of mask that exporters write, in a graph that leaves some queries no key."""
    forms = {
        "padding": "t = Where(by_key, s, least) p = Softmax(t)",
        "causal": "t = Where(future, minus_infinity, s) p = Softmax(t)",
        "widened": f"""wide = Cast<to=1>(s) t = Add(wide, by_head) u = Softmax(t)
            p = Cast<to={10 if dtype == "float16" else 1}>(u)""",
        "guarded": """bias = Where(by_query, zero, minus_infinity) t = Add(s, bias) u = Softmax(t)
            is_nan = IsNaN(u) p = Where(is_nan, zero, u)""",
    }
    random = np.random.default_rng(0)
    shapes = {"q": (70, 24), "k": (24, 150), "v": (150, 24)}
    inputs = {name: floats(2, 3, *shape, seed=ord(name)) for name, shape in shapes.items()}
    inputs = {name: (array / 2).astype(dtype) for name, array in inputs.items()}
    inputs |= {"by_key": random.random((2, 1, 1, 150)) < 0.5, "by_query": random.random((2, 1, 70, 150)) < 0.5}
    inputs["by_query"][1, 0, ::9], inputs["by_head"] = False, floats(1, 3, 70, 1) * floats(150, seed=1)
    names = {"bool": "bool", "float32": "float", "float16": "float16"}
    ports = ", ".join(f"{names[array.dtype.name]}{list(array.shape)} {name}" for name, array in inputs.items())
    own = re.compile(r"\b(s|t|u|p|wide|bias|is_nan)\b")
    body = " ".join(
        own.sub(rf"\1_{form}", f"s = MatMul(q, k) {text} {form} = MatMul(p, v)") for form, text in forms.items()
    )
    numbers = {"zero": 0, "least": np.finfo(dtype).min, "minus_infinity": -np.inf}
    weights = {name: np.array(number, dtype) for name, number in numbers.items()}
    graph = f"({ports}) => ({', '.join(f'{names[dtype]}[] {form}' for form in forms)}) {{ {body} }}"
    return model(graph, future=~np.tri(70, 150, dtype=bool), **weights), inputs
