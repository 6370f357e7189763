"""Forms of operators that exporters write and ONNX's conformance suite lacks, each against onnxruntime."""

import platform
import re

import numpy as np
import onnx
import onnxruntime
import pytest

import modelkiln
from modelkiln.compiler.interpreter import control, structure
from modelkiln.compiler.interpreter.dynamic_sizes.dispatch import RULES
from modelkiln.compiler.lowerings import LOWERINGS
from modelkiln.onnx import operators
from modelkiln.onnx.preflight import scan
from modelkiln.oracles.runtimes import OnnxRuntime
from tests.onnx_models import assert_same, floats, model, oracle, save
from tests.support import need

EDGES = np.float32([0, -0.0, 0.49999997, 0.5, 1.5, 2.5, -2.5, 1e-6, -20, 100, -100, 8388609, 1e30, -1e30])
LENGTHS = np.int32([4, 2])


def case(body, opset=17, tolerance=1e-4, weights=None, **inputs):
    """The outputs are the names that start with y."""
    return body.replace("ms.", "com.microsoft.").replace("ml.", "ai.onnx.ml."), opset, tolerance, weights or {}, inputs


def recurrent(gates, directions=2):
    width = gates * 3
    return {"w": floats(directions, width, 5), "r": floats(directions, width, 3), "b": floats(directions, 2 * width)}


def steps(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(-128, 128, shape).astype(dtype)


QUANTIZED = {"s": np.float32(0.031), "t": np.float32(0.047), "u": np.float32(1 / 256), "z": np.uint8(120)}
TOKENS = {"x": floats(2, 4, 8), "mask": np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])}

