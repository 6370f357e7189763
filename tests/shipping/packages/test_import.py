"""What a laptop takes from a version 2 package, and what makes it stale."""

import hashlib
import os
import shutil
from pathlib import Path

import onnx
import pytest

from modelkiln.shipping.packages import check, imported
from tests.adreno_support import (
    RUNTIME,
    TREE,
    append,
    checks_of,
    model_command,
    receipt_of,
    rewrite,
    warp_command,
    write_model,
)
from tests.support import opencl_variables

WARP, MODEL = ([*command(), "--package", "package"] for command in (warp_command, model_command))
TENSOR = Path(TREE, "tinygrad/tensor.py")


def test_an_import_is_the_devices_bytes_and_says_what_was_not_run(on_laptop, device, cli):
    assert cli(*MODEL).out.startswith("models/net.pkl: imported in ")
    for name in ("models/net.pkl", "models/net.pkl.calls.npz"):
        assert Path(name).read_bytes() == (device / name).read_bytes()
    theirs, ours = receipt_of(device / "models/net.pkl"), receipt_of("models/net.pkl")
    assert ours["details"]["package"]["device_key"] == theirs["key"]
    statuses = {name: each["status"] for name, each in checks_of("models/net.pkl").items()}
    assert statuses == {"package": "passed", "outputs": "passed", "machine code": "not run"}
    assert "up to date" in cli(*MODEL).out

    rewrite(Path("models/net.pkl"), lambda data: data[:-1])
    assert "imported in" in cli(*MODEL).out
    assert Path("models/net.pkl").read_bytes() == (device / "models/net.pkl").read_bytes()


@pytest.mark.slow
def test_the_qcom_target_imports_on_a_machine_with_no_gpu(on_laptop, cli, project):
    command = [*warp_command(target="qcom"), "--flags", "DEV=CL"]
    assert ", verified" in project.modelkiln(*command, cwd=Path.cwd(), env=opencl_variables()).out
    cli("package", "record", "qcom.zip", "models/warp.pkl")
    built = Path("models/warp.pkl").read_bytes()
    shutil.rmtree("models")
    assert "COMMA_LAPTOP_CROSS_BUILD=1" in cli(*warp_command(target="qcom"), fails=True).err
    assert "imported in" in cli(*command, "--package", "qcom.zip").out
    assert Path("models/warp.pkl").read_bytes() == built


def test_what_the_device_never_read_or_ran_plays_no_part(on_laptop, cli):
    append(TENSOR, "# a comment\n")
    append(Path(TREE, "tinygrad/runtime/ops_metal.py"), "NEVER_IMPORTED = 1\n")
    Path(TREE).rename("elsewhere")
    assert "imported in" in cli(*WARP, "--compiler-tree", "elsewhere", "--python", "/only/on/the/device").out


def pointer(data):
    digest = hashlib.sha256(data).hexdigest()
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(data)}\n".encode()


def test_a_git_lfs_pointer_stands_for_its_model(on_laptop, cli, refusal):
    rewrite(Path("models/net.onnx"), pointer)
    assert "imported in" in cli(*MODEL).out
    rewrite(Path("models/net.onnx"), pointer)
    assert "models/net.onnx changed" in refusal(*MODEL)


def test_external_weights_and_a_tuning_file_count_behind_a_pointer_too(on_laptop, cli, refusal):
    model, weights, tuning = (Path("models", name) for name in ("net.onnx", "net.data", "net.tuning"))
    loaded = onnx.load(model)
    model.unlink()
    onnx.save(loaded, model, save_as_external_data=True, location=weights.name)
    tuning.write_text("modelkiln tuning 1\n")
    cli(*model_command(), "--tuning", tuning)
    cli("package", "record", "package", "models/net.pkl")
    for path in (model, weights):
        rewrite(path, pointer)
    assert "imported in" in cli(*MODEL, "--tuning", tuning).out
    rewrite(weights, pointer)
    append(tuning, "[qcom]\n")
    error = refusal(*MODEL, "--tuning", tuning)
    assert "models/net.data changed" in error and "models/net.tuning changed" in error


