"""MODELKILN_WORKERS=spawn, which is how macOS runs every job."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from modelkiln.base.errors import KilnError
from modelkiln.core.job import Job
from tests import onnx_models
from tests.support import ROOT, TINY_WARP, wait_until
from tests.toy import session_with, toy_runtime, toy_tree
from tests.toy_task import Call
from tests.workers.test_pool import is_gone


@pytest.fixture
def run(tmp_path):
    with session_with("off", MODELKILN_WORKERS=" Spawn") as session:
        runtime = toy_runtime(toy_tree(tmp_path / "tree"), session)

        def run_code(code, timeout=120):
            job = Job(runtime, Call("tinygrad", "evaluate", {"code": code}), timeout=timeout)
            return session.workers.run(job, tmp_path, lambda status: None)

        yield run_code


def test_a_job_is_a_child_of_the_build_and_forks_no_helper(run, monkeypatch):
    monkeypatch.delattr("socket.send_fds")
    finished = run("""if True:
        import os, time
        from modelkiln.workers.process.forks import map_in_forks
        pids = map_in_forks(lambda _: time.sleep(0.02) or b"%d" % os.getpid(), range(12), lambda done: None)
        value = [os.getppid(), set(map(int, pids)) == {os.getpid()}]
    """)
    assert finished.result["value"] == [os.getpid(), True]
    assert finished.cpu_seconds > 0 and finished.peak_memory > 1 << 20
    assert "compiler tinygrad/__init__.py" in finished.reads


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import os; print('last words', flush=True); os._exit(3)", "exited with status 3 while compiling: last words"),
        ("import os; os.kill(os.getpid(), 9)", r"killed \(SIGKILL\)"),
        ("raise ValueError('odd value')", "with ValueError: odd value"),
    ],
)
def test_a_bad_end_is_named_and_the_next_job_runs(run, code, message):
    with pytest.raises(KilnError, match=message):
        run(code)
    assert run("value = 1").result["value"] == 1


def test_a_timeout_stops_the_job_and_what_it_started(run, tmp_path):
    note = tmp_path / "pids"
    code = f"""if True:
        import os, pathlib, subprocess, time
        pathlib.Path({str(note)!r}).write_text(f"{{os.getpid()}} {{subprocess.Popen(['sleep', '600']).pid}}")
        time.sleep(600)
    """
    with pytest.raises(KilnError, match="timed out after 3 s"):
        run(code, timeout=3)
    wait_until(lambda: all(is_gone(int(pid)) for pid in note.read_text().split()))


def test_jobs_run_at_once_and_each_gets_its_own_answer(run, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    code = """if True:
        import os, time
        os.mkdir(os.path.join({meeting!r}, "{number}"))
        while len(os.listdir({meeting!r})) < 4:
            time.sleep(0.01)
        value = {number}
    """
    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda number: run(code.format(meeting=str(meeting), number=number)), range(4))
        assert [finished.result["value"] for finished in answers] == [0, 1, 2, 3]


def test_a_job_that_holds_the_gil_ends_when_its_build_is_killed(project):
    note = project / "holding"
    project.write("hang.py", f"import ctypes; open({str(note)!r}, 'w').close(); ctypes.PyDLL(None).sleep(600)")
    code = """if True:
        import os, pathlib, sys
        from modelkiln.core.job import Job, Runtime
        from modelkiln.app.variables import open_session
        sys.path.append(sys.argv[1])
        from tests.toy_task import Call
        runtime = Runtime(sys.executable, {"PYTHONPATH": sys.argv[1]})
        job = Job(runtime, Call("hang", "main"), import_roots={"script": pathlib.Path.cwd()})
        open_session(os.environ).workers.run(job, pathlib.Path.cwd(), lambda status: None)
    """
    with project.start(sys.executable, "-c", code, ROOT, env={"MODELKILN_WORKERS": "spawn"}) as build:
        wait_until(note.exists)
        workers = psutil.Process(build.pid).children(recursive=True)
        build.send_signal(signal.SIGKILL)
    assert workers
    wait_until(lambda: all(is_gone(worker.pid) for worker in workers))


def test_a_parallel_build_gives_the_bytes_that_forks_give(project, cli):
    source = onnx_models.save(project / "m.onnx", onnx_models.linear())
    project.sconstruct(f"env.TinygradWarp('w.pkl', {TINY_WARP}); env.TinygradModel('m.pkl', 'm.onnx')")
    built = project.scons("-j2", "MODELKILN_WORKERS=spawn")
    assert built.compiled == ["m.pkl", "w.pkl"] and built.out.count(", verified") == 2
    cli("model", source, project / "forked.pkl")
    assert (project / "forked.pkl").read_bytes() == (project / "m.pkl").read_bytes()
    assert project.scons().compiled == []


def test_an_unknown_mode_is_refused():
    with pytest.raises(KilnError, match=r'MODELKILN_WORKERS: "threads" .* Give (fork or )?spawn'):
        session_with("off", MODELKILN_WORKERS="threads")
