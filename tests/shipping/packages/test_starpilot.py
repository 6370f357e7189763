"""Version 1. The manifests here are spelled out from StarPilot's description of the format, with none of our code."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pytest

from tests.adreno_support import (
    ARTIFACTS,
    RUNTIME,
    TREE,
    append,
    checks_of,
    edit_json,
    model_command,
    receipt_of,
    rewrite,
    warp_command,
    write_model,
)
from tests.backends.tinygrad.bounded_wait.starpilot_shape import in_starpilots_shape

QCOM = "DEV=QCOM IMAGE=1 FLOAT16=1 NOLOCALS=1 JIT_BATCH_SIZE=0 OPENPILOT_HACKS=1"
IR3 = "DEV=QCOM:IR3 IMAGE=1 FLOAT16=1 JIT_BATCH_SIZE=0 OPENPILOT_HACKS=1"
SCRIPTS = "<ROOT>/tinygrad_repo/examples/openpilot"
COMMANDS = {
    "net.pkl": f"taskset -c 0-7 python3 {SCRIPTS}/compile_onnx.py <ROOT>/models/net.onnx <ROOT>/models/net.pkl "
    "--out-of-band --benchmark-runs 1",
    "warp.pkl": f"python3 {SCRIPTS}/compile_warp.py --frame 64,48,128,64,32,294912 --warp-to 32x16 --layout luma "
    "--border-fill 16 --transform-device NPY --output <ROOT>/models/warp.pkl",
}
CAMERA = Path("openpilot/common/transformations/camera.py")
LISTED = [CAMERA, Path(TREE, "extra/kernel.cl"), Path(TREE, "examples/openpilot/compile_warp.py")]
UNLISTED = [Path(TREE, name) for name in ("extra/notes.md", "extra/__pycache__/x.py", "examples/other.py", "setup.py")]
ENDINGS = (".py", ".c", ".cc", ".cpp", ".h", ".hpp", ".cl", ".metal", ".json")
MANIFEST = Path("v1/manifest.json")
WARP, MODEL = ([*command(target="qcom"), "--package", "v1"] for command in (warp_command, model_command))


def sha256(data):
    return hashlib.sha256(data.read_bytes() if isinstance(data, Path) else data).hexdigest()


def manifest_for(settings):
    tree = [path for path in Path(TREE, "tinygrad").rglob("*") if path.suffix in ENDINGS]
    source = {
        "sources": {str(path): sha256(path) for path in (Path("models/net.onnx"), *LISTED, *tree)},
        "commands": {name: f"{settings} {command}".split() for name, command in COMMANDS.items()},
    }
    pickles = [Path("package/artifacts", name) for name in COMMANDS]
    return {
        "version": 1,
        "source_sha256": sha256(json.dumps(source, sort_keys=True, separators=(",", ":")).encode()),
        "source": source,
        "artifacts": {path.name: {"sha256": sha256(path), "size": path.stat().st_size} for path in pickles},
    }


def add_starpilots_files():
    for path in (*LISTED, *UNLISTED):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {path}\n")


@pytest.fixture
def v1(on_laptop):
    add_starpilots_files()
    shutil.copytree("package/artifacts", "v1/artifacts", ignore=shutil.ignore_patterns("*.npz"))
    MANIFEST.write_text(json.dumps(manifest_for(QCOM)))


def test_it_imports_under_the_qcom_target(v1, device, cli):
    for path in UNLISTED:
        append(path, "edited")
    for command, name in zip((WARP, MODEL), ARTIFACTS, strict=True):
        assert "NOT verified: a version 1 package records no check" in cli(*command).out
        assert Path(name).read_bytes() == (device / name).read_bytes()
        assert checks_of(name)["package"]["status"] == "passed"
    assert "version 1, signature not checked, matches" in cli("package", "verify", "v1", "--checkout", ".").out


def test_of_two_trees_the_devices_is_compared(v1, cli):
    (legacy := Path("tinygrad_model_runtime/legacy9d")).mkdir(parents=True)
    Path(TREE).rename(legacy / "tinygrad_repo")
    Path(TREE, "tinygrad").mkdir(parents=True)
    Path(TREE, "tinygrad/__init__.py").touch()
    assert "matches the checkout" in cli("package", "verify", "v1", "--checkout", ".").out


def test_we_write_what_starpilot_would(on_device, cli):
    add_starpilots_files()
    cli("package", "record", "v1", *ARTIFACTS, "--version", 1)
    assert json.loads(MANIFEST.read_text()) == manifest_for(IR3)
    assert sorted(path.name for path in Path("v1").rglob("*.*")) == ["manifest.json", "net.pkl", "warp.pkl"]

    write_model(Path("models/net.onnx"), 1)  # version 1 would pair the new hash with the old pickle
    assert "models/net.onnx changed" in cli("package", "record", "v1", *ARTIFACTS, "--version", 1, fails=True).err


CHANGES = {
    "models/net.onnx changed": lambda: write_model(Path("models/net.onnx"), 1),
    "camera.py changed": lambda: append(CAMERA, "# even a comment\n"),
    "camera.py removed": CAMERA.unlink,
    "model.py added": CAMERA.with_name("model.py").touch,
    "tinygrad_repo/extra/kernel.cl changed": lambda: append(LISTED[1], "\n"),
    "tinygrad_repo/extra/new.h added": Path(TREE, "extra/new.h").touch,
    "tinygrad_repo/examples/openpilot/compile_warp.py removed": LISTED[2].unlink,
    "source_sha256 in manifest.json is not the hash": lambda: edit_json(
        MANIFEST, lambda m: m["source"]["sources"].clear()
    ),
    "'../x' in manifest.json escapes": lambda: edit_json(
        MANIFEST, lambda m: m["source"]["sources"].update({"../x": ""})
    ),
    "both an artifact and a command for net.pkl": lambda: edit_json(MANIFEST, lambda m: m["artifacts"].pop("net.pkl")),
    "is repeated": lambda: rewrite(MANIFEST, lambda data: data.replace(b'"size"', b'"size": 1, "size"')),
    "artifacts/net.pkl has": lambda: append(Path("v1/artifacts/net.pkl"), "!"),
    "net.pkl does not have the sha256": lambda: rewrite(Path("v1/artifacts/net.pkl"), lambda data: data[::-1]),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_is_named(v1, refusal, cause):
    CHANGES[cause]()
    assert cause in refusal(*WARP)
    assert cause in refusal("package", "verify", "v1", "--checkout", ".")


def test_another_command_is_named(v1, refusal):
    for arguments, cause in (
        ([*WARP, "--border-fill", 0], "option --border-fill 16 -> 0"),
        ([*WARP, "--frames", 2], "option --frames set to 2"),
        ([*WARP, "--flags", "IMAGE=2"], "setting IMAGE 1 -> 2"),
        ([*WARP, "--target", "qcom-ir3"], "setting DEV QCOM -> QCOM:IR3"),
        ([*MODEL, "--container", "plain"], "option --out-of-band removed"),
        ([*MODEL, "--container", "arena"], "net.pkl is in the frames container, not arena"),
        ([*MODEL, "--shape", "x=1x4x8x8"], "no version 1 command can hold option shapes"),
        ([*MODEL, "--constant", "x=0"], "no version 1 command can hold option constants"),
        ([*MODEL, "--precision", "fp16"], "no version 1 command can hold option precision"),
        ([*MODEL, "--tune", 5], "no version 1 command can hold a tuning file"),
    ):
        assert cause in (error := refusal(*arguments))
        assert error.endswith(" --version 1\n") != cause.startswith("no version 1")


def test_the_import_bounds_a_fence_and_keeps_the_hash_of_the_original(v1, cli):
    cli("warp", "--frame", "64x48", "--warp-to", "32x16", "--target", "cpu-hcq", "--output", "hcq.pkl")
    original = pickle.dumps({"run": in_starpilots_shape(pickle.loads(Path("hcq.pkl").read_bytes()))})
    Path("v1/artifacts/warp.pkl").write_bytes(original)
    edit_json(MANIFEST, lambda m: m["artifacts"]["warp.pkl"].update(sha256=sha256(original), size=len(original)))
    cli(*WARP, "--bounded-wait", "on")
    report = receipt_of("models/warp.pkl")["details"]["bounded_wait"]
    assert (report["status"], report["original_sha256"]) == ("rewritten", sha256(original))
    assert report["generations"] == ["StarPilot 9d0446a (untested against that tree)"]
    assert report["captures"]["run"]["payload_sha256"] == [sha256(bytes(16))]
    assert b"30000000000 ns" in Path("models/warp.pkl").read_bytes()
    assert "up to date" in cli(*WARP, "--bounded-wait", 30).out
    cli(*WARP)
    assert Path("models/warp.pkl").read_bytes() == original


def test_starpilots_own_evidence_covers_the_edit_that_it_was_made_for(v1, cli, refusal):
    runtime = Path(TREE, RUNTIME)
    before = sha256(runtime)
    append(runtime, "PRIORITY = 1\n")
    assert "ops_qcom.py changed" in refusal(*WARP)

    Path("v1/compatibility").mkdir()
    (log := Path("v1/compatibility/run.log")).write_text("ran")
    rows = [{"input": x, "build_sha256": sha256(x.encode()), "runtime_sha256": sha256(x.encode())} for x in "ABA"]
    evidence = {
        "version": 1,
        "method": "paired-qcom-output-sha256",
        "build_manifest_sha256": sha256(MANIFEST),
        "changed_source": {"path": str(runtime), "build_sha256": before, "runtime_sha256": sha256(runtime)},
        "paired_outputs": dict.fromkeys(COMMANDS, rows),
        "evidence_files": {log.name: sha256(log)},
    }
    Path("v1/compatibility.json").write_text(json.dumps(evidence))
    assert "imported in" in cli(*WARP).out
    append(runtime, "PRIORITY = 2\n")
    assert "ops_qcom.py changed" in refusal(*WARP)
    log.write_text("another run")
    assert "compatibility/run.log is missing or is not the file" in refusal(*WARP)
