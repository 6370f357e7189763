"""Our integer kernels against onnxruntime, over seeded random shapes."""

import platform
from collections import Counter

import numpy as np
import pytest

import modelkiln
from modelkiln.core.receipt import read_receipt
from tests.kernels.graphs import kind_of
from tests.kernels.quantized_graphs import QuantizedGraph, assert_right, one_of_each_kind

LEVELS = ["native", "x86-64-v2"] if platform.machine() == "x86_64" else ["native"]


def kinds_when_right(cli, tmp_path, graph, *options):
    cli("model", source := graph.save(tmp_path / "m.onnx"), "m.pkl", *options)
    assert_right(modelkiln.run("m.pkl", **graph.inputs), source, graph.inputs)
    details = read_receipt(tmp_path / "m.pkl").details
    assert details["declined"] == []
    return Counter(kind_of(kernel["name"]) for kernel in details["kernels"])


def test_every_kind_of_product(cli, tmp_path):
    kinds = kinds_when_right(cli, tmp_path, one_of_each_kind())
    assert {"int8_conv", "int8_matmul", "int4_blocks", "int8_recur", "depthwise", "extremes"} <= set(kinds)
    assert not {"r", "conv", "matmul"} & set(kinds)


def test_pools_sums_and_joins_read_and_write_bytes(cli, tmp_path):
    (graph := QuantizedGraph(0)).between_convolutions("uint8")
    kinds = kinds_when_right(cli, tmp_path, graph)
    assert {"max_pool", "average_pool", "mean", "concat"} <= set(kinds) and "r" not in kinds


def random_graph(seed):
    pick = (graph := QuantizedGraph(seed)).draw.choice
    for form in ("QDQ", "QDQ", "QLinearConv", "ConvInteger"):
        groups, graph.has_trained_weights = pick([1, 1, 3, 8]), pick([True, False])
        graph.convolution(form, groups * pick([1, 1, 3, 8, 20]), groups * pick([1, 2, 5, 16]), groups)
    for form in ("Gemm", "QGemm", "QLinearMatMul", "MatMulInteger"):
        graph.product(form, pick([1, 7, 13]), pick([9, 32, 1000]), pick([5, 16, 40, 130]))
    for bits in (2, 4, 8):
        sizes = pick([1, 2, 13]), pick([48, 100, 256]), pick([5, 64])
        graph.low_bit_product(*sizes, bits, pick([16, 32, 128]), pick([0, 4]), pick([True, False]))
    graph.weights_alone()
    graph.lstm(pick([8, 32]), pick(["forward", "reverse"]))
    return graph


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "level"), list(enumerate(LEVELS)))
def test_random_products(cli, tmp_path, seed, level):
    kinds_when_right(cli, tmp_path, random_graph(seed), "--cpu", level)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="some Arm CPUs multiply these as floats")
def test_rounded_blocks_keep_tiny_numbers_and_do_not_hide_an_infinity(cli, tmp_path):
    (graph := QuantizedGraph(0)).low_bit_product(3, 32, 8, 4, 32, 4, False)
    cli("model", graph.save(tmp_path / "m.onnx"), "m.pkl")
    x = graph.inputs["x0"][0] * np.float32([[1e-3], [1e-35], [1]])
    x[2, 0] = np.inf
    ordinary, tiny, infinite = next(iter(modelkiln.run("m.pkl", x0=x).values()))
    np.testing.assert_allclose(tiny * 1e32, ordinary, atol=1e-6)
    assert np.isnan(infinite).all()
