"""Device -> package -> laptop, as docs/devices.md walks it, with real QCOM pickles from the qcom-ir3 target."""

import shutil
from pathlib import Path

import pytest

from tests.adreno_support import ARTIFACTS, TREE, device_checkout, linked_copy, rewrite, write_model
from tests.support import Project

SCONSCRIPT = """
import modelkiln
Import("env")
warp = env.TinygradWarp(
    "warp.pkl", frame=modelkiln.Nv12.for_camera(64, 48), size=(32, 16), border_fill=16, transform_device="NPY"
)
model = env.TinygradModel("net.pkl", "net.onnx", container="frames")
env.ArtifactPackage("#{package}", [warp, model], require=ARGUMENTS.get("require"))
"""
SCONSTRUCT = f"""
env.Replace(MODELKILN_TARGET="qcom-ir3", MODELKILN_COMPILER_TREE="#{TREE}", MODELKILN_TRUSTED_KEYS="#trusted-keys")
SConscript("models/SConscript", exports="env")
"""
# The laptop has no compiler to find.
CROSS = {"COMMA_LAPTOP_CROSS_BUILD": 1, "PATH": "/nonexistent", "CC": "absent"}


@pytest.mark.slow
@pytest.mark.parametrize("package", [".cache/qcom-artifact-package", "qcom.tar.gz"])
def test_a_laptop_imports_what_the_device_built(tmp_path, tmp_path_factory, session, new_cache, package):
    built = device_checkout(tmp_path_factory, session)
    # The device shares the cache in which these artifacts were compiled. The laptop's is empty.
    device = Project(tmp_path / "data/openpilot", session.variables["MODELKILN_CACHE"])
    laptop = Project(tmp_path / "home/my fork", new_cache())
    for checkout in (device, laptop):
        linked_copy(built / TREE, checkout / TREE)
        write_model(checkout / "models/net.onnx")
        checkout.write("models/SConscript", SCONSCRIPT.format(package=package))
        checkout.sconstruct(SCONSTRUCT)

    device.modelkiln("keygen", key := tmp_path / "key")
    shutil.copy(f"{key}.pub", laptop / "trusted-keys")
    assert "recorded 2 artifacts, version 2, signed" in device.scons(env={"MODELKILN_SIGNING_KEY": key}).out
    assert "recorded" not in device.scons(env={"MODELKILN_SIGNING_KEY": key}).out

    assert "there is no package here. On the device, run: " in laptop.scons(env=CROSS, fails=True).err
    (shutil.copytree if (device / package).is_dir() else shutil.copy)(device / package, laptop / package)
    ran = laptop.scons("-j2", env=CROSS)
    assert ran.out.count(": imported in ") == 2 and not ran.compiled
    assert all((laptop / name).read_bytes() == (device / name).read_bytes() for name in ARTIFACTS)
    assert "imported" not in laptop.scons(env=CROSS).out
    assert "must be bounded" in laptop.scons("require=bounded", env=CROSS, fails=True).err

    write_model(laptop / "models/net.onnx", seed=1)
    assert "net.pkl is out of date: models/net.onnx changed" in laptop.scons(env=CROSS, fails=True).err
    write_model(laptop / "models/net.onnx")
    damaged = Path(package, "artifacts/net.pkl") if (laptop / package).is_dir() else package
    rewrite(laptop / damaged, lambda data: data[:-200])
    assert package in laptop.scons("models/warp.pkl", env=CROSS, fails=True).err
    assert all((laptop / name).read_bytes() == (device / name).read_bytes() for name in ARTIFACTS)

    # The device mends a damaged package, and cleans up after itself.
    rewrite(device / damaged, lambda data: data[:-200])
    assert "recorded 2 artifacts" in device.scons().out
    device.scons("-c")
    assert not [path for path in (device / package, *(device / package).rglob("*")) if path.is_file()]


def test_the_same_sconscript_builds_for_the_cpu_and_a_dry_run_writes_nothing(project):
    write_model(project / "models/net.onnx")
    project.write("models/SConscript", SCONSCRIPT.format(package="package"))
    project.sconstruct('SConscript("models/SConscript", exports="env")')
    dry = project.scons("-n", env={"COMMA_LAPTOP_CROSS_BUILD": 1}).out
    assert dry.count("would be built (new)") == 2 and "package" not in dry
    assert "package: would be recorded" in project.scons("-n", env={"MODELKILN_TARGET": "qcom-ir3"}).out
    assert sorted(path.name for path in (project / "models").iterdir()) == ["SConscript", "net.onnx"]
