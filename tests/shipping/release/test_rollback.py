"""Versions, status and rollback."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.support import INSTALLED_TREE, copy_tree


@pytest.fixture
def install(cli, models):
    """Installs a version. Odd ones hold the model and even ones the warp."""

    def run(version, *flags):
        artifact = "models/net.pkl" if int(version) % 2 else "models/warp.pkl"
        cli("release", "build", f"{version}.tar", artifact, "--version", version, "--name", "drive")
        return cli("release", "install", f"{version}.tar", "device", *flags).out

    return run


def status(cli, **options):
    return json.loads(cli("release", "status", "device", "--json", **options).out)


def test_a_rollback_returns_to_the_release_before_and_never_forward(cli, install):
    assert "holds no release" in cli("release", "status", "models", fails=True).err
    assert install("1") == "device: installed drive 1, 1 artifact, signature not checked\n"
    assert "no earlier release" in cli("release", "rollback", "device", fails=True).err
    Path("device/mine.txt").write_text("mine")
    first = {path.name: path.read_bytes() for path in Path("device").iterdir()}
    install("2"), install("2")
    shown = cli("release", "status", "device").out
    assert all(text in shown for text in ("version    2", "warp.pkl: warp for cpu (", "whole", "to drive 1"))

    Path("1.tar").unlink()
    with contextlib.chdir("device"):
        assert "holds the working directory" in cli("release", "rollback", ".", fails=True).err
    assert cli("release", "rollback", "device").out == "device: rolled back to drive 1\n"
    assert {path.name: path.read_bytes() for path in Path("device").iterdir()} == first
    assert "no earlier release" in cli("release", "rollback", "device", fails=True).err


def test_a_damaged_release_is_reported_and_is_never_returned_to(cli, install):
    install("1"), install("2")
    Path("device/warp.pkl").write_bytes(Path("device/warp.pkl").read_bytes()[::-1])
    assert "warp.pkl: was altered" in status(cli, fails=True)["faults"][0]
    assert "is not kept for a rollback: device/warp.pkl: was altered" in install("3")
    assert status(cli)["previous"]["release"] == {"name": "drive", "version": "1"}

    kept = Path("device/.modelkiln-previous.tar")
    whole = kept.read_bytes()
    kept.write_bytes(whole[: len(whole) // 2])
    assert "NOT possible" in cli("release", "status", "device").out
    assert "no whole release bundle" in cli("release", "rollback", "device", fails=True).err
    kept.write_bytes(whole)
    Path("device/modelkiln-release.json").write_text("{")
    cli("release", "rollback", "device")
    assert status(cli)["release"]["version"] == "1"


def test_a_rollback_keeps_later_checks_and_obeys_keys_and_trees(cli, install, models, tmp_path):
    cli("model", "models/net.onnx", "models/net.pkl", "--no-verify")
    install("1")
    shutil.copy("models/net.onnx", "device")
    assert status(cli)["not_run"]
    cli("verify", "device/net.pkl")
    install("2")
    cli("keygen", "key")
    assert "not signed" in cli("release", "rollback", "device", "--trusted-keys=key.pub", fails=True).err
    with open(copy_tree(tmp_path / "bumped") / "tinygrad/helpers.py", "a") as file:
        file.write("BUMPED = 1\n")
    assert "helpers.py differs" in cli("release", "rollback", "device", "--compiler-tree=bumped", fails=True).err
    cli("release", "rollback", "device", "--compiler-tree", INSTALLED_TREE)
    assert (status(cli)["release"]["version"], status(cli)["not_run"]) == ("1", [])


@pytest.mark.parametrize(
    ("words", "before", "after"),
    [(["install", "../3.tar"], ["2", "1"], ["3", "2"]), (["rollback"], ["2", "1"], ["1", None])],
    ids=["install", "rollback"],
)
def test_a_kill_at_any_step_leaves_one_whole_release(cli, install, project, words, before, after):
    install("3"), install("1"), install("2")
    Path("device/mine.txt").write_text("mine")
    script = Path(__file__).with_name("killed_installer.py")
    ran = project.python(script, "../device", "car/models", *words, "car/models")
    killed, repeated, beside = zip(*map(json.loads, ran.out.splitlines()), strict=True)
    assert {*map(tuple, killed)} == {(True, *before, True), (True, *after, True)} and len(killed) > 15
    assert {*map(tuple, repeated)} == {(True, *after, True)} and {*map(tuple, beside)} == {("models",)}


@pytest.mark.parametrize("version", ["-rf", "1/2", "a\nb", "x" * 101])
def test_a_version_is_plain_text(cli, models, version):
    assert "the version is" in cli("release", "build", "r.tar", "models", f"--version={version}", fails=True).err


def test_inspect_describes_a_bundle(cli, models):
    Path("models/labels.txt").write_text("car")
    cli("keygen", "key")
    cli(
        "release",
        "build",
        "r.TAR",
        "models",
        "--file=models/labels.txt",
        "--version=1.4",
        "--sign=key",
        "--chunk-size=4K",
    )
    shown = cli("inspect", "r.TAR").out
    assert all(text in shown for text in ("version    1.4", "net.pkl: model for cpu", "labels.txt, 3 ", "SHA256:"))
    assert "chunk" not in shown and json.loads(cli("inspect", "r.TAR", "--json").out)["needs"].keys() == {
        "net.pkl",
        "warp.pkl",
    }
