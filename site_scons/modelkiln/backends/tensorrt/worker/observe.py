"""Run a plan as one side of `modelkiln diff`, or for `modelkiln run`. This has never run on a GPU."""

import time
import zlib
from collections.abc import Callable

import numpy as np

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.recipes.points import admits, usual_point
from modelkiln.backends.tensorrt.runtime.engine import CannotRunError
from modelkiln.backends.tensorrt.worker.measure import open_plan
from modelkiln.backends.tinygrad.recipes.diff_jobs import Observed
from modelkiln.backends.tinygrad.worker.diff.steps import step_path, write_step
from modelkiln.backends.tinygrad.worker.diff.turns import Turns
from modelkiln.backends.tinygrad.worker.latency import latency
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.onnx.arrays import numpy_dtype
from modelkiln.onnx.graph import Port
from modelkiln.onnx.npz import described, read_npz, write_npz
from modelkiln.onnx.shapes import quoted
from modelkiln.oracles.inputs import converted, made_up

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
    point = usual_point(task.details)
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
            sample = read_npz(asked.samples[step % len(asked.samples)]) if asked.samples else {}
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
    ports |= described(outputs, "output ")
    sampled, unused = sorted(given & inputs.keys()), sorted(given - inputs.keys())
    return Observed(ports=ports, sampled=sampled, unused=unused, memory=memory, load_ms=load_ms, turns_ms=turns_ms)


def call_plan(task: jobs.CallPlan) -> dict[str, str]:
    """Run the plan once, under the first profile that admits the inputs."""
    details, arrays = task.details, read_npz(task.asked.inputs)
    ports, outputs = ({port["name"]: port for port in details[side]} for side in ("inputs", "outputs"))
    for name in sorted(ports.keys() ^ (arrays.keys() - (outputs.keys() - ports.keys()))):
        fault = f'input "{name}" is missing' if name in ports else f'there is no input "{name}"'
        raise KilnError(fault, f"The inputs are: {quoted(ports)}")
    inputs = {name: converted(arrays[name], Port(name, port["dtype"], None)) for name, port in ports.items()}
    sizes = {name: a.ravel().tolist() if name in details["shape_inputs"] else a.shape for name, a in inputs.items()}
    profile = next((n for n, ranges in enumerate(details["profiles"] or [Json()]) if admits(ranges, sizes)), None)
    if profile is None:
        raise KilnError("the inputs' shapes lie outside every profile", "Give others, or build with a wider range")
    executor, _, _ = open_plan(task)
    executor.select(profile)
    write_npz(task.asked.outputs, results := executor.run(inputs))
    return described(results)
