"""`modelkiln harden` and the builder option, on files."""

import hashlib
import json
import shutil

import pytest

from tests.adreno_support import receipt_of, write_model

CALL_BOTH = """
import hashlib, numpy, modelkiln
x = numpy.random.default_rng(1).normal(size=(1, 4, 8, 8))
for name in ("in.pkl", "out.pkl"):
    print(modelkiln.run(name, verify=False, x=x)["y"].tolist())
"""
FUSED = """
import modelkiln

def build():
    return {
        "run_policy": modelkiln.Capture(lambda x: x.sum(0), {"x": ((4, 4), "float32")}, oracle=lambda x: x.sum(0)),
        (64, 48): modelkiln.Capture.warp(modelkiln.Nv12.for_camera(64, 48), (32, 16)),
        "execution_device": "CPU",
    }
"""


@pytest.mark.slow
def test_the_receipt_has_the_payloads_and_the_original(hcq, cli, tmp_path):
    report = receipt_of(hcq / "hardened.pkl")["details"]["bounded_wait"]
    assert report["original_sha256"] == hashlib.sha256((hcq / "original.pkl").read_bytes()).hexdigest()
    assert (report["status"], len(report["captures"]["run"]["payload_sha256"])) == ("rewritten", 5)

    again = cli("harden", hcq / "hardened.pkl", "again.pkl", "--timeout", 1)
    assert again.out.startswith("again.pkl: already bounded: 3 waits (1 fence, 2 ring space) exit 73 after 1 s")
    assert (tmp_path / "again.pkl").read_bytes() == (hcq / "hardened.pkl").read_bytes()
    assert "bounded wait: passed" in cli("verify", "again.pkl").out


@pytest.mark.slow
@pytest.mark.parametrize("container", ["frames", "arena"])
def test_a_model_keeps_its_container_and_its_outputs_to_the_bit(hcq, cli, tmp_path, container):
    write_model(tmp_path / "net.onnx")
    cli("model", "net.onnx", "in.pkl", "--target", "cpu-hcq", "--container", container, "--chunk-size", "8K")
    assert "out.pkl: rewritten" in cli("harden", "in.pkl", "out.pkl").out
    (tmp_path / "out.pkl.receipt.json").unlink()
    assert json.loads(cli("inspect", "--json", "out.pkl").out)["container"] == container
    before, after = hcq.python("-c", CALL_BOTH, cwd=tmp_path).out.splitlines()
    assert before == after and len(set(json.loads(after)[0])) == 4


@pytest.mark.slow
def test_the_builder_option_bounds_every_capture_of_a_fused_artifact(project):
    project.write("fused.py", FUSED)
    project.sconstruct(
        'env.TinygradCapture("fused.pkl", "fused.py", MODELKILN_TARGET="cpu-hcq", MODELKILN_BOUNDED_WAIT=5)'
    )
    assert project.scons().compiled == ["fused.pkl"]
    receipt = receipt_of(project / "fused.pkl")
    assert "option bounded_wait: 5.0" in receipt["key_text"]
    assert {check["status"] for check in receipt["checks"]} == {"passed"}
    captures = receipt["details"]["bounded_wait"]["captures"]
    assert {name: capture["waits"]["fence"] for name, capture in captures.items()} == {"run_policy": 1, "(64, 48)": 1}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (
            ["in.pkl", "out.pkl", "--captures", 3],
            "in.pkl: cannot bound its waits: it holds 1 captures, not the expected 3",
        ),
        (
            ["in.pkl", "out.pkl", "--device", "qcom"],
            "in.pkl: cannot bound its waits: it uses CPU, not the expected QCOM",
        ),
        (["in.pkl", "out.pkl", "--timeout", "nan"], "out.pkl: --timeout is nan. Give a number of seconds"),
        (["cut.pkl", "out.pkl"], "cut.pkl: "),
        (["absent.pkl", "out.pkl"], "absent.pkl: no such file"),
        (["out.pkl", "out.pkl"], "out.pkl: is also one of its own sources"),
    ],
)
def test_a_refusal_leaves_the_earlier_output(hcq, cli, tmp_path, arguments, error):
    shutil.copy(hcq / "original.pkl", tmp_path / "in.pkl")
    (tmp_path / "cut.pkl").write_bytes((hcq / "original.pkl").read_bytes()[:-40])
    (tmp_path / "out.pkl").write_bytes(b"earlier")
    ran = cli("harden", *arguments, fails=True)
    assert error in ran.err and ran.err.count("\n") == 1
    assert (tmp_path / "out.pkl").read_bytes() == b"earlier"
