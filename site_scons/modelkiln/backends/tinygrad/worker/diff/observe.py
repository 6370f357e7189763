"""Load one artifact, run it for some steps with its state carried, and time it in turns with the other."""

import time
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from tinygrad import Device, GlobalCounters

from modelkiln.backends.tinygrad.internals.buffers import Array, numpy_dtype, to_array
from modelkiln.backends.tinygrad.recipes.diff_jobs import Observe, Observed
from modelkiln.backends.tinygrad.runtime import runner
from modelkiln.backends.tinygrad.worker import timing
from modelkiln.backends.tinygrad.worker.diff.steps import step_path, write_step
from modelkiln.backends.tinygrad.worker.diff.turns import Turns
from modelkiln.base.errors import KilnError
from modelkiln.oracles.inputs import made_up
from modelkiln.workers.process import context

STATELESS_STEPS, STATEFUL_STEPS = 2, 50
TURNS = 7


class _BadSample(Exception):
    pass


def observe(task: Observe) -> Observed:
    turns = Turns(task.folder, task.side)
    Device[Device.DEFAULT].synchronize()
    turns.meet()
    with turns.mine():
        loaded, load_ms = timing.load_timed(task.artifact)
    if not (entries := timing.callable_entries(loaded, task.captures)):
        return Observed(uncallable=True)
    turns.meet()
    try:
        ports, state, given = _run_steps(task, entries)
    except _BadSample as fault:
        return Observed(bad_sample=str(fault))
    first = timing.read_sample(task.samples[0]) if task.samples else {}
    calls = [(e["run"], timing.keywords_for(e, _those_of(e, first, entries))) for e in entries.values()]
    _call_all(calls)
    memory, turns_ms, kernels = GlobalCounters.mem_used, list[float](), Counter[str]()
    if task.seconds:
        turns.meet()
        for turn in range(TURNS):
            context.progress(f"timing, turn {turn + 1} of {TURNS}")
            with turns.mine():
                turns_ms.append(_median_ms(calls, task.seconds / TURNS))
        with turns.mine():
            for run, keywords in calls:
                kernels.update({row["name"]: row["ms"] for row in timing.kernel_times(run, keywords)})
        turns.meet()  # a process that exits would disturb the other's last turn
    inputs = {name for entry in entries.values() for name in entry["input_specs"]}
    return Observed(
        ports=ports,
        metadata=_metadata(loaded),
        sliced=_sliced(loaded, entries),
        state=state,
        sampled=sorted(given & inputs),
        unused=sorted(given - inputs),
        memory=memory,
        load_ms=load_ms,
        turns_ms=turns_ms,
        kernels_ms=dict(kernels),
    )


def _run_steps(task: Observe, entries: Mapping[str, Any]) -> tuple[dict[str, str], list[str], set[str]]:
    """Returns the ports, the inputs that are state, and the names in the samples."""
    pairs = {name: _state_pairs(entry) for name, entry in entries.items()}
    state = [name for each in pairs.values() for name in each]
    steps = task.steps or len(task.samples) or (STATEFUL_STEPS if state else STATELESS_STEPS)
    carried: dict[str, dict[str, Array]] = {name: {} for name in entries}
    ports, given = dict[str, str](), set[str]()
    for step in range(steps):
        context.progress(f"step {step + 1} of {steps}")
        sample, outputs = _sample(task, step, entries), dict[str, Array]()
        given |= sample.keys()
        for name, entry in entries.items():
            fitting = _those_of(entry, sample, entries)
            inputs = carried[name] | fitting if task.samples_set_state else fitting | carried[name]
            for port, (shape, dtype, _) in entry["input_specs"].items():
                if port not in inputs:
                    inputs[port] = _made_up(port, shape, dtype, step, port in pairs[name])
            results = _call(entry, inputs)
            carried[name] = {port: results[output] for port, output in pairs[name].items()}
            prefix = "" if name == "run" else f"{name} "
            outputs |= {prefix + port: array for port, array in results.items()}
            for port, (shape, dtype, _) in entry["input_specs"].items():
                ports[f"input {prefix}{port}"] = f"{numpy_dtype(dtype).name} {list(shape)}"
        ports |= {f"output {port}": f"{array.dtype.name} {list(array.shape)}" for port, array in outputs.items()}
        write_step(step_path(task.folder, task.side, step), outputs)
    return ports, state, given


