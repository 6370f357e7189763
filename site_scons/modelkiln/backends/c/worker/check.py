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
from modelkiln.backends.tinygrad.recipes.variants import merged_checks
from modelkiln.core.receipt import Check


def _calling(files: jobs.Files, variant: int, **options: Any) -> AbstractContextManager[Caller]:
    interface = Interface.from_json(files.interfaces[variant])
    return calling(files.library, files.header, interface, files.machine, **options)


def verify_library(task: jobs.VerifyLibrary) -> list[Check]:
    from modelkiln.backends.tinygrad.worker.checks import model

    with _calling(task.files, task.model.variant_number) as caller:
        return model.check(caller, task.model, task.for_device)


def check_stored_calls(task: jobs.CheckStoredCalls) -> Check | None:
    from modelkiln.backends.tinygrad.worker.checks.on_device import judge_stored_calls

    if (launcher := linkers.launcher_for(task.files.machine)) is None:
        return None
    where = "under qemu, not on a real CPU" if launcher else f"on the {task.files.machine} device"
    checks = {}
    for number, interface in enumerate(task.files.interfaces):
        with _calling(task.files, number) as caller:
            checks[interface.get("variant", "")] = [
                judge_stored_calls(caller, task.files.library, where, "cpu", number)
            ]
    return merged_checks(checks)[0]


def time_library(task: jobs.TimeLibrary) -> float:
    """The time of its slowest variant."""
    return max(_time(task, number) for number, _ in enumerate(task.files.interfaces))


def _time(task: jobs.TimeLibrary, variant: int) -> float:
    inputs = Interface.from_json(task.files.interfaces[variant]).having("input")
    zeros, times = {port.name: np.zeros(port.shape, numpy_dtype(port.dtype)) for port in inputs}, list[float]()
    with _calling(task.files, variant, threads=1, placements=[AT_START]) as caller:
        end = time.monotonic() + task.seconds
        while len(times) < 3 or time.monotonic() < end:
            caller.call_in_sequence([zeros], ())
            times.append(caller.seconds)
    return 1e3 * statistics.median(times)
