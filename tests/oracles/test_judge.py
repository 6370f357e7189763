"""The judgement of outputs, with the oracle's own results standing for an artifact's."""

import numpy as np
import onnx
import pytest

from modelkiln.backends.tinygrad.worker.checks import stored_calls
from modelkiln.onnx.preflight import scan
from modelkiln.oracles.expected import expect
from modelkiln.oracles.judge import judge
from modelkiln.oracles.rounding import measure
from modelkiln.oracles.runtimes import OnnxRuntime, ReferenceEvaluator
from modelkiln.oracles.samples import Sample
from modelkiln.oracles.tolerance import tolerance_for
from tests.onnx_models import floats, save
from tools.benchmarks.planted_faults import models
from tools.benchmarks.planted_faults.trial import RIGHT, Trial

TOP = """(float[40,4] x) => (float[20,4] rows, float[20,1] scores) {
    all = MatMul(x, w) scores, at = TopK<axis=0>(all, k) flat = Squeeze(at, one) rows = Gather(x, flat)
}"""


class Checked:
    def __init__(self, path, samples=(), **overrides):
        model = scan(path)
        self.expected = expect(model, path, {port.name: port.shape for port in model.graph.inputs}, samples=samples)
        self.tolerance = tolerance_for(model, **overrides)
        self.rounding = measure(self.expected, model, path, {}, self.tolerance.arithmetic)

    def __call__(self, **changes):
        calls = self.expected.calls
        actual = [{n: changes.get(n, np.copy)(a).astype(a.dtype) for n, a in call.outputs.items()} for call in calls]
        return judge(self.expected, actual, self.tolerance, self.rounding)


def test_a_small_part_is_judged_at_its_own_scale_and_named(tmp_path):
    onnx.save(models.driving().model, tmp_path / "m.onnx")
    verdict = Checked(tmp_path / "m.onnx", precision="float16")(outputs=lambda y: y * np.repeat([1, 1.05], [192, 128]))
    assert verdict.failure.subject == '"outputs"[192:320] (hidden_state)'


def test_atol_does_not_reach_integers_and_a_wide_one_is_weak(tmp_path):
    text = "(float[50,4] x) => (int64[50,1] label, float[50,2] y) { y = MatMul(x, w) label = ArgMax<axis=1>(y) }"
    checked = Checked(save(tmp_path / "m.onnx", text, w=floats(4, 2)), atol=100)
    assert checked(label=lambda label: 1 - label).failure
    assert checked().weak == 'zeros would pass for "y"'


def test_generated_inputs_run_beside_a_sample_of_zeros(tmp_path):
    path = save(tmp_path / "m.onnx", "(float[2,4] x) => (float[2,4] y) { y = MatMul(x, w) }", w=floats(4, 4))
    assert Checked(path, [Sample("zeros", {"x": np.zeros((2, 4), "f")})])(y=np.zeros_like).failure


def test_tied_rows_may_trade_places_on_a_device_too_but_a_wrong_row_fails(tmp_path):
    x = floats(20, 4).repeat(2, 0)
    x[:, 3] = np.arange(40)
    path = save(tmp_path / "m.onnx", TOP, w=np.float32([[1], [2], [3], [0]]), k=[20], one=[1])
    checked = Checked(path, [Sample("pairs", {"x": x})])
    stored_calls.keep_for_the_device(
        stored_calls.StoredCalls(checked.expected, checked.tolerance, checked.rounding(False)), tmp_path / "m"
    )
    stored = stored_calls.read(tmp_path / "m")

    def with_rows(order):
        actual = [dict(call.outputs) for call in stored.expected.calls]
        actual[0]["rows"] = actual[0]["rows"][[*order, *range(len(order), 20)]]
        return judge(stored.expected, actual, stored.tolerance, lambda _: stored.rounding)

    swapped = with_rows([1, 0, 3, 2])
    assert not swapped.failure and not swapped.weak and "near ties" in swapped.note
    assert with_rows([0, 0]).failure and with_rows([2, 3, 0, 1]).failure


def test_a_uint8_resize_may_be_one_level_off(tmp_path):
    text = """(uint8[1,1,12,12] x) => (float[1,1,7,7] y) { r = Resize<mode="linear">(x, , , size) y = Cast<to=1>(r) }"""
    checked = Checked(save(tmp_path / "m.onnx", text, size=[1, 1, 7, 7]))
    verdict = checked(y=lambda y: y + (y % 2))
    assert not verdict.failure and not verdict.weak and "measured rounding" in verdict.note
    assert checked(y=lambda y: y + 8).failure


def test_a_half_graph_that_onnxruntime_refuses_runs_as_a_float32_copy(tmp_path):
    text = "(float16[4,8] x) => (float16[4,8] y) { m = MatMul(x, w) y = LayerNormalization(m, g) }"
    checked = Checked(save(tmp_path / "m.onnx", text, w=floats(8, 8, dtype=np.float16), g=floats(8)))
    assert "float32 copy" in checked.expected.oracle and checked.rounding(False).noise[0]["y"].any()
    assert checked(y=lambda y: y * 1.06).failure


@pytest.mark.parametrize(
    ("name", "precision"), [("driving", "fp16"), ("top_rows", "fp16"), ("segmenter", "fp32"), ("deep", "int8-dynamic")]
)
def test_no_planted_fault_is_verified_and_no_right_model_refused(name, precision, session, tmp_path):
    models.write(subject := models.SYNTHETIC[name](), precision, tmp_path / "m.onnx")
    results = list(Trial(subject, tmp_path / "m.onnx", session).results(seed=1, share=0.5))
    assert [r for r in results if r.fault == RIGHT and r.outcome == "refused"] == []
    large = [result for result in results if result.is_large]
    assert len(large) >= 10 and [result for result in large if result.outcome == "verified"] == []
    if precision.startswith("int8"):
        assert {result.outcome for result in large if result.check == "tinygrad"} == {"refused"}


@pytest.mark.parametrize("runtime", [OnnxRuntime, ReferenceEvaluator])
@pytest.mark.parametrize("opset", [8, 17])
def test_measured_rounding_is_repeatable_and_only_grows(tmp_path, runtime, opset):
    text = "(float[70000] x) => (float[70000] y) { y = Tanh(x) }"
    model = scan(path := save(tmp_path / "m.onnx", text, opset=opset))
    expected = expect(model, path, {"x": (70000,)}, runtimes=[runtime])
    first, second = (measure(expected, model, path, {}, "float32") for _ in range(2))
    brief, whole, at_once = (each.noise[0]["y"] for each in (first(True), first(False), second(False)))
    np.testing.assert_array_equal(whole, at_once)
    assert (whole >= brief).all() and 1e-6 < brief.mean() < whole.mean() < 4e-6
