"""The function behind each task. A module is imported only when needed, because what a job reads goes in its key."""

from collections.abc import Callable
from typing import Any

from modelkiln.backends.c.recipes import jobs
from modelkiln.core.job import Task


def run(task: Task[Any]) -> Any:
    function: Callable[[Any], Any]
    match task:
        case jobs.CompileLibrary():
            from modelkiln.backends.c.worker.compile import compile_library as function
        case jobs.VerifyLibrary():
            from modelkiln.backends.c.worker.check import verify_library as function
        case jobs.CheckStoredCalls():
            from modelkiln.backends.c.worker.check import check_stored_calls as function
        case jobs.TimeLibrary():
            from modelkiln.backends.c.worker.check import time_library as function
    return function(task)
