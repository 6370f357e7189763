"""Plans built by tensorrt-rtx itself, which needs no GPU."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from modelkiln.backends.tensorrt.runtime.cuda import present_gpu
from modelkiln.base.files import sha256_file
from tests.backends.tensorrt import models
from tests.backends.tensorrt.models import PROFILE, receipt, statuses
from tests.support import ROOT, need

without_gpu = pytest.mark.skipif(present_gpu()[0] is not None, reason="this machine has a GPU")


@without_gpu
def test_the_receipt_describes_the_plan_and_claims_no_check_that_did_not_run(plan, cli, tmp_path):
    graph = "g (float[n,4] z, int64[3] a) => (float[n,4] y, int64[3] b) { y = Relu(z)  b = Neg(a) }"
    onnx = models.write(tmp_path / "m.onnx", graph)
    options = ["--workspace", "64MiB", "--aux-streams", "0", "--optimization-level", "2"]
    options += ["--compute-capability", "8.9,sm_120", "--profile", "z=1x4:2x4:8x4", "--shapes", "z:16x4"]
    assert "NOT verified: no " in plan(onnx, "m.plan", *options).out
    details = receipt("m.plan")["details"]
    assert details["inputs"] == [
        {"name": "z", "shape": [-1, 4], "dtype": "float32"},
        {"name": "a", "shape": [3], "dtype": "int64"},
    ]
    assert [port["name"] for port in details["outputs"]] == ["y", "b"]
    assert [profile["z"]["max"] for profile in details["profiles"]] == [[8, 4], [16, 4]]
    assert details["settings"]["compute_capabilities"] == ["12.0", "8.9"]
    assert (details["package"], details["gpu"], details["sha256"]) == (
        "tensorrt-rtx",
        None,
        {"onnx": sha256_file(onnx)},
    )
    points = [f"profile {number} {point}" for number in (0, 1) for point in ("min", "opt", "max")]
    assert statuses("m.plan") == dict.fromkeys(["deserialize", "context", *points], "not run")
    assert "NOT verified" in cli("verify", "m.plan", fails=True).out

    assert "up to date" in plan(onnx, "m.plan", *options).out
    assert plan(shutil.copy(onnx, "renamed.onnx"), "n.plan", *options).cached == ["n.plan"]
    assert "optimization_level 2 -> 1" in plan(onnx, "m.plan", *options, "--optimization-level", "1").out


def test_external_weights_are_found_from_anywhere_and_are_in_the_key(plan, cli, tmp_path):
    stored = models.dense(tmp_path / "store" / "m.onnx", seed=1, width=512, external=True)
    (linked := tmp_path / "linked").mkdir()
    for file in stored.parent.iterdir():
        (linked / file.name).symlink_to(file)
    assert plan(linked / "m.onnx", "m.plan").compiled
    before = stored.read_bytes()
    models.dense(stored, seed=2, width=512, external=True)
    assert stored.read_bytes() == before
    assert "linked/weights 0.bin changed" in cli("why", "m.plan").out
    (stored.parent / "weights 0.bin").unlink()
    assert '"weights 0.bin" is missing' in plan(linked / "m.onnx", "m.plan", fails=True).err


def test_chunked_models_and_plans(plan, cli, tmp_path):
    data = (onnx := models.dense(tmp_path / "m.onnx", seed=3)).read_bytes()
    onnx.unlink()
    for name, content in {"chunk01of02": data[:50], "chunk02of02": data[50:], "chunkmanifest": b"2"}.items():
        Path(f"m.onnx.{name}").write_bytes(content)
    plan("m.onnx.chunkmanifest", "m.plan", "--chunk-size", "64KiB")
    assert Path("m.plan.chunkmanifest").exists() and "whole" in cli("inspect", "m.plan").out


def test_a_dynamic_input_needs_a_profile_and_the_old_plan_stays(plan, tmp_path):
    onnx = models.dense(tmp_path / "m.onnx", batch="n", seed=4)
    plan(onnx, "m.plan", *PROFILE)
    before = sha256_file("m.plan")
    error = plan(onnx, "m.plan", fails=True).err
    assert error.startswith('m.onnx: input "x" is dynamic in dimension 0') and "--profile x=1x4:4x4:8x4" in error
    assert sha256_file("m.plan") == before


def test_a_profile_that_the_model_cannot_meet_is_refused(plan, tmp_path):
    graph = "g (float[n] x, float[m] z) => (float[8] y) { t = Concat<axis=0>(x, z)  y = Add(t, w) }"
    onnx = models.write(tmp_path / "m.onnx", graph, {"w": np.ones(8, np.float32)})
    error = plan(onnx, "m.plan", "--profile", "*=4:4:6", fails=True).err
    assert "cannot run at a profile's max" in error and "/_src/" not in error and not Path("m.plan").exists()
    np.savez("real.npz", x=np.ones(4, np.float32), z=np.ones(4, np.float32))
    assert "not self-consistent" in plan(onnx, "m.plan", "--profile", "*=4:4:6", "--sample", "real.npz").out


def test_a_shape_input_takes_values(plan, tmp_path):
    onnx = models.expanded(tmp_path / "m.onnx")
    assert '"size" is a shape input' in plan(onnx, "m.plan", fails=True).err
    plan(onnx, "m.plan", "--minShapes=size:1x1", "--optShapes=size:2x3", "--maxShapes=size:4x9")
    details = receipt("m.plan")["details"]
    assert (details["shape_inputs"], details["profiles"][0]["size"]["max"]) == (["size"], [4, 9])


def test_parser_errors_name_each_node(plan, tmp_path):
    graph = "g (float[4] x) => (float[4] y) { [first] t = kiln.Sharpen(x)  y = kiln.Blur(t) }"
    error = plan(models.write(tmp_path / "m.onnx", graph), "m.plan", fails=True).err
    assert 'node "first" (Sharpen): no such operator' in error and 'node "y" (Blur)' in error


def test_an_operator_with_no_kernel_is_named_and_the_log_is_kept(plan, tmp_path):
    graph = "g (float[1,4,4] b, float[1,1,4] s) => (int64[n,3] y) { t = Relu(b)  y = NonMaxSuppression(t, s) }"
    error = plan(models.write(tmp_path / "m.onnx", graph), "m.plan", "--log-level", "error", fails=True).err
    assert 'no kernel for node "y" (NonMaxSuppression). Export the model without' in error
    assert Path("m.plan.failed.log").read_text().startswith("[ERROR] ")


def test_the_builder_takes_the_other_options_under_python_3_10(plan, cli, tmp_path):
    need((python := ROOT / "third_party/python-3.10/bin/python").exists(), "run .ci/setup.d/python310.sh")
    Path("hook.py").write_text("def tune(builder, network, config):\n    network.get_output(0).name = 'renamed'\n")
    options = ["--profile=n=1:2:8", "--sparsity", "--io-format=fp32:chw", "--config-hook=hook.py:tune"]
    options += ["--python", python, "--log-level=info", "--tactic-sources=-edge_mask_convolutions"]
    plan(models.dense(tmp_path / "m.onnx", batch="n"), "m.plan", *options, "--no-verify")
    details = receipt("m.plan")["details"]
    assert details["profiles"] == [{"x": {"min": [1, 4], "opt": [2, 4], "max": [8, 4]}}]
    assert details["outputs"][0]["name"] == "renamed" and "Python: 3.10." in receipt("m.plan")["key_text"]
    assert {check["note"] for check in receipt("m.plan")["checks"]} == {"verify=False"}
    assert "[INFO]" in (log := Path("m.plan.log").read_text()) and "[VERBOSE]" not in log
    Path("hook.py").write_text("def tune(builder, network, config):\n    pass\n")
    assert "hook.py changed" in cli("why", "m.plan").out
    plan("m.onnx", "m.plan", *options, "--fp16", "--plugin=hook.py")
    assert statuses("m.plan")["fp16 conversion"] == statuses("m.plan")["plugins"] == "passed"


def test_fp16_halves_the_weights_in_the_plan(plan, tmp_path):
    onnx = models.dense(tmp_path / "m.onnx", seed=5, width=1 << 16, external=True)
    plan(onnx, "full.plan")
    plan(onnx, "half.plan", "--fp16")
    saved = Path("full.plan").stat().st_size - Path("half.plan").stat().st_size
    assert saved == pytest.approx(2 * 4 * (1 << 16), rel=0.1)
    details = receipt("half.plan")["details"]
    assert (details["precision"], details["outputs"][0]["dtype"]) == ("fp16 by conversion", "float32")
    assert statuses("half.plan")["fp16 conversion"] == "passed"


def test_fp16_that_overflows_is_refused_until_the_nodes_are_kept(plan, tmp_path):
    graph = (
        "g (float[64] x) => (float[64] y) { a = Mul(x, k)  b = Mul(a, k)  c = Div(b, k)  d = Div(c, k) y = Tanh(d) }"
    )
    onnx = models.write(tmp_path / "m.onnx", graph, {"k": np.float32([1000])})
    assert 'node "b" (Mul) overflows' in plan(onnx, "m.plan", "--fp16", fails=True).err
    plan(onnx, "m.plan", "--fp16", "--keep-fp32", "b", "--keep-fp32", "Div")
    assert statuses("m.plan")["fp16 conversion"] == "passed"


def test_fp16_never_yields_fp32_in_silence(plan, tmp_path):
    onnx = models.dense(tmp_path / "m.onnx")
    kept = ["--keep-fp32", "MatMul", "--keep-fp32", "Tanh"]
    assert "no node of the graph can use it" in plan(onnx, "m.plan", "--fp16", *kept, fails=True).err


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--compute-capability", "9.0"], "cannot build for compute capability 9.0. Choose from: 7.5, 8.0"),
        (["--weak-typing"], "has no weak typing"),
        (["--version-compatible"], "has no version or hardware compatibility"),
        pytest.param(["--strip-weights"], "needs a GPU to build", marks=without_gpu),
        pytest.param(["--compute-capability", "current"], "builds for the GPU that is present", marks=without_gpu),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(plan, tmp_path, options, error):
    assert error in plan(models.dense(tmp_path / "m.onnx"), "m.plan", *options, fails=True).err
    assert not Path("m.plan").exists()


def test_one_report_covers_a_batch(plan, cli, tmp_path):
    for name in "ab":
        plan(models.dense(tmp_path / "m.onnx"), f"{name}.plan")
    assert "is not a report" in cli("plan-report", "a.plan", "b.plan", fails=True).err
    assert "2 plans" in cli("plan-report", "report.json", "a.plan", "b.plan").out
    entries = json.loads(Path("report.json").read_bytes())["plans"]
    assert {entry["plan"]: entry["sha256"] for entry in entries} == {p: sha256_file(p) for p in ("a.plan", "b.plan")}
    Path("b.plan").write_bytes(b"torn")
    assert "b.plan: does not match its receipt" in cli("plan-report", "report.json", "b.plan", fails=True).err
