"""A plan in the user's program and in a release, against the fakes."""

import json
import os
import shutil
from pathlib import Path

from tests.backends.tensorrt import models
from tests.backends.tensorrt.models import PROFILE, receipt, statuses

LOADER = """
import tensorrt

def load(path):
    with open(path, "rb") as file:
        return tensorrt.Runtime(tensorrt.Logger()).deserialize_cuda_engine(file.read())
"""
PROGRAM = """
    import sys, modelkiln
    for path in sys.argv[1:]:
        try:
            print("context:", modelkiln.load_plan(path).create_execution_context() is not None)
        except modelkiln.KilnError as error:
            print(error)
"""


def load_plans(project, here, *plans, **variables):
    environment = {"LD_LIBRARY_PATH": here.site / "gpu/lib", **variables}
    paths = [Path(plan).absolute() for plan in plans]
    return project.run(here.python, project.write("app.py", PROGRAM), *paths, env=environment).out.splitlines()


def test_load_plan_returns_an_engine_or_says_why_not(cli, machine, project, shared_library, tmp_path):
    here, lean, onnx = machine(), machine("lean"), models.dense(tmp_path / "m.onnx", seed=30)
    plugin = shared_library(tmp_path / "libops.so", "void getCreators() {}")
    cli("plan", onnx, "any.plan", *here.flags, "--version-compatible", "--plugin", plugin, "--chunk-size=1024")
    cli("plan", onnx, "set.plan", *here.flags, "--tf32-override=0")
    assert receipt("set.plan")["details"]["environment"] == {"NVIDIA_TF32_OVERRIDE": "0"}
    assert "whole, verified" in cli("verify", "set.plan").out
    shutil.copy("set.plan.receipt.json", "torn.plan.receipt.json")
    Path("torn.plan").write_bytes(Path("set.plan").read_bytes()[:-1])

    loaded, unset, torn = load_plans(project, here, "any.plan", "set.plan", "torn.plan")
    assert loaded == "context: True" and "does not match its receipt" in torn
    assert "NVIDIA_TF32_OVERRIDE was 0 at the build, and is unset" in unset
    turing = machine(gpu="7 5 16 Fake T4")
    assert "this GPU is 7.5" in load_plans(project, turing, "set.plan", NVIDIA_TF32_OVERRIDE="0")[0]
    assert load_plans(project, lean, "any.plan") == ["context: True"]
    assert "whole, verified" in cli("verify", "any.plan", "--python", lean.python).out
    assert "only version-compatible plans" in cli("verify", "set.plan", "--python", lean.python, fails=True).err
    shared_library(plugin, "void getCreators() {} int other;")
    assert "libops.so has changed since the build" in load_plans(project, here, "any.plan")[0]


def test_trtexecs_other_options_reach_the_builder_and_the_loader_is_checked(cli, machine, tmp_path):
    here, onnx = machine(), models.dense(tmp_path / "m.onnx", batch="n", seed=31)
    Path("app.py").write_text(LOADER)
    options = [*here.flags, *PROFILE, "--fp16", "--sparsity", "--dla-core=1", "--gpu-fallback", "--loader=app.py:load"]
    cli("plan", onnx, "m.plan", *options, "--tactic-sources=+cublas,-jit_convolutions", "--io-format=fp16")
    told = here.told("m.plan")
    assert told["flags"] == ["FP16", "GPU_FALLBACK", "SPARSE_WEIGHTS"]
    assert (told["dla"], told["sources"], told["formats"]) == (("DLA", 1), 0b01001, {"x": 1, "y": 1})
    assert receipt("m.plan")["details"]["inputs"][0]["dtype"] == "float16"
    assert set(statuses("m.plan").values()) == {"passed"} and "loader" in statuses("m.plan")
    report = json.loads(cli("bench", "m.plan", "--seconds=0", "--json").out)
    assert (report["device"], report["captures"]["profile 0 opt"]["calls"]) == ("Fake L4", 10)

    # This loader does not allow host code, so only it fails on a version-compatible plan.
    assert "loader returns NoneType" in cli("plan", onnx, "m.plan", *options, "--version-compatible", fails=True).err
    packed = cli("plan", onnx, "m.plan", *here.flags, *PROFILE, "--weak-typing", "--io-format=x=fp32:chw32")
    assert 'NOT verified: "x" has the format CHW32' in packed.out and not here.told("m.plan")["typed"]


