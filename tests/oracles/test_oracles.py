import numpy as np
import pytest

from modelkiln import KilnError
from modelkiln.onnx.preflight import scan
from modelkiln.oracles.expected import expect
from modelkiln.oracles.judge import judge_arrays
from modelkiln.oracles.samples import fitted, load_samples
from modelkiln.oracles.tolerance import TOLERANCES, tolerance_for
from tests.onnx_models import floats, linear, save


@pytest.fixture
def expected_of(tmp_path):
    def run(text, **weights):
        model = scan(path := save(tmp_path / "m.onnx", text, **weights))
        return expect(model, path, {port.name: port.shape for port in model.graph.inputs})

    return run


def passes(actual, expected, tolerance):
    return judge_arrays([{"y": actual}], [{"y": expected}], tolerance).failure is None


def values(expected, name):
    return np.stack([call.inputs[name] for call in expected.calls])


def test_indices_cover_their_table_and_stay_inside(expected_of):
    text = "(int64[300] ids) => (float[300,2] y) { narrow = Cast<to=6>(ids) y = Gather(table, narrow) }"
    assert set(values(expected_of(text, table=floats(50, 2)), "ids").flat) == set(range(50))


@pytest.mark.parametrize("name", ["attention_MASK", "keep"])
def test_a_mask_has_zeros_and_ones_and_no_empty_row(name, expected_of):
    text = f"(int64[40,3] {name}) => (int64[40,3] y) {{ y = Sub(one, {name}) }}"
    masks = values(expected_of(text, one=1), name)
    assert set(masks.flat) == {0, 1} and masks.any(-1).all()


def test_a_switch_is_tried_both_ways(expected_of):
    expected = expected_of("(int64 rate) => (bool y) { y = Equal(rate, k) }", k=16000)
    assert {bool(call.outputs["y"]) for call in expected.calls} == {True, False}


def test_a_logarithm_gets_positive_inputs(expected_of):
    assert values(expected_of("(float[64] x) => (float[64] y) { y = Log(x) }"), "x").min() > 0


def test_a_model_that_is_never_finite_needs_a_sample(expected_of):
    with pytest.raises(KilnError, match=r'not finite in output "y".*--sample'):
        expected_of("(float[4] x) => (float[4] y) { t = Sub(x, k) y = Log(t) }", k=np.float32(100))


def test_state_is_carried_over_five_calls(expected_of):
    expected = expected_of("(float[2] x, float[2] sum) => (float[2] next_sum) { next_sum = Add(sum, x) }")
    assert expected.state == ["sum"] and len(expected.calls) == 5
    np.testing.assert_array_equal(values(expected, "sum")[1:], (values(expected, "sum") + values(expected, "x"))[:-1])


@pytest.mark.parametrize(
    ("body", "precision"),
    [
        ("y = Neg(x)", "float32"),
        ("h = Cast<to=10>(x) y = Cast<to=1>(h)", "float16"),
        ("h = Cast<to=16>(x) y = Cast<to=1>(h)", "bfloat16"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "quantized"),
    ],
)
def test_the_tolerance_follows_the_coarsest_arithmetic(body, precision, tmp_path):
    model = scan(save(tmp_path / "m.onnx", f"(float[4] x) => (float[4] y) {{ {body} }}"))
    assert tolerance_for(model) == TOLERANCES[precision]
    assert (tolerance_for(model, rtol=0).rtol, tolerance_for(model, atol=2).atol) == (0, 2)


@pytest.mark.parametrize("tolerance", TOLERANCES.values(), ids=TOLERANCES)
def test_no_tolerance_admits_a_wrong_output(tolerance):
    right = floats(1000)
    assert passes(right * np.float32(1.0001), right, tolerance)
    one_nan = np.where(np.arange(1000) == 7, np.float32("nan"), right)
    for wrong in (right * 0, np.roll(right, 1), right * 2, one_nan, right[1:], right.astype(np.float64)):
        assert not passes(wrong, right, tolerance)


def test_a_mask_fill_does_not_loosen_the_other_elements():
    assert not passes(np.float32([-3e38, 2]), np.float32([-3e38, 1]), TOLERANCES["float32"])


def test_minus_infinity_stands_for_the_lowest_number_and_no_other():
    masked, tolerance = np.float32([1, -np.inf]), TOLERANCES["float32"]
    assert passes(masked, np.float32([1, np.finfo(np.float32).min]), tolerance)
    assert not passes(masked, np.float32([1, -1e30]), tolerance)


def test_large_integers_are_compared_exactly():
    assert not passes(np.array([2**60 + 1]), np.array([2**60]), TOLERANCES["float32"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": floats(1, 16)}, 'names "arr_0", which is not an input. The inputs are: "x"'),
        ({"x": floats(16)}, r"the shape \(16,\), but the model takes \(1, 16\)"),
        ({"x": np.array(["a"])}, "cannot hold the value"),
        ({"x": np.array([None])}, "numpy.savez"),
    ],
)
def test_a_wrong_sample_is_explained(arrays, message, tmp_path):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(KilnError, match=message):
        fitted(load_samples(tmp_path / "s.npz", scan(save(tmp_path / "m.onnx", linear()))), {"x": (1, 16)})
