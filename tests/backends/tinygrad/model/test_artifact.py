"""A model's bytes, and the limits on what is built."""

import numpy as np
import onnx
import pytest

from modelkiln import KilnError
from modelkiln.backends.tinygrad.recipes import footprint
from modelkiln.backends.tinygrad.recipes.admission import MAX_DEPTH
from modelkiln.core.receipt import read_receipt
from tests.onnx_models import assert_right, floats, linear, model, save, write_chunks
from tests.support import Project


def small_net(seed, as_nodes=False):
    """With a weight of one element and one of all zeros, which a compiler is tempted to write into kernels."""
    made = model(
        """(float[1,3,8,8] x) => (float[1,5] y) {
            c = Conv<pads=[1,1,1,1]>(x, w, b)
            scaled = Mul(c, gain)
            pooled = GlobalAveragePool(scaled)
            flat = Flatten(pooled)
            y = Gemm(flat, v, bias)
        }""",
        w=floats(4, 3, 3, 3, seed=seed),
        b=floats(4) * seed,
        gain=floats(1, seed=seed),
        v=floats(4, 5, seed=seed),
        bias=np.full(5, seed, np.float32),
    )
    while as_nodes and made.graph.initializer:
        weight = made.graph.initializer.pop()
        made.graph.node.insert(0, onnx.helper.make_node("Constant", [], [weight.name], value=weight))
    return made


@pytest.mark.parametrize("as_nodes", [False, True], ids=["initializers", "Constant nodes"])
def test_new_weights_need_no_new_kernel(as_nodes, cli, tmp_path):
    for seed in (0, 1):
        cli("model", source := save(tmp_path / "m.onnx", small_net(seed + 2 * as_nodes, as_nodes)), "m.pkl")
        assert_right(tmp_path / "m.pkl", source, {"x": floats(1, 3, 8, 8)})
    kernels = read_receipt(tmp_path / "m.pkl").cost["kernels"]
    assert kernels["generated"] == 0 < kernels["reused"]


def test_the_bytes_depend_on_neither_the_folder_nor_the_cache_nor_the_hash_seed(cli, tmp_path, new_cache):
    for seed in (8, 9):
        cli("model", save(tmp_path / "m.onnx", small_net(seed)), "m.pkl")
    other = Project(tmp_path / "another folder", new_cache())
    save(other / "renamed.onnx", small_net(9))
    assert other.modelkiln("model", "renamed.onnx", "n.pkl", env={"PYTHONHASHSEED": 7}).compiled == ["n.pkl"]
    assert (other / "n.pkl").read_bytes() == (tmp_path / "m.pkl").read_bytes()


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("t = Transpose(w) a = MatMul(x, t) y = MatMul(a, w)", {"w": floats(1024, 1024)}),
        ("wide = Cast<to=1>(w) y = MatMul(x, wide)", {"w": floats(1024, 1024, dtype=np.float16)}),
        (
            "wide = DequantizeLinear(w, s) y = MatMul(x, wide)",
            {"w": (floats(1024, 1024) * 20).astype(np.int8), "s": np.float32(0.01)},
        ),
        ("big = Expand(x, n) soft = Softmax(big) y = ReduceMax<axes=[0]>(soft)", {"n": [2048, 1024]}),
    ],
    ids=["tied", "float16", "int8", "scratch"],
)
def test_the_file_is_little_larger_than_the_weights(body, weights, cli, tmp_path):
    source = save(tmp_path / "m.onnx", f"(float[1,1024] x) => (float[1,1024] y) {{ {body} }}", **weights)
    cli("model", source, "m.pkl")
    assert (tmp_path / "m.pkl").stat().st_size <= 1.1 * source.stat().st_size + 1e6


def test_a_chunked_model_with_chunked_weights_builds(cli, tmp_path):
    whole = tmp_path / "whole" / "m.onnx"
    whole.parent.mkdir()
    onnx.save(linear(4), whole, save_as_external_data=True, location="w.bin", size_threshold=0)
    write_chunks(tmp_path / "m.onnx", whole.read_bytes(), 50, surplus=1)
    write_chunks(tmp_path / "w.bin", whole.with_name("w.bin").read_bytes(), 300)
    assert ", verified" in cli("model", "m.onnx", "m.pkl").out
    assert_right(tmp_path / "m.pkl", whole, {"x": floats(1, 16)})


def chain(length):
    nodes = " ".join(f"t{i + 1} = {'Add' if i % 2 else 'Mul'}(t{i}, k)" for i in range(length))
    return model(f"(float[4] t0) => (float[4] t{length}) {{ {nodes} }}", k=np.float32([0.9, 0.5, -0.9, 1]))


def test_a_deep_graph_builds(cli, tmp_path):
    cli("model", source := save(tmp_path / "m.onnx", chain(1500)), "m.pkl")
    assert_right(tmp_path / "m.pkl", source, {"t0": floats(4)})


def test_a_graph_past_the_depth_limit_is_refused(cli, tmp_path):
    error = cli("model", save(tmp_path / "m.onnx", chain(MAX_DEPTH + 1)), "m.pkl", fails=True).err
    assert f"the limit is {MAX_DEPTH:,}" in error


def test_every_cause_is_listed_at_once(cli, tmp_path):
    text = "(float[n] x) => (int64[1,m] y, float[n] z) { y = NonZero(x) r = RandomNormalLike(x) z = local.Blur(r) }"
    error = cli("model", save(tmp_path / "m.onnx", text), "m.pkl", fails=True).err
    assert all(cause in error for cause in ("local.Blur", "RandomNormalLike", "outputs=[", 'dimension 0 ("n")'))


@pytest.mark.parametrize(
    ("body", "shape"), [("y = Relu(x)", "1000000x10000000"), ("t = Transpose(x) y = MatMul(x, t)", "3000000x1")]
)
def test_what_cannot_fit_the_memory_is_refused(body, shape, cli, tmp_path):
    source = save(tmp_path / "m.onnx", f"(float[a,b] x) => (float[c,d] y) {{ {body} }}")
    assert "GiB of memory" in cli("model", source, "m.pkl", f"--shape=x={shape}", fails=True).err


def test_what_cannot_fit_the_disk_is_refused(tmp_path):
    with pytest.raises(KilnError, match="of disk space"):
        footprint.require_room(1 << 55, 0, 1 << 60, tmp_path, 1)