CASES = {
    "LSTM with lengths, both ways": case(
        'y, y1, y2 = LSTM<hidden_size=3, direction="bidirectional", clip=2.0>(x, w, r, b, n, h, h)',
        weights=recurrent(4), x=floats(4, 2, 5), n=LENGTHS, h=floats(2, 2, 3),
    ),
    "GRU as PyTorch writes it": case(
        'y, y1 = GRU<hidden_size=3, direction="bidirectional", linear_before_reset=1>(x, w, r, b, n)',
        weights=recurrent(3), x=floats(4, 2, 5), n=LENGTHS,
    ),
    "GRU as Keras writes it": case(
        'y, y1 = GRU<hidden_size=3, direction="reverse", activations=["HardSigmoid", "Tanh"]>(x, w, r, b)',
        weights=recurrent(3, 1), x=floats(40, 1, 5),
    ),
    "Loop with a scan output": case(
        """y, y1 = Loop(three, true, x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] o) {
            d = Identity(c) f = Cast<to=1>(i) t = Mul(s, x) o = Add(t, f) }>""",
        weights={"three": 3, "true": True}, x=floats(2),
    ),
    "activations far from zero": case(
        "y = Softplus(x) y1 = Round(x) y2 = Tanh(x) y3 = Sigmoid(x) y4 = Erf(x) y5 = Elu(x) y6 = Atan(x) y7 = Selu(x)",
        x=EDGES,
    ),
    "integer division and remainders": case(
        "y = Div(a, b) y1 = Mod(a, b) y2 = Mod<fmod=1>(a, b)",
        a=np.array([7, -7, 7, -7, 2**40]), b=np.array([2, 2, -2, -2, 3]),
    ),
    "Softmax before opset 13": case("y = Softmax<axis=1>(x) y1 = LogSoftmax(x)", 11, x=floats(2, 3, 4)),
    "attributes of opset 9": case(
        """a = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x) b = Slice<starts=[1], ends=[99], axes=[2]>(a)
        c = Clip<min=-1.0, max=2.0>(b) d = Upsample(c, s) e = Unsqueeze<axes=[0]>(d) y = Squeeze<axes=[0]>(e)
        y1, y2 = TopK<k=2>(x) y3, y4 = Split<axis=3, split=[1,2]>(x)""",
        9, weights={"s": np.float32([1, 1, 2, 2])}, x=floats(1, 2, 3, 3),
    ),
    "TensorFlow's padding": case(
        """c = Conv<auto_pad="SAME_UPPER", strides=[2,2], group=2>(x, w)
        y = AveragePool<auto_pad="SAME_UPPER", kernel_shape=[2,2]>(c)
        y1 = MaxPool<auto_pad="SAME_LOWER", kernel_shape=[2,2]>(c)""",
        weights={"w": floats(4, 1, 3, 3)}, x=floats(1, 2, 8, 7),
    ),
    "a vocoder's upsampling": case(
        "y = ConvTranspose<strides=[4], pads=[2,2], group=2, output_padding=[1]>(x, w, b)",
        weights={"w": floats(4, 3, 8), "b": floats(6)}, x=floats(1, 4, 5),
    ),
    "PyTorch's interpolation": case(
        """y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, "", "", n)
        y1 = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", "", n)""",
        weights={"n": [1, 2, 7, 3]}, x=floats(1, 2, 3, 5),
    ),
    "an embedding with a long table": case(
        "y = Gather(w, ids)", weights={"w": floats(65536, 2)}, ids=np.array([[0, 65535, -1, 40000]])
    ),
    "a detector's best boxes": case(
        "y, y1 = TopK(x, k) y2, y3 = TopK<largest=0>(x, k)",
        weights={"k": [20]}, x=np.append(floats(2, 3000).round(1), np.float32([[np.inf], [-np.inf]]), 1),
    ),
    "an empty cache": case("y = Concat<axis=1>(past, x)", past=floats(1, 0, 2), x=floats(1, 3, 2)),
    "RoiAlign": case(
        """y = RoiAlign<output_height=2, output_width=3, sampling_ratio=2, spatial_scale=0.5>(x, boxes, n)
        y1 = RoiAlign<sampling_ratio=3, coordinate_transformation_mode="output_half_pixel">(x, boxes, n)""",
        x=floats(2, 3, 6, 7), boxes=np.float32([[1, 2, 9, 7], [-6, -1, 20, 5], [3, 3, 3.2, 3.4]]),
        n=np.array([1, 0, 1]),
    ),
    "RoiAlign with a sample for each pixel": case(
        """y = RoiAlign<output_height=2, output_width=3>(x, boxes, n)
        y1 = RoiAlign<output_height=5, coordinate_transformation_mode="output_half_pixel">(x, boxes, n)""",
        x=floats(2, 3, 6, 7), boxes=np.float32([[1, 2, 5, 5], [-30, -1.2, 41, 5], [3, 3, 3.2, 3.4], [2, 2, 2, 2]]),
        n=np.array([1, 0, 1, 0]),
    ),
    "a round trip through float16": case(
        "h = Cast<to=10>(x) f = Cast<to=1>(h) lost = Sub(x, f) y = Mul(lost, k)",
        weights={"k": np.float32(4096)}, x=floats(8),
    ),
    "a large filled weight": case(
        "w = ConstantOfShape<value=float[1] {0.02}>(s) y = MatMul(x, w)", weights={"s": [96, 48]}, x=floats(2, 96)
    ),
    "a long transform": case("y = DFT<axis=1>(x)", tolerance=1e-3, x=floats(1, 2048, 2) / 8),
    "scikit-learn's linear models": case(
        """s = ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 3.0]>(x)
        y = ml.LinearRegressor<coefficients=[1.0, 2.0, 3.0, 4.0], intercepts=[0.5, 1.0], targets=2>(s)
        y1, p = ml.LinearClassifier<coefficients=[-1.0, 0.1, 1.0, -0.1], intercepts=[0.1, -0.1],
            classlabels_ints=[3, 7], post_transform="LOGISTIC">(s)
        y2 = ml.Normalizer<norm="L1">(p)""",
        x=floats(5, 2),
    ),
    "GroupQueryAttention": case(
        """y, y1, y2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size=3>(
            q, k, v, past, past, last, total, c, s)
        y3, a, b = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1, softcap=2.0>(
            prompt, "", "", "", "", end, four)""",
        weights={"c": floats(9, 8), "s": floats(9, 8, seed=1), "total": np.int32(5), "four": np.int32(4)},
        q=floats(2, 1, 64), k=floats(2, 1, 32), v=floats(2, 1, 32, seed=1), past=floats(2, 2, 4, 16),
        last=np.int32([4, 1]), prompt=floats(1, 4, 32), end=np.int32([3]),
    ),
    "DynamicQuantizeLinear of zeros": case("y, y1, y2 = DynamicQuantizeLinear(x)", x=np.zeros(4, np.float32)),
    "fused activations": case(
        """c = ms.FusedConv<activation="Clip", activation_params=[0.0, 1.5]>(x, w) f = Flatten(c)
        g = ms.FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1>(f, v, b)
        y = ms.BiasGelu(g, b) y1 = ms.FastGelu(g, b) y2 = ms.QuickGelu(g)
        y3 = ms.FusedMatMul<transB=1, alpha=0.5>(f, v)""",
        weights={"w": floats(2, 2, 3, 3), "v": floats(3, 8), "b": floats(3)}, x=floats(1, 2, 4, 4),
    ),
    "a fused BERT": case(
        """e, n = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, g, b, mask)
        a = ms.Attention<num_heads=2>(e, w, bias, n) y = ms.SkipLayerNormalization(a, e, g, b)""",
        weights={
            "words": floats(9, 8), "places": floats(6, 8), "segments": floats(2, 8), "g": floats(8),
            "b": floats(8, seed=1), "w": floats(8, 24), "bias": floats(24),
        },
        ids=np.int32([[1, 8, 3, 0], [2, 2, 5, 7]]), kinds=np.int32([[0, 0, 1, 1]] * 2), mask=TOKENS["mask"],
    ),
    "a fused decoder": case(
        "y, y1 = ms.Attention<num_heads=2, unidirectional=1>(x, w, bias, mask, past)",
        weights={"w": floats(8, 24), "bias": floats(24)},
        x=TOKENS["x"], past=floats(2, 2, 2, 1, 4), mask=np.int32([[1] * 5, [1, 0, 1, 1, 1]]),
    ),
    "MultiHeadAttention": case(
        "y = ms.MultiHeadAttention<num_heads=2>(x, k, k, bias, mask, extra)",
        weights={"bias": floats(24)}, k=floats(2, 4, 8, seed=1), extra=floats(1, 2, 4, 4), **TOKENS,
    ),
    "RotaryEmbedding": case(
        """y = ms.RotaryEmbedding(x, at, c, s) y1 = ms.RotaryEmbedding<interleaved=1>(x, first, c, s)""",
        weights={"c": floats(9, 2), "s": floats(9, 2, seed=1)},
        x=TOKENS["x"], at=np.array([[0, 1, 2, 3], [8, 2, 4, 4]]), first=np.array([3]),
    ),
    "quantized operators": case(
        """y = ms.QLinearAdd(x, s, z, x, t, z, t, z) y1 = ms.QLinearLeakyRelu<alpha=0.1>(x, s, z, t, z)
        y2 = ms.QLinearConcat<axis=1>(t, z, x, s, z, x, t, z) y3 = ms.QLinearSigmoid(x, s, z, u, zero)
        y4 = ms.QLinearAveragePool<kernel_shape=[2,2]>(x, s, z, t, z) y5 = ms.QLinearGlobalAveragePool(x, s, z, t, z)
        y6 = ms.QLinearSoftmax<opset=13, axis=-1>(x, s, z, u, zero) y7 = ms.QLinearMul(x, s, z, x, s, z, t, z)""",
        tolerance=0, weights={**QUANTIZED, "zero": np.uint8(0)}, x=steps(1, 2, 4, 4),
    ),
    "4-bit weights": case(
        "y = ms.MatMulNBits<K=32, N=3, block_size=16, bits=4>(x, w, s)",
        weights={"w": steps(3, 2, 8), "s": floats(6)}, x=floats(2, 32),
    ),
    "a 4-bit embedding": case(
        "e = ms.GatherBlockQuantized<bits=4, block_size=16>(w, n, s, z) y = Add(e, x)",
        weights={"w": steps(7, 16), "s": floats(7, 2), "z": steps(7, 1)}, n=np.array([[6, 0, -1]]), x=floats(32),
    ),
    "skl2onnx's features": case(
        """y = ml.Imputer<imputed_value_floats=[1.0, 2.0], replaced_value_float=0.0>(x)
        h = ml.OneHotEncoder<cats_int64s=[1, 4, 7]>(n) y1 = MatMul(x, h)
        y2 = ml.FeatureVectorizer<inputdimensions=[2, 2]>(x, y)
        y3 = ml.SVMRegressor<kernel_type="RBF", kernel_params=[0.5, 0.0, 3.0], n_supports=2, rho=[0.1],
            support_vectors=[0.1, 0.2, -1.0, 0.4], coefficients=[1.0, -2.0]>(x)
        y4 = ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0, 0, 0, 0, 0], nodes_nodeids=[0, 1, 2, 3, 4],
            nodes_modes=["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF"], nodes_featureids=[0, 0, 1, 0, 0],
            nodes_values=[0.0, 0.0, 0.5, 0.0, 0.0], nodes_truenodeids=[1, 0, 3, 0, 0],
            nodes_falsenodeids=[2, 0, 4, 0, 0], target_treeids=[0, 0, 0], target_nodeids=[1, 3, 4],
            target_ids=[0, 0, 0], target_weights=[1.0, 2.0, 3.0]>(x)""",
        x=np.float32([[0, 1], [1, 0.5], [2, 3], [-1, 0]]), n=np.array([4, 2]),
    ),
    "counts of n-grams": case(
        """c = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=1, ngram_counts=[0,2],
            ngram_indexes=[3,0,1,2], pool_int64s=[-2,5, 5,-2, 1,1]>(n) y = Add(c, x)""",
        n=np.array([[5, 1, -2, 1, 1], [5, -2, 5, 9, -2]]), x=floats(4),
    ),
    "an embedding with long rows": case(
        "e = Gather(table, n) y = Add(e, x)",
        weights={"table": floats(9, 3, 401)}, n=np.array([[8, -9], [2, -1]]), x=floats(401),
    ),
    "large rows and planes, which have kernels of their own": case(
        """y = CumSum<reverse=1, exclusive=1>(x, two) y1 = LogSoftmax(x) y2 = ReduceMax<axes=[2,3]>(x)
        y3 = InstanceNormalization(x, s, s) y4 = Pad<mode="reflect">(x, pads) y5 = Resize(x, "", scales)
        y6, y7 = TopK(x, all) y9 = ArgMin<axis=-1>(x)
        y8 = MaxPool<kernel_shape=[3,4], strides=[2,3], pads=[1,2,0,1], dilations=[2,1], ceil_mode=1>(x)""",
        weights={"two": 2, "all": [40], "s": floats(4), "pads": [0, 0, 1, 2, 0, 0, 3, 0],
                 "scales": np.float32([1, 1, 2, 1.5])},
        x=floats(1, 4, 33, 40),
    ),
    "a large DeformConv, Col2Im and RoiAlign": case(
        """y = DeformConv<pads=[1,1,1,1]>(x, w, offsets) y1 = Col2Im<pads=[1,1,1,1]>(columns, size, block)
        y2 = RoiAlign<output_height=3, output_width=2, sampling_ratio=2>(x, boxes, images)""",
        opset=19, weights={"w": floats(5, 8, 3, 3), "size": [24, 23], "block": [3, 3], "images": [0, 0, 0]},
        boxes=np.float32([[1, 2, 9.5, 7], [-6, -3, 4, 5], [15, 17, 24.5, 30]]),
        x=floats(1, 8, 24, 23), offsets=floats(1, 18, 24, 23) * 3, columns=floats(1, 9, 24 * 23),
    ),
    "a quantized LSTM": case(
        'y = ms.DynamicQuantizeLSTM<hidden_size=3>(x, w, r, "", "", "", "", "", s, z, s, z)',
        tolerance=2e-2,
        weights={"w": steps(1, 5, 12), "r": steps(1, 3, 12), "s": np.float32([0.004]), "z": np.uint8([128])},
        x=floats(4, 1, 5),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnxruntime(name, cli, tmp_path):
    body, opset, tolerance, weights, inputs = CASES[name]
    made = model(f"() => () {{ {body} }}", opset, **weights)
    for port, array in inputs.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        made.graph.input.append(onnx.helper.make_tensor_value_info(port, element_type, array.shape))
    made.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, re.findall(r"\by\d?\b", body)))
    onnx.save(made, source := tmp_path / "m.onnx")
    np.savez(tmp_path / "sample.npz", **inputs)
    assert ", verified" in cli("model", source, "m.pkl", "--sample=sample.npz").out
    expected = OnnxRuntime(scan(source), source).run(inputs)
    assert_same(modelkiln.run(tmp_path / "m.pkl", **inputs), expected, tolerance)


