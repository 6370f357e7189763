import os
import subprocess
import sys

import pytest

import modelkiln
from tests.arm_support import arm_python

PRELUDE = """
import ctypes, os, resource, signal, threading, time
from modelkiln.backends.tinygrad.loader import KilnError, Watched
def watched(function, seconds): return Watched(function, seconds, lambda: None)
def stuck():
    lock = ctypes.create_string_buffer(64)
    for _ in range(2): ctypes.PyDLL(None).pthread_mutex_lock(lock)  # holds the interpreter lock, deaf to signals
def in_python():
    while True: pass
def in_native_code(library=ctypes.PyDLL(None)):
    library.pthread_spin_init(lock := ctypes.create_string_buffer(64), 0)
    for _ in range(2): library.pthread_spin_lock(lock)
def block_signals(): signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
CORE = {max(os.sched_getaffinity(0))}
def real_time(policy=os.SCHED_FIFO, priority=54):
    os.sched_setaffinity(0, CORE)
    os.sched_setscheduler(0, policy, os.sched_param(priority))
def pin_every_thread():
    for thread in os.listdir("/proc/self/task"): os.sched_setaffinity(int(thread), CORE)
def no_new_threads(): resource.setrlimit(resource.RLIMIT_AS, (1, 1))
# The kernel kills a spin that the watchdog misses.
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 3,) * 2)
"""
READY = "call = watched(lambda function: function(), 0.2); call(int)"


def status_of(project, script, python=sys.executable):
    with project.start(python, "-c", PRELUDE + script) as process:
        try:
            return process.wait(60), process.stdout.read() + process.stderr.read()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def may_use_real_time():
    """A container seldom has this right, so the tests under `no_new_threads` cover the same timer without it."""
    trial = "import os; os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(99))"
    if subprocess.run([sys.executable, "-c", trial], capture_output=True).returncode:
        pytest.skip("real-time scheduling is not permitted")


@pytest.mark.parametrize(
    "script",
    [
        "watched(stuck, 0.1)()",
        "threading.Thread(target=watched(stuck, 0.1)).start(); time.sleep(100)",
        # A call that ends in one thread must not disarm another's timer.
        "call = watched(time.sleep, 0.5); threading.Thread(target=call, args=(100,)).start()\nwhile True: call(0.01)",
        "call = watched(time.sleep, 0.3); call(0)\n"
        "if not os.fork(): call(30); os._exit(0)\nos._exit(os.waitstatus_to_exitcode(os.wait()[1]))",
    ],
    ids=["native code", "another thread", "two threads", "a forked child"],
)
def test_a_stuck_call_exits_73(project, script):
    assert status_of(project, script) == (73, "")


@pytest.mark.parametrize("spin", ["in_python", "in_native_code"])
@pytest.mark.parametrize(
    "steps",
    [
        f"real_time(); {READY}",
        "call = watched(lambda function: function(), 0.2); real_time(); call(int)",
        f"{READY}; real_time()",
        f"real_time(priority=99); {READY}",
        f"real_time(os.SCHED_RR); {READY}",
        f"real_time(); os.getuid() or os.setuid(65534); {READY}",
    ],
    ids=["before the load", "after the load", "after a call", "priority 99", "round robin", "unprivileged"],
)
def test_a_real_time_caller_that_spins_on_the_only_core_exits_73(project, may_use_real_time, steps, spin):
    assert status_of(project, f"{steps}; pin_every_thread(); call({spin})") == (73, "")


@pytest.mark.parametrize(
    "stall",
    [
        "lambda: (block_signals(), in_native_code())",
        "lambda: (threading.Thread(target=in_native_code, args=[ctypes.CDLL(None)]).start(), time.sleep(30))",
    ],
    ids=["it blocks every signal", "another thread has its core"],
)
def test_another_core_ends_a_real_time_caller_that_cannot_take_the_signal(project, may_use_real_time, stall):
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("there is one core")
    assert status_of(project, f"real_time(); {READY}; call({stall})") == (73, "")


@pytest.mark.parametrize(
    "script",
    [
        f"{READY}; no_new_threads(); call(in_python)",
        f"{READY}; block_signals(); no_new_threads(); call(in_native_code)",
        f"{READY}; threading.Thread(target=lambda: (call(int), no_new_threads(), call(in_native_code))).start()",
        f"{READY}\nif not os.fork(): call(int); no_new_threads(); call(in_native_code)\n"
        "os._exit(os.waitstatus_to_exitcode(os.wait()[1]))",
    ],
    ids=["in Python", "with signals blocked beforehand", "in another thread", "in a forked child"],
)
def test_the_exit_needs_no_thread_but_the_callers(project, script):
    assert status_of(project, script) == (73, "")


def test_a_call_that_blocks_every_signal_exits_73(project):
    assert status_of(project, "watched(lambda: (block_signals(), stuck()), 0.1)()") == (73, "")


def test_the_signal_ends_an_arm64_process(project, tmp_path):
    script = """
from modelkiln.backends.tinygrad import loader
(timer := loader._signal_timer(loader._exit_signal()[0])).set(loader._Interval(0, 0, 0, 10**8))
print(os.uname().machine, flush=True)
in_native_code()
"""
    assert status_of(project, script, arm_python(tmp_path / "arm")) == (73, "aarch64\n")


def test_the_programs_signal_handlers_and_cores_stay_as_they_were(project):
    script = f"""
seen, numbers = [], range(signal.SIGRTMIN + 1, signal.SIGRTMAX + 1)
for number in numbers: signal.signal(number, lambda number, _: seen.append(number))
os.sched_setaffinity(0, CORE); {READY}
for number in numbers: signal.raise_signal(number)
print(seen == list(numbers), os.sched_getaffinity(0) == CORE, flush=True)
no_new_threads(); call(in_native_code)
"""
    assert status_of(project, script) == (73, "True True\n")


def test_a_deadline_is_refused_when_no_signal_is_free(project):
    script = """
for number in range(signal.SIGRTMIN, signal.SIGRTMAX + 1): signal.signal(number, print)
try: watched(print, 5)
except KilnError as error: print(error.cause)
"""
    assert status_of(project, script) == (0, "deadline= needs a real-time signal, and all are in use\n")


def test_an_exit_handler_may_call(project):
    script = f"import atexit; atexit.register(lambda: print(call(int))); {READY}"
    assert status_of(project, script) == (0, "0\n")


def test_the_time_between_calls_does_not_count_even_after_an_exception(project):
    script = """
call = watched(lambda x: 1 / x, 0.3)
print(call(2))
try: call(0)
except ZeroDivisionError: time.sleep(0.6)
"""
    assert status_of(project, script) == (0, "0.5\n")


def test_a_timer_that_cannot_be_made_exits_74(project):
    script = "import resource; resource.setrlimit(resource.RLIMIT_SIGPENDING, (0, 0)); watched(print, 5)('ran')"
    assert status_of(project, script) == (74, "")


@pytest.mark.parametrize("deadline", [0, -1, float("nan"), float("inf"), "30", True])
def test_a_bad_deadline_is_refused_before_loading(deadline):
    with pytest.raises(modelkiln.KilnError, match=r"deadline is .* from 0.001 to 86400"):
        modelkiln.load("absent.pkl", deadline=deadline)
