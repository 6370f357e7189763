"""Requirements, a failed `verify`, and files that a build must leave alone."""

import os
import shutil
import signal
import stat
from pathlib import Path

import pytest

import modelkiln
from modelkiln.core.pipeline import build
from modelkiln.core.receipt import read_receipt
from tests.kit import WARP, obedient_tree, write_model
from tests.toy import session_with, toy_recipe

# The capture then reads a frame of zeros: a fault of the machine that the build did not meet.
BLANK_FRAME = "arguments[1]['input_frame'].uop.base.buffer.as_memoryview(force_zero_copy=True)[:512] = bytes(512)"


def test_require_refuses_what_was_not_checked_wherever_it_goes(cli):
    model = ("model", write_model(Path("m.onnx")), "m.pkl", "--no-verify")
    assert "must be verified, and its check" in cli(*model, "--require", "Verified", fails=True).err
    assert not Path("m.pkl").exists()
    assert "from the cache" in cli(*model).out
    cli("release", "build", "r.tar", "m.pkl")
    release = [("build", "other.tar", "m.pkl"), ("install", "r.tar", "installed"), ("check", "r.tar")]
    for command in (model, *(("release", *words) for words in release)):
        assert "must be verified" in cli(*command, "--require=verified", fails=True).err
    cli("verify", "m.pkl")
    cli("release", "build", "r.tar", "m.pkl", "--require=verified")
    assert "must be bounded" in cli(*model, "--require", "verified, bounded", fails=True).err
    assert "'fast' cannot be required" in cli(*model, "--require", "fast", fails=True).err


def test_scons_holds_an_up_to_date_target_to_a_new_requirement(project):
    write_model(project / "in/#2 run.onnx")
    declare = 'env.TinygradModel("m.pkl", env.OnnxFiles("in")[0], verify=False, {})'
    project.sconstruct(declare.format('require="none"'))
    assert project.scons("MODELKILN_REQUIRE=verified").compiled == ["m.pkl"]
    project.sconstruct(declare.format('require=["verified"]'))
    assert "[m.pkl] must be verified" in project.scons(fails=True).err


@pytest.mark.slow
def test_a_failed_verify_is_recorded_and_holds(cli, tmp_path):
    warp = (*WARP, "--output", "w.pkl", "--compiler-tree", obedient_tree(tmp_path / "tree", tmp_path / "orders"))
    cli(*warp)
    Path("orders").write_text(BLANK_FRAME)
    assert "Its receipt now says so" in cli("verify", "w.pkl", fails=True).err
    assert "failed" in {check.status for check in read_receipt(Path("w.pkl")).checks}
    assert "it failed a later check" in cli("why", "w.pkl").out
    assert "failed its check" in cli("release", "build", "r.tar", "w.pkl", fails=True).err
    with pytest.raises(modelkiln.KilnError, match="failed a later check"):
        modelkiln.load("w.pkl")
    Path("orders").unlink()
    Path("w.pkl.receipt.json").unlink()
    assert cli(*warp).compiled == ["w.pkl"]


def test_an_output_never_replaces_a_model_or_a_special_file(cli):
    first, second = write_model(Path("a.onnx")), write_model(Path("b.ONNX"), seed=1)
    shutil.copy(second, "unnamed")
    os.mkfifo("pipe")
    assert "is an ONNX file" in cli("model", first, second, "--force", fails=True).err
    assert "unnamed: would be lost" in cli("model", first, "unnamed", fails=True).err
    assert "not a regular file" in cli("model", first, "pipe", fails=True).err
    cli("model", first, "a.pkl")
    assert "not a regular file" in cli("release", "build", "pipe", "a.pkl", fails=True).err
    assert second.read_bytes() == Path("unnamed").read_bytes() and stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_a_manifest_that_hides_a_new_export_is_named(cli):
    shutil.copy(write_model(Path("m.onnx")), "m.onnx.chunk01of01")
    Path("m.onnx.chunkmanifest").write_text("1")
    cli("model", "m.onnx", "m.pkl")
    write_model(Path("m.onnx"), seed=1)
    assert cli("model", "m.onnx", "m.pkl", fails=True).err.startswith("m.onnx.chunkmanifest: this chunk manifest hides")


def test_a_cache_that_cannot_be_written_says_so_once(tmp_path, capsys):
    (tmp_path / "cache").touch()
    with session_with(tmp_path / "cache") as session:
        for option in ("first", "second"):
            build(toy_recipe(tmp_path, option=option), session)
    assert capsys.readouterr().err.count("cannot be written") == 1


def test_a_build_survives_an_ignored_sigchld_a_closed_output_and_a_latin_1_name(project):
    name, strict = os.fsdecode(b"caf\xe9.pkl"), {"PYTHONIOENCODING": "utf-8:strict"}

    def neglect():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.close(1)

    project.modelkiln(*WARP, "--output", name, preexec_fn=neglect)
    assert "up to date" in project.modelkiln(*WARP, "--output", name, env=strict).out
