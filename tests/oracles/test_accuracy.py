"""Folders of samples, their own outputs, a reference model and metrics."""

import numpy as np
import pytest

from modelkiln import KilnError
from modelkiln.core.receipt import read_receipt
from modelkiln.onnx.accuracy import checked_metrics, threshold
from modelkiln.oracles.calls import Call, Expected
from modelkiln.oracles.metrics import accuracy
from modelkiln.oracles.parts import Layout
from tests.onnx_models import floats, save

LINEAR = "(float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }"
WEIGHTS = floats(8, 8)


def lay_out(folder, **outputs):
    save(folder / "float.onnx", LINEAR, w=WEIGHTS)
    save(folder / "coarse.onnx", LINEAR, w=np.round(WEIGHTS))
    (folder / "real data").mkdir()
    for number in range(5):
        x = floats(4, 8, seed=number)
        np.savez(folder / f"real data/{number}.npz", x=x, **{name: make(x) for name, make in outputs.items()})


def test_a_model_that_strays_from_its_reference_is_refused(cli, tmp_path):
    lay_out(tmp_path)
    build = ("model", "coarse.onnx", "m.pkl", "--sample=real data", "--reference=float.onnx")
    assert 'on 5 samples against float.onnx, cosine of "y" is 0.9' in cli(*build, fails=True).err
    cli(*build, "--metric=top1>=0.5,max_error<=9")
    x = np.concatenate([floats(4, 8, seed=number) for number in range(5)])
    agreement = np.mean((x @ WEIGHTS).argmax(1) == (x @ np.round(WEIGHTS)).argmax(1))
    assert f'top1 of "y" is {agreement:.4g},' in read_receipt(tmp_path / "m.pkl").checks[1].note
    cli("expect", "coarse.onnx", "m.npz", *build[3:])
    assert "against float.onnx" in cli("model", "coarse.onnx", "m.pkl", "--expected=m.npz", fails=True).err


@pytest.mark.slow
def test_scons_scores_labels_with_a_function_and_sees_a_new_sample(project):
    lay_out(project / ".", y=lambda x: (x @ WEIGHTS).argmax(1))
    project.write(
        "score.py", "def hits(got, want): return sum((g.argmax(1) == w).all() for g, w in zip(got, want)) / len(got)"
    )
    project.sconstruct('env.TinygradModel("m.pkl", "float.onnx", sample="real data", metric="score.py:hits(y)>=1")')
    assert project.scons().compiled == ["m.pkl"]
    np.savez(project / "real data/new.npz", x=floats(4, 8), y=[9, 9, 9, 9])
    assert "hits is 0.8333" in project.scons(fails=True).text


def test_a_samples_outputs_check_an_operator_that_no_oracle_has(cli, tmp_path):
    save(tmp_path / "m.onnx", "(double[8] x) => (double[8] y) { y = com.microsoft.QuickGelu<alpha=1.0>(x) }")
    x = floats(8, dtype=np.float64)
    np.savez(tmp_path / "right.npz", x=x, y=x / (1 + np.exp(-x)))
    np.savez(tmp_path / "wrong.npz", x=x, y=x)
    assert ", verified" in cli("model", "m.onnx", "m.pkl", "--sample=right.npz").out
    both = ("--sample=right.npz", "--sample=wrong.npz")
    assert "differs from the sample's own outputs" in cli("model", "m.onnx", "m.pkl", *both, fails=True).err


@pytest.mark.parametrize(("integers", "agreement"), [("labels", 0.5), ("levels", 0.5), ("steps", 1)])
def test_top1_reads_eight_bits_as_scores_only_from_a_quantizer(integers, agreement):
    got, want = np.array([[2, 0, 1, 1]], np.uint8), np.array([[2, 1, 0, 1]], np.uint8)
    expected = Expected(None, "", [Call({}, {"y": want}, "sample")], layouts={"y": Layout(integers)})
    assert f'top1 of "y" is {agreement},' in accuracy(expected, [{"y": got}], ["top1>=0.9"])[0].note


@pytest.mark.parametrize("text", ["top1>=0.98", " Top-1 >= 98% ", "TOP1>=.98,"])
def test_a_threshold_may_be_written_loosely(text):
    (metric,) = checked_metrics(text, None, True)
    assert threshold(metric) == threshold("top1>=0.98")


@pytest.mark.parametrize("text", ["top1", "top1<=0.5", "top1>=98", "psnr>=30", "cosine>=nan", "f.py:g", 3])
def test_a_wrong_threshold_is_explained(text):
    with pytest.raises(KilnError, match=r'metric is .* Write "top1>=0.98"'):
        checked_metrics(text, None, True)
