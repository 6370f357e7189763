"""`inspect`, `run` and `diff` on an ONNX file and on what is built from it."""

import html
import json
from pathlib import Path

import numpy as np
import pytest

from modelkiln.base.files import sha256_file
from modelkiln.frontends.cli.report import content
from tests.backends.tensorrt import models
from tests.onnx_models import oracle, save

STATEFUL = """(float[batch,4] x, float[batch,4] h, float gain) => (float[batch,4] y, float[batch,4] next_h) {
    scaled = Mul(x, gain)  sum = Add(scaled, h)  next_h = Tanh(sum)  y = %s(next_h) }"""


@pytest.fixture
def built(cli, tmp_path):
    source = save(tmp_path / "net.onnx", STATEFUL % "Neg")
    cli("model", source, "net.pkl", "--variant=batch=1,2", "--constant=gain=3")
    return source


def test_inspect_describes_an_onnx_file(cli, tmp_path):
    save(tmp_path / "net.ONNX", STATEFUL % "Neg")
    shown = cli("inspect", "net.ONNX").out
    assert all(text in shown for text in ("input      x [batch, 4] float32", "output     next_h", "4: 1 Mul, 1 Add"))
    assert json.loads(cli("inspect", "net.ONNX", "--json").out)["inputs"][2] == {
        "name": "gain",
        "dtype": "float32",
        "shape": [],
    }
    Path("net.ONNX").write_text("<html>")
    assert "this is not an ONNX model" in cli("inspect", "net.ONNX", fails=True).err


def test_run_takes_and_writes_arrays(cli, built):
    x, zeros = np.arange(8, dtype=np.float32).reshape(2, 4) / 9, np.zeros((2, 4), np.float32)
    np.savez("in.npz", x=x)
    np.savez("all.npz", **(inputs := {"x": x, "h": zeros, "gain": np.array(3, np.float32)}))
    for words in (("net.pkl", "in.npz"), ("net.onnx", "all.npz")):
        assert "output     y float32 [2, 4]" in cli("run", *words, "out.npz").out
        with np.load("out.npz") as outputs:
            np.testing.assert_allclose(outputs["y"], oracle(built, inputs)["y"], atol=1e-6)

    assert 'input "h" is missing' in cli("run", "net.onnx", "in.npz", "out.npz", fails=True).err
    assert 'there is no input "gain"' in cli("run", "net.pkl", "all.npz", "out.npz", fails=True).err
    assert "would be lost" in cli("run", "net.pkl", "in.npz", "all.npz", fails=True).err
    np.savez("in.npz", x=np.zeros((3, 4)))
    assert "batch=2 takes x [2, 4]" in cli("run", "net.pkl", "in.npz", "out.npz", fails=True).err


def test_diff_holds_each_variant_to_the_oracle(cli, built, tmp_path):
    np.savez("real.npz", x=np.ones((2, 4), np.float32))
    report = json.loads(cli("diff", "net.onnx", "net.pkl", "--sample=real.npz", "--json", "--exit-code").out)
    found = [(e["name"], e["verdict"], e["inputs"]["from"], e["outputs"]["steps"]) for e in report["artifacts"]]
    assert found == [("net.pkl at batch=1", "same", "made up", 50), ("net.pkl at batch=2", "same", "samples", 1)]
    assert all(not e["interface"] and e["a"]["oracle"].startswith("onnxruntime") for e in report["artifacts"])

    save(tmp_path / "next.onnx", STATEFUL % "Abs")
    shown = cli("diff", "net.pkl", "next.onnx", "--steps=3", "--exit-code", fails=True).out
    assert "outputs DIFFER: 2" in shown and "the model changed since net.pkl was built" in shown
    np.savez("real.npz", x=np.ones((2, 4), np.float32), h=np.ones((2, 4), np.float32))
    assert "outputs DIFFER: 1" in cli("diff", "net.onnx", "next.onnx", "--sample=real.npz").out


def test_diff_sees_external_weights_and_asks_a_bare_pickle_for_its_shapes(cli, tmp_path):
    for seed, folder in enumerate("ab"):
        models.dense(tmp_path / folder / "m.onnx", batch="n", seed=seed, external=True)
    assert Path("a/m.onnx").read_bytes() == Path("b/m.onnx").read_bytes()
    assert "Give inputs with --sample" in cli("diff", "a/m.onnx", "b/m.onnx", "--exit-code", fails=True).out
    cli("model", "a/m.onnx", "m.pkl", "--shape=n=2")
    assert "external weights changed since m.pkl was built" in cli("diff", "b/m.onnx", "m.pkl").out
    Path("m.pkl.receipt.json").unlink()
    assert [cli("diff", f"{folder}/m.onnx", "m.pkl").out.split()[-2] for folder in "ab"] == ["agree:", "DIFFER:"]


def test_the_pages_headline_gives_the_metrics_verdict(cli, built):
    np.savez("real.npz", x=np.ones((1, 4), np.float32))
    cli("model", built, "one.pkl", "--shape=batch=1", "--constant=gain=3", "--sample=real.npz", "--metric=cosine>=0.99")
    cli("diff", built, "one.pkl", "--sample=real.npz", "--html=r.html")
    page = html.unescape(Path("r.html").read_text())
    assert (
        "<dt>Accuracy</dt><dd>B's metric is met</dd>" in page
        and f"real.npz, SHA-256 {sha256_file('real.npz'):.16}" in page
    )


def test_a_dropped_metric_is_not_shown_as_met():
    met = {"status": "passed", "note": ""}
    verdicts = [
        content.metric({"metrics": found})[0] for found in ({"a": met, "b": None}, {"a": None, "b": met}, {"a": met})
    ]
    assert verdicts == ["metric was dropped", "metric is met", "metric is met"]


def test_usage_errors_point_to_their_own_command(cli, tmp_path):
    assert (
        "(did you mean --shape?). See `modelkiln model --help`" in cli("model", "a", "b", "--shapes=x", fails=True).err
    )
    assert "See `modelkiln release status --help`" in cli("release", "status", "a", "--nothing", fails=True).err
    save(tmp_path / "net.onnx", STATEFUL % "Neg")
    assert cli("model", "net.onnx", "net.pkl", fails=True).err.endswith('shapes={"batch": 1} or --shape batch=1.\n')
    assert "warp.pkl: " in cli("warp", "warp.pkl", "--frame", "64x48", "--warp-to", "32x16").out
