"""Hold a library to a pickle's checks, by running it in a C program."""

import statistics
import time
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from modelkiln.backends.c.interface import Interface
from modelkiln.backends.c.recipes import jobs
from modelkiln.backends.c.worker import linkers
from modelkiln.backends.c.worker.caller import AT_START, Caller, calling
from modelkiln.backends.tinygrad.internals.buffers import numpy_dtype
from modelkiln.core.receipt import Check


def _calling(files: jobs.Files, **options: Any) -> AbstractContextManager[Caller]:
    return calling(files.library, files.header, Interface.from_json(files.interface), files.machine, **options)


def verify_library(task: jobs.VerifyLibrary) -> list[Check]:
    from modelkiln.backends.tinygrad.worker.checks import model

    with _calling(task.files) as caller:
        return model.check(caller, task.model, task.for_device)


def check_stored_calls(task: jobs.CheckStoredCalls) -> Check | None:
    from modelkiln.backends.tinygrad.worker.checks.on_device import judge_stored_calls

    if (launcher := linkers.launcher_for(task.files.machine)) is None:
        return None
    where = "under qemu, not on a real CPU" if launcher else f"on the {task.files.machine} device"
    with _calling(task.files) as caller:
        return judge_stored_calls(caller, task.files.library, where, "cpu")


def time_library(task: jobs.TimeLibrary) -> float:
    inputs = Interface.from_json(task.files.interface).having("input")
    zeros, times = {port.name: np.zeros(port.shape, numpy_dtype(port.dtype)) for port in inputs}, list[float]()
    with _calling(task.files, threads=1, placements=[AT_START]) as caller:
        end = time.monotonic() + task.seconds
        while len(times) < 3 or time.monotonic() < end:
            caller.call_in_sequence([zeros], ())
            times.append(caller.seconds)
    return 1e3 * statistics.median(times)
