"""What a GPU's kernels make of quantized graphs."""

from dataclasses import replace

import numpy as np
import pytest

from modelkiln.backends.tinygrad.recipes.model import shares_its_kernels
from modelkiln.compiler.passes import order
from modelkiln.compiler.quantization import quantized_type
from modelkiln.kernels.epilogue import LOOKED_UP
from tests.compiler.passes.graphs import CPU, GPU, graph_of, kinds, through

ENCODING = {"s": np.float32(0.1), "z": np.uint8(100), "other": np.uint8(7)}


def rounded(name, result):
    return f"{name}_q = QuantizeLinear({name}, s, z) {result} = DequantizeLinear({name}_q, s, z)"


def silu(zero="z", **changes):
    body = f"""q = QuantizeLinear(x, s, z) real = DequantizeLinear(q, s, {zero}) filters = DequantizeLinear(w, s)
        c = Conv<pads=[1,1,1,1]>(real, filters) {rounded("c", "a")} gate = Sigmoid(a) {rounded("gate", "b")}
        product = Mul(a, b) {rounded("product", "y")}"""
    graph = graph_of("float[1,3,64,64] x", body, w=np.ones((32, 3, 3, 3), np.int8), **ENCODING)
    for node in graph.nodes:
        node.output.is_live = node.output.name != "filters"
    return replace(graph, **changes)


def test_one_kernel_runs_past_all_quantizers_and_looks_the_activation_up():
    table, product = through(order.tabulate_activations, silu(), GPU).nodes
    assert (product.implementation, product.output.name, table.output.shape) == ("pipelined_convolution", "y", (256,))
    assert product.epilogue.text == LOOKED_UP and not table.output.is_live
    assert [sum(map(bool, map(quantized_type, node.epilogue.parts))) for node in (product, table)] == [1, 2]


@pytest.mark.parametrize(("machine", "stores_all_bytes"), [(GPU, True), (CPU, False)])
def test_a_twin_and_a_cpu_store_each_quantizers_bytes(machine, stores_all_bytes):
    graph = through(order.tabulate_activations, silu(stores_all_bytes=stores_all_bytes), machine)
    assert [node.output.name for node in graph.nodes if node.implementation] == ["q", "c_q", "gate_q", "product_q", "y"]


def test_a_twin_still_settles_the_check_of_a_kernel_with_a_table():
    graphs = (through(order.build_kernels, silu(stores_all_bytes=each), GPU) for each in (False, True))
    artifact, twin = ([{"name": n.kernel.name, "launches": 1} for n in graph.nodes if n.kernel] for graph in graphs)
    assert any(each not in twin for each in artifact) and shares_its_kernels({"kernels": artifact}, {"kernels": twin})
    assert not shares_its_kernels({"kernels": artifact}, {"kernels": [k for k in twin if "conv" not in k["name"]]})


def test_a_picture_is_not_padded_with_another_zero_point():
    assert kinds(through(order.fuse_picture_quantizers, silu("other"), GPU)) == ["elementwise", "pipelined_convolution"]


@pytest.mark.parametrize(("zero", "repeats"), [(128, 1), (127, 2), (255, 2), (0, 3)])
def test_weights_less_their_zero_point_are_a_sum_of_signed_bytes(zero, repeats):
    weights = np.arange(256, dtype=np.uint8).reshape(32, 8)
    graph = graph_of("uint8[4,32] x", "y = MatMulInteger(x, w, z, zero)", w=weights, zero=np.uint8(zero), **ENCODING)
    (node,) = through(order.choose_integer_kernels, graph, GPU).nodes
    shares = node.inputs[1].array.reshape(8, repeats, 32)
    assert shares.dtype == np.int8 and node.attributes["repeats"] == repeats
    np.testing.assert_array_equal(shares.sum(1).T, weights.astype(int) - zero)
