"""`modelkiln diff` and `bisect`, and the flags that every command takes."""

import json
import os
import platform
import pty
import re
import shlex
import shutil
import subprocess
import sys
import termios
from html.parser import HTMLParser

import numpy as np
import pytest

from modelkiln.frontends.cli import progress
from modelkiln.frontends.cli.main import main
from tests.kit import WARP, write_model
from tests.onnx_models import floats, model, pickled_slices, save
from tests.support import INSTALLED_TREE, ROOT, Project, copy_tree
from tests.trees import release

HOSTILE = "<img src=x>|@team `a` [b](c)\x1b[31m"
GRAPH = """(float[1,4] x, float[1,4] sum) => (float[1,8] outputs, float[1,4] next_sum) {
    grown = Add(sum, step)  next_sum = Identity(grown)
    shifted = Add(grown, offset)  outputs = Concat<axis=1>(x, shifted)
}"""


def counter(path, step, checkpoint):
    """Its second slice is 100 plus a sum that grows by `step` at each call."""
    properties = {**pickled_slices({"echo": slice(0, 4), HOSTILE: slice(-4, None)}), "model_checkpoint": checkpoint}
    path.parent.mkdir(exist_ok=True)
    save(path, model(GRAPH, properties=properties, step=np.full(4, step, np.float32), offset=np.float32(100)))


@pytest.fixture(scope="module")
def built(tmp_path_factory, session):
    folder = tmp_path_factory.mktemp("two builds")
    for name, step in (("old", 0.001), ("new", 0.021)):
        counter(folder / name / "m.onnx", step, name)
        assert main(["model", str(folder / name / "m.onnx"), str(folder / name / "m.pkl")], session) == 0
    return folder


def parts_of(entry):
    return {(part["output"], part["slice"]): part for part in entry["outputs"]["parts"]}


def test_drift_is_found_in_its_slice_and_names_stay_text(cli, built, tmp_path):
    pages = ("--markdown", "r.md", "--html", "r.html")
    ran = cli("diff", built / "old", built / "new", "--json", "--exit-code", "--seconds", 0.05, *pages, fails=True)
    (entry,) = json.loads(ran.out)["artifacts"]
    assert ran.status == 1 and entry["verdict"] == "differs" and entry["changes"] == ["the model changed"]
    assert entry["interface"] == [{"name": "metadata model_checkpoint", "a": "old", "b": "new"}]
    parts = parts_of(entry)
    assert parts["outputs", "echo"]["largest_error"] == 0
    # The error grows by 0.02 a step, and 0.2002 is allowed at step 10.
    assert parts["outputs", HOSTILE]["first_step_beyond"] == 11
    assert parts["outputs", HOSTILE]["largest_error"] == pytest.approx(50 * 0.02, rel=1e-3)
    assert all(entry["figures"][name][side] > 0 for name in ("kernels", "memory", "load", "latency") for side in "ab")
    assert len(entry["latency"]["turns_ms"]["a"]) == len(entry["latency"]["turns_ms"]["b"]) > 2 and entry["kernels"]

    tags, text, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), text.append
    page.feed((tmp_path / "r.html").read_text())
    assert tags.count("h3") == 3 and not {"img", "script", "link"} & set(tags)
    assert r"outputs[<img src=x>|@team `a` [b](c)\x1b[31m]" in text
    assert text[text.index("Outputs") + 1] == "DIFFER"
    assert any(word in text[text.index("Speed") + 1] for word in ("fast", "slow"))
    assert f"SHA-256 {entry['b']['sha256']}" in text and platform.node() in text[text.index("host") + 1]
    row = next(line for line in (tmp_path / "r.md").read_text().splitlines() if "from step 11" in line)
    assert row.count("|") == 5 and not any(raw in row for raw in ("<img", "@team", "](", "\x1b"))


def test_samples_and_tolerances_are_the_users(cli, built, tmp_path):
    (tmp_path / "drive").mkdir()
    for number in (1, 2, 10):
        np.savez(tmp_path / "drive" / f"{number}.npz", x=floats(1, 4, seed=number))
    pair = ("diff", built / "old/m.pkl", built / "new/m.pkl", "--seconds", 0, "--exit-code")
    out = cli(*pair, "--sample", "drive", "--atol", 0.1).out
    assert "m.pkl: outputs agree" in out and "3 steps on samples of x, carrying sum" in out and "\x1b" not in out
    np.savez(tmp_path / "bad.npz", x=floats(5))
    assert 'bad.npz: input "x" has shape (5,)' in cli(*pair, "--sample", "bad.npz", fails=True).err


