"""Artifacts that only rehearse the device build must not ship as `qcom` ones."""

import shutil

import pytest

from tests.adreno_support import TREE, WARP, device_checkout
from tests.support import INSTALLED_TREE, opencl_variables


def test_qcom_refuses_mesas_code_with_or_without_a_receipt(cli, tmp_path, tmp_path_factory, session):
    built = device_checkout(tmp_path_factory, session)
    shutil.copytree(built / "models", tmp_path / "models")
    refusal, tree = "was built for qcom-ir3, not for qcom", ("--compiler-tree", built / TREE)
    assert refusal in cli("release", "build", "r.tar", "models", "--assume-fresh", "--target", "qcom", fails=True).err
    cli("release", "build", "r.tar", "models", "--assume-fresh")
    assert refusal in cli("release", "install", "r.tar", "installed", "--target", "qcom", fails=True).err
    for _ in ("with receipts", "without"):
        assert cli("release", "check", "models", *tree, "--target", "qcom", fails=True).err.count(refusal) == 2
        cli("release", "check", "models", *tree, "--target", "qcom", "--target", "qcom-ir3")
        for receipt in tmp_path.glob("models/*.receipt.json"):
            receipt.unlink()


@pytest.mark.slow
def test_qcom_refuses_what_ran_on_opencl(project):
    project.modelkiln(*WARP, "--output", "warp.pkl", "--target", "qcom", "--flags", "DEV=CL", env=opencl_variables())
    ran = project.modelkiln("release", "check", ".", "--compiler-tree", INSTALLED_TREE, "--target", "qcom", fails=True)
    assert "warp.pkl: is for CL, not for QCOM" in ran.err


def test_a_plain_opencl_artifact_is_no_rehearsal(project):
    project.modelkiln(*WARP, "--output", "warp.pkl", "--target", "opencl", env=opencl_variables())
    ran = project.modelkiln(
        "release", "check", ".", "--compiler-tree", INSTALLED_TREE, "--target", "qcom-cl", fails=True
    )
    assert "was built for opencl, not for qcom-cl" in ran.err


def test_code_for_two_architectures_is_a_fault(cli):
    cli(*WARP, "--output", "here.pkl")
    cli(*WARP, "--output", "arm.pkl", "--cpu", "cortex-a75")
    error = cli("release", "check", ".", "--compiler-tree", INSTALLED_TREE, "--target", "cpu", fails=True).err
    assert "mixes CPUs: arm.pkl is for arm64, here.pkl is for x86_64" in error