def test_diff_runs_both_plans(cli, machine, tmp_path):
    for name, seed in (("a", 33), ("b", 34)):
        cli("plan", models.dense(tmp_path / f"{name}.onnx", seed=seed), f"{name}.plan", *machine().flags, "--no-verify")
    report = cli("diff", "a.plan", "b.plan", "--json", "--seconds=0.01", "--exit-code", fails=True).out
    assert report.count('"from": "ran"') == 2 and '"differs": true' in report and '"precision": "float32"' in report


def test_a_triton_repository_comes_out_of_a_signed_release_as_it_went_in(cli, machine, project, tmp_path):
    def tree(folder):
        return {
            str(path.relative_to(folder)): path.is_file() and (path.read_bytes(), os.access(path, os.X_OK))
            for path in Path(folder).rglob("*")
            if "modelkiln-" not in path.name and not path.name.endswith(".receipt.json")
        }

    files = {"repo/net/config.pbtxt": "# net", "repo/all/config.pbtxt": "ensemble", "repo/lib/stub": "#!/bin/sh"}
    files |= {"repo/lib/inside.py": "", "ops/outside.py": "import kernels.add", "ops/kernels/add.py": "ONE = 1"}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("repo/all/1").mkdir()
    Path("repo/lib/stub").chmod(0o755)
    plugins = ["--plugin=repo/lib/inside.py", "--plugin=ops/outside.py"]
    cli("plan", models.dense(tmp_path / "m.onnx", seed=32), "repo/net/1/model.plan", *machine().flags, *plugins)
    cli("keygen", "key")
    assert "private key" in cli("release", "build", "r.tar", "repo", "--sign=key", "--file=key", fails=True).err
    cli("release", "build", "r.tar", "repo", "--sign=key")
    cli("release", "install", "r.tar", "served", "--trusted-keys=key.pub", "--target=tensorrt")
    before, after = tree("repo"), tree("served")
    assert before.items() <= after.items()
    assert after.keys() - before.keys() == {"net/1/outside.py", "net/1/kernels", "net/1/kernels/add.py"}

    cli("release", "build", "one.tar", "repo/net", "--assume-fresh")
    cli("release", "install", "one.tar", "one", "--target=tensorrt")
    assert Path("one/config.pbtxt").read_text() == "# net"

    cli("release", "install", "r.tar", "upgraded", "--target=tensorrt")
    shutil.rmtree("repo/all")
    cli("release", "build", "next.tar", "repo")
    cli("release", "install", "next.tar", "upgraded", "--target=tensorrt")
    assert after.keys() - tree("upgraded").keys() == {"all", "all/1", "all/config.pbtxt"}

    shutil.rmtree("ops"), shutil.rmtree("repo")
    assert load_plans(project, machine(), "served/net/1/model.plan") == ["context: True"]
    Path("served/net/1/kernels/add.py").write_text("ONE = 1  # a comment")
    assert load_plans(project, machine(), "served/net/1/model.plan") == ["context: True"]
    Path("served/net/1/kernels/add.py").write_text("ONE = 2")
    assert "add.py, which a plugin reads, has changed" in load_plans(project, machine(), "served/net/1/model.plan")[0]
    Path("served/all/1").rmdir()
    faults = cli("release", "check", "served", "--trusted-keys=key.pub", fails=True).err
    assert "add.py: was altered" in faults and "all/1: this folder is missing" in faults
