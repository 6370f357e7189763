"""Usage: stall.py ARTIFACT SCENARIO [load|watchdog]. Prints the outputs' hash, then when the stall starts."""

import hashlib
import sys
import threading
import time

import numpy as np

import modelkiln

path, scenario, *protection = sys.argv[1:]
artifact = modelkiln.load(path, deadline=2 if protection == ["watchdog"] else None)
if protection == ["load"]:
    assert modelkiln.harden(artifact, 1)["status"] == "rewritten"

from tinygrad import Device, Tensor  # noqa: E402
from tinygrad.engine.realize import run_linear  # noqa: E402

random, cpu, run = np.random.default_rng(0), Device["CPU"], artifact["run"]
frame = random.integers(0, 256, artifact["input_specs"]["input_frame"][0], np.uint8)
matrix = np.array([[1.7, 0.2, 1], [0.1, 2.3, 2], [0, 0.001, 1]], np.float32)
inputs = {"input_frame": Tensor(frame).realize(), "M_inv": Tensor(matrix).realize()}


def word(buffer):
    return buffer._buf.cpu_view().view(fmt="Q")


def report(output):
    print(hashlib.sha256(output.numpy().tobytes()).hexdigest(), flush=True)


if protection == ["watchdog"]:
    run.watched_function(**inputs)  # the first call links the graph, which a busy machine might not finish in time
report(run(**inputs))
if scenario in ("fence", "late signal", "device"):
    # The device now waits for work that nobody submitted. A fence guards the call before its own.
    word(cpu.signal("value", 1, device="CPU"))[0] += 1000
    awaited = word(cpu.signal("value", 1, device="CPU"))[0] - 1
    if scenario != "device":
        run(**inputs)
elif scenario != "none":
    word(cpu.worker("COMPUTE:0").put)[0] += 1 << 20  # a full ring
if scenario == "late signal":
    threading.Timer(0.4, word(cpu.signal("timeline")).__setitem__, (0, awaited)).start()

print(time.monotonic(), flush=True)
if scenario == "finalizer":
    linear = run.captured.linear
    assert linear.src[-1].arg.name == "hcq_finalizer"
    run_linear(linear.replace(src=linear.src[-1:]), jit=True)
else:
    output = run(**inputs)
    print(time.monotonic(), flush=True)
    report(output)