STALE = {
    "net.pkl is out of date: models/net.onnx changed": (lambda: write_model(Path("models/net.onnx"), 1), MODEL),
    "tinygrad_repo/tinygrad/tensor.py changed": (lambda: append(TENSOR, "EDITED = 1\n"), WARP),
    "tinygrad_repo/tinygrad/new.py added": (Path(TREE, "tinygrad/new.py").touch, WARP),
    "tinygrad_repo/tinygrad/nn/optim.py removed": (Path(TREE, "tinygrad/nn/optim.py").unlink, WARP),
    "ops_qcom.py changed (for an edit to the runtime alone": (lambda: append(Path(TREE, RUNTIME), "X = 1\n"), WARP),
    "package: there is no package here": (lambda: shutil.rmtree("package"), WARP),
    # One damaged artifact spoils the package for all.
    "artifacts/net.pkl is missing": (Path("package/artifacts/net.pkl").unlink, WARP),
}


@pytest.mark.parametrize("cause", STALE)
def test_every_run_checks_even_when_the_artifact_is_in_place(on_laptop, cli, refusal, cause):
    change, command = STALE[cause]
    cli(*command)
    change()
    assert cause in refusal(*command)


def test_another_option_is_named(on_laptop, refusal):
    for arguments, cause in (
        ([*WARP, "--border-fill", 0], "option border_fill 16 -> 0"),
        ([*WARP, "--warp-to", "16x16"], "option size [32, 16] -> [16, 16]"),
        ([*WARP, "--flags", "FLOAT16=0"], "setting FLOAT16 1 -> 0"),
        ([*WARP, "--target", "qcom"], "built for the qcom-ir3 target, and this build is for qcom"),
        ([*WARP, "--output", "other.pkl"], "does not hold other.pkl (it holds net.pkl, warp.pkl)"),
        ([*MODEL, "--container", "arena"], "option container frames -> arena"),
    ):
        assert cause in refusal(*arguments)


@pytest.mark.parametrize("swap", ["other bytes", "a link"])
def test_a_file_swapped_between_check_and_copy_is_refused(on_laptop, device, refusal, monkeypatch, swap):
    packaged, copy = Path("package/artifacts/warp.pkl"), imported.ImportRecipe._copy

    def swap_then_copy(*arguments):
        rewrite(packaged, lambda data: data.replace(b"input_frame", b"input_frXme"))
        if swap == "a link":
            packaged.unlink()
            packaged.symlink_to(device / "models/warp.pkl")
        try:
            return copy(*arguments)
        finally:  # swapped back, so that no later check of the package can see it
            rewrite(packaged, lambda _: (device / "models/warp.pkl").read_bytes())

    monkeypatch.setattr(imported.ImportRecipe, "_copy", swap_then_copy)
    assert f"artifacts/warp.pkl {'is a symlink' if swap == 'a link' else 'was swapped'}" in refusal(*WARP)
    assert os.listdir("models") == ["net.onnx"]


def test_the_package_is_checked_once_for_all_its_artifacts(on_laptop, cli, monkeypatch):
    calls, check_package = [], check.check_package
    monkeypatch.setattr(check, "check_package", lambda *given: calls.append(given) or check_package(*given))
    monkeypatch.setattr("modelkiln.core.memo._too_recent", lambda *_: False)  # the fixture has just made the files
    cli(*WARP)
    cli(*MODEL)
    assert len(calls) == 1


def test_the_import_step_never_reports_a_capture_with_no_host_loop_as_rewritten(on_laptop, device, cli):
    line = cli(*WARP, "--bounded-wait", 5).out
    assert "no host loop, so nothing was rewritten" in line and "modelkiln.load(path, deadline=5)" in line
    original = (device / "models/warp.pkl").read_bytes()
    report = receipt_of("models/warp.pkl")["details"]["bounded_wait"]
    assert (report["status"], report["original_sha256"]) == ("no host loop", hashlib.sha256(original).hexdigest())
    assert checks_of("models/warp.pkl")["bounded wait"]["status"] == "not run"
    assert Path("models/warp.pkl").read_bytes() == original


def test_verify_compares_a_package_with_a_checkout(on_laptop, cli, refusal):
    assert "not compared with a checkout" in cli("package", "verify", "package").out
    assert "matches the checkout" in cli("package", "verify", "package", "--checkout", ".").out
    write_model(Path("models/net.onnx"), 1)
    assert "models/net.onnx changed" in refusal("package", "verify", "package", "--checkout", ".")
