"""The check of a quantized model, layer by layer, and `precision="int8"`."""

import numpy as np
import pytest

import modelkiln
from modelkiln.core.receipt import read_receipt
from modelkiln.onnx.preflight import scan
from modelkiln.oracles.runtimes import OnnxRuntime
from tests.onnx_models import floats, linear, save
from tests.support import copy_tree

BYTES = np.random.default_rng(0).integers(-127, 128, (32, 32), np.int8)
STEP = {"s": np.float32(0.02), "z": np.uint8(128)}


def test_the_oracles_products_of_large_bytes_do_not_saturate(tmp_path):
    text = "(uint8[1,64] x) => (int32[1,4] y) { y = MatMulInteger(x, w) }"
    path = save(tmp_path / "m.onnx", text, w=np.full((64, 4), 127, np.int8))
    assert (OnnxRuntime(scan(path), path).run({"x": np.full((1, 64), 255, np.uint8)})["y"] == 255 * 127 * 64).all()


def test_a_quantized_model_with_state_is_checked_layer_by_layer(cli, tmp_path):
    text = """(float[8,32] x, float[8,32] h) => (float[8,32] next_h) {
        a = Add(x, h) q, scale, zero = DynamicQuantizeLinear(a) p = QLinearMatMul(q, scale, zero, w, ws, wz, s, z)
        d = DequantizeLinear(p, s, z) next_h = Tanh(d)
    }"""
    save(tmp_path / "m.onnx", text, w=BYTES, ws=np.float32(0.002), wz=np.int8(0), **STEP)
    assert ", verified" in cli("model", "m.onnx", "m.pkl").out
    (check,) = read_receipt(tmp_path / "m.pkl").checks
    assert "layer by layer" in check.note and "float32, rtol 0.001" in check.note and "also on zeros" in check.note
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.pkl", "m.pkl.receipt.json"]


@pytest.mark.slow
def test_a_fault_of_less_than_a_step_is_refused_at_its_quantizer(cli, tmp_path):
    text = """(float[8,32] x) => (float[8,32] y) {
        t = Tile(x, once) q = QuantizeLinear(t, s, z) y = DequantizeLinear(q, s, z)
    }"""
    save(tmp_path / "m.onnx", text, once=[1, 1], **STEP)
    with (copy_tree(tmp_path / "tree") / "tinygrad/tensor.py").open("a") as file:
        file.write("\nTensor.repeat = lambda x, repeats: x * 1.005\n")
    build = ("model", "m.onnx", "m.pkl", "--compiler-tree=tree")
    assert 'node "q" (QuantizeLinear) differs from onnxruntime' in cli(*build, fails=True).err
    cli(*build, "--rtol=0.03")


def write_samples(folder, gain=1):
    folder.mkdir(exist_ok=True)
    for number in range(4):
        np.savez(folder / f"{number}.npz", x=floats(1, 16, seed=number) * gain)


def test_int8_is_calibrated_on_the_samples_and_held_to_the_float_model(cli, tmp_path):
    save(tmp_path / "m.onnx", linear())
    write_samples(tmp_path / "real")
    build = ("model", "m.onnx", "m.pkl", "--precision=int8", "--sample=real")
    assert ", verified" in cli(*build).out
    receipt, x = read_receipt(tmp_path / "m.pkl"), floats(1, 16)
    assert 'against m.onnx, cosine of "y" is' in receipt.checks[1].note
    assert receipt.details["quantized"] == {"MatMul": 1}
    assert 1e-4 < np.abs(modelkiln.run(tmp_path / "m.pkl", x=x)["y"] - x @ floats(16, 16)).max() < 0.2
    assert "not accurate enough" in cli(*build, "--metric=max_error<=1e-4", fails=True).err


@pytest.mark.slow
def test_int8_is_reproducible_and_follows_its_samples(cli, tmp_path):
    save(tmp_path / "m.onnx", linear(1))
    write_samples(tmp_path / "real")
    build = ("model", "m.onnx", "m.pkl", "--precision=int8", "--sample=real")
    assert "QuantizeLinear" in cli(*build, "--print-passes").out
    cli(*build)
    cli("verify", "m.pkl")
    first = (tmp_path / "m.pkl").read_bytes()
    assert "compiled" in cli(*build, "--no-verify").out and (tmp_path / "m.pkl").read_bytes() == first
    write_samples(tmp_path / "real", gain=3)
    assert "compiled" in cli(*build).out and (tmp_path / "m.pkl").read_bytes() != first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "int8 needs samples"),
        (["--sample=real", "--expected=m.npz"], "cannot go with expected="),
        (["--sample=real"], 'already quantized: it has node "q"'),
    ],
)
def test_what_int8_cannot_do_is_explained(options, message, cli, tmp_path):
    save(tmp_path / "m.onnx", "(float[1,16] x) => (uint8[1,16] q) { q = QuantizeLinear(x, s, z) }", **STEP)
    write_samples(tmp_path / "real")
    assert message in cli("model", "m.onnx", "m.pkl", "--precision=int8", *options, fails=True).err
