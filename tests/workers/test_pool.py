import dataclasses
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from modelkiln.backends.tinygrad.recipes.footprint import memory_needed
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Job
from modelkiln.workers.limits import Limits, usable_cores
from tests.support import wait_until
from tests.toy import session_with, toy_runtime, toy_tree
from tests.toy_task import Call


@pytest.fixture
def evaluate(tmp_path):
    with session_with("off", FLOAT16="1") as session:
        runtime = toy_runtime(toy_tree(tmp_path / "tree"), session)

        def run(code, installed=None, timeout=None, **changes):
            job = Job(
                dataclasses.replace(runtime, **changes), Call("tinygrad", "evaluate", {"code": code}), timeout=timeout
            )
            return session.workers.run(job, tmp_path, lambda status: None, installed).result["value"]

        yield run


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_jobs_share_a_server_and_no_state(evaluate):
    code = """if True:
        import os, sys, tinygrad
        value = [os.getppid(), tinygrad.early.MARK, os.environ.get("LEAK"), "colorsys" in sys.modules, os.getcwd()]
        import colorsys
        tinygrad.early.MARK = os.environ["LEAK"] = "leaked"
        os.chdir("/")
    """
    first = evaluate(code)
    assert first[1:] == ["early0000", None, False, os.getcwd()]
    assert evaluate(code) == first


def test_a_large_job_leaves_no_server_behind(tmp_path):
    with session_with("off") as session:
        runtime, code = toy_runtime(toy_tree(tmp_path / "tree"), session), "import os; value = os.getppid()"
        job = Job(runtime, Call("tinygrad", "evaluate", {"code": code}), memory=memory_needed(100_000_000, 0))
        server = session.workers.run(job, tmp_path, lambda status: None).result["value"]
        wait_until(lambda: is_gone(server), 20)


def test_workers_inherit_no_setting(evaluate):
    assert not {"FLOAT16", "DEV"} & set(evaluate("import os; value = list(os.environ)"))


def test_a_server_is_replaced_when_installed_software_changes(evaluate):
    code = "import os; value = os.getppid()"
    first = evaluate(code, {"toolchain LLVM": "18"})
    assert evaluate(code, {"toolchain LLVM": "18", "library onnx": "1"}) == first
    assert evaluate(code, {"toolchain LLVM": "19"}) != first
    wait_until(lambda: is_gone(first))


def test_affinity(evaluate):
    core = max(os.sched_getaffinity(0))
    assert evaluate("import os; value = list(os.sched_getaffinity(0))", affinity=(core, 900)) == [core]
    with pytest.raises(KilnError, match=r"the affinity \[900\] names no core"):
        evaluate("", affinity=(900,))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import os; print('last words', flush=True); os._exit(3)", "exited with status 3 while compiling: last words"),
        ("import os; os.kill(os.getpid(), 40)", r"crashed \(signal 40\)"),
        ("bytearray(1 << 60)", "ran out of memory"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "No space left on device. Free some disk space"),
        ("raise ValueError('odd\\nvalue')", "with ValueError: odd value"),
        ("import sys; sys.modules['numpy'] = None; import numpy", "numpy is not installed for"),
        ("import os, time; os.kill(os.getppid(), 9); time.sleep(600)", r"killed \(SIGKILL\)"),
    ],
)
def test_a_bad_end_is_named_and_the_next_job_runs(evaluate, code, message):
    with pytest.raises(KilnError, match=message):
        evaluate(code)
    assert evaluate("value = 1") == 1


def test_what_a_job_started_ends_with_it(evaluate):
    pid = evaluate("import subprocess; value = subprocess.Popen(['sleep', '600']).pid")
    wait_until(lambda: is_gone(pid))


def test_a_server_that_hangs_in_its_imports_is_stopped(evaluate, tmp_path):
    note = tmp_path / "pid"
    (tmp_path / "tree/tinygrad/early.py").write_text(
        f"import os, pathlib, time; pathlib.Path({str(note)!r}).write_text(str(os.getpid())); time.sleep(600)"
    )
    with pytest.raises(KilnError, match="timed out after 3 s"):
        evaluate("", timeout=3)
    assert is_gone(int(note.read_text()))


def test_a_server_killed_between_jobs_is_replaced(evaluate):
    os.kill(server := evaluate("import os; value = os.getppid()"), signal.SIGKILL)
    wait_until(lambda: is_gone(server))
    assert evaluate("value = 1") == 1


@pytest.fixture
def private_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def company(jobs):
    """For each of `jobs`, a (limits, memory, device), the others that ran while it did."""
    running, seen = set(), [set() for _ in jobs]

    def run(index):
        limits, memory, device = jobs[index]
        with limits.admit(memory, device, lambda status: None):
            running.add(index)
            for _ in range(30):
                seen[index] |= running - {index}
                time.sleep(0.01)
            running.remove(index)

    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(run, range(len(jobs))))
    return seen