def _state_pairs(entry: Mapping[str, Any]) -> dict[str, str]:
    """For each input that is state, the output that it takes at the next step."""
    inputs, outputs = entry["input_specs"], entry.get("output_specs", {})
    pairs = {**{name: f"next_{name}" for name in inputs}, **entry.get("state", {})}
    return {a: b for a, b in pairs.items() if b in outputs and tuple(inputs[a][0]) == tuple(outputs[b][0])}


def _sample(task: Observe, step: int, entries: Mapping[str, Any]) -> dict[str, Array]:
    if not task.samples:
        return {}
    path = task.samples[step % len(task.samples)]
    try:
        arrays = timing.read_sample(path)
        for entry in entries.values():
            fitting = _those_of(entry, arrays, entries)
            runner.input_tensors({name: entry["input_specs"][name] for name in fitting}, fitting)
    except KilnError as error:
        raise _BadSample(KilnError(error.cause, error.fix, path.name)) from None
    return arrays


def _those_of(entry: Mapping[str, Any], arrays: Mapping[str, Array], entries: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays for one capture. Each camera's warp has an `input_frame`, so a frame goes to those that it fits."""

    def fits(each: Mapping[str, Any], name: str) -> bool:
        return name in each["input_specs"] and tuple(each["input_specs"][name][0]) == arrays[name].shape

    named = [name for name in arrays if name in entry["input_specs"]]
    return {n: arrays[n] for n in named if fits(entry, n) or not any(fits(each, n) for each in entries.values())}


def _made_up(name: str, shape: tuple[int, ...], dtype: str, step: int, is_state: bool) -> Array:
    """The values depend on the name and the step alone, so both sides get the same. State starts at zero."""
    if is_state:
        return np.zeros(shape, numpy_dtype(dtype))
    values = made_up(name, shape, numpy_dtype(dtype), np.random.default_rng([zlib.crc32(name.encode()), step]))
    if name == "M_inv" and values.shape[-2:] == (3, 3):
        # Two right warps may round a sample that lies halfway between pixels either way. These are exact, and miss it.
        values = np.round(values * 64) / 64
        values[..., :2, 2] += 1 / 256
    return values


def _call(entry: Mapping[str, Any], inputs: Mapping[str, Array]) -> dict[str, Array]:
    if "output_specs" in entry:
        return runner.call(entry, inputs)
    return _flattened("output", entry["run"](**runner.input_tensors(entry["input_specs"], inputs)))


def _flattened(name: str, result: Any) -> dict[str, Array]:
    """The tensors that a warp or a user's capture returns, by name."""
    if isinstance(result, dict | list | tuple):
        items = result.items() if isinstance(result, dict) else enumerate(result)
        return {inner: array for key, item in items for inner, array in _flattened(f"{name} {key}", item).items()}
    return {name: to_array(result)} if hasattr(result, "numpy") else {}


def _call_all(calls: list[tuple[Any, dict[str, Any]]]) -> None:
    for run, keywords in calls:
        run(**keywords)
    Device[Device.DEFAULT].synchronize()


def _median_ms(calls: list[tuple[Any, dict[str, Any]]], seconds: float) -> float:
    times, end = list[float](), time.perf_counter() + seconds
    while (started := time.perf_counter()) < end or not times:
        _call_all(calls)
        times.append(time.perf_counter() - started)
    return float(np.median(times)) * 1e3


def _metadata(loaded: Mapping[Any, Any]) -> dict[str, str]:
    outer = loaded.get("metadata")
    properties = outer.get("metadata", outer) if isinstance(outer, dict) else None
    # A fused file keeps values such as its ABI's number beside its captures.
    beside = {name: value for name, value in loaded.items() if isinstance(value, str | int | float)}
    found = beside | (properties if isinstance(properties, dict) else {})
    return {str(name): str(value) for name, value in found.items()}


def _sliced(loaded: Mapping[Any, Any], entries: Mapping[str, Any]) -> str:
    """Of a fused file's models, the output of the one whose metadata the file holds, or else of the first."""
    outer = loaded.get("metadata")
    described = outer.get("output_shapes") if isinstance(outer, dict) else None
    models = {name: entry["output_specs"] for name, entry in entries.items() if entry.get("output_specs")}
    if not models or "run" in models:
        return ""
    shapes = {name: {port: tuple(spec[0]) for port, spec in specs.items()} for name, specs in models.items()}
    name = max(shapes, key=lambda name: shapes[name] == described)
    return f"{name} {'outputs' if 'outputs' in shapes[name] else next(iter(shapes[name]))}"
