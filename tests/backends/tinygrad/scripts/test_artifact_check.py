"""Checks that open artifacts by fixed paths, as openpilot's ModelState does."""

import json
import shutil
from pathlib import Path

import pytest

from modelkiln.backends.tinygrad.recipes.artifact_check import untested_files

WRITE = "import sys\nopen(sys.argv[1], 'w').write(sys.argv[2] * 600)\n"
READERS = {
    "open": "open('out.bin').read()",
    "resolved": "(pathlib.Path('out.bin').resolve().parent / 'check.py').with_name('out.bin').read_text()",
    "chunks": "''.join(open(f'out.bin.chunk{n:02}of03').read() for n in range(1, 1 + int(open(M).read())))",
    "listing": "''.join(path.read_text() for path in sorted(pathlib.Path().glob('out.bin.chunk*of*')))",
}


@pytest.fixture
def build(cli):
    def run(word, reader, *flags, **options):
        Path("write.py").write_text(WRITE)
        head = "import pathlib, subprocess\nM = 'out.bin.chunkmanifest'\n"
        Path("check.py").write_text(f"{head}def run():\n    return {reader} == 'good' * 600\n")
        return cli(
            "script", "--output", "out.bin", "--check", "check.py:run", *flags, "write.py", "$TARGET", word, **options
        )

    return run


@pytest.mark.parametrize("name", READERS)
def test_a_check_finds_the_new_file_at_its_real_path(build, name):
    flags = () if name in ("open", "resolved") else ("--chunk-size", "1024")
    assert ", verified" in build("good", READERS[name], *flags).out
    assert "up to date" in build("good", READERS[name], *flags).out
    assert "failed the check" in build("evil", READERS[name], *flags, fails=True).err
    assert "up to date" in build("good", READERS[name], *flags).out


def test_a_check_cannot_pass_on_the_previous_file_through_another_program(build):
    build("good", READERS["open"])
    error = build("evil", "subprocess.check_output(['cat', 'out.bin'], text=True)", fails=True).err
    assert "another program opened the previous out.bin" in error and Path("out.bin").read_text() == "good" * 600


@pytest.mark.parametrize("check", ["def run():\n    yield\n    assert False", "async def run(): assert False"])
def test_a_check_whose_body_would_not_run_is_refused(cli, check):
    Path("write.py").write_text(WRITE)
    Path("check.py").write_text(check)
    ran = cli("script", "--output", "out.bin", "--check", "check.py:run", "write.py", "$TARGET", "good", fails=True)
    assert "would not run when it is called" in ran.err


def test_a_test_of_several_artifacts_is_cached_and_a_release_can_require_it(project):
    project.write("write.py", WRITE)
    project.write(
        "test.py",
        """
        import subprocess
        def run(a, b):
            print("comparing", a.name, b.name)
            assert subprocess.check_output(["cat", "models/a.bin"], text=True) == open("models/b.bin").read(), "unlike"
        """,
    )
    project.sconstruct("""
        AddOption("--verbose", action="store_true")
        a = env.TinygradScript("models/a.bin", "write.py", ["$TARGET", ARGUMENTS.get("a", "good")])
        b = env.TinygradScript("models/b.bin", "write.py", ["$TARGET", ARGUMENTS.get("b", "good")], chunks=1024)
        check = env.ArtifactCheck("models/both.check", [a, b], "test.py:run")
        env.ReleaseBundle("release.tar", [a, b, check])
    """)
    first = project.scons("--verbose").out
    assert "models/both.check: checked in" in first and "| comparing a.bin b.bin" in first
    assert "both.check" not in project.scons().out
    assert "comparing a.bin b.bin" in project.modelkiln("inspect", "-v", "models/both.check").out
    assert "whole, verified" in project.modelkiln("verify", "models/both.check").out
    gate = ("release", "check", "--require-file", "both.check")
    project.modelkiln("release", "install", "release.tar", "shipped")
    project.modelkiln(*gate, "shipped")

    assert "failed the check test.py:run (AssertionError: unlike)" in project.scons("a=evil", fails=True).err
    assert "tested another models/a.bin" in project.modelkiln(*gate, "models", fails=True).text
    assert "models/both.check: checked in" in project.scons("a=evil", "b=evil").out
    assert "models/both.check: from the cache" in project.scons().out
    project.write("test.py", "def run(): return False")
    project.scons(fails=True)
    assert "both.check: this required file is missing" in project.modelkiln(*gate, "models", fails=True).text
    for file in (project / "shipped").glob("both.check*"):
        file.unlink()
    assert "both.check" in project.modelkiln(*gate, "shipped", fails=True).text


def test_a_stored_record_of_version_1_is_read(tmp_path):
    record = Path(shutil.copy(Path(__file__).with_name("artifact-check-1.json"), tmp_path))
    (name,) = json.loads(record.read_text())["artifacts"]
    (tmp_path / name).write_text("good")
    assert untested_files(record) == []
    (tmp_path / name).write_text("evil")
    assert "tested another" in str(*untested_files(record))
