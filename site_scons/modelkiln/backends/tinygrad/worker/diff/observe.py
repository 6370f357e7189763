"""Load one artifact, run it for some steps with its state carried, and time it in turns with the other."""

import time
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from tinygrad import Device, GlobalCounters

from modelkiln.backends.tinygrad.internals import counts
from modelkiln.backends.tinygrad.internals.buffers import Array, numpy_dtype, to_array
from modelkiln.backends.tinygrad.internals.capture_state import array_in, buffer_behind, holds_halves
from modelkiln.backends.tinygrad.internals.signatures import Replay
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.backends.tinygrad.recipes.diff_jobs import STATEFUL_STEPS, STATELESS_STEPS, Observe, Observed
from modelkiln.backends.tinygrad.runtime import runner
from modelkiln.backends.tinygrad.runtime.load import has_variants
from modelkiln.backends.tinygrad.runtime.ports import successors
from modelkiln.backends.tinygrad.worker import timing
from modelkiln.backends.tinygrad.worker.diff import data
from modelkiln.backends.tinygrad.worker.diff.steps import step_path, write_step
from modelkiln.backends.tinygrad.worker.diff.turns import Turns
from modelkiln.base.errors import KilnError
from modelkiln.onnx.npz import described, read_npz
from modelkiln.workers.process import context

TURNS = 7
_PORT_DESCRIPTIONS = ("input_specs", "output_specs", "metadata.input_shapes", "metadata.output_shapes")


class _BadSample(Exception):
    pass


