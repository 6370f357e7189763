"""Graphs whose result depends on each operation being done as written. Each is held to numpy, step by step."""

import numpy as np
import pytest

import modelkiln
from modelkiln.core.receipt import read_receipt
from tests.onnx_models import floats, oracle, save

F = np.float32
RENDERERS = pytest.mark.parametrize("flags", ["", "DEV=CPU:CLANG", "PORTABLE=1"], ids=["default", "clang", "portable"])


def built(cli, tmp_path, graph, *options, **weights):
    source = save(tmp_path / "m.onnx", graph, opset=21, **weights)
    assert "verified" in (line := cli("model", source, "m.pkl", *options).out) and "NOT" not in line
    return modelkiln.Session(tmp_path / "m.pkl")


def assert_equal(actual, **expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name)


@RENDERERS
def test_floats_are_not_simplified_as_real_numbers(cli, tmp_path, flags):
    graph = """(float[8] x) => (float[8] guarded, float[8] snapped, float[8] same, float[8] zeroed, float[8] cell,
                               float[8] unfused, float[8] phase, float[8] root, bool[8] missing) {
        one = Constant<value = float {1}>()  tiny = Constant<value = float {1e-8}>()
        zero = Constant<value = float {0}>()  magic = Constant<value = float {12582912}>()
        width = Constant<value = float {41}>()  period = Constant<value = float {0.8}>()
        rest = Sub(one, x)  guarded = Add(tiny, rest)
        lifted = Add(x, magic)  snapped = Sub(lifted, magic)
        same = Sub(x, x)  zeroed = Mul(x, zero)
        share = Div(x, width)  cell = Floor(share)
        scaled = Mul(x, period)  unfused = Sub(scaled, rounded)
        phase = Mod<fmod=1>(x, period)
        square = Mul(x, x)  root = Sqrt(square)
        nan = Div(zero, zero)  is_one = Equal(x, one)  marked = Where(is_one, nan, x)  missing = IsNaN(marked)
    }"""
    x = F([1, 41, 82, 4, 2.6, 49, np.inf, np.nan])
    rounded = np.nan_to_num(x * F(0.8), posinf=0)
    session = built(cli, tmp_path, graph, f"--flags={flags}", rounded=rounded)
    with np.errstate(invalid="ignore"):
        assert_equal(
            session.run(x=x),
            guarded=1 - x + F(1e-8),
            snapped=x + F(12582912) - F(12582912),
            same=x - x,
            zeroed=x * 0,
            cell=np.floor(x / F(41)),
            unfused=x * F(0.8) - rounded,
            phase=np.fmod(x, F(0.8)),
            root=np.sqrt(x * x),
            missing=np.isnan(x) | (x == 1),
        )


def test_a_comparison_fused_into_a_lookup_is_not_moved_across_its_sum(cli, tmp_path):
    graph = """(float[4] x, float[4] y) => (float[3] picked) {
        total = Add(x, y)  is_less = Less(total, y)  flags = Cast<to=1>(is_less)  picked = Gather(flags, places)
    }"""
    outputs = built(cli, tmp_path, graph, places=[3, 0, 1]).run(x=[-1e-9, -1, 0, -1e-9], y=[1, 1, 1, 0])
    assert_equal(outputs, picked=[1, 0, 1])


def test_an_epilogue_keeps_the_order_of_its_constants(cli, tmp_path):
    graph = """(float[4,16] x) => (float[4,16] snapped, float[4,16] centred, float[4,16] slope) {
        a = MatMul(x, eye)  lifted = Add(a, magic)  snapped = Add(lifted, unmagic)
        b = MatMul(x, eye)  scaled = Mul(b, tenth)  centred = Sub(scaled, rounded)
        c = MatMul(x, eye)  small = Mul(c, micro)  slope = Erf(small)
    }"""
    x, magic = floats(4, 16) * 9, np.full(16, 12582912, F)
    weights = {"eye": np.eye(16, dtype=F), "tenth": np.full(16, 0.1, F), "rounded": x * F(0.1), "micro": F(1e-8)}
    outputs = built(cli, tmp_path, graph, "--atol=1", magic=magic, unmagic=-magic, **weights).run(x=x)
    np.testing.assert_allclose(outputs.pop("slope"), x * 1e-8 * 2 / np.sqrt(np.pi), 1e-6)
    assert_equal(outputs, snapped=np.rint(x), centred=np.zeros_like(x))


