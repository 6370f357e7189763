"""`inspect`, `verify`, `why` and `doctor` on real artifacts."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from modelkiln.core.receipt import read_receipt
from tests.kit import WARP, write_model
from tests.support import copy_tree


@pytest.fixture
def model(cli):
    cli("model", write_model(Path("m.onnx")), "m.pkl", "--container", "frames")
    return Path("m.pkl")


def test_inspect(cli, model):
    rows = [line.split(None, 1) for line in cli("inspect", "m.pkl.receipt.json").out.splitlines()[1:]]
    digest = hashlib.sha256(model.read_bytes()).hexdigest()
    for row in (["kind", "model, cpu, frames"], ["sha256", digest], ["input", "x [1, 24] float32"], ["state", "whole"]):
        assert row in rows
    assert "passed" in dict(rows)["check"] and "onnxruntime" in dict(rows)["check"]
    model.write_bytes(model.read_bytes()[:-1])
    assert json.loads(cli("inspect", model, "--json", fails=True).out)["fault"] == "the file was cut short"


def test_inspect_a_pickle_with_no_receipt(cli, model):
    Path("m.pkl.receipt.json").unlink()
    found = json.loads(cli("inspect", model, "--json").out)
    assert (found["container"], found["receipt"]) == ("frames", None) and "run" in found["keys"]


def test_verify_records_a_check_that_the_build_left_out(cli):
    assert "NOT verified" in cli("model", write_model(Path("m.onnx")), "m.pkl", "--no-verify").out
    assert cli("verify", "m.pkl").out.startswith("m.pkl: whole, verified\n")
    assert {check.status for check in read_receipt(Path("m.pkl")).checks} == {"passed"}


def test_verify_a_chunked_warp_copied_elsewhere(cli):
    cli(*WARP, "--output", "built/w.pkl", "--chunk-size", "2K")
    shutil.move("built", "deployed")
    assert cli("verify", "deployed/w.pkl.chunkmanifest").out.startswith("deployed/w.pkl: whole, verified\n")


def test_verify_runs_the_artifact_and_does_not_trust_the_receipt(cli, model):
    cli("model", write_model(Path("other.onnx"), seed=1), "other.pkl", "--container", "frames")
    shutil.copyfile("other.pkl", model)
    assert "does not match its receipt: the file was edited" in cli("verify", model, fails=True).err
    receipt = json.loads(Path("m.pkl.receipt.json").read_text())
    Path("m.pkl.receipt.json").write_text(json.dumps({**receipt, **vars(read_receipt(Path("other.pkl")).artifact)}))
    assert 'output "y" differs from onnxruntime' in cli("verify", model, fails=True).err


def test_verify_refuses_a_changed_source_as_its_oracle(cli, model):
    write_model(Path("m.onnx"), seed=1)
    assert "m.onnx has changed since the build" in cli("verify", model, fails=True).err


@pytest.mark.parametrize("command", ["verify", "why"])
def test_one_bad_artifact_does_not_hide_the_others(cli, command):
    cli(*WARP, "--output", "w.pkl")
    ran = cli(command, "absent.pkl", "w.pkl", fails=True)
    assert ran.err.startswith("absent.pkl") and ran.out.startswith("w.pkl: ")


@pytest.mark.parametrize("command", ["inspect", "verify", "why"])
@pytest.mark.parametrize("name", ["absent.pkl", "folder", "text.pkl", "damaged.pkl"])
def test_bad_input_gets_one_line(cli, command, name):
    Path("folder").mkdir()
    for file in ("text.pkl", "damaged.pkl", "damaged.pkl.receipt.json"):
        Path(file).write_text("neither a pickle nor JSON")
    ran = cli(command, name, fails=True)
    assert ran.err.startswith(name) and ran.text.count("\n") == 1


@pytest.mark.parametrize("field", [{"size": 10**400}, {"size": -1}, {"variables": {"PATH": 1}}, {"checks": [{}]}])
def test_a_damaged_receipt_is_refused(cli, field):
    cli(*WARP, "--output", "w.pkl")
    (receipt := Path("w.pkl.receipt.json")).write_text(json.dumps(json.loads(receipt.read_text()) | field))
    assert "the receipt is damaged" in cli("inspect", "w.pkl", fails=True).err


def test_doctor_builds_a_trial(cli):
    rows = dict(line.split(None, 1) for line in cli("doctor").out.splitlines())
    assert rows["trial"].startswith("compiled in") and ", verified" in rows["trial"]
    assert {"python", "tinygrad", "clang", "onnxruntime", "settings"} <= rows.keys()


def test_doctor_names_the_problem(cli, tmp_path):
    (copy_tree(tmp_path / "tree") / "tinygrad/dtype.py").write_text("not Python")
    assert "PROBLEM" in (out := cli("doctor", "--compiler-tree", "tree", fails=True).out) and "dtype.py" in out
    assert "there is no CPU level" in cli("doctor", "--cpu", "pentium", fails=True).out
