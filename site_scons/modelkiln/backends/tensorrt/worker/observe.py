"""Run a plan as one side of `modelkiln diff`. This has never run on a GPU."""

import time
import zlib
from collections.abc import Callable

import numpy as np

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.recipes.points import points_of
from modelkiln.backends.tensorrt.runtime.engine import CannotRunError
from modelkiln.backends.tensorrt.worker.measure import open_plan, read_sample
from modelkiln.backends.tinygrad.recipes.diff_jobs import Observed
from modelkiln.backends.tinygrad.worker.diff.steps import step_path, write_step
from modelkiln.backends.tinygrad.worker.diff.turns import Turns
from modelkiln.backends.tinygrad.worker.latency import latency
from modelkiln.base.errors import KilnError
from modelkiln.onnx.arrays import numpy_dtype
from modelkiln.oracles.inputs import made_up

STEPS, TURNS = 2, 7


def observe_plan(task: jobs.ObservePlan) -> Observed:
    """Run the first profile at its opt shapes, or on the samples. It takes the same turns as a pickle does."""
    asked, turns = task.asked, Turns(task.asked.folder, task.asked.side)
    turns.meet()
    with turns.mine():
        started = time.perf_counter()
        executor, _, memory = open_plan(task)
        load_ms = (time.perf_counter() - started) * 1e3
    turns.meet()
    point = next(point for point in points_of(task.details) if not point.name.endswith("min"))
    dtypes = {port["name"]: numpy_dtype(port["dtype"]) for port in task.details["inputs"]}
    executor.select(point.profile)
    given: set[str] = set()
    for step in range(asked.steps or len(asked.samples) or STEPS):
        inputs = {
            name: made_up(name, shape, dtypes[name], np.random.default_rng([zlib.crc32(name.encode()), step]))
            for name, shape in point.shapes.items()
        }
        inputs |= {name: np.reshape(values, point.shapes[name]) for name, values in point.values.items()}
        try:
            sample = read_sample(asked.samples[step % len(asked.samples)]) if asked.samples else {}
            inputs |= {name: array for name, array in sample.items() if name in inputs}
            outputs = executor.run(inputs)
        except KilnError as error:
            if not asked.samples or isinstance(error, CannotRunError):
                raise
            return Observed(bad_sample=str(error))
        given |= sample.keys()
        write_step(step_path(asked.folder, asked.side, step), outputs)
    turns_ms: list[float] = []

    def timed(launch: Callable[[], None]) -> None:
        turns.meet()
        for _ in range(TURNS):
            with turns.mine():
                turns_ms.append(latency(launch, asked.seconds / TURNS)["median_ms"])
        turns.meet()  # where a pickle times its kernels
        turns.meet()

    if asked.seconds:
        executor.run(inputs, timed)
    ports = {f"input {name}": f"{dtypes[name].name} {list(array.shape)}" for name, array in inputs.items()}
    ports |= {f"output {name}": f"{array.dtype.name} {list(array.shape)}" for name, array in outputs.items()}
    sampled, unused = sorted(given & inputs.keys()), sorted(given - inputs.keys())
    return Observed(ports=ports, sampled=sampled, unused=unused, memory=memory, load_ms=load_ms, turns_ms=turns_ms)
