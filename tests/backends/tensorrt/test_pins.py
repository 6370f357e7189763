"""Pins, strict mode and isolation."""

import json
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest

from modelkiln.backends.tensorrt.recipes.export_manifest import stated_hashes
from modelkiln.base.files import sha256_file
from tests.backends.tensorrt import models
from tests.backends.tensorrt.models import receipt

OTHER = "0" * 64


@pytest.fixture
def pinned(plan, tmp_path):
    models.dense(tmp_path / "m.onnx", seed=10)
    for name in ("last.ckpt", "export.json", "VERSION"):
        Path(name).write_text(f'"{name}"')
    return {
        "--onnx-sha256": sha256_file("m.onnx").upper(),
        "--checkpoint": "last.ckpt",
        "--checkpoint-sha256": sha256_file("last.ckpt"),
        "--export-manifest": "export.json",
        "--export-manifest-sha256": sha256_file("export.json"),
        "--pin": f"VERSION={sha256_file('VERSION')}",
        "--tensorrt-version": version("tensorrt-rtx"),
    }


def words(options):
    return [f"{flag}={value}" for flag, value in options.items()]


def test_pins_are_recorded_and_checked_on_every_build(plan, pinned):
    plan("m.onnx", "out/m.plan", *words(pinned))
    assert Path("out/m.plan.export-manifest.json").read_text() == '"export.json"'
    assert receipt("out/m.plan")["details"]["sha256"]["checkpoint"] == sha256_file("last.ckpt")
    Path("out/m.plan.export-manifest.json").unlink()
    assert plan("m.onnx", "out/m.plan", *words(pinned)).cached and Path("out/m.plan.export-manifest.json").exists()
    Path("VERSION").write_text("next image")
    assert "VERSION: its SHA-256 is" in plan("m.onnx", "out/m.plan", *words(pinned), fails=True).err


@pytest.mark.parametrize(
    ("flag", "value", "error"),
    [
        ("--onnx-sha256", OTHER, "m.onnx: its SHA-256 is"),
        ("--checkpoint-sha256", OTHER, "last.ckpt: its SHA-256 is"),
        ("--export-manifest-sha256", OTHER, "export.json: its SHA-256 is"),
        ("--pin", f"absent={OTHER}", "absent: "),
        ("--tensorrt-version", "1.7", "pinned to 1.7, but tensorrt-rtx is 1."),
        ("--min-gpu-memory", "9000GiB", "it needs a GPU with"),
    ],
)
def test_a_mismatch_stops_before_the_compile(plan, pinned, flag, value, error):
    Path("spy.py").write_text("open('compiled', 'w')")
    assert error in plan("m.onnx", "m.plan", "--plugin", "spy.py", *words(pinned | {flag: value}), fails=True).err
    assert not Path("compiled").exists() and not Path("m.plan").exists()


@pytest.mark.parametrize(
    ("form", "encoding"),
    [
        ('{{"onnx_sha256": "{}", "Checkpoint_SHA256": "sha256:{}"}}', "utf-8-sig"),
        ("onnx_sha256: {}\r\ncheckpoint_sha256 = '{}'\r\n", "utf-16"),
    ],
)
def test_the_export_manifest_must_be_that_of_these_files(plan, pinned, form, encoding):
    def build(onnx, checkpoint, **options):
        Path("export").write_text(form.format(onnx, checkpoint), encoding)
        return plan("m.onnx", "m.plan", "--checkpoint=last.ckpt", "--export-manifest=export", **options)

    onnx, checkpoint = pinned["--onnx-sha256"], pinned["--checkpoint-sha256"]
    assert f"export gives {OTHER} as onnx_sha256" in build(OTHER, checkpoint, fails=True).err
    assert "last.ckpt: its SHA-256 is" in build(onnx, OTHER, fails=True).err
    build(onnx, checkpoint)
    assert receipt("m.plan")["details"]["compared_with_manifest"] == ["checkpoint", "onnx"]


