"""Whatever ends a build, the previous artifact is whole, nothing is left behind, and the next build finishes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base.errors import KilnError
from modelkiln.core.freshness import assess
from modelkiln.core.pipeline import build
from tests.kit import WARP, leftovers, model_recipe, obedient_tree, processes_in, warp_recipe, write_model
from tests.support import Project, copy_tree, wait_until


class Rig(Project):
    """A project whose warp is built, and whose next build has to compile it again."""

    def prepare(self, orders=""):
        for section in ("artifacts", "receipts"):
            shutil.rmtree(next(self.cache.iterdir()) / section, ignore_errors=True)
        (self / "reached").unlink(missing_ok=True)
        self.orders.write_text(orders)
        self.fill += 1
        self.previous = self.files()

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.glob("w.pkl*")}

    def start_scons(self, *arguments):
        command = (sys.executable, "-m", "SCons", "-Q", f"fill={self.fill}", *arguments)
        # A shell that starts the tests in the background has them ignore Ctrl-C.
        return self.start(
            *command, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )

    def assert_unharmed(self):
        assert self.files() == self.previous
        wait_until(lambda: not processes_in(self.folder))

    def assert_recovers(self):
        self.orders.write_text("")
        self.scons(f"fill={self.fill}")
        assert f"option border_fill: {self.fill}\n" in json.loads(self.files()["w.pkl.receipt.json"])["key_text"]
        self.modelkiln("inspect", "w.pkl")
        assert leftovers(self.folder, self.cache) == []
        wait_until(lambda: not processes_in(self.folder))


@pytest.fixture(scope="module")
def rig(tmp_path_factory, new_cache):
    folder, cache = tmp_path_factory.mktemp("torn"), new_cache()
    rig = Rig(folder / "my project", cache)
    rig.cache, rig.orders, rig.fill = cache, folder / "orders.py", 0
    rig.environment["MODELKILN_COMPILER_TREE"] = obedient_tree(folder / "tree", rig.orders)
    rig.sconstruct("""
        frame = modelkiln.Nv12.for_camera(64, 48)
        env.TinygradWarp("w.pkl", frame=frame, size=(32, 16), border_fill=int(ARGUMENTS["fill"]))
    """)
    rig.scons("fill=0")
    return rig


def pause(when):
    return f"if {when}: open('reached', 'w').close(); time.sleep(600)"


@pytest.mark.parametrize(
    ("orders", "arguments", "message"),
    [
        ("import ctypes; ctypes.string_at(8)", (), "the worker crashed (SIGSEGV) while compiling"),
        ("if not compiling: os.abort()", (), "the worker crashed (SIGABRT) while verifying"),
        ("os.kill(os.getpid(), signal.SIGKILL)", (), "most likely for lack of memory"),
        ("time.sleep(600)", ("MODELKILN_TIMEOUT=4",), "timed out after 4 s while compiling"),
    ],
    ids=["crash", "crash in the check", "memory kill", "hang"],
)
def test_a_failing_compiler(rig, orders, arguments, message):
    rig.prepare(orders)
    ran = rig.scons(f"fill={rig.fill}", *arguments, fails=True)
    assert ran.err.startswith("scons: *** [w.pkl] ") and message in ran.err and ran.text.count("\n") == 1
    rig.assert_unharmed()
    assert leftovers(rig.folder, rig.cache) == []


@pytest.mark.parametrize(
    ("number", "arguments"), [(signal.SIGINT, ()), (signal.SIGINT, ("-j4",)), (signal.SIGTERM, ("-j4",))]
)
def test_an_interrupt_stops_the_compile_at_once(rig, number, arguments):
    rig.prepare(pause("True"))
    with rig.start_scons(*arguments) as scons:
        wait_until((rig / "reached").exists)
        os.killpg(scons.pid, number)
        _, errors = scons.communicate(timeout=120)
    assert scons.returncode != 0 and "interrupted" in errors.lower() and "Traceback" not in errors
    rig.assert_unharmed()
    assert leftovers(rig.folder, rig.cache) == []


def test_kills_in_each_phase(rig):
    staging = rig / ".w.pkl.kiln-tmp"
    moments = [
        ("", staging.exists),
        ("", lambda: len(processes_in(rig.folder)) > 1),
        ("", lambda: len(processes_in(rig.folder)) > 2),
        (pause("compiling"), (rig / "reached").exists),
        (pause("not compiling"), (staging / "out/w.pkl").exists),
        (pause("not compiling"), (rig / "reached").exists),
    ]
    for orders, moment in moments:
        rig.prepare(orders or pause("True"))
        with rig.start_scons("-j2") as scons:
            wait_until(moment)
            scons.kill()
        rig.assert_unharmed()
    assert staging.exists()
    rig.assert_recovers()


def test_a_kill_of_the_build_and_its_server_ends_the_compile_too(rig):
    rig.prepare("open('server', 'w').write(str(os.getppid()))\n" + pause("True"))
    with rig.start_scons() as scons:
        wait_until((rig / "reached").exists)
        scons.send_signal(signal.SIGSTOP)
        os.kill(int((rig / "server").read_text()), signal.SIGKILL)
        scons.kill()
    rig.assert_unharmed()
    # Going back to what is built compiles nothing, and still clears up.
    built = json.loads(rig.files()["w.pkl.receipt.json"])["recipe"]["warp"]["border_fill"]
    assert rig.scons(f"fill={built}").compiled == []
    assert leftovers(rig.folder, rig.cache) == []


@pytest.mark.parametrize("forms", [(None, None), (None, "3K"), ("3K", None), ("3K", "3K"), ("3K", "9K")], ids=str)
def test_a_kill_at_every_step_of_publishing(cli, session, tmp_path, forms):
    for size in ("32x16", "16x32"):
        cli(*WARP, "--warp-to", size, "--output", f"{size}.pkl")
    project = Project(tmp_path, session.variables["MODELKILN_CACHE"])
    plan = json.dumps(list(zip(("32x16", "16x32"), forms, strict=True)))
    report = json.loads(project.python(Path(__file__).with_name("killed_publisher.py"), plan).out)
    assert {meanwhile for meanwhile, _, _ in report["kills"]} == {report["old"], report["new"]}
    assert len(report["kills"]) > 10 and report["old"] != report["new"]
    assert all(after == [report["new"], report["files"]] for _, *after in report["kills"])


MISCOMPILE = """
ClangRenderer.code_for_op[Ops.ADD] = lambda a, b, dtype: f"({a}{'-' if 'float' in dtype.name else '+'}{b})"
"""


@pytest.mark.slow
def test_a_failed_check_publishes_and_caches_nothing(session, tmp_path):
    with open(copy_tree(tree := tmp_path / "tree") / "tinygrad/renderer/cstyle.py", "a") as file:
        file.write(MISCOMPILE)
    target = Target("cpu", compiler_tree=tree, settings={"NATIVE": 0, "DEV": "CPU:CLANG"})
    source = write_model(tmp_path / "m.onnx")
    output = tmp_path / "out/a.pkl"
    for recipe in (warp_recipe(output, target=target), model_recipe(output, source, target)):
        with pytest.raises(KilnError, match="Nothing was published"):
            build(recipe, session)
        assert list(output.parent.iterdir()) == []
        assert list(session.stores[0].candidates(assess(recipe, session).base.digest)) == []


@pytest.mark.slow
def test_a_file_size_limit_reads_as_a_full_disk(rig):
    rig.prepare("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))")
    assert "Free some disk space" in rig.scons(f"fill={rig.fill}", fails=True).err
    rig.assert_unharmed()
    rig.assert_recovers()


@pytest.mark.slow
def test_a_real_disk_that_is_full_or_read_only(project):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this kernel gives no mount namespace; the file size limit stands in")
    report = json.loads(project.run(*unshare, sys.executable, Path(__file__).with_name("full_disk.py")).out)
    message = "disk/out/w.pkl: No space left on device. Free some disk space and run again.\n"
    assert len(report["failures"]) > 3 and all(failure == [message, True] for failure in report["failures"])
    assert report["with room"].startswith("disk/out/w.pkl: from the cache")
    warning, built = report["full cache"].splitlines()
    assert "(No space left on device), so this build is not stored" in warning
    assert built.startswith("second.pkl: compiled")
    assert [said.splitlines()[-1].split()[1] for said in report["read-only cache"]] == ["from", "compiled"]
    assert "Read-only file system" in report["read-only output"]
