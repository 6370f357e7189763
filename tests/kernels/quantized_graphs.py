"""Seeded random quantized models. Each branch is one layer, so a value that rounds the other way goes no further."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

from modelkiln.oracles.unsigned import make_weights_unsigned
from tests.kernels.graphs import Graph
from tests.onnx_models import model, save

MICROSOFT = "com.microsoft."


class QuantizedGraph(Graph):
    def __init__(self, seed):
        super().__init__(seed)
        self.random = np.random.default_rng(seed)
        self.has_trained_weights = False

    def stored(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def integers(self, dtype, *shape):
        """They cover the type's whole range, at which a saturating instruction would show."""
        return self.stored(self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype))

    def scale(self, size, *shape):
        return self.stored(np.asarray(size * self.random.uniform(0.7, 1.4, shape), np.float32))

    def encoding(self, size, dtype):
        return self.scale(size), self.stored(np.asarray(np.iinfo(dtype).min + self.draw.randint(90, 160), dtype))

    def steps(self, dtype, *shape):
        """Quantized input: its bytes, scale and zero point."""
        encoding = self.encoding(0.02, dtype)
        return self.node("QuantizeLinear", self.input(*shape), *encoding), *encoding

    def requantized(self, real, size, dtype):
        self.outputs.append(self.node("QuantizeLinear", real, *(encoding := self.encoding(size, dtype))))
        return self.node("DequantizeLinear", self.outputs[-1], *encoding)

    def weights_of(self, dtype, shape, channels, is_by_channel):
        size, terms = (channels,) * is_by_channel, np.prod(shape) / channels
        zero = np.full(size, 128 * (dtype == "uint8") + self.draw.choice([0, 0, 9]), dtype)
        steps = self.integers(dtype, *shape)
        if self.has_trained_weights:  # most are small, and a few at the limits
            small = self.weights[steps] // 4 + 96 * (dtype == "uint8")
            self.weights[steps] = np.where(self.random.random(shape) < 0.008, self.weights[steps], small).astype(dtype)
        return steps, self.scale(0.01 / np.sqrt(terms), *size), self.stored(zero)

    def convolution(self, form, depth, channels, groups=1):
        pick, rank = self.draw.choice, self.draw.choice([1, 2, 2, 2])
        dtype = pick(["uint8", "int8"]) if form == "QDQ" else "uint8"
        x, shape = self.steps(dtype, pick([1, 2]), depth, *(pick([7, 12]) for _ in range(rank))), [pick([1, 3])] * rank
        w_type = "uint8" if form == "ConvInteger" else pick(["int8", dtype])
        w = self.weights_of(w_type, (channels, depth // groups, *shape), channels, form != "ConvInteger")
        placement = {name: [pick([1, 1, 2]) for _ in range(rank)] for name in ("strides", "dilations")}
        placement |= {"pads": [pick([0, 1, 2]) for _ in range(2 * rank)], "group": groups}
        bias = self.stored(self.random.integers(-3000, 3000, channels).astype(np.int32))
        if form == "ConvInteger":
            self.outputs.append(self.node(form, x[0], w[0], x[2], w[2], **placement))
        elif form == "QLinearConv":
            self.outputs.append(self.node(form, *x, *w, *self.encoding(0.02, dtype), bias, **placement))
        else:
            reals = self.node("DequantizeLinear", *x), self.node("DequantizeLinear", *w, axis=0)
            real = self.node("Conv", *reals, self.node("DequantizeLinear", bias, self.scale(1e-4)), **placement)
            self.requantized(pick([real, self.node("Relu", real)]), 0.02, pick(["uint8", "int8"]))

    def winograd_convolution(self):
        x, w = self.steps("uint8", 2, 48, 9, 11), self.weights_of("uint8", (48, 48, 3, 3), 48, False)
        self.outputs.append(self.node("ConvInteger", x[0], w[0], x[2], w[2], pads=[1, 0, 1, 2]))

    def product(self, form, rows, depth, channels):
        w = self.weights_of(self.draw.choice(["uint8", "int8"]), (depth, channels), channels, form != "MatMulInteger")
        if form == "DynamicQuantizeMatMul":
            self.outputs.append(self.node(MICROSOFT + form, self.input(2, rows, depth), *w, self.weight(channels)))
            return
        x = self.steps("uint8", rows, depth)
        if form == "MatMulInteger":
            self.outputs.append(self.node(form, x[0], w[0], x[2], w[2]))
        elif form == "QLinearMatMul":
            self.outputs.append(self.node(form, *x, *w, *self.encoding(0.02, "uint8")))
        elif form == "QGemm":
            bias = self.stored(self.random.integers(-3000, 3000, channels).astype(np.int32))
            self.outputs.append(self.node(MICROSOFT + form, *x, *w, bias, *self.encoding(0.02, "uint8")))
        else:
            reals = self.node("DequantizeLinear", *x), self.node("DequantizeLinear", *w, axis=1)
            self.outputs.append(self.node("Gemm", *reals, self.weight(channels), alpha=0.5, beta=2.0))

    def between_convolutions(self, dtype):
        """Pools, sums and joins of channels-last bytes. The convolution rounds nothing: it picks input channels."""
        x, picked = self.steps(dtype, 1, 8, 9, 10), np.eye(8, dtype=np.int8)[self.random.integers(0, 8, 24)]
        w = self.node("DequantizeLinear", self.stored(picked[..., None, None]), self.stored(np.float32(1)))
        steps = self.node("QuantizeLinear", self.node("Conv", self.node("DequantizeLinear", *x), w), *x[1:])
        real, pool = self.node("DequantizeLinear", steps, *x[1:]), {"kernel_shape": [3, 3], "pads": [1] * 4}
        other = self.node("DequantizeLinear", *self.steps(dtype, 1, 24, 9, 10))
        self.outputs.append(self.node("QuantizeLinear", self.node("MaxPool", real, **pool, strides=[2, 2]), *x[1:]))
        turned = self.node(
            "Transpose", self.node("DequantizeLinear", *self.steps(dtype, 1, 9, 10, 24)), perm=[0, 3, 1, 2]
        )
        for result in (
            self.node("AveragePool", real, **pool),
            self.node("GlobalAveragePool", real),
            self.node("Relu", self.node("Add", real, other)),
            self.node("Sub", real, turned),
            self.node("Mul", self.node("DequantizeLinear", *self.steps(dtype, 1, 24, 1, 1)), real),
            self.node("Concat", real, other, axis=1),
            self.node("Sigmoid", real),
        ):
            self.requantized(result, 0.02, dtype)
        wanted = self.encoding(0.03, dtype)
        self.outputs.append(self.node(MICROSOFT + "QLinearAdd", steps, *x[1:], steps, *x[1:], *wanted))

    def low_bit_product(self, rows, depth, channels, bits, length, level, has_zeros):
        blocks, sizes = -(-depth // length), {"K": depth, "N": channels, "bits": bits, "block_size": length}
        codes = self.integers("uint8", channels, blocks, length * bits // 8)
        zeros = [self.integers("uint8", channels * -(-blocks * bits // 8))] * has_zeros
        operands = self.input(rows, depth), codes, self.scale(0.2 / 2**bits, channels * blocks), *zeros
        self.outputs.append(
            self.node("Tanh", self.node(MICROSOFT + "MatMulNBits", *operands, **sizes, accuracy_level=level))
        )

    def weights_alone(self):
        """Float activations, and weights that are dequantized."""
        codes = self.stored(self.random.integers(-8, 8, (40, 9)).astype(ml_dtypes.int4))
        blocks = self.node("DequantizeLinear", codes, self.scale(0.1, 3, 9), axis=0, block_size=16)
        columns = self.node("DequantizeLinear", *self.weights_of("uint8", (70, 20), 20, True))
        filters = self.node("DequantizeLinear", *self.weights_of("int8", (4, 6, 2, 2), 6, True))
        self.outputs += [
            self.node("MatMul", self.input(2, 3, 40), blocks),
            self.node("MatMul", self.input(1, 70), columns),
            self.node("ConvTranspose", self.input(1, 4, 5, 5), filters, strides=[2, 2]),
        ]

    def lstm(self, hidden, direction):
        """Two steps, as each step's rounding reaches all later ones."""
        count, width = 1 + (direction == "bidirectional"), 4 * hidden
        w, r = (self.integers("int8", count, depth, width) for depth in (6, hidden))
        self.weights[r][0, 4:] //= 4  # so that the two directions get different kernels on AVX2
        parameters = [(self.scale(0.002, count, width), self.stored(np.zeros((count, width), np.int8))) for _ in "wr"]
        states = self.input(count, 2, hidden), self.input(count, 2, hidden)
        operands = self.input(2, 2, 6), w, r, self.weight(count, 2 * width), '""', *states, '""'
        settings = {"hidden_size": hidden, "direction": direction}
        name = self.node(MICROSOFT + "DynamicQuantizeLSTM", *operands, *parameters[0], *parameters[1], **settings)
        self.lines[-1] = self.lines[-1].replace(name, f"{name}, {name}h, {name}c", 1)
        self.outputs += [name, f"{name}h", f"{name}c"]

    def save(self, path):
        inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in self.inputs.items())
        proto = model(f"({inputs}) => () {{ {' '.join(self.lines)} }}", opset=21, **self.weights)
        for name in self.outputs:
            proto.graph.output.add(name=name)
        types = {port.name: port.type for port in _session(proto.SerializeToString()).get_outputs()}
        for port in proto.graph.output:
            port.type.tensor_type.elem_type = getattr(onnx.TensorProto, types[port.name][7:-1].upper())
        return save(path, proto)


def one_of_each_kind(seed=0):
    graph = QuantizedGraph(seed)
    for form, depth, channels, groups in (
        ("QDQ", 3, 24, 1), ("QDQ", 16, 16, 16), ("QLinearConv", 20, 40, 2), ("ConvInteger", 35, 5, 1),
    ):  # fmt: skip
        graph.convolution(form, depth, channels, groups)
    graph.product("MatMulInteger", 7, 301, 40)
    graph.product("DynamicQuantizeMatMul", 1, 32, 70)
    graph.winograd_convolution()
    graph.has_trained_weights = True
    graph.product("MatMulInteger", 7, 1000, 40)
    graph.low_bit_product(7, 70, 21, 4, 32, 4, True)
    graph.low_bit_product(1, 64, 40, 4, 16, 0, False)
    graph.lstm(21, "bidirectional")
    return graph


def _session(source):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # each of its threads would round its own rows of an LSTM
    # Otherwise its 4-bit products round the activations to 8 bits.
    options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(source, options)


def assert_right(actual, source, inputs):
    """Integer sums are equal, and at most two bytes or 1% of an output are one step off."""
    make_weights_unsigned((proto := onnx.load(source)).graph, {})  # with signed ones, onnxruntime saturates on AVX2
    session = _session(proto.SerializeToString())
    for port, expected in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        got = actual[port.name]
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype) and len(np.unique(expected)) > 3, port.name
        if expected.itemsize == 1:
            off = np.abs(got.astype(int) - expected)
            assert off.max() <= 1 and off.sum() <= max(2, off.size / 100), port.name
        else:
            np.testing.assert_allclose(got, expected, atol=3e-4 * (expected.dtype.kind == "f"), err_msg=port.name)
