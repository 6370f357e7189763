"""The passes that choose kernels and layouts, and their reasons for declining."""

import numpy as np
import pytest

from modelkiln.compiler import report
from modelkiln.compiler.passes import order
from modelkiln.kernels.machine import Machine
from tests.compiler.passes.graphs import CPU, GPU, OTHER, graph_of, kinds, through

IMAGE = "float[1,64,28,28] x"


@pytest.mark.parametrize(
    ("attributes", "weights", "machine", "chosen"),
    [
        ("<pads=[1,1,1,1]>", (64, 64, 3, 3), CPU, "winograd"),
        ("<pads=[1,1,1,1]>", (64, 64, 3, 3), GPU, "convolution"),
        ("<strides=[2,2]>", (64, 64, 3, 3), CPU, "convolution"),
        ("<group=64>", (64, 1, 3, 3), CPU, "depthwise"),
        ("<group=2>", (8, 32, 1, 1), CPU, "convolution"),
    ],
)
def test_the_kernel_for_a_convolution(attributes, weights, machine, chosen):
    graph = graph_of(IMAGE, f"y = Conv{attributes}(x, w)", w=weights)
    assert kinds(order.choose_product_kernels(graph, machine)) == [chosen]


@pytest.mark.parametrize(
    ("inputs", "node", "weights", "machine", "reason"),
    [
        (IMAGE, "Conv<group=2>(x, w)", (6, 32, 1, 1), CPU, "each group's output channels are not a multiple of 4"),
        (IMAGE, "Conv<group=2>(x, w)", (8, 32, 1, 1), GPU, "each group's output channels are not a multiple of 8"),
        (IMAGE, "Conv(x, w)", (8, 64, 1, 1), OTHER, "it has none"),
        ("float[1,9000,2] x", "ConvTranspose(x, w)", (9000, 1, 1), CPU, "padding its output channels"),
        ("float[4] x", "MatMul(x, w)", (4, 4), CPU, "one of its operands is a vector"),
        ("float[2,4] x", "Gemm<alpha=2.0>(x, w)", (4, 4), CPU, "its alpha or beta is not 1"),
        ("double[2,4] x", "MatMul(x, w)", np.ones((4, 4)), CPU, "our kernels do not take float64"),
        ("float[2,9000] x", "MatMul(x, w)", (9000, 1), CPU, "padding its output channels"),
        ("float16[2,4] x", "MatMul(x, w)", np.ones((4, 4), "e"), Machine.cpu("x86-64-v2"), "this CPU level has no"),
        ("float[2,4] x", 'Einsum<equation="ij,jk->ik">(x, w)', (4, 4), CPU, "no pass chooses a kernel for Einsum"),
    ],
)
def test_a_heavy_node_with_no_kernel_has_a_reason(inputs, node, weights, machine, reason):
    declined = report.declined(order.run_passes(graph_of(inputs, f"y = {node}", w=weights), machine))
    ((given, (title,)),) = declined.items()
    assert given.startswith(reason) and node.startswith(title.partition("(")[2].rstrip(")"))


@pytest.mark.parametrize(
    ("node", "chosen", "reason"),
    [
        ("Softmax(x)", "softmax", ""),
        ("Softmax<axis=0>(x)", "Softmax", "its axis is not the last one"),
        ("LayerNormalization(x, w, w)", "layer_norm", ""),
        ("LayerNormalization(x, w)", "LayerNormalization", "it has no bias"),
    ],
)
def test_the_kernel_for_rows(node, chosen, reason):
    graph = order.choose_row_kernels(graph_of("float[4,8] x", f"y = {node}", w=(8,)), CPU)
    assert (kinds(graph), graph.nodes[0].why_no_kernel) == ([chosen], reason)


def test_channels_stay_last_from_a_convolution_until_the_shape_changes():
    body = "a = Neg(x)  b = Conv(a, w)  c = Abs(b)  d = Reshape(c, rows)  y = Flatten(d)"
    graph = through(order.assign_layouts, graph_of(IMAGE, body, w=(16, 64, 1, 1), rows=[1, 16, 784]))
    assert [node.output.name for node in graph.nodes if node.output.is_channels_last] == ["b", "c", "d"]


@pytest.mark.parametrize(
    ("node", "on_a_cpu", "on_a_gpu"),
    [
        ("MaxPool<kernel_shape=[2,2]>(@)", "max_pool", "max_pool"),
        ("AveragePool<kernel_shape=[2,2]>(@)", "average_pool", "average_pool"),
        ("GlobalAveragePool(@)", "mean", "mean"),
        ("InstanceNormalization(@, v, v)", "group_norm", "InstanceNormalization"),
        ('Resize(@, "", factors)', "resample", "resample"),
        ("Concat<axis=1>(@, @)", "concatenate", "concatenate"),
        ("Concat<axis=2>(@, @)", "Concat", "Concat"),
    ],
)
def test_image_kernels_are_chosen_only_after_a_convolution(node, on_a_cpu, on_a_gpu):
    def chosen(operand, machine):
        weights = {"w": (64, 64, 1, 1), "v": (64,), "factors": np.float32([1, 1, 2, 2])}
        graph = graph_of(IMAGE, f"c = Conv(x, w)  y = {node.replace('@', operand)}", **weights)
        return kinds(through(order.choose_image_kernels, graph, machine))[-1]

    assert (chosen("c", CPU), chosen("c", GPU)) == (on_a_cpu, on_a_gpu)
    assert node.startswith(chosen("x", CPU))
