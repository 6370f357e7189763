import sys

import pytest

import modelkiln

PRELUDE = """
import ctypes, os, threading, time
from modelkiln.backends.tinygrad.runtime.watchdog import Watched
def watched(function, seconds): return Watched(function, seconds, lambda: None)
def stuck():
    lock = ctypes.create_string_buffer(64)
    for _ in range(2): ctypes.PyDLL(None).pthread_mutex_lock(lock)  # holds the interpreter lock, deaf to signals
"""


def status_of(project, script):
    with project.start(sys.executable, "-c", PRELUDE + script) as process:
        try:
            return process.wait(60), process.stdout.read() + process.stderr.read()
        finally:
            process.kill()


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