def observe(task: Observe) -> Observed:
    turns = Turns(task.folder, task.side)
    Device[Device.DEFAULT].synchronize()
    turns.meet()
    with turns.mine():
        loaded, load_ms = timing.load_timed(task.artifact)
    entries, uncallable = timing.callable_entries(loaded, task.captures)
    contents = _contents(loaded, entries, uncallable)
    entries = {"run": entries[task.variant]} if task.variant else entries
    if not entries:
        return contents
    turns.meet()
    try:
        ports, state, given = _run_steps(task, entries)
    except _BadSample as fault:
        return Observed(bad_sample=str(fault))
    first = read_npz(task.samples[0]) if task.samples else {}
    calls = [(e["run"], timing.keywords_for(e, timing.arrays_for(e, first, entries))) for e in entries.values()]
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
    return replace(
        contents,
        ports=ports,
        sliced=_sliced(loaded, entries, ports),
        counts=counts.count(loaded),
        has_halves=any(holds_halves(e["run"].captured) for e in entries.values() if isinstance(e["run"], Replay)),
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
    pairs = {name: state_pairs_of(entry) for name, entry in entries.items()}
    carried: dict[str, dict[str, Array]] = {name: {} for name in entries}
    ports, given = dict[str, str](), set[str]()
    # A script's function may keep state in tensors of its own, which no port shows.
    may_hide_state = any(isinstance(entry["run"], Replay) for entry in entries.values()) or bool(task.captures)
    usual = STATEFUL_STEPS if may_hide_state or any(pairs.values()) else STATELESS_STEPS
    steps = task.steps or len(task.samples) or usual
    for step in range(steps):
        context.progress(f"step {step + 1} of {steps}")
        sample, outputs = _sample(task, step, entries), dict[str, Array]()
        given |= sample.keys()
        for name, entry in entries.items():
            fitting = timing.arrays_for(entry, sample, entries)
            inputs = carried[name] | fitting if task.samples_set_state else fitting | carried[name]
            for port, (shape, dtype, _) in entry["input_specs"].items():
                if port not in inputs:
                    inputs[port] = _made_up(port, shape, dtype, step, port in pairs[name])
            results = call_entry(entry, inputs, pairs[name])
            carried[name] = {port: results[output] for port, output in pairs[name].items()}
            prefix = "" if name == "run" else f"{name} "
            outputs |= {prefix + port: array for port, array in results.items()}
            for port, (shape, dtype, _) in entry["input_specs"].items():
                ports[f"input {prefix}{port}"] = f"{numpy_dtype(dtype).name} {list(shape)}"
        ports |= described(outputs, "output ")
        write_step(step_path(task.folder, task.side, step), outputs)
    return ports, list(dict.fromkeys(name for each in pairs.values() for name in each)), given


def state_pairs_of(entry: Mapping[str, Any]) -> dict[str, str]:
    """For each input that is state, the output that it takes at the next step."""
    inputs, outputs = entry["input_specs"], entry.get("output_specs", {})
    return {a: b for a, b in successors(entry, {}).items() if tuple(inputs[a][0]) == tuple(outputs[b][0])}


def _sample(task: Observe, step: int, entries: Mapping[str, Any]) -> dict[str, Array]:
    if not task.samples:
        return {}
    path = task.samples[step % len(task.samples)]
    try:
        arrays = timing.sample_for(task.artifact, path)
        for entry in entries.values():
            fitting = timing.arrays_for(entry, arrays, entries)
            runner.input_tensors({name: entry["input_specs"][name] for name in fitting}, fitting)
    except KilnError as error:
        raise _BadSample(KilnError(error.cause, error.fix, path.name)) from None
    return arrays


def _made_up(name: str, shape: tuple[int, ...], dtype: str, step: int, is_state: bool) -> Array:
    """The values depend on the name and the step alone, so both sides get the same. State starts at zero."""
    if is_state:
        return np.zeros(shape, numpy_dtype(dtype))
    return timing.made_up_input(name, shape, dtype, np.random.default_rng([zlib.crc32(name.encode()), step]))


def call_entry(entry: Mapping[str, Any], inputs: Mapping[str, Array], state: dict[str, str]) -> dict[str, Array]:
    """The outputs of one call. An input that a script's capture writes to is one too, and is added to `state`."""
    if "output_specs" in entry:
        return runner.call(entry, inputs)
    tensors = timing.keywords_for(entry, inputs)
    buffers = {name: buffer_behind(each) for name, each in tensors.items()} if isinstance(entry["run"], Replay) else {}
    outputs = _flattened("output", entry["run"](**tensors))
    for name, buffer in buffers.items():
        shape, dtype, _ = entry["input_specs"][name]
        left = array_in(buffer, dtype).reshape(shape)
        if name in state or left.tobytes() != runner.conform(name, inputs[name], shape, dtype).tobytes():
            outputs[state.setdefault(name, f"next {name}")] = left
    return outputs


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


def _contents(loaded: Mapping[Any, Any], entries: Mapping[str, Any], uncallable: list[str]) -> Observed:
    """What is known of a file before it runs."""
    rest = {key: value for key, value in loaded.items() if all(value is not e["run"] for e in entries.values())}
    is_model = entries.get("run") is loaded or has_variants(loaded)
    rest = {key: value for key, value in rest.items() if not is_model or key not in ("run", "variants")}
    metadata, values = _metadata(loaded) | data.slices_property(loaded), dict(data.flattened(rest) if rest else ())
    if is_model:  # a model or a warp, whose ports are compared as it runs
        values = {name: value for name, value in values.items() if not name.startswith(_PORT_DESCRIPTIONS)}
    if has_capture := bool(captures_in(loaded)):  # leave out what `metadata` already reports
        reported = ("metadata.metadata", *(["metadata.output_slices."] if "output_slices" in metadata else []))
        values = {name: value for name, value in values.items() if not name.startswith(reported)}
        values = {n: v for n, v in values.items() if n.removeprefix("metadata.") not in metadata}
    unknown = [f"{name} is an object that cannot be compared" for name, value in values.items() if value is None]
    known = {name: value for name, value in values.items() if value is not None}
    return Observed(metadata=metadata if has_capture else {}, data=known, uncompared=[*uncallable, *unknown])


def _metadata(loaded: Mapping[Any, Any]) -> dict[str, str]:
    outer = loaded.get("metadata")
    properties = outer.get("metadata", outer) if isinstance(outer, dict) else None
    # A fused file keeps values such as its ABI's number beside its captures.
    beside = {name: value for name, value in loaded.items() if isinstance(value, str | int | float)}
    found = beside | (properties if isinstance(properties, dict) else {})
    return {str(name): str(value) for name, value in found.items() if isinstance(value, str | int | float)}


def _sliced(loaded: Mapping[Any, Any], entries: Mapping[str, Any], ports: Mapping[str, str]) -> str:
    """Of a fused file's models, the output of the one whose metadata the file holds, or else of the first."""
    outer = loaded.get("metadata")
    described = outer.get("output_shapes") if isinstance(outer, dict) else None
    models = {name: entry["output_specs"] for name, entry in entries.items() if entry.get("output_specs")}
    if not models and isinstance(described, dict):  # a script's outputs have no names, so their shapes must tell
        shapes = tuple(f" {list(shape)}" for shape in described.values())
        found = (name for name, port in ports.items() if name.startswith("output ") and port.endswith(shapes))
        return next(found, "").removeprefix("output ")
    if not models or "run" in models:
        return ""
    declared = {name: {port: tuple(spec[0]) for port, spec in specs.items()} for name, specs in models.items()}
    name = max(declared, key=lambda name: declared[name] == described)
    return f"{name} {'outputs' if 'outputs' in declared[name] else next(iter(declared[name]))}"
