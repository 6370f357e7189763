"""`modelkiln package attest`, on a compiler tree whose GPU is a fake that runs the kernels on the host."""

import json
from pathlib import Path

import pytest

from modelkiln import KilnError, Target
from modelkiln.backends.tinygrad.recipes.capture import CaptureRecipe
from modelkiln.base.signing import generate_key
from modelkiln.core.pipeline import build
from modelkiln.shipping.packages.imported import import_of
from tests.adreno_support import (
    ARTIFACTS,
    RUNTIME,
    TREE,
    append,
    edit_json,
    linked_copy,
    quietly,
    receipt_of,
    rewrite,
    warp_command,
)

EVIDENCE = Path("package/evidence.json")
IMPORT = [*warp_command(), "--package", "package"]
HARMLESS = "PRIORITY = 1\n"


@pytest.fixture(scope="module")
def attested(device, session, tmp_path_factory):
    """A checkout with a harmless edit to the runtime, and a signed package with the evidence for it."""
    top = linked_copy(device, tmp_path_factory.mktemp("attested"))
    generate_key(top / "key")
    quietly(session, "package", "record", top / "package", *(top / name for name in ARTIFACTS), "--sign", top / "key")
    append(top / TREE / RUNTIME, HARMLESS)
    trees = ("--before", device / TREE, "--compiler-tree", top / TREE)
    assert "are the same before and after" in quietly(
        session, "package", "attest", top / "package", *trees, "--sign", top / "key"
    )
    return top


@pytest.mark.slow
def test_evidence_admits_its_own_edit_and_no_other(attested, cli, refusal):
    linked_copy(attested, Path())
    assert "imported in" in cli(*IMPORT, "--trusted-keys", "key.pub").out
    assert receipt_of("models/warp.pkl")["details"]["package"]["attested_edits"] == [RUNTIME]
    assert json.loads(EVIDENCE.read_text())["outputs"].keys() == {"net.pkl", "warp.pkl"}

    Path(f"{EVIDENCE}.sig").unlink()
    assert "evidence.json: not signed" in refusal(*IMPORT, "--trusted-keys", "key.pub")
    append(Path(TREE, RUNTIME), "PRIORITY = 2\n")
    assert "ops_qcom.py changed" in refusal(*IMPORT)


def row(evidence, index):
    return evidence["outputs"]["warp.pkl"][index]


FAULTS = {
    "was made for another manifest": lambda e: e.update(manifest_sha256="0" * 64),
    "evidence.json is not in format 1": lambda e: e.update(version=2),
    "has no outputs for net.pkl": lambda e: e["outputs"].pop("net.pkl"),
    "has no outputs on inputs A, B, A": lambda e: e["outputs"]["warp.pkl"].pop(),
    "changes the output of warp.pkl on input B": lambda e: row(e, 1).update(after="0" * 64),
    "differs between two runs on input A": lambda e: row(e, 2).update(before="0" * 64, after="0" * 64),
    "is the same on inputs A and B": lambda e: row(e, 1).update(row(e, 0), input="B"),
    "tinygrad/tensor.py, which is not a runtime file": lambda e: e["edits"].update(
        {"tinygrad/tensor.py": [None, None]}
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_evidence_that_shows_nothing_is_refused(attested, refusal, cause):
    linked_copy(attested / "package", Path("package"))
    edit_json(EVIDENCE, FAULTS[cause])
    assert cause in refusal("package", "verify", "package")


@pytest.mark.slow
def test_an_edit_that_changes_an_output_gets_no_evidence(on_device, device, cli, refusal):
    cli("package", "record", "package", "models/warp.pkl")
    rewrite(Path(TREE, RUNTIME), lambda data: data.replace(b"FAULTY = False", b"FAULTY = True"))
    attest = ("package", "attest", "package", "--before", device / TREE, "--compiler-tree", TREE)
    assert "the edit changes the output of warp.pkl on input A" in refusal(*attest)
    assert not EVIDENCE.exists()


FUSED = """
import modelkiln

def build(model):
    warp = modelkiln.Capture.warp(modelkiln.Nv12.for_camera(64, 48), (32, 16), border_fill=16, transform_device="NPY")
    return {"run_policy": modelkiln.Capture.onnx(model), (64, 48): warp}
"""


@pytest.mark.slow
def test_a_fused_file_is_attested_and_imported_until_its_script_changes(on_device, device, cli, session):
    (script := Path("fused.py").absolute()).write_text(FUSED)
    top, target = script.parent, Target("qcom-ir3", compiler_tree=Path(TREE).absolute())
    recipe = CaptureRecipe(
        output=top / "fused.pkl", target=target, script=script, files={"model": top / "models/net.onnx"}
    )
    assert [check.status for check in build(recipe, session).receipt.checks] == ["passed", "passed", "not run"]
    cli("package", "record", "package", "fused.pkl")
    append(Path(TREE, RUNTIME), HARMLESS)
    cli("package", "attest", "package", "--before", device / TREE, "--compiler-tree", TREE)

    append(script, "# a comment\n")
    imported = import_of(recipe, top, top / "package", None)
    assert build(imported, session).how == "imported"
    append(script, "EDITED = 1\n")
    with pytest.raises(KilnError, match=r"fused\.pkl is out of date: fused\.py changed"):
        build(imported, session)


def test_what_cannot_be_attested_is_refused_before_anything_runs(on_device, device, attested, cli):
    def error(before, package="package"):
        return cli("package", "attest", package, "--before", before, "--compiler-tree", TREE, fails=True).err

    assert "already matches the compiler tree" in error(device / TREE)
    append(Path(TREE, RUNTIME), HARMLESS)
    assert "did not build this package (tinygrad/runtime/ops_qcom.py differs)" in error(TREE)
    assert "is signed, so its evidence must be too" in error(device / TREE, attested / "package")
    append(Path(TREE, "tinygrad/runtime/support/compiler_mesa.py"), HARMLESS)
    assert "compiler_mesa.py is no runtime file" in error(device / TREE)
