"""Our own CPU kernels against onnxruntime, over seeded random shapes."""

import itertools
import math
import platform
import re
import subprocess

import numpy as np
import pytest

import modelkiln
from modelkiln.core.receipt import read_receipt
from tests.kernels.graphs import Graph, kernel_kinds
from tests.onnx_models import assert_right, floats, save

LEVELS = ["native", "x86-64-v2"] if platform.machine() == "x86_64" else ["native"]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "level"), list(enumerate(LEVELS)))
def test_random_convolutions_and_products(cli, tmp_path, seed, level):
    graph = Graph(seed)
    for _ in range(10):
        graph.convolution()
        graph.product()
    cli("model", source := graph.save(tmp_path / "m.onnx"), "m.pkl", "--cpu", level)
    assert_right("m.pkl", source, graph.inputs, tolerance=1e-3)
    assert {"conv", "depthwise", "matmul", "max_pool"} <= set(kernel_kinds(cli, "m.pkl"))


def test_winograd_groups_strips_and_attention(cli, tmp_path):
    graph = Graph(0)
    x = graph.input(2, 48, 9, 13)
    forms = [
        (1, 48, 3, 1, [1, 0, 1, 2]),
        (3, 24, 3, 2, [1, 1, 0, 0]),
        (48, 48, 5, 1, [2] * 4),
        (48, 48, 3, 2, [0, 0, 1, 2]),
        (48, 96, 7, 2, [3] * 4),
        (48, 192, 3, 1, [0, 2, 1, 0]),
    ]
    for group, channels, kernel, stride, pads in forms:
        weights = graph.weight(channels, 48 // group, kernel, kernel), graph.weight(channels)
        graph.outputs.append(graph.node("Conv", x, *weights, group=group, strides=[stride] * 2, pads=pads))
    dilated = {"group": 48, "dilations": [2, 3], "strides": [1, 2], "pads": [1, 4, 2, 3]}
    graph.outputs.append(graph.node("Conv", x, graph.weight(48, 1, 3, 5), **dilated))
    graph.attention(6, 2, 8)
    graph.outputs.append(graph.node("GlobalAveragePool", graph.outputs[0]))
    cli("model", source := graph.save(tmp_path / "m.onnx"), "m.pkl")
    assert_right("m.pkl", source, graph.inputs)
    assert {"winograd_in", "conv", "depthwise", "mean", "layer_norm"} <= set(
        kinds := kernel_kinds(cli, "m.pkl")
    ) and "r" not in kinds
    assert len(modelkiln.load("m.pkl")["run"].captured.linear.src) == 1


def test_activations_are_fused_and_hold_at_the_extremes(cli, tmp_path):
    graph = Graph(0)
    x, one = graph.input(12, 1), graph.weight(1, 1)
    graph.weights[one][:] = 1
    graph.outputs += [graph.node(name, graph.node("MatMul", x, one)) for name in ("Elu", "Erf", "Sigmoid", "Tanh")]
    cli("model", graph.save(tmp_path / "m.onnx"), "m.pkl")
    values = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 88.5, -87.5, 3, -0.3, 0.09, 1e-20, 0], "f4")[:, None]
    with np.errstate(over="ignore"):
        wide = values.astype(float)
        expected = [np.where(wide < 0, np.expm1(wide), wide), np.vectorize(math.erf)(wide), 1 / (1 + np.exp(-wide))]
    results = list(modelkiln.run("m.pkl", x0=values).values())
    np.testing.assert_allclose(results, [*expected, np.tanh(wide)], rtol=1e-6, atol=5e-7)
    assert read_receipt(tmp_path / "m.pkl").details["counts"]["kernels"] <= 8


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 instructions")
def test_a_long_epilogue_leaves_the_sums_in_registers_on_avx2(cli, tmp_path):
    graph = Graph(0)
    x = graph.node("MatMul", graph.input(48, 256), graph.weight(256, 64))
    erf = graph.node("Erf", graph.node("Div", x, graph.constant(2**0.5)))
    graph.outputs.append(graph.node("Mul", x, graph.node("Add", erf, graph.constant(1))))
    cli("model", graph.save(tmp_path / "m.onnx"), "m.pkl", "--cpu", "x86-64-v3")
    (tmp_path / "code").write_bytes(modelkiln.load("m.pkl")["run"].captured.linear.src[0].src[0].src[3].arg)
    listing = subprocess.check_output(["objdump", "-D", "-b", "binary", "-m", "i386:x86-64", "code"], text=True)
    inner_loop = listing[listing.index("prefetcht1") : listing.rindex("prefetcht1")]
    assert "vfmadd" in inner_loop and not re.search(r"vmov\w+ +%ymm\d+,\S*\(%r[sb]p\)", inner_loop)


