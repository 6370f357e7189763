"""`outputs`, `state`, `reshape` and `random_inputs`: the options that change what a model takes and returns."""

from pathlib import Path

import numpy as np
import pytest

import modelkiln
from modelkiln.core.receipt import read_receipt
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.preflight import scan
from modelkiln.oracles.runtimes import OnnxRuntime
from tests.onnx_models import floats, save

POLICY = """(float[1,4] x, float[1,4] h_in, float[1] heat) => (float[1,4] drawn, float[1,4] best, float[1,4] h_out) {
    h = Add(x, h_in) h_out = Tanh(h) best = Neg(h_out) n = RandomNormalLike(best) m = Mul(n, heat) drawn = Add(best, m)
}"""


def test_chosen_outputs_with_state_at_another_size(cli):
    save("m.onnx", POLICY)
    assert 'outputs=["best", "h_out"]' in cli("model", "m.onnx", "m.pkl", fails=True).err
    options = ["--output-name=best", "--output-name=h_out", "--state=h_in=h_out", "--shape=x=3x4", "--shape=h_in=3x4"]
    assert "reshape=True" in cli("model", "m.onnx", "m.pkl", *options, fails=True).err
    cli("model", "m.onnx", "m.pkl", *options, "--reshape")
    receipt, x = read_receipt(Path("m.pkl")), floats(3, 4)
    assert receipt.details["state"] == {"h_in": "h_out"}
    assert "32 calls" in receipt.checks[0].note
    outputs = modelkiln.run("m.pkl", x=x, h_in=x)
    assert list(outputs) == ["best", "h_out"]
    np.testing.assert_allclose(outputs["h_out"], np.tanh(2 * x), atol=1e-5)


def test_noise_becomes_an_input_of_its_operands_shape(cli):
    save("m.onnx", POLICY, opset=9)
    cli("model", "m.onnx", "m.pkl", "--random-inputs")
    assert read_receipt(Path("m.pkl")).details["noise"] == {"noise_0": "normal"}
    x, noise = floats(1, 4), floats(1, 4, seed=1)
    outputs = modelkiln.run("m.pkl", x=x, h_in=x, heat=[0.5], noise_0=noise)
    np.testing.assert_allclose(outputs["drawn"], noise / 2 - np.tanh(2 * x), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--output-name=bets"], 'The outputs are: "drawn", "best", "h_out"'),
        (["--output-name=best", "--state=h_in=h_out"], '"h_out", which outputs leaves out'),
        (["--state=x=best", "--state=h_in=best"], "to two inputs"),
        (["--random-inputs", "--state=heat=best"], 'its output "best" is float32 (1, 4)'),
    ],
)
def test_refusals(cli, options, cause):
    save("m.onnx", POLICY)
    assert cause in cli("model", "m.onnx", "m.pkl", *options, fails=True).err


def test_the_rewritten_operators_draw_from_the_same_distributions(tmp_path):
    """The check cannot show this, as its oracle runs the rewritten graph too."""
    text = """(float[1,3] logits, float16[20000] p) => (int32[1,20000] a, float16[20000] b, float[20000] c, float16[20000] d) {
        a = Multinomial<sample_size=20000>(logits) b = Bernoulli(p) c = RandomUniform<low=2.0, high=6.0, shape=[20000]>()
        d = RandomNormalLike<mean=3.0, scale=2.0>(p) u = Identity(unused)
    }"""  # noqa: E501
    path = save(tmp_path / "m.onnx", text, unused=floats(600, 600))
    model, random = scan(path, interface=Interface(random_inputs=True)), np.random.default_rng(0)
    assert list(model.noise.values()) == ["uniform", "uniform", "uniform", "normal"]
    assert not model.graph.weights
    noise = [random.random(size, "f4") for size in (60000, 20000, 20000)] + [random.standard_normal(20000, "f4")]
    inputs = {"logits": np.log(np.float32([[1, 2, 7]])), "p": np.full(20000, 0.25, "f2")}
    a, b, c, d = OnnxRuntime(model, path).run(inputs | dict(zip(model.noise, noise, strict=True))).values()
    np.testing.assert_allclose(np.bincount(a[0]) / 20000, [0.1, 0.2, 0.7], atol=0.01)
    found = [b.mean(dtype="f8"), c.min(), c.max(), d.mean(dtype="f8"), d.std(dtype="f8")]
    np.testing.assert_allclose(found, [0.25, 2, 6, 3, 2], atol=0.04)


def test_a_large_weight_is_read_in_place(tmp_path):
    weight, x = floats(600, 600), floats(1, 600)
    text = "(float[1,600] x) => (float[1,600] y, float[1,600] z) { y = MatMul(x, w) z = Neg(x) }"
    path = save(tmp_path / "m.onnx", text, w=weight)
    outputs = OnnxRuntime(scan(path, interface=Interface(["y"])), path).run({"x": x})
    assert list(outputs) == ["y"]
    np.testing.assert_allclose(outputs["y"], x @ weight, atol=1e-3)


def test_narrow_integers_are_passed_as_bytes(cli):
    save("m.onnx", "(int4[3] x) => (uint4[3] y) { f = Cast<to=1>(x) a = Abs(f) y = Cast<to=21>(a) }", opset=21)
    assert ", verified" in cli("model", "m.onnx", "m.pkl").out
    y = modelkiln.run("m.pkl", x=np.int8([-8, 7, -1]))["y"]
    assert (y.dtype, y.tolist()) == (np.uint8, [8, 7, 1])


def test_opset_6_broadcasts_along_an_axis(cli):
    text = "(float[2,3,3] x) => (float[2,3,3] y) { y = Add<broadcast=1, axis=1>(x, b) }"
    save("m.onnx", text, opset=6, b=(b := floats(3)))
    cli("model", "m.onnx", "m.pkl")
    np.testing.assert_allclose(modelkiln.run("m.pkl", x=(x := floats(2, 3, 3)))["y"], x + b[:, None])
