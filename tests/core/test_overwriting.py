"""No command replaces a file that it did not write, or that was changed since."""

import shutil
import tarfile
from pathlib import Path

import pytest

from tests.kit import WARP
from tests.support import TINY_WARP

COMMANDS = {
    "out.pkl": (*WARP, "--output", "out.pkl"),
    "out.tar": ("release", "build", "out.tar", "w.pkl"),
    "out.py": ("runtime", "out.py"),
    "out.html": ("diff", "w.pkl", "w.pkl", "--seconds=0", "--html=out.html"),
}


@pytest.fixture
def warp(cli):
    cli(*WARP, "--output", "w.pkl")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file_of_the_users_is_replaced_only_by_force(cli, warp, name):
    Path(name).write_text("my notes")
    assert cli(*COMMANDS[name], fails=True).err.startswith(f"{name}: would be lost")
    assert Path(name).read_text() == "my notes"
    cli(*COMMANDS[name], "--force")
    cli(*COMMANDS[name])


def test_an_edit_is_kept_and_other_line_endings_are_no_edit(cli, warp):
    cli(*COMMANDS["out.py"]), cli(*COMMANDS["out.tar"])
    Path("out.py").write_bytes(Path("out.py").read_bytes().replace(b"\n", b"\r\n"))
    cli(*COMMANDS["out.py"])
    Path("out.py").write_text(Path("out.py").read_text() + "MINE = 1\n")
    with tarfile.open("out.tar", "a") as archive:
        archive.add("out.py")
    for name in ("out.py", "out.tar"):
        assert "would be lost" in cli(*COMMANDS[name], fails=True).err


def test_a_lost_receipt_costs_nothing_and_not_even_force_takes_a_key(cli, warp):
    Path("w.pkl.receipt.json").unlink()
    assert cli(*WARP, "--output", "w.pkl").cached == ["w.pkl"]
    cli("keygen", "key")
    before = Path("key").read_bytes()
    assert "own sources or keys" in cli("release", "build", "key", "w.pkl", "--sign=key", "--force", fails=True).err
    assert Path("key").read_bytes() == before


def test_chunks_hide_no_file_of_the_users(cli):
    command = (*COMMANDS["out.pkl"], "--chunk-size=4096")
    Path("out.pkl.chunk01of09").write_text("a part of something")
    assert "would be lost" in cli(*command, fails=True).err
    cli(*command, "--force")
    Path("out.pkl").write_text("precious")
    assert Path(cli(*command).out.splitlines()[0].partition("A copy is at ")[2]).read_text() == "precious"


def test_a_hub_folder_keeps_an_edited_card(cli, warp):
    command = (*COMMANDS["out.tar"], "--hub-folder=hub")
    cli(*command), cli(*command)
    Path("hub/README.md").write_text("our licence")
    assert "README.md: would be lost" in cli(*command, fails=True).err
    assert Path("hub/README.md").read_text() == "our licence"


def test_an_install_takes_neither_a_users_file_nor_an_edit_and_mends_an_artifact(cli, warp):
    Path("settings.json").write_text("shipped")
    cli("release", "build", "with.tar", "w.pkl", "--file=settings.json"), cli("release", "build", "bare.tar", "w.pkl")
    cli("release", "install", "with.tar", "device")
    Path("device/w.pkl").write_bytes(b"damage")
    cli("release", "install", "with.tar", "device")
    assert Path("device/w.pkl").read_bytes() == Path("w.pkl").read_bytes()
    Path("device/settings.json").write_text("mine")
    Path("unmanaged").mkdir(), shutil.copy("device/settings.json", "unmanaged")
    for bundle, folder in (("with.tar", "device"), ("bare.tar", "device"), ("with.tar", "unmanaged")):
        assert "settings.json: would be lost" in cli("release", "install", bundle, folder, fails=True).err
        assert Path(folder, "settings.json").read_text() == "mine"
    cli("release", "install", "bare.tar", "device", "--force")
    assert not Path("device/settings.json").exists()


@pytest.mark.slow
def test_scons_replaces_what_it_built_with_another_builder_and_nothing_else(project):
    project.sconstruct('env.Command("old.pkl", [], Copy("$TARGET", "SConstruct"))')
    project.scons()
    project.write("notes.pkl", "mine")
    project.sconstruct(f'for name in "old.pkl", "notes.pkl": env.TinygradWarp(name, {TINY_WARP})')
    assert project.scons("old.pkl").compiled == ["old.pkl"]
    for _ in range(2):
        assert "would be lost" in project.scons(fails=True).err and (project / "notes.pkl").read_text() == "mine"
    project.scons("-c", "notes.pkl")
    assert (project / "notes.pkl").read_text() == "mine"
    assert project.scons("MODELKILN_FORCE=1").cached == ["notes.pkl"]
