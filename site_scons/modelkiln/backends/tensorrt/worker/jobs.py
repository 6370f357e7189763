"""The function behind each task. A module is imported only when needed, because what a job reads goes in its key."""

from collections.abc import Callable
from typing import Any

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.core.job import Task


def run(task: Task[Any]) -> Any:
    function: Callable[[Any], Any]
    match task:
        case jobs.BuildPlan():
            from modelkiln.backends.tensorrt.worker.build import build_plan as function
        case jobs.CheckPlan():
            from modelkiln.backends.tensorrt.worker.check import check_plan as function
        case jobs.CheckLoader():
            from modelkiln.backends.tensorrt.worker.check import check_loader as function
        case jobs.MeasurePlan():
            from modelkiln.backends.tensorrt.worker.measure import measure_plan as function
        case jobs.ObservePlan():
            from modelkiln.backends.tensorrt.worker.observe import observe_plan as function
        case jobs.CallPlan():
            from modelkiln.backends.tensorrt.worker.observe import call_plan as function
        case jobs.FindTensorRT():
            from modelkiln.backends.tensorrt.worker.probes import installation as function
        case jobs.FindModule():
            from modelkiln.backends.tensorrt.worker.probes import module as function
        case jobs.FindGpu():
            from modelkiln.backends.tensorrt.worker.probes import gpu as function
        case jobs.RunPreflight():
            from modelkiln.backends.tensorrt.worker.probes import preflight as function
    return function(task)