@pytest.mark.parametrize("flags", ["NATIVE=1", "NATIVE=0"])
def test_a_position_embedding_is_computed_at_build_time(cli, tmp_path, flags):
    graph = Graph(0)
    angles = graph.node("Mul", graph.weight(1, 8, 1, 1), graph.weight(1, 1, 12, 12))
    waves = graph.node("Concat", graph.node("Sin", angles), graph.node("Cos", angles), axis=1)
    embedding = graph.node("Conv", waves, graph.weight(24, 16, 1, 1), graph.weight(24))
    graph.outputs.append(graph.node("Add", graph.input(1, 24, 12, 12), embedding))
    cli("model", source := graph.save(tmp_path / "m.onnx"), "m.pkl", "--flags", flags)
    assert_right("m.pkl", source, graph.inputs)
    assert kernel_kinds(cli, "m.pkl") == ["E"]


def test_odd_widths_use_our_kernels_while_their_padding_is_a_small_part_of_the_model(cli, tmp_path):
    graph = Graph(0)
    x = graph.input(4, 1024)
    graph.outputs += [graph.node("MatMul", x, graph.weight(1024, channels)) for channels in (256, 50, 49)]
    cli("model", source := graph.save(tmp_path / "m.onnx"), "m.pkl")
    assert_right("m.pkl", source, graph.inputs)
    assert kernel_kinds(cli, "m.pkl").count("matmul") == 2
    assert (tmp_path / "m.pkl").stat().st_size < 1.1 * source.stat().st_size


def test_large_images_change_layout_in_tiles(cli, tmp_path):
    graph = Graph(0)
    graph.outputs.append(graph.node("Conv", graph.input(2, 9, 45, 47), graph.weight(19, 9, 1, 1)))
    graph.outputs.append(graph.node("Conv", graph.input(1, 700, 7, 7), graph.weight(704, 700, 1, 1)))
    for order in itertools.permutations(range(4)):
        graph.outputs.append(graph.node("Transpose", graph.input(9, 10, 11, 34), perm=order))
    cli("model", source := graph.save(tmp_path / "m.onnx"), "m.pkl")
    assert_right("m.pkl", source, graph.inputs)
    # Of the 24 orders, six swap two runs of axes that end with the last one.
    assert kernel_kinds(cli, "m.pkl").count("transpose") == 4 + 6


def test_stored_constants_have_a_limit_in_all(cli, tmp_path):
    graph = Graph(0)
    value, weight = graph.input(512, 256), graph.weight(512, 256)
    for factor in range(2, 14):
        value = graph.node("Add", value, graph.node("Sin", graph.node("Mul", weight, graph.constant(factor))))
    graph.outputs.append(value)
    cli("model", source := graph.save(tmp_path / "m.onnx"), "m.pkl")
    assert_right("m.pkl", source, graph.inputs)
    assert (tmp_path / "m.pkl").stat().st_size < source.stat().st_size + 2.2e6


def residual_block(path):
    graph = Graph(0)
    value = start = graph.node("Conv", graph.input(1, 16, 8, 8), graph.weight(16, 16, 1, 1))
    for is_last in (False, True):
        value = graph.node("Conv", value, graph.weight(16, 16, 3, 3), pads=[1, 1, 1, 1])
        value = graph.node("BatchNormalization", value, *(graph.weight(16, positive=True) for _ in range(4)))
        value = graph.node("Relu", graph.node("Add", value, start) if is_last else value)
    graph.outputs.append(value)
    return graph.save(path), graph.inputs


def test_norms_sums_and_activations_cost_no_kernel_of_their_own(cli, tmp_path):
    cli("model", residual_block(tmp_path / "m.onnx")[0], "m.pkl")
    # One change of layout on the way in, and one on the way out.
    assert sorted(kernel_kinds(cli, "m.pkl")) == ["E", "E", "conv", "conv", "conv"]


@pytest.mark.parametrize("flags", ["NATIVE=1", "NATIVE=0"])
def test_fp16_halves_the_weights_and_is_recorded(cli, tmp_path, flags):
    source = save(
        tmp_path / "m.onnx", "(float[4,256] x) => (float[4,256] y) { y = MatMul(x, w) }", w=floats(256, 256) / 16
    )
    cli("model", source, "m.pkl", "--precision", "FP16", "--flags", flags)
    receipt = read_receipt(tmp_path / "m.pkl")
    assert receipt.details["precision"] == "fp16" and "float16" in receipt.checks[0].note
    assert 0 < receipt.checks[0].largest_error < 0.02
    assert (tmp_path / "m.pkl").stat().st_size < 0.6 * source.stat().st_size
    assert_right("m.pkl", source, {"x": floats(4, 256)}, tolerance=0.02)


def test_a_precision_that_loses_the_result_is_refused(cli, tmp_path):
    source = save(
        tmp_path / "m.onnx", "(float[1,16] x) => (float[1,16] y) { y = MatMul(x, w) }", w=floats(16, 16) * 1e6
    )
    assert "differs from" in cli("model", source, "m.pkl", "--precision", "fp16", fails=True).err
    assert "tensor cores" in cli("model", source, "m.pkl", "--precision", "tf32", fails=True).err
    assert not (tmp_path / "m.pkl").exists()
