"""The passes that put a graph into the forms that our kernels take."""

import subprocess
import sys

import numpy as np
import pytest

from modelkiln.compiler.passes import order
from tests.compiler.passes.graphs import CPU, GPU, OTHER, graph_of, kinds, sources
from tests.onnx_models import floats
from tests.support import ROOT

LAYER_NORM = """
    mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, power)
    variance = ReduceMean<axes=[-1]>(squares)  padded = Add(epsilon, variance)  deviation = Sqrt(padded)
    standard = Div(centred, deviation)  scaled = Mul(scale, standard)  y = Add(scaled, bias)
"""


def layer_norm(text=LAYER_NORM, power=2, outputs="y"):
    numbers = {"power": np.float32(power), "epsilon": np.float32(0.25)}
    return graph_of("float[8,8] x", text, outputs, scale=(8,), bias=(8,), **numbers)


def test_the_passes_import_no_tinygrad():
    code = "import sys; sys.modules['tinygrad'] = None; import tests.compiler.passes.graphs"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_nine_nodes_become_one_layer_norm():
    (node,) = order.recognize_layer_norms(layer_norm(), CPU).nodes
    assert (node.kind, node.attributes, len(node.sources)) == ("LayerNormalization", {"epsilon": 0.25}, 9)
    assert [value.name for value in node.inputs] == ["x", "scale", "bias"]


def test_a_step_of_a_layer_norm_that_is_also_an_output_is_kept():
    graph = order.recognize_layer_norms(layer_norm(outputs="y centred"), CPU)
    assert kinds(graph) == ["ReduceMean", "Sub", "LayerNormalization"]


@pytest.mark.parametrize(
    "change",
    [
        {"power": 4},
        {"text": LAYER_NORM.replace("[-1]>(x)", "[0]>(x)")},
        {"text": LAYER_NORM.replace("Sub(x, mean)", "Sub(mean, x)")},
        {"text": LAYER_NORM.replace("Pow(centred", "Pow(x")},
        {"text": LAYER_NORM.replace("[-1]>(squares)", "[0], keepdims=0>(squares)")},
    ],
)
def test_what_only_resembles_a_layer_norm_stays(change):
    assert len(order.recognize_layer_norms(layer_norm(**change), CPU).nodes) == 9


@pytest.mark.parametrize(
    ("back", "machine", "count"), [([1, 6, 4, 5], CPU, 1), ([1, 6, 5, 4], CPU, 3), ([1, 6, 4, 5], GPU, 3)]
)
def test_a_group_norm_is_recognized_only_if_it_restores_its_shape(back, machine, count):
    body = "a = Reshape(x, groups)  b = InstanceNormalization(a, scale, bias)  y = Reshape(b, back)"
    graph = graph_of("float[1,6,4,5] x", body, groups=[1, 3, 40], back=back, scale=(3,), bias=(3,))
    nodes = order.recognize_group_norms(graph, machine).nodes
    assert len(nodes) == count and nodes[-1].attributes.get("num_groups") == (3 if count == 1 else None)


def padded_convolution(widths, mode="constant"):
    body = f'p = Pad<mode="{mode}">(x, widths)  y = Conv<pads=[1,0,0,0]>(p, w)'
    return graph_of("float[1,4,8,8] x", body, widths=widths, w=(4, 4 + widths[1], 3, 3))


def test_zeros_around_an_image_become_the_convolutions_padding():
    (conv,) = order.fold_pads(padded_convolution([0, 0, 1, 2, 0, 0, 3, 4]), CPU).nodes
    assert conv.attributes["pads"] == [2, 2, 3, 4] and sources(conv) == ["Conv", "Pad"]


@pytest.mark.parametrize(
    ("widths", "mode", "machine"),
    [
        ([0, 0, 1, 1, 0, 0, 1, 1], "reflect", CPU),
        ([0, 1, 1, 1, 0, 0, 1, 1], "constant", CPU),
        ([0, 0, -1, 1, 0, 0, 1, 1], "constant", CPU),
        ([0, 0, 1, 1, 0, 0, 1, 1], "constant", OTHER),
    ],
)
def test_other_pads_stay(widths, mode, machine):
    assert kinds(order.fold_pads(padded_convolution(widths, mode), machine)) == ["Pad", "Conv"]


def test_a_transposed_convolution_becomes_one_convolution_for_each_number_of_taps():
    def split(size, text=""):
        body = f"y = ConvTranspose<strides=[2]{text}>(x, w)"
        return order.split_transposed_convolutions(graph_of("float[1,2,5] x", body, w=(2, 3, size)), CPU).nodes

    (conv,) = (node for node in split(4) if node.kind == "Conv")
    w = floats(2, 3, 4).swapaxes(0, 1)
    np.testing.assert_array_equal(conv.inputs[1].array, np.concatenate([w[..., [2, 0]], w[..., [3, 1]]]))
    assert [node.inputs[1].shape for node in split(3) if node.kind == "Conv"] == [(3, 2, 2), (3, 2, 1)]
    (kept,) = split(3, text=", dilations=[2]")
    assert "groups or dilations" in kept.why_no_kernel


def test_a_batch_norm_becomes_a_scale_and_a_shift():
    parameters = {name: np.full(2, value, "f") for name, value in {"g": 6, "b": 1, "m": 5, "v": 3}.items()}
    graph = graph_of("float[1,2,3] x", "y = BatchNormalization<epsilon=1.0>(x, g, b, m, v)", **parameters)
    (node,) = order.fold_batch_norms(graph, OTHER).nodes
    assert [value.array.tolist() for value in node.inputs[1:]] == [[3, 3], [-14, -14]]


@pytest.mark.parametrize(("uses_float16", "last"), [(True, "modelkiln.HalfMatMul"), (False, "MatMul")])
def test_fp16_gives_a_generated_product_float16_operands(uses_float16, last):
    graph = order.halve_products(
        graph_of("float[2,4] x", "y = MatMul(x, w)", uses_float16=uses_float16, w=(4, 4)), OTHER
    )
    assert kinds(graph)[-1] == last and graph.nodes[-1].output.dtype == "float32"
    assert {value.dtype for value in graph.nodes[-1].inputs} == {"float16" if uses_float16 else "float32"}