@RENDERERS
def test_integers_wrap_before_they_are_compared(cli, tmp_path, flags):
    graph = """(uint8[256] u, int32[4] i) => (bool[256] is_digit, bool[256] is_negative, bool[4] is_low,
                                             int32[4] flipped) {
        first = Constant<value = uint8 {48}>()  ten = Constant<value = uint8 {10}>()
        none = Constant<value = int8 {0}>()
        step = Constant<value = int32 {100}>()  end = Constant<value = int32 {105}>()
        place = Sub(u, first)  is_digit = Less(place, ten)
        signed = Cast<to=3>(u)  is_negative = Less(signed, none)
        moved = Add(i, step)  is_low = Less(moved, end)
        flipped = Div(i, minus_one)
    }"""
    u, i = np.arange(256, dtype=np.uint8), np.int32([2**31 - 1, -(2**31), 4, 5])
    outputs = built(cli, tmp_path, graph, f"--flags={flags}", minus_one=np.int32(-1)).run(u=u, i=i)
    assert_equal(outputs, is_digit=(u >= 48) & (u < 58), is_negative=u > 127, is_low=[1, 1, 1, 0], flipped=-i)


@RENDERERS
def test_small_floats_keep_their_subnormals(cli, tmp_path, flags):
    graph = """(float16[4,8] x, float[4] wide) => (float16[4,8] y, float16[4] half, float8e4m3fn[4] byte) {
        squares = Mul(x, x)  mean = ReduceMean(squares, last)  guarded = Add(mean, epsilon)
        size = Sqrt(guarded)  y = Div(x, size)
        half = Cast<to=10>(wide)  byte = Cast<to=17>(wide)
    }"""
    session = built(cli, tmp_path, graph, f"--flags={flags}", last=[-1], epsilon=np.float16(1e-5))
    inputs = {
        "x": floats(4, 8, dtype=np.float16) * np.float16([[0], [3e-3], [1], [1]]),
        "wide": F([1e-7, -3e-5, 0.004, -65510]),
    }
    outputs = session.run(**inputs)
    np.testing.assert_allclose(outputs["y"], oracle(tmp_path / "m.onnx", inputs)["y"], 1e-2)
    np.testing.assert_array_equal(outputs["half"], inputs["wide"].astype(np.float16))
    np.testing.assert_array_equal(outputs["byte"].astype(F), [0, 0, 2**-8, -448])


def test_long_sums_do_not_drift(cli, tmp_path):
    graph = """(float[1,1,1031,1999] x) => (float[1,1,1,1] pooled, float[1,1,1,1] mean, float[1,1] dot,
                                          float[1] live_dot, float[1,2060969] shares) {
        pooled = GlobalAveragePool(x)  mean = ReduceMean(x)
        row = Flatten(x)  column = Transpose(row)  dot = MatMul(row, column)
        live_dot = Einsum<equation="ai,ai->a">(row, row)
        shares = Softmax(row)
    }"""
    x = (np.random.default_rng(0).random((1, 1, 1031, 1999)) * 5 + 250).astype(F)
    outputs, exact = built(cli, tmp_path, graph).run(x=x), x.astype(np.float64)
    np.testing.assert_allclose([outputs["pooled"], outputs["mean"]], exact.mean(), 2e-6)
    np.testing.assert_allclose([outputs["dot"].item(), outputs["live_dot"].item()], np.square(exact).sum(), 5e-6)
    np.testing.assert_allclose(outputs["shares"].sum(dtype=np.float64), 1, 5e-6)


def test_a_long_convolution_does_not_drift(cli, tmp_path):
    graph = "(float[1,2,100001] x) => (float[1,2,2] y) { y = Conv<group=2>(x, w, b) }"
    session = built(cli, tmp_path, graph, w=np.full((2, 1, 100000), 0.7, F), b=F([1, 2]))
    np.testing.assert_allclose(session.run(x=np.ones((1, 2, 100001)))["y"], [[[70001] * 2, [70002] * 2]], 5e-6)


def test_powers_at_minus_zero_and_minus_infinity(cli, tmp_path):
    graph = """(float[6] x, float[6] n) => (float[6] root, float[6] inverse_root, float[6] live) {
        root = Pow(x, half)  inverse_root = Pow(x, minus_half)  live = Pow(x, n)
    }"""
    x, n = F([-np.inf, -0.0, -0.0, -2, 10, 49]), F([3, -1, 0.5, 0.5, 2, 0.5])
    assert_equal(
        built(cli, tmp_path, graph, half=F(0.5), minus_half=F(-0.5)).run(x=x, n=n),
        root=F([np.inf, 0, 0, np.nan, np.sqrt(F(10)), 7]),
        inverse_root=F([0, np.inf, np.inf, np.nan, 1 / np.sqrt(F(10)), 1 / 7]),
        live=F([-np.inf, -np.inf, 0, np.nan, 100, 7]),
    )


