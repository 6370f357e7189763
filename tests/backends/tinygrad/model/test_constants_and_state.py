import numpy as np
import pytest

import modelkiln
from modelkiln.backends.tinygrad.runtime.runner import call_in_sequence
from modelkiln.core.receipt import read_receipt
from modelkiln.onnx.slices import decode_output_slices
from tests.onnx_models import DRIVING_SLICES, assert_right, assert_same, driving_model, floats, oracle, save

BY_RATE = """(float[8] x, int64 rate) => (float[n] y) {
    fast = Equal(rate, k)
    y = If(fast) <then_branch = a () => (float[8] p) { p = Neg(x) },
                  else_branch = b () => (float[4] q) { q = Slice(x, zero, four) }>
}"""


@pytest.mark.parametrize("rate", [16000, 8000])
def test_a_constant_chooses_a_branch(rate, cli, tmp_path):
    source = save(tmp_path / "m.onnx", BY_RATE, k=16000, zero=[0], four=[4])
    assert 'constants={"rate"' in cli("model", source, "m.pkl", fails=True).err
    cli("model", source, "m.pkl", f"--constant=rate={rate}")
    assert list(modelkiln.load(tmp_path / "m.pkl")["input_specs"]) == ["x"]
    assert_right(tmp_path / "m.pkl", source, {"x": floats(8)}, {"rate": np.array(rate)})


@pytest.mark.parametrize(
    ("port", "body", "value"),
    [
        ("int64[2] n", "y = Reshape(x, n)", [3, 2]),
        ("int64[2] n", "twice = Add(n, n) y = Tile(x, twice)", [1, 2]),
        ("int64[1] n", "y, i = TopK(x, n)", [2]),
        ("int64[4] n", "y = Pad(x, n)", [0, 1, 1, 0]),
        ("int64[1] n", "y = ReduceSum(x, n)", [1]),
        ("float[2] n", 'y = Resize(x, "", n)', [1, 2]),
        (
            "int64 n",
            'y = Loop(n, "", x) <body = b (int64 i, bool c, float[a,3] s) => (bool d, float[b,3] t) '
            "{ d = Identity(c) t = Concat<axis=0>(s, x) }>",
            3,
        ),
    ],
    ids=["Reshape", "Tile", "TopK", "Pad", "ReduceSum", "Resize", "Loop"],
)
def test_an_input_that_a_capture_would_freeze_is_refused_until_it_is_frozen(port, body, value, cli, tmp_path):
    source = save(tmp_path / "m.onnx", f"(float[2,3] x, {port}) => (float[a,b] y) {{ {body} }}")
    assert 'constants={"n": ...}' in cli("model", source, "m.pkl", fails=True).err
    cli("model", source, "m.pkl", f"--constant=n={value}")
    constant = np.array(value, np.float32 if "float" in port else np.int64)
    assert_right(tmp_path / "m.pkl", source, {"x": floats(2, 3)}, {"n": constant})


def test_settings_that_decide_no_shape_stay_live(cli, tmp_path):
    text = """(float[3,3] x, float low, float fill, float power, int64 k, int64 row)
    => (float[3,3] clipped, float[4,4] padded, float[3,3] raised, float[3,3] upper, float[3] picked) {
        clipped = Clip(x, low)
        padded = Pad(x, pads, fill)
        size = Abs(x)
        raised = Pow(size, power)
        upper = Trilu(x, k)
        picked = Gather(x, row)
    }"""
    cli("model", source := save(tmp_path / "m.onnx", text, pads=[1, 0, 0, 1]), "m.pkl")
    for number in (-1, 2):
        settings = {name: np.array(number, np.float32) for name in ("low", "fill", "power")}
        settings |= {name: np.array(number) for name in ("k", "row")}
        assert_right(tmp_path / "m.pkl", source, {"x": floats(3, 3), **settings})


def test_shape_arithmetic_is_folded(cli, tmp_path):
    text = """(float[n,c,4] x) => (float[n,m] y) {
        shape = Shape(x)
        n = Gather(shape, zero)
        rest = Slice(shape, one, three)
        m = ReduceProd(rest)
        first = Unsqueeze(n, axis)
        flat = Concat<axis=0>(first, m)
        y = Reshape(x, flat)
    }"""
    source = save(tmp_path / "m.onnx", text, zero=0, one=[1], three=[3], axis=[0])
    cli("model", source, "m.pkl", "--shape=n=2", "--shape=c=3")
    assert_right(tmp_path / "m.pkl", source, {"x": floats(2, 3, 4)})


def assert_right_over_many_steps(artifact, source, calls, names, tolerance=1e-4):
    state = {name: calls[0][name] for name in names}
    for inputs, actual in zip(calls, call_in_sequence(modelkiln.load(artifact), calls, names), strict=True):
        assert_same(actual, expected := oracle(source, inputs | state), tolerance)
        state = {name: expected[f"next_{name}"] for name in names}


def test_states_that_trade_places_are_read_before_either_is_written(cli, tmp_path):
    text = """(float[9,9] a, float[9,9] b, float[9,9] c)
    => (float[9,9] next_a, float[9,9] next_b, float[9,9] next_c, float[9,9] y) {
        next_a = Transpose(b)
        next_b = Identity(a)
        next_c = Identity(k)
        y = Add(a, c)
    }"""
    cli("model", source := save(tmp_path / "m.onnx", text, k=floats(9, 9)), "m.pkl")
    start = {name: floats(9, 9, seed=ord(name)) for name in "abc"}
    assert_right_over_many_steps(tmp_path / "m.pkl", source, [start] * 7, ["a", "b", "c"])


@pytest.mark.slow
def test_a_model_with_the_driving_models_interface(cli, tmp_path):
    source = save(tmp_path / "driving.onnx", driving_model())
    cli("model", source, "m.pkl", "--container=frames")
    receipt, loaded = read_receipt(tmp_path / "m.pkl"), modelkiln.load(tmp_path / "m.pkl")
    assert '"img_queue", "features" as state; float16' in receipt.checks[0].note
    assert receipt.artifact.size <= 1.1 * receipt.details["weight_bytes"] + 1e6
    assert decode_output_slices(loaded["metadata"]["metadata"]["output_slices"]) == DRIVING_SLICES
    assert loaded["input_specs"]["img"] == ((1, 6, 128, 256), "uint8", "CPU")
    images = np.random.default_rng(1).integers(0, 256, (31, 1, 6, 128, 256), np.uint8)
    start = {"img_queue": images[30], "features": np.zeros((1, 24, 512), np.float16)}
    calls = [{"img": images[i], "desire": floats(1, 8, seed=i, dtype=np.float16), **start} for i in range(30)]
    assert_right_over_many_steps(tmp_path / "m.pkl", source, calls, list(start), 5e-3)
