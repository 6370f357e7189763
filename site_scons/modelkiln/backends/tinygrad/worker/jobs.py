"""The function behind each task. A module is imported only when needed, because what a job reads goes in its key."""

from collections.abc import Callable
from typing import Any

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.core.job import Task


def run(task: Task[Any]) -> Any:
    function: Callable[[Any], Any]
    match task:
        case jobs.WarmUp():
            from modelkiln.backends.tinygrad.worker.warmup import warm_up as function
        case jobs.Compile():
            from modelkiln.backends.tinygrad.worker.steps import compile_artifact as function
        case jobs.CompileTwin():
            from modelkiln.backends.tinygrad.worker.twin import compile_twin as function
        case jobs.Quantize():
            from modelkiln.backends.tinygrad.worker.model.calibration import calibrate as function
        case jobs.Verify():
            from modelkiln.backends.tinygrad.worker.steps import verify_artifact as function
        case jobs.Probe():
            from modelkiln.backends.tinygrad.worker.probe import probe as function
        case jobs.Search():
            from modelkiln.backends.tinygrad.worker.search import search as function
        case jobs.RunAnyScript():
            from modelkiln.backends.tinygrad.worker.any_script import run_any_script as function
        case jobs.CheckScript():
            from modelkiln.backends.tinygrad.worker.user_checks import check_script as function
        case jobs.CheckPickle():
            from modelkiln.backends.tinygrad.worker.jits.replay import check_pickle as function
        case jobs.CheckTogether():
            from modelkiln.backends.tinygrad.worker.user_checks import check_together as function
        case jobs.PrintPasses():
            from modelkiln.backends.tinygrad.worker.model.print_passes import print_passes as function
        case jobs.Describe():
            from modelkiln.backends.tinygrad.worker.steps import describe_file as function
        case jobs.AskOracle():
            from modelkiln.backends.tinygrad.worker.checks.expectation import ask_oracle as function
        case jobs.RecordExpected():
            from modelkiln.backends.tinygrad.worker.checks.recorded import record as function
        case jobs.FindAdreno():
            from modelkiln.backends.tinygrad.worker.checks.on_device import find_adreno as function
        case jobs.CheckStoredCalls():
            from modelkiln.backends.tinygrad.worker.checks.on_device import check_stored_calls as function
        case jobs.HashOutputs():
            from modelkiln.backends.tinygrad.worker.output_hashes import hash_outputs as function
        case jobs.Harden():
            from modelkiln.backends.tinygrad.worker.bounded_wait.stored import harden_file as function
        case jobs.Measure():
            from modelkiln.backends.tinygrad.worker.timing import measure as function
    return function(task)
