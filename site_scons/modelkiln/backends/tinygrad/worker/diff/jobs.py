"""The function behind each task of `modelkiln diff`. The comparison itself imports no tinygrad."""

from collections.abc import Callable
from typing import Any

from modelkiln.backends.tinygrad.recipes import diff_jobs
from modelkiln.core.job import Task


def run(task: Task[Any]) -> Any:
    function: Callable[[Any], Any]
    match task:
        case diff_jobs.Observe():
            from modelkiln.backends.tinygrad.worker.diff.observe import observe as function
        case diff_jobs.ObserveOnnx():
            from modelkiln.backends.tinygrad.worker.diff.oracle import observe_onnx as function
        case diff_jobs.Call():
            from modelkiln.backends.tinygrad.worker.diff.call import call_pickle as function
        case diff_jobs.FindShapes():
            from modelkiln.backends.tinygrad.worker.diff.call import find_shapes as function
        case diff_jobs.CallOnnx():
            from modelkiln.backends.tinygrad.worker.diff.oracle import call_onnx as function
        case diff_jobs.UnpackStoredCalls():
            from modelkiln.backends.tinygrad.worker.diff.steps import unpack_stored_calls as function
        case diff_jobs.CompareOutputs():
            from modelkiln.backends.tinygrad.worker.diff.compare import compare_outputs as function
    return function(task)
