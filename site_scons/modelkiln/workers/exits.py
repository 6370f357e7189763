"""End a job's processes and report what they used, in a server or in the build."""

import contextlib
import os
import resource
import signal
import sys

from modelkiln.core.job import Json


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def exit_message(status: int, usage: resource.struct_rusage) -> Json:
    return {
        "exit": os.waitstatus_to_exitcode(status),
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_memory": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }
