"""Time a plan, for `modelkiln bench`. This has never run on a GPU."""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.recipes.points import points_of
from modelkiln.backends.tensorrt.runtime.cuda import Gpu
from modelkiln.backends.tensorrt.runtime.engine import deserialize
from modelkiln.backends.tensorrt.worker.check import add_weights, new_context, with_plugins
from modelkiln.backends.tensorrt.worker.execute import Executor
from modelkiln.backends.tinygrad.worker.latency import latency
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.onnx.npz import read_npz


def open_plan(task: jobs.UsePlan[Any]) -> tuple[Executor, str, int]:
    """Return the plan ready to run, the GPU's name, and the bytes of scratch memory that it needs."""
    (gpu := Gpu()).start()
    api, name = with_plugins(task.spec), gpu.describe()["name"]
    engine = deserialize(api, task.spec.artifact.read_bytes(), task.details["settings"], f"on {name} with {api}")
    add_weights(api, engine, task)
    scratch = "device_memory_size_v2" if hasattr(engine, "device_memory_size_v2") else "device_memory_size"  # in 10.0
    return Executor(api, gpu, engine, new_context(api, engine), task.spec.settings), name, getattr(engine, scratch)


def measure_plan(task: jobs.MeasurePlan) -> Json:
    """Time each profile at its opt shapes on zeros, or the first on a sample. Copies to the GPU are left out."""
    started = time.perf_counter()
    executor, name, scratch = open_plan(task)
    load_ms, captures = (time.perf_counter() - started) * 1e3, {}
    sample = _sample(task)
    points = [point for point in points_of(task.details) if point.name.endswith(("opt", "outputs"))]
    for point in points[: 1 if sample else None]:
        inputs = {name: np.zeros(shape) for name, shape in point.shapes.items()}
        inputs |= {name: np.reshape(values, point.shapes[name]) for name, values in point.values.items()}

        def timed(launch: Callable[[], None], name: str = "sample" if sample else point.name) -> None:
            captures[name] = {**latency(launch, task.seconds / len(points)), "kernels": []}

        executor.select(point.profile)
        executor.run(inputs | sample, timed)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    memory = {"host_peak_bytes": peak, "device_bytes": scratch}
    return {"device": name, "load_ms": load_ms, "memory": memory, "captures": captures}


def _sample(task: jobs.MeasurePlan) -> dict[str, Any]:
    if not isinstance(path := task.spec.sample, Path):
        return {}
    arrays = read_npz(path)
    names = [port["name"] for port in task.details["inputs"]]
    if unknown := arrays.keys() - set(names):
        raise KilnError(f'sample {path.name} holds "{min(unknown)}", which is no input', f"Use {', '.join(names)}")
    return arrays
