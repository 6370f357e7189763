"""The kernels between convolutions, against onnxruntime."""

from collections import Counter

from tests.kernels.graphs import Graph, add_average_pools, add_transposed_convolutions, kernel_kinds
from tests.onnx_models import assert_right


def start(seed=0):
    """A graph, and a convolution's result in it, which lies channels-last."""
    graph = Graph(seed)
    return graph, graph.node("Conv", graph.input(2, 4, 7, 10), graph.weight(12, 4, 1, 1))


def kinds_when_right(cli, tmp_path, graph):
    cli("model", source := graph.save(tmp_path / "m.onnx"), "m.pkl")
    assert_right("m.pkl", source, graph.inputs)
    return Counter(kernel_kinds(cli, "m.pkl"))


def test_transposed_convolutions_and_average_pools(cli, tmp_path):
    graph, x = start()
    add_transposed_convolutions(graph, x)
    add_average_pools(graph, x)
    kinds = kinds_when_right(cli, tmp_path, graph)
    assert (kinds["conv"], kinds["average_pool"], kinds["r"]) == (10, 4, 0)


def test_3d_convolutions(cli, tmp_path):
    graph = Graph(0)
    x = graph.node(
        "Relu", graph.node("Conv", graph.input(2, 3, 6, 7, 8), graph.weight(16, 3, 3, 3, 2), graph.weight(16))
    )
    forms = [
        (1, (2, 1, 3), {"strides": [2, 1, 2], "pads": [1, 0, 2, 0, 1, 1]}),
        (2, (2, 3, 3), {"dilations": [2, 1, 1], "pads": [0, 1, 1, 2, 1, 0]}),
        (1, (3, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2, 2]}),
        (16, (1, 3, 3), {}),
    ]
    for group, kernel, placement in forms:
        graph.outputs.append(graph.node("Conv", x, graph.weight(16, 16 // group, *kernel), group=group, **placement))
    graph.outputs.append(graph.node("Add", graph.node("Conv", x, graph.weight(16, 16, 1, 1, 1)), x))
    kinds = kinds_when_right(cli, tmp_path, graph)
    assert (kinds["conv"], kinds["depthwise"], kinds["r"]) == (5, 1, 0)


def test_resizes_and_pads_that_repeat_the_picture(cli, tmp_path):
    graph, x = start()
    for mode, scales in (("nearest", [2.0, 0.5]), ("linear", [1.0, 1.7]), ("cubic", [1.5, 2.0])):
        factors = graph.node("Constant", value_floats=[1.0, 1.0, *scales])
        graph.outputs.append(graph.node("Sigmoid", graph.node("Resize", x, '""', factors, mode=mode)))
    empty, sizes = graph.weight(0), graph.node("Constant", value_ints=[2, 12, 9, 5])
    graph.outputs.append(graph.node("Resize", x, empty, empty, sizes, mode="linear"))
    for mode in ("reflect", "edge"):
        graph.outputs.append(
            graph.node("Pad", x, graph.node("Constant", value_ints=[0, 0, 1, 2, 0, 0, 3, 0]), mode=mode)
        )
    kinds = kinds_when_right(cli, tmp_path, graph)
    assert (kinds["resample"], kinds["r"]) == (6, 0)


def test_norms_and_concatenated_slices(cli, tmp_path):
    graph, x = start()
    graph.outputs.append(graph.node("Relu", graph.node("InstanceNormalization", x, graph.weight(12), graph.weight(12))))
    for back in ([2, 12, 7, 10], [2, 12, 10, 7]):  # the second is no group norm
        grouped = graph.node("Reshape", x, graph.node("Constant", value_ints=[0, 3, -1]))
        standard = graph.node("InstanceNormalization", grouped, graph.weight(3), graph.weight(3))
        whole = graph.node("Reshape", standard, graph.node("Constant", value_ints=back))
        graph.outputs.append(graph.node("Mul", whole, graph.weight(12, 1, 1)))
    odd = graph.node("Slice", x, *(graph.node("Constant", value_ints=[n]) for n in (3, 8, 1)))
    graph.outputs.append(graph.node("Concat", odd, graph.input(2, 3, 7, 10), x, x, axis=-3))
    kinds = kinds_when_right(cli, tmp_path, graph)
    assert (kinds["group_norm"], kinds["concat"]) == (2, 1)