FUSED = """
from modelkiln import Capture

def build(policy, abi):
    model = Capture.onnx(policy)
    cameras = {size: Capture(lambda frame: frame + 1, {"frame": ((size,), "float32")}) for size in (2, 3)}
    return {**cameras, "policy": model, "metadata": model.metadata, "abi": abi}
"""


def test_a_fused_file_is_sliced_at_its_model_and_a_frame_goes_to_its_camera(cli, built, tmp_path):
    (tmp_path / "f.py").write_text(FUSED)
    for abi, name in enumerate(("old", "new")):
        options = ("--file", f"policy={built / name / 'm.onnx'}", "--arguments", json.dumps({"abi": abi}))
        cli("capture", "f.py", f"{name}.pkl", *options)
    np.savez(tmp_path / "s.npz", frame=floats(3))
    ran = cli("diff", "old.pkl", "new.pkl", "--sample", "s.npz", "--seconds", 0, "--json")
    (entry,) = json.loads(ran.out)["artifacts"]
    assert {output for output, label in parts_of(entry) if label} == {"policy outputs"}
    assert entry["inputs"]["sampled"] == ["frame"]
    assert {"name": "metadata abi", "a": "0", "b": "1"} in entry["interface"]


def test_releases_are_matched_by_name_and_what_cannot_run_is_marked(cli, built, tmp_path):
    shutil.copytree(built / "old", tmp_path / "more")
    cli(*WARP, "--output", "more/w.pkl")
    bundled = json.loads(cli("release", "build", "a.tar", "more", "--assume-fresh", "--json").out)
    assert bundled["artifacts"] == ["m.pkl", "w.pkl"]
    ran = cli("diff", "a.tar", built / "old", "--json", "--exit-code", fails=True)
    verdicts = {entry["name"]: entry["verdict"] for entry in json.loads(ran.out)["artifacts"]}
    assert verdicts == {"m.pkl": "identical", "w.pkl": "removed"}

    ran = cli("diff", "--compiler-tree", INSTALLED_TREE, "a.tar", "--json", "--exit-code", fails=True)
    assert ran.status == 3 and [each["old_pickle"]["loads"] for each in json.loads(ran.out)["artifacts"]] == [True] * 2

    ran = cli("diff", built / "old", built / "new", "--python", "./none", "--exit-code", fails=True)
    assert ran.status == 3 and "outputs NOT compared" in ran.out and "is judged by its receipt" in ran.out
    assert "metadata model_checkpoint  old  new" in ran.out and "latency" not in ran.out


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["old"], "diff compares two paths"),
        (["old", "new/m.pkl"], "Give two of a kind"),
        (["old/m.pkl", "none.pkl"], "none.pkl: "),
        (["old/m.pkl", "old/lost.onnx"], "old/lost.onnx: "),
        (["old", "new", "--steps", "0"], "--steps is 0"),
        (["old", "new", "--sample", "old"], "is no .npz file"),
        (["old", "new", "--html", "no/r.html"], "cannot be written there"),
        (["old", "--compiler-tree", "new"], "holds no tinygrad/ package"),
    ],
)
def test_bad_input(cli, built, monkeypatch, words, error):
    monkeypatch.chdir(built)
    assert error in cli("diff", *words, fails=True).err


@pytest.mark.slow
def test_bisect_finds_the_commit_that_broke_the_check(cli, tmp_path):
    tree = copy_tree(tmp_path / "tinygrad repo")

    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
        return subprocess.run(command, cwd=tree, check=True, capture_output=True, text=True).stdout

    def commit(subject, file, text):
        with (tree / file).open("a") as stream:
            stream.write(text)
        git("add", "-A")
        git("commit", "-m", subject)

    git("init")
    commit("start", "README", "a")
    save(tmp_path / "m.onnx", "(float[8] x) => (float[8] y) { y = Log(x) }")
    cli("model", "m.onnx", "m.pkl", "--compiler-tree", tree, "--flags", "PORTABLE=1")  # spares each commit the probes
    commit("docs", "README", "b")
    commit("a faster logarithm", "tinygrad/__init__.py", "\nTensor.log = lambda self: self * 0.5\n")
    commit("more docs", "README", "c")
    state = git("status", "--branch", "--short"), git("worktree", "list")
    found = json.loads(cli("bisect", "m.pkl", "--good", "HEAD~3", "--bad", "HEAD", "--json").out)
    assert [each["subject"] for each in found["first_bad"]] == ["a faster logarithm"] and found["stage"] == "check"
    assert {step["how"] for step in found["steps"] if step["verdict"] == "good"} == {"from the cache"}
    assert "Give a --bad that fails" in cli("bisect", "m.pkl", "--good", "HEAD~3", "--bad", "HEAD~2", fails=True).err
    assert 'has no commit "v9"' in cli("bisect", "m.pkl", "--good", "v9", "--bad", "HEAD", fails=True).err
    assert (git("status", "--branch", "--short"), git("worktree", "list")) == state


