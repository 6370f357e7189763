"""`modelkiln script`, on scripts that import no tinygrad and so cost little."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from modelkiln.core.receipt import read_receipt
from modelkiln.shipping.packages.stored_recipes import decode_recipe
from tests.support import opencl_variables

# Its second output has a path of its own choosing and names the first, which differs in each run.
SCRIPT = """
import os, pathlib, sys
import words
run = os.urandom(8).hex()
left_open = open(sys.argv[1], "w")
left_open.write(f"{words.WORD} {open('data.txt').read()}{'!' * os.path.exists('flag')} {os.environ['DEV'][:3]} {run}")
side = pathlib.Path(__file__).resolve().parent / "side"
(side / "tmp").write_text(run)
(side / "tmp").read_text()
os.replace(side / "tmp", side / "b.txt")
assert (side / "b.txt").stat().st_size == 16
if words.WORD == "crash":
    sys.exit("no luck")
"""
CHECK = "def check(a, b):\n    return a.read_text().endswith(b.read_text()) and 'wrong' not in a.read_text()\n"
COMMAND = ("script", "--output", "a.bin", "--output", "side/b.txt", "--check", "check.py:check", "make.py")


@pytest.fixture
def build(cli, tmp_path):
    for name, text in {"make.py": SCRIPT, "check.py": CHECK, "words.py": "WORD = 'one'", "data.txt": "x"}.items():
        (tmp_path / name).write_text(text)
    return lambda **options: cli(*COMMAND, Path.cwd() / "a.bin", **options)


def outputs():
    return Path("a.bin").read_text(), Path("side/b.txt").read_text()


def test_outputs_are_cached_checked_and_published_together(build, cli, tmp_path, monkeypatch):
    assert ", verified" in build().out
    first = outputs()
    assert first[0] == f"one x CPU {first[1]}"
    Path("words.py").write_text("WORD = 'one'  # a comment")
    assert "up to date" in build().out
    Path("side/b.txt").write_text("edited")
    assert "from the cache (b.txt: the file was" in build().out and outputs() == first

    for word, message in (("wrong", "failed the check check.py:check (it returned False)"), ("crash", "'no luck'")):
        Path("words.py").write_text(f"WORD = {word!r}")
        assert message in build(fails=True).err and outputs() == first
    Path("words.py").write_text("WORD = 'one'")
    Path("data.txt").write_text("y")
    assert "data.txt changed" in cli("why", "side/b.txt").text
    assert build().compiled and outputs()[0] == f"one y CPU {outputs()[1]}"
    Path("flag").touch()
    assert build().compiled and outputs()[0].startswith("one y! ")
    assert "passed" in cli("verify", "side/b.txt").out

    cli("release", "build", "r.tar", "a.bin", "side/b.txt")
    cli("release", "check", "r.tar")
    shutil.copytree(tmp_path, other := tmp_path / "other", ignore=shutil.ignore_patterns("other", "a.bin*", "side"))
    second = outputs()
    monkeypatch.chdir(other)
    assert build().cached and outputs() == second


def test_an_unchecked_output_says_so_and_a_missing_one_fails(cli):
    Path("make.py").write_text("import sys\nopen(sys.argv[2], 'w').write(sys.argv[1])")
    assert "NOT verified: no check was given" in cli("script", "--output", "a", "make.py", "--c", "$TARGET").out
    assert (Path("a").read_text(), read_receipt(Path("a")).checks[0].status) == ("--c", "not run")
    assert "did not write b" in cli("script", "--output", "a", "--output", "b", "make.py", "x", "a", fails=True).err
    assert "past the last target" in cli("script", "--output", "a", "make.py", "${TARGETS[1]}", fails=True).err
    assert Path("a").read_text() == "--c"


ENDS_LATE = """
import atexit, concurrent.futures, gzip, time
late, packed = open("late", "w"), gzip.open("packed", "wb")
packed.write(b"whole")
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(lambda: (time.sleep(0.5), late.write("thread")))
atexit.register(late.write, ", handler")
"""


def test_what_a_script_writes_as_it_ends_is_published(cli):
    Path("make.py").write_text(ENDS_LATE)
    cli("script", "--output", "late", "--output", "packed", "make.py")
    assert Path("late").read_text() == "thread, handler"
    assert gzip.decompress(Path("packed").read_bytes()) == b"whole"


def test_a_release_fills_a_folder_that_holds_other_files(cli):
    Path("make.py").write_text("import sys\nopen(sys.argv[1], 'w').write('new')")
    for name in ("old.bin", "new.bin"):
        cli("script", "--output", name, "make.py", name)
        cli("release", "build", f"{name}.tar", name)
    Path("models/notes").mkdir(parents=True)
    for name in ("net.onnx", "notes/a", "new.bin.chunkmanifest", "new.bin.chunk01of01"):
        Path("models", name).write_text("1")
    Path("models/link").symlink_to("nowhere")
    inode = Path("models/net.onnx").stat().st_ino
    cli("release", "install", "old.bin.tar", "models")
    assert "new.bin: would be lost" in cli("release", "install", "new.bin.tar", "models", fails=True).err
    cli("release", "install", "new.bin.tar", "models", "--force")
    kept = {".modelkiln-previous.tar", "net.onnx", "notes", "a", "link"}
    assert {p.name for p in Path("models").rglob("*")} == kept | {
        "new.bin",
        "new.bin.receipt.json",
        "modelkiln-release.json",
    }
    assert Path("models/net.onnx").stat().st_ino == inode and Path("models/link").is_symlink()
    assert list(json.loads(Path("models/modelkiln-release.json").read_text())["artifacts"]) == ["new.bin"]


@pytest.mark.slow
def test_a_cross_build_imports_every_output_of_a_run(project):
    project.write(
        "make.py", "import os, sys\nfor name in sys.argv[1:]: open(name, 'w').write(os.environ['IMAGE'] + name[-1])"
    )
    project.sconstruct("env.ArtifactPackage('p.zip', env.TinygradScript(['a', 'b'], 'make.py', '$TARGETS'))")
    assert "recorded 2 artifacts" in project.scons("MODELKILN_TARGET=qcom-cl", env=opencl_variables()).out
    project.scons("-c", "a", "MODELKILN_TARGET=qcom-cl")
    assert not (project / "b").exists()
    assert "imported" in project.scons("MODELKILN_TARGET=qcom-cl", "COMMA_LAPTOP_CROSS_BUILD=1").out
    assert [(project / name).read_text() for name in "ab"] == ["1a", "1b"]
    assert "matches the checkout" in project.modelkiln("package", "verify", "p.zip", "--checkout", ".").out


def test_a_stored_recipe_of_a_second_output_decodes():
    stored = json.loads(Path(__file__).with_name("other-output-1.json").read_text())
    first = decode_recipe(stored, Path("/project/b")).first
    assert (first.outputs, first.words()) == ((Path("/project/a"), Path("/project/b")), ["/project/b"])
    assert first.check == (Path("/project/check.py"), "check")


def test_a_module_runs_as_python_m_runs_it(project):
    project.write("pkg/__init__.py", "")
    project.write("pkg/words.py", "WORD = 'one'")
    project.write("data.txt", "x")
    project.write(
        "pkg/make.py",
        """
        import sys
        from .words import WORD
        print("making", WORD)
        open(sys.argv[2], "w").write(f"{__name__} {WORD} {open(sys.argv[1]).read()}")
        """,
    )
    project.sconstruct("""
        env.TinygradScript("out", "data.txt", ["$SOURCE", "$TARGET"], module=ARGUMENTS.get("m", "pkg.make"))
        print("for", env.TinygradTarget().device, env.TinygradTarget(MODELKILN_TARGET="qcom-cl").device)
    """)
    first = project.scons().out
    assert "for CPU CL" in first and "making" not in first and (project / "out").read_text() == "__main__ one x"
    assert "printed    making one" in project.modelkiln("inspect", "--verbose", "out").out
    project.write("pkg/words.py", "WORD = 'two'")
    assert "| making two" in project.scons("MODELKILN_VERBOSE=1").out
    assert "the module pkg.lost cannot be run (No module named pkg.lost)" in project.scons("m=pkg.lost", fails=True).err
    failed = project.modelkiln("script", "-v", "--output", "other", "-m", "pkg.make", "none.txt", "other", fails=True)
    assert "| making two" in failed.out and "FileNotFoundError" in failed.err
