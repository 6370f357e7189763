"""`env.TensorRTPlan`, and the example project with its public models."""

import json
import shutil

import pytest

from modelkiln.base.files import sha256_file
from tests.backends.tensorrt import models
from tests.backends.tensorrt.models import receipt, statuses
from tests.support import ROOT, SITE_SCONS
from tools import fetch


@pytest.mark.slow
def test_the_builder_and_the_command_make_the_same_recipe(project, machine):
    here = machine()
    onnx = models.dense(project / "net" / "m.onnx", batch="n")
    ckpt, manifest, stamp = (sha256_file(project.write(f"net/{name}", name)) for name in ("ckpt", "export", "VERSION"))
    project.write("net/ops.py", "")
    project.sconstruct('SConscript("net/SConscript", exports="env")')
    project.write(
        "net/SConscript",
        f"""
        Import("env")
        env.TensorRTPlan(
            "m.plan", "m.onnx", profiles="--minShapes=x:1x4 --optShapes=x:2x4 --maxShapes=x:8x4",
            precision="fp16", keep_fp32="Tanh", tf32=True, workspace="1GiB", aux_streams=1, optimization_level=4,
            compute_capabilities=8.9, version_compatible=True, hardware_compatibility="ampere_plus",
            plugins="ops.py", onnx_sha256="{sha256_file(onnx)}", checkpoint="ckpt", checkpoint_sha256="{ckpt}",
            export_manifest="export", export_manifest_sha256="{manifest}", pins={{"VERSION": "{stamp}"}},
            tensorrt_version="10.16.1.11", min_gpu_memory="8GiB", strict=True, tensorrt_package="tensorrt",
            python="{here.python}", library_overlay="gpu/lib", preflight_libraries="libcuda.so.1",
            preflight_commands=[["python", "-c", "pass"]], rtol=0.05, atol=0.01,
        )
        """,
    )
    assert ", verified" in project.scons().out
    by_scons = receipt(project / "net" / "m.plan")["recipe"]
    flags = f"""
        --profile x=1x4:2x4:8x4 --fp16 --keep-fp32 Tanh --tf32 --workspace 1GiB --aux-streams 1 --optimization-level 4
        --compute-capability 8.9 --version-compatible --hardware-compatibility ampere_plus --plugin ops.py
        --onnx-sha256 {sha256_file(onnx)} --checkpoint ckpt --checkpoint-sha256 {ckpt} --export-manifest export
        --export-manifest-sha256 {manifest} --pin VERSION={stamp} --tensorrt-version 10.16.1.11 --min-gpu-memory 8GiB
        --strict --tensorrt-package tensorrt --preflight-library libcuda.so.1 --rtol 0.05 --atol 0.01
    """.split()
    flags += ["--preflight-command", "python -c pass", *here.flags]
    assert "up to date" in project.modelkiln("plan", "m.onnx", "m.plan", *flags, cwd=project / "net").out
    assert receipt(project / "net" / "m.plan")["recipe"] == by_scons

    (project / "net" / "m.plan").write_bytes(b"someone's plan")
    assert "strict mode overwrites nothing" in project.scons(fails=True).err
    assert (project / "net" / "m.plan").read_bytes() == b"someone's plan"
    project.scons("-c")
    assert not list(project.folder.glob("net/m.plan*"))


def test_the_example_builds_once_and_then_works_offline(rtx, project):
    folder = project / "examples" / "tensorrt"
    shutil.copytree(ROOT / "examples" / "tensorrt", folder, ignore=shutil.ignore_patterns("build", "hub", ".*"))
    (project / "tools").symlink_to(ROOT / "tools")
    (project / "site_scons").symlink_to(SITE_SCONS)
    lock = (folder / "hub.lock.json").read_bytes()

    assert project.scons(cwd=folder, env={"PYTHONPATH": None}).compiled == ["build/minilm.plan", "build/resnet18.plan"]
    minilm, resnet = json.loads((folder / "build" / "report.json").read_bytes())["plans"]
    assert minilm["details"]["profiles"][0]["attention_mask"] == {"min": [1, 8], "opt": [1, 128], "max": [8, 512]}
    assert minilm["details"]["outputs"][0]["shape"] == [-1, -1, 384]
    assert resnet["details"]["outputs"][0]["shape"] == [1, 1000]
    assert resnet["details"]["sha256"]["checkpoint"] == fetch.pins()["resnet18"]["sha256"]
    assert (folder / "hub.lock.json").read_bytes() == lock

    shutil.rmtree(folder / "hub")
    (folder / "build" / "minilm.plan").unlink()
    again = project.scons(cwd=folder, env={"HF_HUB_OFFLINE": "1"})
    assert (again.compiled, again.cached) == ([], ["build/minilm.plan"])


@pytest.mark.slow
def test_minilm_converts_to_fp16(plan):
    onnx = fetch.fetch("minilm") / "model.onnx"
    plan(onnx, "m.plan", "--fp16", "--compute-capability", "8.9", "--profile", "*=1x8:1x128:8x512")
    assert statuses("m.plan")["fp16 conversion"] == "passed"
    assert receipt("m.plan")["size"] < 0.6 * onnx.stat().st_size
