"""Our CUDA kernels against onnxruntime, over seeded random shapes."""

import shutil

import numpy as np
import pytest
from tinygrad import Tensor

import modelkiln
from modelkiln.backends.tinygrad.internals.buffers import allocate
from modelkiln.core.receipt import read_receipt
from tests.kernels import gpu_graphs, quantized_graphs
from tests.kernels.graphs import Graph, add_average_pools, add_transposed_convolutions, in_halves, kernel_kinds
from tests.onnx_models import assert_same, floats, oracle, save

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")


FORMS = {"fp16": 0.1, "a float16 file": 0.1, "tf32": 0.1, "fp32": 1e-3}


def built(cli, source, form):
    """The kinds of kernel of a verified artifact."""
    if form == "a float16 file":
        in_halves(source)
    cli("model", source, "m.pkl", "--target", "cuda", "--precision", "fp32" if " " in form else form)
    assert 0 < read_receipt(source.with_name("m.pkl")).checks[0].largest_error < FORMS[form]
    return kernel_kinds(cli, "m.pkl")


@pytest.mark.parametrize(("seed", "form"), list(enumerate([*FORMS, "fp32"])))
def test_random_convolutions_and_products(cli, tmp_path, seed, form):
    graph = Graph(seed)
    for _ in range(10):
        graph.convolution()
        graph.product()
    # One for each size of tile, none of them whole.
    for rows, depth, channels in [(2100, 40, 2100), (130, 1000, 700), (70, 72, 650), (70, 300, 170)]:
        graph.outputs.append(graph.node("MatMul", graph.input(rows, depth), graph.weight(depth, channels)))
    for group in (2, 6):
        x, weights = graph.input(2, 48, 9, 13), graph.weight(96, 48 // group, 3, 3)
        graph.outputs.append(graph.node("Conv", x, weights, group=group, pads=[1, 0, 1, 2]))
    add_transposed_convolutions(graph, x := graph.node("Conv", graph.input(2, 4, 7, 10), graph.weight(12, 4, 1, 1)))
    add_average_pools(graph, x)
    assert {"average_pool", "conv", "depthwise", "matmul"} <= set(built(cli, graph.save(tmp_path / "m.onnx"), form))


@pytest.mark.parametrize("form", ["fp16", "a float16 file", "fp32"])
def test_attention_is_one_kernel_after_one_product(cli, tmp_path, form):
    graph = Graph(0)
    graph.attention(24, 3, 16)
    graph.attention(197, 2, 12)
    for leading, queries, keys, depth, width in [((), 1, 5, 3, 1), ((3,), 33, 736, 40, 70), ((2, 1, 2), 16, 64, 64, 8)]:
        q, k, v = (graph.input(*leading, *shape) for shape in [(queries, depth), (depth, keys), (keys, width)])
        scores = graph.node("Div", graph.node("MatMul", q, k), graph.constant(depth))
        graph.outputs.append(graph.node("MatMul", graph.node("Softmax", scores), v))
    kinds = built(cli, graph.save(tmp_path / "m.onnx"), form)
    assert (kinds.count("attention"), kinds.count("matmul"), kinds.count("softmax")) == (5, 4, 0)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_masked_attention(cli, tmp_path, dtype):
    proto, inputs = gpu_graphs.masked_attention(dtype)
    cli("model", source := save(tmp_path / "m.onnx", proto), "m.pkl", "--target", "cuda")
    assert kernel_kinds(cli, "m.pkl").count("attention") == 4
    expected = oracle(source, inputs)
    assert not expected["guarded"][1, :, ::9].any()
    assert_same(modelkiln.run("m.pkl", **inputs), expected, 5e-3 if dtype == "float16" else 1e-4)


@pytest.mark.parametrize("form", ["fp16", "a float16 file"])
def test_pipelined_products_and_the_kernels_between_them(cli, tmp_path, form):
    kinds = built(cli, gpu_graphs.large_floats().save(tmp_path / "m.onnx"), form)
    assert {"attention", "concat", "conv", "depthwise", "matmul", "mean", "resample"} <= set(kinds)


def small_integers():
    graph = quantized_graphs.one_of_each_kind()
    for dtype in ("uint8", "int8"):
        graph.between_convolutions(dtype)
    for form, depth, channels, groups in [("QDQ", 24, 24, 3), ("QDQ", 12, 24, 12), ("ConvInteger", 8, 8, 8)]:
        graph.convolution(form, depth, channels, groups)
    return graph


@pytest.mark.parametrize("make", [small_integers, gpu_graphs.large_integers])
def test_integer_kernels(cli, tmp_path, make):
    cli("model", source := (graph := make()).save(tmp_path / "m.onnx"), "m.pkl", "--target", "cuda")
    quantized_graphs.assert_right(modelkiln.run("m.pkl", **graph.inputs), source, graph.inputs)
    assert {"int8_conv", "int8_matmul", "extremes"} <= set(kernel_kinds(cli, "m.pkl"))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_kernels_that_run_past_quantizers_are_checked_layer_by_layer(cli, tmp_path, dtype):
    cli("model", gpu_graphs.quantized_block(dtype).save(tmp_path / "m.onnx"), "m.pkl", "--target", "cuda")
    check = read_receipt(tmp_path / "m.pkl").checks[0]
    assert "(layer by layer)" in check.note and not check.weak
    assert kernel_kinds(cli, "m.pkl").count("elementwise") == 1


def test_float32_keeps_its_digits_and_its_infinities(cli, tmp_path):
    graph = Graph(0)
    graph.outputs.append(graph.node("MatMul", graph.input(4, 64), weight := graph.weight(64, 8)))
    graph.weights[weight][0] = 0.5
    assert "matmul" in built(cli, graph.save(tmp_path / "m.onnx"), "fp32")
    (x := graph.inputs["x0"])[:3, 0] = [np.inf, -np.inf, np.nan]
    (result,) = modelkiln.run("m.pkl", x0=x).values()
    np.testing.assert_allclose(result, x.astype(float) @ graph.weights[weight], rtol=0, atol=1e-5)


@pytest.mark.parametrize("flags", ["", "PORTABLE=1"], ids=["default", "portable"])
def test_a_slice_of_an_input_is_read_from_each_calls_tensor(cli, tmp_path, flags):
    graph = """(float[4,64] x) => (int64[2,1] best, float[2,64] y) {
        part = Slice(x, start, end) best = ArgMax<axis=1>(part) y = Softmax(part)
    }"""
    source = save(tmp_path / "m.onnx", graph, start=[1], end=[3])
    cli("model", source, "m.pkl", "--target=cuda", f"--flags={flags}", "--no-verify")
    artifact, inputs = modelkiln.load("m.pkl"), [floats(4, 64, seed=seed) for seed in range(4)]
    for x, tensor in [(x, Tensor(x, device="CUDA").realize()) for x in inputs]:
        outputs = {name: allocate(*spec) for name, spec in artifact["output_specs"].items()}
        artifact["run"](x=tensor, output_buffers=outputs)
        assert_same({name: each.numpy() for name, each in outputs.items()}, oracle(source, {"x": x}))