def test_jobs_keep_to_the_memory_budget(private_locks):
    limits = Limits(8, 100)
    seen = company([(limits, 60, None), (limits, 60, None), (limits, 500, None)])
    assert seen == [set(), set(), set()]
    with limits.admit(60, None, pytest.fail), limits.admit(40, None, pytest.fail):
        assert limits.borrow(100) == 6 and limits.borrow(1) == 0


def test_one_job_a_gpu_across_builds(private_locks, tmp_path):
    assert company([(Limits(8, 100), 1, "CUDA") for _ in range(3)]) == [set()] * 3
    limits = Limits(8, 100)
    with limits.admit(1, "CUDA", pytest.fail), limits.admit(1, "AMD", pytest.fail), limits.admit(1, None, pytest.fail):
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


def test_jobs_that_time_nothing_share_a_gpu_and_do_not_starve_one_that_does(private_locks):
    order, waiting = [], {False: threading.Event(), True: threading.Event()}

    def run(shares):
        with Limits(4, 100).admit(1, "CUDA", lambda status: waiting[shares].set(), shares):
            order.append(shares)

    first, second = (Limits(4, 100).admit(1, "CUDA", pytest.fail, shares_device=True) for _ in range(2))
    with ThreadPoolExecutor(2) as threads, first, second:
        for shares in (False, True):
            threads.submit(run, shares)
            assert waiting[shares].wait(60)
        assert order == []
    assert order == [False, True]


def test_in_its_own_build_a_timing_job_has_the_machine_to_itself_and_is_not_starved(private_locks):
    order, waiting, limits = [], {"timing": threading.Event(), "later": threading.Event()}, Limits(4, 100)

    def run(name, device):
        with limits.admit(1, device, lambda status: waiting[name].set(), is_timing=name == "timing"):
            order.append(name)
            time.sleep(0.2)
            order.append("ends")

    with ThreadPoolExecutor(2) as threads, limits.admit(1, None, pytest.fail):
        for name, device in (("timing", "CPU"), ("later", None)):
            threads.submit(run, name, device)
            assert waiting[name].wait(60)
        assert order == []
    assert order == ["timing", "ends", "later", "ends"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["CPU", "CUDA"])
def test_another_build_pauses_once_for_a_timing_job_and_then_goes_on(private_locks, device):
    other, waits = Limits(4, 100), []
    with Limits(4, 100).admit(1, device, pytest.fail, is_timing=True):
        with other.admit(1, None if device == "CPU" else device, waits.append):
            assert f"waiting for a timing by process {os.getpid()} " in waits[0]
        with other.admit(1, None, pytest.fail):
            pass


@pytest.mark.slow
def test_a_timing_job_that_waits_holds_up_nobody_and_gives_up(private_locks):
    waiting = threading.Event()

    def timing():
        with Limits(4, 100).admit(1, "CPU", lambda status: waiting.set(), is_timing=True):
            return "timed"

    with ThreadPoolExecutor(1) as thread, Limits(4, 100).admit(1, None, pytest.fail):
        timed = thread.submit(timing)
        assert waiting.wait(60)
        with Limits(4, 100).admit(1, None, pytest.fail):
            assert timed.result(120) == "timed"


def test_a_wait_for_a_gpu_names_its_holder_and_ends(private_locks):
    with (
        Limits(4, 100).admit(1, "CUDA", pytest.fail),
        pytest.raises(KilnError, match=f"waited 0.1 s for process {os.getpid()} "),
        Limits(4, 100, patience=0.1).admit(1, "CUDA", lambda status: None),
    ):
        pytest.fail("two jobs had the GPU")


def test_an_unusable_temporary_folder_stops_no_job(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    with Limits(2, 100).admit(1, "CPU", pytest.fail):
        assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_job_spreads_its_work_over_idle_cores_within_the_job_limit(tmp_path, jobs):
    if usable_cores() < jobs or sys.platform == "darwin":
        pytest.skip("this machine has one core, or does not fork")
    code = f"""if True:
        import os, time
        from modelkiln.workers.process.forks import map_in_forks
        def work(item, parent=os.getpid()):
            if os.getpid() != parent:
                open({str(tmp_path / "helped")!r}, "w").close()
            while item == 1 and {jobs} > 1 and not os.path.exists({str(tmp_path / "helped")!r}):
                time.sleep(0.01)
            return f"{{item}} {{os.getpid()}}".encode()
        value = [result.decode().split() for result in map_in_forks(work, range(12), lambda done: None)]
    """
    with session_with("off", jobs) as session:
        job = Job(
            toy_runtime(toy_tree(tmp_path / "tree"), session), Call("tinygrad", "evaluate", {"code": code}), timeout=120
        )
        items, pids = zip(*session.workers.run(job, tmp_path, lambda status: None).result["value"], strict=True)
    assert items == tuple(map(str, range(12))) and len(set(pids)) == jobs
