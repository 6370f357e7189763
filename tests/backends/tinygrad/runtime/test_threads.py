"""A model's helper threads, each case in a process of its own."""

import ctypes
import mmap
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import modelkiln
from modelkiln.backends.tinygrad.constants import JOINED
from modelkiln.backends.tinygrad.internals.calls import DirectCall
from modelkiln.backends.tinygrad.internals.launch import relocatable
from modelkiln.backends.tinygrad.runtime.threads import Team
from modelkiln.frontends.cli.main import main
from modelkiln.kernels.kernel import Kernel, Load
from modelkiln.native import compilers, driver, link
from modelkiln.native.schedule import Argument, Buffer, Schedule, Step
from modelkiln.toolchain.cpu import choose_cpu
from tests.kernels.quantized_graphs import QuantizedGraph
from tests.onnx_models import floats, linear, save
from tests.support import Project

SETUP = """
import ctypes, gc, os, pathlib, signal, threading, time
import numpy as np
import modelkiln
from modelkiln.workers.limits import core_quota

signal.alarm(100)
session, random = modelkiln.Session("m.pkl", threads=1), np.random.default_rng(0)
calls = [{name: random.standard_normal(shape, "f") for name, (shape, _) in session.inputs.items()} for _ in range(2)]
right = [session.run(**call) for call in calls]

def check(run, times=3, **options):
    for turn in range(times):
        outputs = run(**calls[turn % 2], **options)
        assert all(np.array_equal(outputs[name], array) for name, array in right[turn % 2].items())

def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "modelkiln"]

def busy_nanoseconds(thread):
    return time.clock_gettime_ns(time.pthread_getcpuclockid(thread.ident))
"""
COUNTS = """
threading.stack_size(1 << 16)
for threads in (2, 3, 7):
    check(modelkiln.Session("m.pkl", threads=threads, deadline=60 if threads == 3 else None).run)
    check(lambda **inputs: modelkiln.run("m.pkl", **inputs), threads=threads)
    gc.collect()
    while len(helpers()) != threads - 1:  # those of the dropped session end by themselves
        time.sleep(0.01)
check(lambda **inputs: modelkiln.run("m.pkl", **inputs), threads=1)
check((session := modelkiln.Session("m.pkl")).run)
assert bool(helpers()) == (len(os.sched_getaffinity(0)) > 1 and core_quota() != 1)
os.nice(1), ctypes.CDLL("libm.so.6").fesetround(0x400)  # downwards, on x86
right[:] = [modelkiln.run("m.pkl", **call, threads=1) for call in calls]
check(session.run)
assert {os.getpriority(os.PRIO_PROCESS, helper.native_id) for helper in helpers()} <= {os.nice(0)}
ctypes.CDLL("libm.so.6").fesetround(0)
right[:] = [modelkiln.run("m.pkl", **call, threads=1) for call in calls]
check(session.run)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
check(session.run)
assert not helpers()
"""
IDLE_AND_FORK = """
check((session := modelkiln.Session("m.pkl", threads=2)).run)
(helper,) = helpers()
while "S" not in pathlib.Path(f"/proc/self/task/{helper.native_id}/stat").read_text().split()[2]:
    time.sleep(0.01)
time.sleep(0.1)
before = busy_nanoseconds(helper)
time.sleep(0.1)
assert busy_nanoseconds(helper) == before
child = os.fork()
signal.alarm(100)
check(session.run)
assert len(helpers()) == 1
assert os.waitpid(child, 0)[1] == 0 if child else os._exit(0)
"""
REAL_TIME = """
check((early := modelkiln.Session("m.pkl", threads=3)).run)
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(54))
check(early.run), check(modelkiln.Session("m.pkl").run)
assert [os.sched_getscheduler(helper.native_id) for helper in helpers()] == [os.SCHED_FIFO] * 2
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory, session, new_cache):
    """It holds a model in which each kind of kernel is large enough to be shared. Most sizes leave a remainder."""
    graph, project = QuantizedGraph(0), Project(tmp_path_factory.mktemp("threads"), new_cache())
    x = graph.node("Conv", graph.input(1, 3, 101, 103), graph.weight(48, 3, 3, 3))
    x = graph.node("Conv", graph.node("Conv", x, graph.weight(48, 48, 3, 3)), graph.weight(48, 1, 3, 3), group=48)
    joined = graph.node("Concat", x, x, axis=1)
    graph.outputs += [graph.node("MaxPool", x, kernel_shape=[2, 2]), graph.node("GlobalAveragePool", joined)]
    w = graph.weights_of("int8", (301, 700), 700, True)
    product = graph.node("com.microsoft.DynamicQuantizeMatMul", graph.input(211, 301), *w)
    graph.outputs.append(graph.node("Softmax", product))
    graph.low_bit_product(31, 512, 203, 4, 32, 4, False)
    source = graph.save(project.folder / "m.onnx")
    assert main(["model", str(source), str(project.folder / "m.pkl"), "--no-verify"], session) == 0
    return project


def test_the_bits_do_not_depend_on_the_threads_whose_number_follows_the_usable_cores(project):
    project.python("-c", SETUP + COUNTS)


def test_two_parts_run_at_the_same_time():
    meet = "EACH_TASK(task, 2) { __atomic_add_fetch(out + 2, 1, 5); long spin = 1L << 35;"
    meet += " while (__atomic_load_n(out + 2, 5) < 2 && --spin) {} out[task] = spin > 0; }"
    kernel, cpu = Kernel("meet", meet, (3,), "int32", {"x": "int32"}, {}, tasks=2), choose_cpu(None).architecture
    code, start = (relocatable(compilers.compiled(text, cpu)) for text in (kernel.source(), driver.DRIVER))
    step = Step("meet", code, (Argument(Buffer("state", 12)),) * 2, Load(tasks=2, length=100))
    program, met = link.link(Schedule([step]), start, cpu), np.zeros(3, np.int32)
    (memory := mmap.mmap(-1, len(program), prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)).write(program)
    function = ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    buffer = SimpleNamespace(_buf=SimpleNamespace(va_addr=met.ctypes.data))
    (direct := DirectCall(None)).add(JOINED, SimpleNamespace(fxn=function), [buffer])
    (team := Team(direct)).run(2)
    team.stop()
    assert met.tolist() == [1, 1, 2]


def test_bench_takes_a_number_of_threads(project, cli):
    assert "calls on 3 threads;" in cli("bench", project / "m.pkl", "--threads", 3, "--seconds", 0).out
    assert "--threads is 0" in cli("bench", project / "m.pkl", "--threads", 0, fails=True).err


def test_an_idle_helper_sleeps_and_both_sides_of_a_fork_get_new_ones(project):
    project.python("-W", "error", "-c", SETUP + IDLE_AND_FORK)


def test_calls_end_under_real_time_priority_on_one_core(project):
    trial = "import os; os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(99))"
    if subprocess.run([sys.executable, "-c", trial], capture_output=True).returncode:
        pytest.skip("real-time scheduling is not permitted")
    project.python("-c", SETUP + REAL_TIME)


def test_a_small_model_stays_on_one_thread_and_a_bad_count_is_refused(cli, tmp_path):
    cli("model", save(tmp_path / "m.onnx", linear()), "m.pkl")
    session, before = modelkiln.Session("m.pkl", threads=4), set(os.listdir("/proc/self/task"))
    for _ in range(3):
        session.run(**{name: floats(*shape) for name, (shape, _) in session.inputs.items()})
    assert set(os.listdir("/proc/self/task")) <= before
    for threads in (0, 1.5, "2", True):
        with pytest.raises(modelkiln.KilnError, match="threads is"):
            modelkiln.Session("m.pkl", threads=threads)