def test_a_scatters_sum_wraps(cli, tmp_path):
    graph = """(int32[2] a, int32[2] b) => (bool[2] wrapped) {
        total = ScatterElements<reduction="add">(a, places, b)  wrapped = Less(total, a)
    }"""
    outputs = built(cli, tmp_path, graph, places=[0, 1]).run(a=[2**31 - 1, -(2**31)], b=[1, -1])
    assert_equal(outputs, wrapped=[True, False])


def test_doubles_keep_their_digits(cli, tmp_path):
    ops = {"Sin": np.sin, "Cos": np.cos, "Tanh": np.tanh, "Sqrt": np.sqrt, "Log": np.log}
    nodes = " ".join(f"{op}_ = {op}(x)" for op in ops) + " rest = Mod<fmod=1>(x, period)"
    graph = f"(double[6] x) => ({', '.join(f'double[6] {op}_' for op in ops)}, double[6] rest) {{ {nodes} }}"
    x = np.array([1.7e9 + 0.37, 1e-300, np.pi, 1e22, 1.7e308, 6381956970095103 * 2.0**797])
    outputs = built(cli, tmp_path, graph, period=np.float64(0.8)).run(x=x)
    np.testing.assert_array_equal(outputs["rest"], np.fmod(x, 0.8))
    for op, function in ops.items():
        np.testing.assert_allclose(outputs[f"{op}_"], function(x), 2e-15, err_msg=op)


def test_extremes_and_scatters_keep_nan(cli, tmp_path):
    graph = """(float[3,3] x) => (float[3] most, float[3] least, float[3,3] clipped, float[1,3] merged) {
        most = ReduceMax<keepdims=0>(x, last)  least = ReduceMin<keepdims=0>(x, last)  clipped = Clip(x, low, high)
        merged = ScatterND<reduction="max">(start, rows, x)
    }"""
    weights = {
        "last": [1],
        "low": F(0),
        "high": F(0.5),
        "start": np.zeros((1, 3), F),
        "rows": np.zeros((3, 1), np.int64),
    }
    x, nans = np.where(np.eye(3), np.nan, 1).astype(F), np.full(3, np.nan)
    outputs = built(cli, tmp_path, graph, **weights).run(x=x)
    assert_equal(outputs, most=nans, least=nans, clipped=x / 2, merged=[nans])


@pytest.mark.parametrize("flags", ["", "NATIVE=0"])
def test_an_infinity_reaches_only_its_own_windows(cli, tmp_path, flags):
    graph = """(float[1,48,13,13] x) => (float[1,48,13,13] same, float[1,16,27,27] doubled, float[1,16,25,14] sparse) {
        convolved = Conv<pads=[1,1,1,1]>(x, w)  same = Relu(convolved)
        doubled = ConvTranspose<strides=[2,2]>(x, up, bias)
        sparse = ConvTranspose<strides=[2,1]>(x, narrow, bias)
    }"""
    w = floats(48, 48, 3, 3)
    w[:5, 3] = 0
    weights = {"w": w, "up": floats(48, 16, 3, 3), "narrow": floats(48, 16, 1, 2), "bias": floats(16)}
    session, x = built(cli, tmp_path, graph, f"--flags={flags}", **weights), floats(1, 48, 13, 13)
    assert flags or b"winograd_out" in (tmp_path / "m.pkl").read_bytes()
    x[0, 3, 4, 5], x[0, 7, 12, 12], x[0, 0, 9, 0], x[0, 9, 0, 10] = np.inf, -np.inf, np.nan, 1e30
    actual = session.run(x=x)
    for name, expected in oracle(tmp_path / "m.onnx", {"x": x}).items():
        assert np.isinf(expected).any() and np.isfinite(expected).mean() > 0.8
        np.testing.assert_allclose(actual[name], expected, 1e-2, 1e-3, err_msg=name)


def test_the_receipt_names_no_approximation_on_a_cpu(cli, tmp_path):
    built(cli, tmp_path, "(float[4] x) => (float[4] y) { y = Exp(x) }")
    assert "approximations" not in read_receipt(tmp_path / "m.pkl").details
