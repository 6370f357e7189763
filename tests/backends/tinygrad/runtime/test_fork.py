"""Loaded artifacts across `fork`, each in a process of its own."""

import pytest

from tests import trees
from tests.onnx_models import floats, save
from tests.support import opencl_variables

GRAPH = """(float[64,256] x, float[4] h, float[4] d) => (float[64,256] y, float[4] next_h) {
    wide = MatMul(x, w) y = MatMul(wide, w) next_h = Add(h, d)
}"""
SETUP = """
import os, signal, threading
import numpy as np
import modelkiln

signal.alarm(100)
x, d = np.ones((64, 256), "f"), np.ones(4, "f")
"""
BOTH_RUN = """
from tinygrad import Tensor

# The device is open, and has a freed buffer of each size to hand out.
[(Tensor(x).realize() + 1).numpy() for _ in range(3)], Tensor(d).realize()
session, fresh = modelkiln.Session("m.pkl"), modelkiln.Session("m.pkl")
right = {sign: modelkiln.run("m.pkl", x=sign * x, h=d, d=d)["y"] for sign in (1, -1)}
session.run(x=x, d=d)
busy, stop = modelkiln.Session("m.pkl"), threading.Event()
thread = threading.Thread(target=lambda: [busy.run(x=x, d=d) for _ in iter(stop.is_set, True)])
thread.start()
sign = 1 if (child := os.fork()) else -1
signal.alarm(100)
stop.set()
for _ in range(100):
    for y in (session(x=sign * x, d=sign * d), fresh(x=sign * x, d=d), modelkiln.run("m.pkl", x=sign * x, h=d, d=d)):
        assert np.array_equal(y["y"], right[sign])
busy.run(x=x, d=d)
assert (session.state["h"][0], fresh.state["h"][0]) == (1 + 100 * sign, 100)
if not child:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
assert session.state["h"][0] == 101
"""
THREADS_FORK = """
import sys

modelkiln.Session("m.pkl").run(x=x, d=d)
sys.setswitchinterval(1e-6)
statuses = []


def fork_often():
    for _ in range(40):
        statuses.append(os.waitpid(os.fork() or os._exit(0), 0)[1])


threads = [threading.Thread(target=fork_often) for _ in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
assert statuses == [0] * 120
"""
CHILD_IS_REFUSED = """
session = modelkiln.Session("m.pkl")
session.run(x=x, d=d)
if not (child := os.fork()):
    try:
        session.run(x=x, d=d)
    except modelkiln.KilnError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
assert session.run(x=x, d=d)["next_h"][0] == 2
"""


@pytest.mark.parametrize("version", [None, pytest.param("0.12.0", marks=pytest.mark.slow)])
def test_each_process_has_its_own_state_and_results(project, version):
    tree = {"MODELKILN_COMPILER_TREE": trees.release(version)} if version else {}
    save(project / "m.onnx", GRAPH, w=floats(256, 256))
    project.modelkiln("model", "m.onnx", "m.pkl", env=tree)
    project.python(
        "-c",
        SETUP + BOTH_RUN,
        env={"PYTHONPATH": f"{project.environment['PYTHONPATH']}:{tree.get('MODELKILN_COMPILER_TREE', '')}"},
    )


def test_threads_may_fork_at_the_same_time(project):
    save(project / "m.onnx", GRAPH, w=floats(256, 256))
    project.modelkiln("model", "m.onnx", "m.pkl")
    assert not project.python("-c", SETUP + THREADS_FORK).err


def test_a_gpus_artifact_is_refused_in_the_child(project):
    save(project / "m.onnx", GRAPH, w=floats(256, 256))
    project.modelkiln("model", "m.onnx", "m.pkl", "--target=opencl", env=opencl_variables())
    assert (
        "m.pkl: was loaded on CL before a fork"
        in project.python("-c", SETUP + CHILD_IS_REFUSED, env=opencl_variables()).out
    )