@pytest.mark.parametrize(
    "form",
    [
        '"onnx_sha256" = "{}"',
        "models:\n  - onnx_sha256: {}",
        "onnx_sha256:\n  {}",
        "onnx_sha256: >-\n  {}",
        "onnx_sha256:\xa0{}",
        "checkpoint_sha256: ~\nonnx_sha256: {}",
    ],
)
def test_a_manifest_hash_is_found_however_it_is_spelled(form, tmp_path):
    (path := tmp_path / "export").write_text(form.format(OTHER), "utf-8")
    assert stated_hashes(path) == [("onnx", OTHER)]


def test_a_manifest_that_vouches_for_nothing_is_reported(plan, tmp_path):
    Path("export.json").write_text('{"opset": 17}')
    ran = plan(models.dense(tmp_path / "m.onnx", seed=41), "m.plan", "--export-manifest=export.json")
    assert "export.json: copied but not compared" in ran.text


def test_a_plan_with_no_matching_receipt_is_replaced_only_by_force(plan, tmp_path):
    onnx = models.dense(tmp_path / "m.onnx")
    Path("m.plan").write_bytes(b"someone's plan")
    assert "strict mode overwrites nothing" in plan(onnx, "m.plan", "--strict", fails=True).err
    assert "would be lost" in plan(onnx, "m.plan", fails=True).err
    assert Path("m.plan").read_bytes() == b"someone's plan"
    assert "no valid receipt" in plan(onnx, "m.plan", "--force").out
    assert "up to date" in plan(onnx, "m.plan", "--strict").out
    assert "tf32 set to true" in plan(onnx, "m.plan", "--strict", "--tf32", fails=True).err


def test_missing_overlay_folders_are_all_listed(plan, tmp_path):
    overlay = [f"--library-overlay={name}" for name in ("nvidia/none/lib", "numpy", "other/lib")]
    error = plan(models.dense(tmp_path / "m.onnx"), "m.plan", *overlay, fails=True).err
    assert "site-packages: nvidia/none/lib, other/lib." in error


def test_preflight_checks_run_first_each_in_its_own_environment(plan, shared_library, tmp_path):
    shared_library(tmp_path / "lib" / "libmine.so", "int mine;")
    onnx = models.dense(tmp_path / "m.onnx", seed=11)
    good = ["--preflight-library", shlex.join([f"LD_LIBRARY_PATH={tmp_path / 'lib'}", "libmine.so"])]
    good += ["--preflight-command", "ONE=1 sh -c 'echo $ONE$TWO >> ran'"]
    good += ["--preflight-command", "TWO=2 sh -c 'echo $ONE$TWO >> ran'"]
    good += ["--preflight-library", shlex.join([f"library_overlay=numpy:{tmp_path / 'lib'}", "libmine.so"])]
    bad = ["--preflight-library", "libmine.so", "--preflight-command", "sh -c 'echo too old; exit 3'"]
    failures = plan(onnx, "m.plan", *good, *bad, fails=True).err.splitlines()[1:]
    assert len(failures) == 2 and "cannot open shared object" in failures[0] and failures[1].endswith(": too old")
    assert Path("ran").read_text() == "1\n2\n" and not Path("m.plan").exists()
    assert plan(onnx, "m.plan", *good, *bad[:2], "--library-overlay", tmp_path / "lib").compiled
    assert str(tmp_path) not in receipt("m.plan")["key_text"]


def test_workers_are_offline_and_get_no_token(rtx, project):
    token = "hf_" + "secret" * 6
    models.dense(project / "m.onnx")
    project.write("home/.cache/huggingface/token", token)
    spy = """
        import json, os, huggingface_hub
        json.dump({**os.environ, "found": huggingface_hub.get_token()}, open("seen", "w"))
    """
    project.write("spy.py", spy)
    variables = {"HF_TOKEN": token, "GITHUB_TOKEN": token, "HOME": project / "home", "NVIDIA_TF32_OVERRIDE": "1"}
    ran = project.modelkiln("plan", "m.onnx", "m.plan", "--plugin", "spy.py", env=variables)
    seen = (project / "seen").read_text()
    assert token not in seen + ran.text + (project / "m.plan.receipt.json").read_text()
    assert json.loads(seen).items() >= {"HF_HUB_OFFLINE": "1", "found": None}.items()
    assert "NVIDIA_TF32_OVERRIDE" not in seen
