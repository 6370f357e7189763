"""What a script reads and writes through other programs, native code and variables, and what stays secret."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from modelkiln.toolchain.interpreter import Interpreter
from tests.kit import model_result, write_model
from tests.support import Project, edit_in_place

SCRIPT = ("script", "--no-verify", "--output", "out.txt", "make.py", "out.txt")


def write_script(body):
    Path("make.py").write_text(f"import os, subprocess, sys\nout = sys.argv[1]\n{body}\n")


@pytest.mark.parametrize("environment", ["None", "{}"], ids=["logged", "unseen"])
def test_what_a_child_python_imports_rebuilds(cli, environment):
    write_script(f"subprocess.run([sys.executable, '-B', 'child.py', out], check=True, env={environment})")
    Path("child.py").write_text("import sys, gain\nopen(sys.argv[1], 'w').write(gain.K)")
    Path("gain.py").write_text("K = 'a'")
    Project(Path.cwd(), "off").python("-m", "py_compile", "gain.py")  # as a run by hand leaves it
    cli(*SCRIPT)
    Path("notes.txt").write_text("read by nobody")
    assert "up to date" in cli(*SCRIPT).out
    if environment == "None":
        edit_in_place(Path("gain.py"), b"'a'", b"'b'")  # Python would keep to the bytecode
        assert "is older than its source" in cli(*SCRIPT, fails=True).err
    Path("gain.py").write_text("K = 'bc'")
    assert "gain.py changed" in cli(*SCRIPT).out and Path("out.txt").read_text() == "bc"


JOIN = "import glob; print(*(open(name).read() for name in sorted(glob.glob('*.part'))), sep='', end='')"


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "cat *.part"],
        ["sh", "-c", "find . -name '*.part' | sort | xargs cat"],
        [sys.executable, "-c", JOIN],
    ],
)
def test_what_a_program_reads_or_lists_rebuilds(cli, command):
    write_script(f"subprocess.run({command}, stdout=open(out, 'w'), check=True)")
    for name, text, whole in (("a", "1", "1"), ("a", "2", "2"), ("b", "3", "23")):
        Path(f"{name}.part").write_text(text)
        cli(*SCRIPT)
        assert Path("out.txt").read_text() == whole
    assert "up to date" in cli(*SCRIPT).out


def test_a_program_of_the_project_rebuilds_what_it_made(cli):
    write_script("subprocess.run(['./tool', 'text'], stdout=open(out, 'w'), check=True)")
    for program, text in (("echo", "text\n"), ("printf", "text")):
        shutil.copy(shutil.which(program), "tool")
        cli(*SCRIPT)
        assert Path("out.txt").read_text() == text


def test_a_secret_that_is_tried_as_a_path_stays_out_of_the_receipt(cli):
    write_script("open(out, 'w').write(str(os.path.exists(os.environ['NAME']) or os.path.exists(sys.argv[2])))")
    command = (SCRIPT[0], "--env=NAME=first-secret", *SCRIPT[1:], "https://me:second-secret@host/m.onnx")
    cli(*command)
    assert "secret" not in Path("out.txt.receipt.json").read_text() and "up to date" in cli(*command).out
    Path("first-secret").touch()
    assert cli(*command).compiled and Path("out.txt").read_text() == "True"


@pytest.mark.slow
def test_the_search_paths_and_a_childs_variables_count_but_not_the_terminal(project):
    for version in "12":
        project.write(f"lib{version}/library.py", f"VERSION = {version}")
        project.write(f"bin{version}/tool", f"#!/bin/sh\necho {version} $GAIN").chmod(0o755)
    project.write(
        "make.py",
        "import library, os, sys\nprint(library.VERSION, os.popen('tool').read(), file=open(sys.argv[1], 'w'))",
    )
    project.sconstruct("""
        import os
        env["ENV"] = dict(os.environ)
        env.PrependENVPath("PYTHONPATH", Dir(ARGUMENTS["lib"]).abspath)
        env.PrependENVPath("PATH", Dir(ARGUMENTS["bin"]).abspath)
        env.TinygradScript("out.txt", "make.py", "$TARGET", verify=False)
    """)
    for library, tool, gain in ("11a", "21a", "22a", "22b"):
        project.scons(f"lib=lib{library}", f"bin=bin{tool}", env={"GAIN": gain})
        assert (project / "out.txt").read_text().split() == [library, tool, gain]
    assert "out.txt" not in project.scons("lib=lib2", "bin=bin2", env={"GAIN": "b", "SSH_TTY": "another"}).out


def test_a_checkout_at_another_depth_has_the_same_search_path(tmp_path):
    def fact(top):
        (scripts := tmp_path / top / "scripts").mkdir(parents=True)
        (tmp_path / top / "SConstruct").touch()
        folders = {"PYTHONPATH": f"{tmp_path / top / 'lib'}:{tmp_path / 'elsewhere'}"}
        return Interpreter("python", "3.11", {}, {}, (), folders).search_path_fact([scripts])

    assert fact("a") == fact("b/c") != {}


@pytest.mark.slow
def test_a_model_and_weights_that_only_onnxruntime_opens_rebuild(cli):
    run = "onnxruntime.InferenceSession('m.onnx').run(None, {'x': numpy.ones((1, 24), 'f')})[0]"
    write_script(f"import numpy, onnxruntime\nnumpy.savetxt(out, {run})")
    for seed in (0, 1):
        write_model(Path("m.onnx"), seed, external="m.data")
        cli(*SCRIPT)
        np.testing.assert_allclose(np.loadtxt("out.txt"), model_result(seed, np.ones(24, "f")), atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        "os.system('printf half > out.txt')",
        "os.system('rm out.txt')",
        "subprocess.run(['/bin/sh', '-c', 'printf half > out.txt'], env={})",
    ],
)
def test_no_program_changes_the_published_file(cli, change):
    write_script("open(out, 'w').write('whole')")
    cli(*SCRIPT)
    write_script(f"open(out, 'w').write('new')\n{change}")
    assert "tried to write out.txt in place" in cli(*SCRIPT, fails=True).err
    assert Path("out.txt").read_text() == "whole"


@pytest.mark.parametrize("write", ["open('{}', 'w').close()", "os.system('echo > {}')"])
def test_an_unlisted_file_is_refused_unless_its_folder_is_hidden(cli, write):
    Path(".cache").mkdir()
    write_script(f"open(out, 'w').write('x')\n{write.format('side.meta')}")
    assert "also wrote side.meta" in cli(*SCRIPT, fails=True).err and not Path("out.txt").exists()
    write_script(f"open(out, 'w').write('x')\n{write.format('.cache/side.meta')}")
    cli(*SCRIPT)


@pytest.mark.slow
def test_scons_variables_reach_a_script_and_only_those_that_it_reads_count(project):
    project.write("make.py", "import os, sys\nopen(sys.argv[1], 'w').write(os.environ.get('GAIN', 'default'))")
    project.sconstruct("""
        env.TinygradScript("out.txt", "make.py", "$TARGET", verify=False)
        env["ENV"].update(ARGUMENTS)
    """)
    for variables, text in (((), "default"), (("GAIN=3",), "3"), (("GAIN=4",), "4")):
        assert project.scons(*variables, env={"GAIN": "the shell's"}).compiled
        assert (project / "out.txt").read_text() == text
    assert "out.txt" not in project.scons("GAIN=4", "OTHER=1").out
    assert "up to date" in project.modelkiln("why", "out.txt").out


@pytest.mark.slow
def test_a_metrics_import_is_in_the_key(cli):
    np.savez("s.npz", x=np.ones((1, 24), "f"))
    Path("score.py").write_text("import scoring\ndef quality(actual, expected): return scoring.VALUE")
    Path("scoring.py").write_text("VALUE = 1")
    command = ("model", write_model(Path("m.onnx")), "m.pkl", "--sample=s.npz", "--metric=score.py:quality>=0.9")
    cli(*command)
    Path("scoring.py").write_text("VALUE = 0.125")
    assert "quality is 0.125" in cli(*command, fails=True).err


CAPTURE = """
    import os
    from modelkiln import Capture
    def build(token, table):
        gain = len(token) + len(os.environ["PASSWORD"]) + len(open(table).read()) + len(open(os.environ["MORE"]).read())
        return Capture(lambda x: x * gain, {"x": ((4,), "float32")}, oracle=lambda x: x * gain)
