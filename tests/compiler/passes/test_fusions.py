"""The passes that let a kernel absorb its neighbours."""

import itertools
import math

import numpy as np
import pytest

from modelkiln.compiler.passes import order
from tests.compiler.passes.graphs import CPU, GPU, graph_of, kinds, sources, through
from tests.onnx_models import floats


def fused(body, outputs="y"):
    weights = {"w": (16, 16, 1, 1), "v": np.full(16, 4, "f"), "row": (8,), "column": (8, 1)}
    return through(order.fuse_epilogues, graph_of("float[1,16,8,8] x", f"c = Conv(x, w)  {body}", outputs, **weights))


def test_a_norm_a_sum_and_an_activation_join_the_convolution():
    graph = fused("n = BatchNormalization(c, v, v, v, v)  s = Add(n, x)  y = Relu(s)")
    assert kinds(graph) == ["Transpose", "convolution"]
    assert sources(graph.nodes[-1]) == ["Conv", "BatchNormalization", "Add", "Relu"]


def test_a_batch_norm_folds_into_the_bias():
    (conv,) = fused("y = BatchNormalization<epsilon=0.0>(c, v, v, v, v)").nodes
    assert (set(conv.epilogue.scale), set(conv.epilogue.bias)) == ({2}, {-4})


def test_an_activation_that_is_written_out_needs_no_buffer():
    (conv,) = fused("s = Sigmoid(c)  y = Mul(c, s)").nodes
    assert sorted(sources(conv)) == ["Conv", "Mul", "Sigmoid"]


@pytest.mark.parametrize(
    ("body", "outputs", "left"),
    [
        ("y = Relu(c)", "y c", ["Relu"]),
        ("y = Relu(c)  z = Tanh(c)", "y z", ["Relu", "Tanh"]),
        ("y = Cos(c)", "y", ["Cos"]),
        ("y = Add(c, column)", "y", ["Add"]),
    ],
)
def test_what_an_epilogue_cannot_do_stays_a_node(body, outputs, left):
    assert kinds(fused(body, outputs)) == ["convolution", *left]


@pytest.mark.parametrize(("factor", "expected"), [(0.5, ["matmul", "Mul"]), (1e-9, ["Mul", "matmul"])])
def test_a_moderate_scale_moves_after_the_product(factor, expected):
    graph = graph_of("float[4,8] q, float[8,4] k", "s = Mul(q, f)  y = MatMul(s, k)", f=np.float32(factor))
    assert kinds(through(order.move_scales, graph)) == expected


def attention(outputs="y", keys_from="x"):
    heads = "  ".join(
        f"{n}0 = MatMul({x}, w{n})  {n}1 = Reshape({n}0, split)  {n} = Transpose<perm={order}>({n}1)"
        for n, x, order in (("q", "x", [0, 2, 1, 3]), ("k", keys_from, [0, 2, 3, 1]), ("v", "x", [0, 2, 1, 3]))
    )
    body = f"{heads}  s = MatMul(q, k)  t = Mul(s, f)  p = Softmax(t)  y = MatMul(p, v)"
    weights = {f"w{name}": floats(8, 16, seed=seed) for seed, name in enumerate("qkv")}
    return graph_of(
        "float[1,6,8] x, float[1,6,8] other", body, outputs, split=[1, 6, 2, 8], f=np.float32(0.5), **weights
    )


def test_attention_is_one_kernel_on_a_gpu():
    last = through(order.fuse_attention, attention(), GPU).nodes[-1]
    assert last.implementation == "attention" and sources(last) == ["MatMul", "Mul", "Softmax", "MatMul"]


@pytest.mark.parametrize(("outputs", "machine"), [("y", CPU), ("y p", GPU)])
def test_attention_stays_three_kernels_on_a_cpu_or_when_its_weights_are_an_output(outputs, machine):
    assert kinds(through(order.fuse_attention, attention(outputs), machine))[-3:] == ["matmul", "softmax", "matmul"]


def after_scores(body, keys=8, outputs="y", **weights):
    ports = f"float16[2,3,4,8] q, float16[2,3,8,{keys}] k, float16[2,3,{keys},8] v"
    graph = graph_of(ports, f"s = MatMul(q, k) {body} y = MatMul(p, v)", outputs, **weights)
    return through(order.fuse_attention, graph, GPU)


def test_attention_takes_more_keys_than_a_softmax_does():
    assert kinds(after_scores("p = Softmax(s)", keys=5000)) == ["attention"]


@pytest.mark.parametrize(
    ("steps", "outputs", "is_fused"),
    [
        ("n = IsNaN(u) p = Where(n, zero, u)", "y", True),
        ("n = IsNaN(u) p = Where(n, zero, u)", "y n", False),
        ("n = IsNaN(u) p = Where(n, one, u)", "y", False),
        ("n = IsNaN(u) p = Where(n, u, zero)", "y", False),
        ("n = Cast<to=1>(u) p = Cast<to=10>(n)", "y", True),
        ("n = Cast<to=6>(u) p = Cast<to=10>(n)", "y", False),
    ],
)
def test_attention_absorbs_only_float_casts_and_a_guard_against_nan(steps, outputs, is_fused):
    graph = after_scores(f"u = Softmax(s) {steps}", outputs=outputs, zero=np.float16(0), one=np.float16(1))
    assert ("attention" in kinds(graph)) == is_fused


@pytest.mark.parametrize("shape", [*itertools.product((1, 2), (1, 3), (1, 4), (1, 8))][2:], ids=str)
def test_scores_read_a_mask_that_is_broadcast_along_any_axes(shape):
    mask = np.arange(math.prod(shape)).reshape(shape)
    *_, node = after_scores("t = Add(s, mask) p = Softmax(t)", mask=mask.astype(np.float16)).nodes
    places, index = np.arange(2 * 3 * 4 * 8), node.epilogue.arguments[1].text.removeprefix("{array}")
    (read,) = eval(index.replace("/", "//"), {"PLACE": places, "CHANNEL": places % 8})
    np.testing.assert_array_equal(read, np.broadcast_to(mask, (2, 3, 4, 8)).ravel())


def test_three_projections_of_one_input_become_one_product():
    (product,) = (n for n in through(order.merge_projections, attention(), GPU).nodes if n.implementation == "matmul")
    np.testing.assert_array_equal(product.inputs[1].array, np.hstack([floats(8, 16, seed=seed) for seed in range(3)]))
    assert kinds(through(order.merge_projections, attention(keys_from="other"), GPU)).count("matmul") == 3