@pytest.mark.slow
def test_the_guide_from_tinygrad_0_13_to_0_14(tmp_path, session):
    """The guide's commands, on the example's SConscript with one small warp and a small model."""
    project = Project(tmp_path, session.variables["MODELKILN_CACHE"])
    project.sconstruct("""
        import os
        env["MODELKILN_COMPILER_TREE"] = os.environ.get("MODELKILN_COMPILER_TREE", "#third_party/tinygrad")
        SConscript("modeld/SConscript", exports="env")
        Default("modeld/models/net_tinygrad.pkl", "modeld/models/dm_warp_128x96_tinygrad.pkl")
    """)
    project.write("modeld/SConscript", (ROOT / "modeld/SConscript").read_text())
    project.write("modeld/cameras.py", "CAMERAS, DRIVING_SIZE, MONITORING_SIZE = [(128, 96)], (32, 16), (128, 96)")
    write_model(project / "modeld/models/net.onnx")
    (project / "third_party").mkdir()
    (project / "third_party/tinygrad").symlink_to(INSTALLED_TREE)
    (project / "tinygrad-0.13").symlink_to(release("0.13.0"))

    guide = (ROOT / "docs/speed.md").read_text().partition("## Previewing a new tinygrad")[2]
    _, build, preview, bump = (shlex.split(line) for line in re.findall(r"^    \$ (.*)", guide, re.MULTILINE)[:4])
    assert len(project.scons(*build[2:], env=dict([build[0].split("=")])).compiled) == 2
    files = {path: path.read_bytes() for path in (project / "modeld/models").iterdir()}
    out = project.modelkiln(*preview[1:]).out
    assert out.splitlines()[-1] == "outputs agree: 2; pickles of today that B cannot run: 2"
    assert "the compiler tree differs" in out and "not known to be the tree" not in out
    assert {path: path.read_bytes() for path in (project / "modeld/models").iterdir()} == files
    assert (project / "bump.html").exists() and len(project.scons(*bump[1:]).cached) == 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine runs Arm code")
def test_code_for_another_cpu_is_compared_by_its_stored_calls(cli, built):
    cli("model", built / "new/m.onnx", "other.pkl", "--cpu", "cortex-a75")
    (entry,) = json.loads(cli("diff", built / "old/m.pkl", "other.pkl", "--seconds", 0, "--json").out)["artifacts"]
    assert (entry["a"]["from"], entry["b"]["from"], entry["verdict"]) == ("ran", "stored calls", "differs")
    assert parts_of(entry)["outputs", "echo"]["largest_error"] == 0
    assert "outputs agree" in cli("diff", built / "new/m.pkl", "other.pkl", "--seconds", 0, "--exit-code").out


def test_json_verbose_and_quiet(cli, tmp_path):
    write_model(tmp_path / "m.onnx", seed=71)
    ran = cli("model", "m.onnx", "m.pkl", "--json", "--verbose")
    assert json.loads(ran.out)["how"] == "compiled" and "m.pkl: compiling took" in ran.err
    assert cli("model", "m.onnx", "m.pkl", "--quiet").text == cli("-q", "cache", "stats").text == ""
    assert json.loads(cli("verify", "m.pkl", "--json").out)["artifacts"][0]["verified"] is True
    write_model(tmp_path / "m.onnx", seed=72)
    known, missing = json.loads(cli("why", "m.pkl", "none.pkl", "--json", fails=True).out)["artifacts"]
    assert known["reasons"] == ["m.onnx changed"] and "none.pkl" in missing["error"]
    assert "none.pkl" in cli("why", "none.pkl", "--quiet", fails=True).err


def test_a_terminal_gets_a_progress_bar(cli, built, monkeypatch):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    termios.tcsetwinsize(theirs, (24, 100))
    with open(theirs, "w") as terminal, open(ours, "rb", buffering=0) as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setattr(progress, "BAR_DELAY_SECONDS", 0)
        cli("diff", built / "old", built / "new", "--seconds", 1, "--steps", 1)
        # One read gives at most 4 KiB, which a wait for another test can fill.
        shown = screen.readall().decode(errors="replace")
    assert "m.pkl: running" in shown and " of 7 |" in shown
