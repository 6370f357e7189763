"""The check's calls on edge values. tinygrad's own ONNX operators are the compiler that is wrong at the edges."""

import numpy as np
import pytest

from modelkiln.core.receipt import read_receipt
from tests.onnx_models import floats, model, save

WRONG_AT_THE_EDGES = {
    "whole numbers": """(float[64] x) => (float[64] y) {
        width = Constant<value = float {41}>() share = Div(x, width) y = Floor(share)
    }""",
    "saturated values": """(int32[16] x) => (bool[16] y) {
        step = Constant<value = int32 {100}>() moved = Add(x, step) y = Less(x, moved)
    }""",
    "zeros": """(float[8] x) => (float[8] y) {
        least = Constant<value = float {1e-8}>() most = Constant<value = float {0.9}>()
        size = Abs(x) sine = Clip(size, least, most) angle = Asin(sine) y = Div(angle, sine)
    }""",
}


def standard_only(path, graph):
    proto = model(graph)
    del proto.opset_import[1:]
    return save(path, proto)


@pytest.mark.parametrize("style", WRONG_AT_THE_EDGES)
@pytest.mark.parametrize("is_recorded", [False, True], ids=["live", "recorded"])
def test_a_compiler_that_is_wrong_only_at_the_edges_is_refused(cli, tmp_path, style, is_recorded):
    source = standard_only(tmp_path / "m.onnx", WRONG_AT_THE_EDGES[style])
    options = ["--expected=m.npz"] * is_recorded
    if is_recorded:
        cli("expect", source, "m.npz")
    assert f"on inputs of {style}" in cli("model", source, "m.pkl", "--frontend=tinygrad", *options, fails=True).err
    assert not (tmp_path / "m.pkl").exists()
    cli("model", source, "m.pkl", *options)
    assert style in read_receipt(tmp_path / "m.pkl").checks[0].note


def test_a_script_that_is_wrong_only_at_the_edges_is_weakly_verified(project):
    standard_only(project / "m.onnx", WRONG_AT_THE_EDGES["zeros"])
    project.write("compile.py", SCRIPT)
    project.sconstruct('env.TinygradScript("m.pkl", ["compile.py", "m.onnx"], args=["${SOURCES[1]}", "$TARGET"])')
    assert "weakly verified: under the script's tinygrad" in project.scons().text


SCRIPT = """
import pickle, sys
from tinygrad import Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner

runner = OnnxRunner(sys.argv[1])
jit = TinyJit(lambda x: runner({"x": x})["y"].realize())
for _ in range(3):
    jit(Tensor.randn(8).realize())
with open(sys.argv[2], "wb") as file:
    pickle.dump(jit, file)
"""

OPEN_AT_THE_EDGES = {
    # onnxruntime drops the NaN of a zero row.
    "NaN inside": """(float[4,8] x) => (float[1,8] y) {
        size = ReduceL2<axes=[1]>(x) unit = Div(x, size) both = Concat<axis=0>(w, unit) y = ReduceMax<axes=[0]>(both)
    }""",
    "ties everywhere": """(float[4,8] x) => (int64[4,1] y) {
        shares = Softmax(x) thirds = Mul(shares, w) again = Div(thirds, w) y = ArgMax<axis=1>(again)
    }""",
    "a variance of constants": """(float[4,8,1,1] x) => (float[4,1,1,1] y) {
        filter = Constant<value = float[1,8,1,1] {1,2,3,4,5,6,7,8}>() bias = Constant<value = float[1] {0.7}>()
        c = Conv(x, filter, bias) y = MeanVarianceNormalization(c)
    }""",
    "a cast out of range": "(float[4,8] x) => (int32[4,8] y) { large = Exp(x) y = Cast<to=6>(large) }",
    "a difference of near equals": """(float[4,8] x) => (float[4,8] y) {
        scaled = Mul(x, w) p = Sigmoid(scaled) one = Constant<value = float {1}>() q = Sub(one, p) y = Sqrt(q)
    }""",
    # onnxruntime saturates such a sum, and crashes on such a quotient.
    "integer overflow": """(int32[8] x) => (int32[1] y, int32[8] z) {
        y = ReduceSum(x) minus = Constant<value = int32 {-1}>() z = Div(x, minus)
    }""",
}


@pytest.mark.parametrize("graph", OPEN_AT_THE_EDGES.values(), ids=OPEN_AT_THE_EDGES)
def test_a_call_with_no_one_right_answer_refuses_nothing(cli, tmp_path, graph):
    cli("model", save(tmp_path / "m.onnx", graph, w=floats(1, 8)), "m.pkl")
    assert read_receipt(tmp_path / "m.pkl").checks[0].status == "passed"


def test_a_mean_is_not_refused_for_the_oracles_own_drift(cli, tmp_path):
    source = save(tmp_path / "m.onnx", "(float[1,1,2160,3840] x) => (float[1,1,1,1] y) { y = GlobalAveragePool(x) }")
    np.save("frame.npy", (np.random.default_rng(0).random((1, 1, 2160, 3840)) * 5 + 250).astype("f"))
    cli("model", source, "m.pkl", "--sample=frame.npy")
    assert "within its measured rounding" in read_receipt(tmp_path / "m.pkl").checks[0].note
