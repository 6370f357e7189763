"""The comma device's build, on OpenCL and with the device's packages, from the laptop's recording to its import."""

import shutil

import pytest

from modelkiln.core.receipt import read_receipt
from tests.bare_python import bare_python
from tests.comma_models import driving
from tests.end_to_end.test_root_build import WARPS, copy_checkout, names
from tests.support import Project, need, opencl_variables
from tools import fetch

MODELS = ["driving_tinygrad.pkl", "resnet18_tinygrad.pkl"]
PACKAGE = ".cache/qcom-artifact-package"


def checkout(project):
    copy_checkout(project)
    try:
        for name in ("tinygrad", "resnet18", "class_names"):
            (project / "third_party" / name).symlink_to(fetch.fetch(name))
    except Exception as error:
        need(False, f"the pinned downloads are out of reach: {error}")
    driving(project / "modeld/models/driving.onnx")
    return project


@pytest.mark.slow
def test_record_build_package_and_import(project, tmp_path, new_cache):
    variables = {**opencl_variables(), "MODELKILN_PYTHON": bare_python(tmp_path / "bare")}
    device, laptop = checkout(project), checkout(Project(tmp_path / "laptop", new_cache()))
    laptop.scons("-j8", "expected")
    for file in laptop.folder.glob("modeld/models/*.expected.npz"):
        assert file.stat().st_size < 200_000
        shutil.copy(file, device / "modeld/models")

    ran = device.scons("-j8", "MODELKILN_TARGET=qcom-cl", env=variables)
    assert names(ran.compiled) == sorted([*WARPS, *MODELS])
    assert ran.out.count(", verified") == 6
    for name in MODELS:
        receipt = read_receipt(device / "modeld/models" / name)
        assert "(recorded)" in receipt.checks[0].note and receipt.details["counts"]["read_image"]
        assert receipt.key.tagged("library").keys() == {"Python", "numpy"}
    assert "recorded 6 artifacts" in device.scons("package", "MODELKILN_TARGET=qcom-cl", env=variables).out

    shutil.copytree(device / PACKAGE, laptop / PACKAGE)
    cross = ("-j8", "COMMA_LAPTOP_CROSS_BUILD=1")
    assert "was built for the qcom-cl target" in laptop.scons(*cross, "MODELKILN_TARGET=qcom", fails=True).err
    ran = laptop.scons(*cross, "MODELKILN_TARGET=qcom-cl")
    assert (ran.compiled, ran.out.count(": imported"), ran.out.count(", verified")) == ([], 6, 6)
    for name in (*WARPS, *MODELS):
        assert (laptop / "modeld/models" / name).read_bytes() == (device / "modeld/models" / name).read_bytes()

    with open(laptop / "modeld/models/driving.expected.npz", "ab") as file:
        file.write(b"\0")
    assert "driving.expected.npz changed" in laptop.scons(*cross, "MODELKILN_TARGET=qcom-cl", fails=True).err
