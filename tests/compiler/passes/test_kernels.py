"""The last passes, which pack weights, write kernels and make each change of layout explicit."""

import numpy as np
import pytest

from modelkiln.compiler.passes import order
from modelkiln.compiler.printer import Printer
from tests.compiler.passes.graphs import AVX512, CPU, GPU, graph_of, kinds, through
from tests.onnx_models import floats


@pytest.mark.parametrize(("machine", "shape"), [(CPU, (2, 5, 16)), (AVX512, (1, 5, 32)), (GPU, (20, 5))])
def test_weights_are_packed_for_the_machine_and_only_once(machine, shape):
    graph = graph_of("float[3,5] a, float[4,5] b", "y = MatMul(a, w)  z = MatMul(b, w)", "y z", w=(5, 20))
    first, second = (node.inputs[1] for node in through(order.pack_weights, graph, machine).nodes)
    assert first is second and first.shape == first.array.shape == shape
    matrix = first.array.T if machine is GPU else np.hstack(first.array)
    np.testing.assert_array_equal(matrix, np.pad(floats(5, 20), [(0, 0), (0, matrix.shape[1] - 20)]))


def test_an_operand_that_is_no_weight_is_packed_by_nodes():
    graph = through(order.pack_weights, graph_of("float[3,5] a, float[5,20] b", "y = MatMul(a, b)"))
    assert kinds(graph) == ["Pad", "Reshape", "Transpose", "matmul"]


def test_one_kernel_reads_anothers_output_with_no_copy_between():
    graph = graph_of("float[1,16,4,4] x", "c = Conv(x, w)  y = Conv(c, w)", w=(16, 16, 1, 1))
    before, first, second, after = through(order.build_kernels, graph).nodes
    assert (before.kind, after.kind) == ("Transpose", "Transpose") and second.inputs[0] is first.output
    assert first.kernel == second.kernel and (first.kernel.language, first.kernel.shape) == ("c", (1, 4, 4, 16))


@pytest.mark.parametrize(("outputs", "stores"), [("y z", 1), ("y", 0)])
def test_a_channels_last_value_with_two_readers_is_stored_in_that_layout(outputs, stores):
    body = "c = Conv(x, w)  shared = Cos(c)  y = Abs(shared)  z = Neg(shared)"
    graph = through(order.insert_stores, graph_of("float[1,16,4,5] x", body, outputs, w=(16, 16, 1, 1)))
    assert [node.output.shape for node in graph.nodes if node.kind == "Store"] == [(1, 4, 5, 16)] * stores


@pytest.mark.parametrize(("size", "machine", "is_ours"), [(64, CPU, True), (4, CPU, False), (64, GPU, False)])
def test_a_large_output_is_transposed_by_our_kernel(size, machine, is_ours):
    graph = graph_of(f"float[1,16,{size},{size}] x", "y = Conv(x, w)", w=(16, 16, 1, 1))
    last = [node.kernel.name for node in through(order.transpose_outputs, graph, machine).nodes if node.kernel][-1]
    assert last.startswith("transpose") == is_ours


def test_the_printer_shows_shapes_kernels_epilogues_and_reasons():
    body = "p = MatMul(x, w)  r = Relu(p)  y = Softmax<axis=0>(r)"
    assert Printer().text(through(order.fuse_epilogues, graph_of("float[2,4] x", body, w=(4, 16)))).splitlines() == [
        "input x: float32[2, 4]",
        "r: float32[2, 16] = MatMul(x, w: float32[4, 16], channels=16, packing=axes [0, 1] in panels of 16)"
        "  [kernel: matmul]  [epilogue: t0 = at_least(sum, 0)]  [from p, r]",
        "y: float32[2, 16] = Softmax(r, axis=0)  [no kernel: its axis is not the last one]",
        "output y = y",
    ]
