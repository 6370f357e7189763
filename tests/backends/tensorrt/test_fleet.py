"""Plans on robots with different GPUs and no onnxruntime. The GPUs are fakes."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.backends.tensorrt import models
from tests.backends.tensorrt.models import PROFILE, statuses


def on(project, robot, *words, **options):
    """A command in the robot's own Python, which alone sees its GPU."""
    return project.run(
        robot.python, "-m", "modelkiln", *words, env={"LD_LIBRARY_PATH": robot.site / "gpu/lib"}, **options
    )


def test_plans_for_different_gpus_do_not_mix_and_each_robot_takes_its_own(cli, plan, machine, project, tmp_path):
    onnx = models.dense(tmp_path / "m.onnx", seed=40)
    for gpu in ("8.6", "8.9"):
        plan(onnx, f"plans/{gpu}/m.plan", f"--compute-capability={gpu}")
        cli("release", "build", f"catalog/{gpu}.tar", f"plans/{gpu}", "--name=m", "--version=1")
    mix = "8.6/m.plan is for 8.6, (plans/)?8.9/m.plan is for 8.9"
    assert re.search(mix, cli("release", "build", "both.tar", "plans", fails=True).err)
    assert re.search(mix, cli("release", "check", "plans", fails=True).err)
    assert (
        "is for compute capability 8.6, not for 8.9" in cli("release", "check", "plans", "--gpu=sm_89", fails=True).err
    )
    cli("release", "build", "both.tar", "plans", "--gpu=8.6", "--gpu=8.9")

    cli("release", "index", "catalog")
    elsewhere = ("release", "install", "catalog", "m", "other", "--target=tensorrt")
    assert "several bundles may fit" in cli(*elsewhere, fails=True).err
    cli(*elsewhere, "--gpu=8.6")
    assert Path("other/m.plan").read_bytes() == Path("plans/8.6/m.plan").read_bytes()
    on(project, machine("rtx"), "release", "install", tmp_path / "catalog", "m", "robot")
    assert (project / "robot/m.plan").read_bytes() == Path("plans/8.9/m.plan").read_bytes()
    wrong = on(project, machine("rtx"), "release", "install", tmp_path / "catalog/8.6.tar", "robot", fails=True)
    assert "is for compute capability 8.6, not for 8.9" in wrong.err


@pytest.mark.slow
def test_a_robot_verifies_a_plan_from_its_recording_before_the_exchange(cli, machine, project, tmp_path):
    builder, robot = machine("rtx", gpu=""), machine("rtx")
    onnx = models.dense(tmp_path / "m.onnx", batch="n", seed=41)
    np.savez("real.npz", x=np.ones((5, 4), np.float32))
    build = ("plan", onnx, "out/m.plan", *builder.flags, *PROFILE, "--expected=m.npz")
    cli("expect", onnx, "m.npz", "--shape=n=2")
    advice = shlex.split(cli(*build, fails=True).err.rpartition("modelkiln ")[2].rstrip(".\n"))
    assert advice[-1] == "x=1x4,2x4,8x4"
    cli("expect", models.dense(tmp_path / "other.onnx", batch="n", seed=42), *advice[2:])
    assert "was recorded for another model" in cli(*build, fails=True).err
    cli(*advice[:-1], f"{advice[-1]},5x4", "--sample=real.npz")
    assert "NOT verified" in cli(*build, "--metric=cosine>=0.999").out
    assert "holds your samples" in cli("release", "build", "private.tar", "out").out
    for version in "12":
        cli("release", "build", f"{version}.tar", "out", f"--version={version}", "--share-samples")
    onnx.unlink(), Path("m.npz").unlink(), shutil.rmtree("out")

    def install(bundle, where, **options):
        words = ("release", "install", bundle, "robot", "--verify", "--target=tensorrt", "--require=verified")
        return cli(*words, "--python", where.python, **options).text

    assert "cannot run here" in install("1.tar", builder, fails=True)
    assert "ship them with --share-samples" in install("private.tar", robot, fails=True)
    assert "1 verified here" in install("1.tar", robot)
    assert list(statuses("robot/m.plan").items())[-2:] == [("recorded shapes 1", "passed"), ("accuracy", "passed")]
    robot.faults(wrong_at=[8, 3])
    assert 'not installed: m.plan: failed its check "profile 0 max"' in install("2.tar", robot, fails=True)
    assert json.loads(cli("release", "status", "robot", "--json").out)["release"]["version"] == "1"
    robot.faults()
    again = ("release", "install", "2.tar", "robot", "--target=tensorrt")
    assert "has failed a check on this machine" in cli(*again, fails=True).err
    assert "1 verified here" in install("2.tar", robot)
    cli("release", "rollback", "robot")
    followed = project.modelkiln("verify", tmp_path / "robot/m.plan", env={"MODELKILN_PYTHON": robot.python})
    assert "whole, verified" in followed.out and "(recorded) on Fake L4" in followed.out


def test_an_aliased_output_shares_its_input_and_launches_leak_nothing(cli, machine, tmp_path):
    graph = "g (float[2,3] cache) => (float[2,3] next, int64[2,n] at) { next = Neg(cache)  at = NonZero(cache) }"
    (here := machine()).faults(aliases={"next": "cache"})
    cli("plan", models.write(tmp_path / "m.onnx", graph), "m.plan", *here.flags)
    assert set(statuses("m.plan").values()) == {"passed"}
    np.savez("in.npz", cache=np.eye(2, 3))
    # The fake refuses a launch for which the allocator gives other memory than for the one before.
    assert json.loads(cli("bench", "m.plan", "--sample=in.npz", "--seconds=0", "--json").out)["captures"]["sample"]
    cli("run", "m.plan", "in.npz", "out.npz")
    with np.load("out.npz") as outputs:
        assert (outputs["next"] == -np.eye(2, 3)).all() and outputs["at"].tolist() == [[0, 1], [0, 1]]
    assert "outputs agree" in cli("diff", "m.onnx", "m.plan", "--exit-code").out


@pytest.mark.slow
def test_a_plan_for_another_tensorrt_is_not_installed(cli, machine, project, tmp_path):
    cli("plan", models.dense(tmp_path / "m.onnx", seed=43), "m.plan", *machine().flags, "--no-verify")
    cli("release", "build", "catalog/m.tar", "m.plan")
    cli("release", "index", "catalog")
    for source in ((tmp_path / "catalog", "m"), (tmp_path / "catalog/m.tar",)):
        refused = on(project, machine("11.4.0.106"), "release", "install", *source, "robot", "--verify", fails=True)
        assert "this machine has tensorrt 11.4.0.106" in refused.err
    assert (
        "pythn" in cli("release", "install", "catalog", "m", "r", "--target=tensorrt", "--python=pythn", fails=True).err
    )