"""


@pytest.mark.slow
def test_no_secret_and_no_home_folder_is_shipped_and_verify_still_runs(project, tmp_path, new_cache):
    (home := tmp_path / "alices-home").mkdir()
    for name in ("table", "more"):
        (home / name).write_text("123")
    project.environment["HOME"] = home
    project.write("capture.py", CAPTURE)
    project.write("make.py", "import sys\nopen(sys.argv[1], 'w').write(open(sys.argv[3]).read())")
    project.sconstruct(f"""
        env["ENV"].update(PASSWORD="hunter2", MORE="{home}/more", PATH="{home}/bin")
        table, token = "{home}/table", "hf_secret"
        built = env.TinygradCapture("c.pkl", "capture.py", files={{"table": table}}, arguments={{"token": token}})
        built += env.TinygradScript("out.txt", "make.py", ["$TARGET", f"--token={{token}}", table], verify=False)
        env.ReleaseBundle("r.tar", built)
    """)
    project.scons()
    for name in ("c.pkl.receipt.json", "out.txt.receipt.json", "r.tar"):
        assert not [
            word for word in (b"hunter2", b"hf_secret", b"alices-home") if word in (project / name).read_bytes()
        ]
    project.modelkiln("verify", "c.pkl")

    elsewhere = {"MODELKILN_CACHE": new_cache()}
    assert project.modelkiln("why", "c.pkl", "out.txt", env=elsewhere).out.count("up to date") == 2
    assert "MODELKILN_ARGUMENTS" in project.modelkiln("verify", "c.pkl", env=elsewhere, fails=True).err
    elsewhere |= {"MODELKILN_ARGUMENTS": json.dumps({"token": "hf_secret"}), "MORE": home / "more"}
    assert "Set PASSWORD" in project.modelkiln("verify", "c.pkl", env=elsewhere, fails=True).err
    project.modelkiln("verify", "c.pkl", env={**elsewhere, "PASSWORD": "hunter2"})
    for name in ("more", "table"):
        (home / name).write_text("1234")
        assert f"{name} changed" in project.modelkiln("why", "c.pkl").out
    assert f"{home}/table changed" in project.modelkiln("why", "out.txt").out