def test_the_preflight_knows_every_operator_that_the_trace_does():
    padded = (kind for kind in RULES if operators.properties_of(kind).has_padded_output)
    have_code = {*LOWERINGS, *structure.HANDLERS, *control.HANDLERS, *padded, "CastLike"}
    listed = {kind for kind, operator in operators.OPERATORS.items() if operator.support == "lowered"}
    assert {kind for kind in have_code if not kind.startswith("modelkiln.")} == listed


def test_a_zip_map_becomes_its_tensor(cli):
    text = """(float[2,3] x) => (seq(map(int64, float)) y) {
        p = Softmax(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[5, 6, 7]>(p)
    }"""
    assert ", verified" in cli("model", save("m.onnx", text), "m.pkl").out
    rows = oracle("m.onnx", {"x": floats(2, 3)})["y"]
    assert_same(modelkiln.run("m.pkl", x=floats(2, 3)), {"y": np.float32([[*row.values()] for row in rows])})


def test_a_file_optimized_for_one_processor_is_refused_with_the_setting(cli):
    need(platform.machine() == "x86_64", "onnxruntime changes the layout only on x86")
    save("plain.onnx", "(float[1,16,8,8] x) => (float[1,16,6,6] y) { y = Conv(x, w) }", w=floats(16, 16, 3, 3))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "m.onnx", 3
    onnxruntime.InferenceSession("plain.onnx", options)
    assert "ORT_ENABLE_BASIC" in cli("model", "m.onnx", "m.pkl", fails=True).err
