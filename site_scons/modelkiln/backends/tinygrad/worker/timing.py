"""How long an artifact takes to load and to run, for `modelkiln bench`."""

import contextlib
import resource
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, GlobalCounters

from modelkiln.backends.tinygrad.internals import counts
from modelkiln.backends.tinygrad.internals.buffers import Array, allocate, numpy_dtype
from modelkiln.backends.tinygrad.internals.calls import DirectCall, repeatable
from modelkiln.backends.tinygrad.internals.signatures import Replay, every_capture_in
from modelkiln.backends.tinygrad.internals.unpickle import as_artifact, contents_of
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.runtime.load import has_variants
from modelkiln.backends.tinygrad.runtime.ports import frames_wanted
from modelkiln.backends.tinygrad.runtime.runner import conform, input_tensors
from modelkiln.backends.tinygrad.runtime.threads import Team
from modelkiln.backends.tinygrad.worker.latency import latency, milliseconds
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.receipt import read_receipt, receipt_path
from modelkiln.onnx.npz import read_npz
from modelkiln.oracles.inputs import made_up, made_up_transform
from modelkiln.workers.process import context

# A capture as `run`, with its `input_specs` and perhaps its `output_specs`.
Entry = Mapping[str, Any]


def measure(task: jobs.Measure) -> Json:
    loaded, load_ms = load_timed(task.artifact)
    entries, uncallable = callable_entries(loaded, task.captures)
    if uncallable:
        raise KilnError(f"{uncallable[0]}, so it cannot be timed", "Call it from a program of your own.")
    if not entries:
        raise KilnError("holds no TinyJit, so there is nothing to run", "Name a model, a warp or a script's pickle.")
    sample, seconds = sample_for(task.artifact, task.sample) if task.sample else {}, task.seconds / len(entries)
    if unknown := sample.keys() - {name for entry in entries.values() for name in entry["input_specs"]}:
        names = dict.fromkeys(name for entry in entries.values() for name in entry["input_specs"])
        raise KilnError(f'there is no input "{min(unknown)}"', f"The inputs are: {', '.join(names)}.")
    captures = {
        name: _time(name, entry, arrays_for(entry, sample, entries), task, seconds) for name, entry in entries.items()
    }
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory = {"host_peak_bytes": peak, "device_bytes": GlobalCounters.mem_used}
    report = {"device": Device.DEFAULT, "load_ms": load_ms, "memory": memory, "captures": captures}
    return {**report, "counts": counts.count(loaded)}


def sample_for(artifact: Path, sample: Path) -> dict[str, Array]:
    """A sample's arrays. A frame of the wrong size is refused here, where the receipt can say which is wanted."""
    arrays = read_npz(sample)
    details = read_receipt(artifact).details if receipt_path(artifact).exists() else {}
    for name, wanted in frames_wanted(details).items():
        for port in (port for port in details["inputs"] if port["name"] == name and name in arrays):
            arrays[name] = conform(name, arrays[name], port["shape"], port["dtype"], wanted)
    return arrays


def load_timed(artifact: Path) -> tuple[dict[Any, Any], float]:
    """The artifact, and the milliseconds that it took to load once the device was open."""
    device = Device[Device.DEFAULT]
    device.synchronize()
    started = time.perf_counter()
    loaded = as_artifact(contents_of(artifact), artifact)
    device.synchronize()
    return loaded, (time.perf_counter() - started) * 1e3


def callable_entries(loaded: Mapping[Any, Any], captures: Json | None) -> tuple[dict[str, Entry], list[str]]:
    """Each capture by name, and words for each that cannot be called. `captures` has the specs of a fused file's."""
    entries: dict[str, Entry] = {"run": loaded} if "run" in loaded and "input_specs" in loaded else {}
    entries = loaded["variants"] if entries and has_variants(loaded) else entries
    if captures:
        named = {key if isinstance(key, str) else repr(key): entry for key, entry in loaded.items()}
        entries = {name: {**specs, "run": named[name]} for name, specs in captures.items()}
    known, uncallable = set(map(id, captures_in([entry["run"] for entry in entries.values()]).values())), []
    for name, capture in every_capture_in(loaded).items():
        try:
            if id(capture) not in known:
                replay = Replay(capture)
                entries[name] = {"run": replay, "input_specs": replay.signature.specs}
        except KilnError as error:
            uncallable.append(f"in {name}, {error.cause}")
    return entries, uncallable


def arrays_for(entry: Entry, arrays: Mapping[str, Array], entries: Mapping[str, Entry]) -> dict[str, Array]:
    """The arrays for one capture. Each camera's warp has an `input_frame`, so a frame goes to those that it fits."""

    def fits(each: Entry, name: str) -> bool:
        return name in each["input_specs"] and tuple(each["input_specs"][name][0]) == arrays[name].shape

    named = [name for name in arrays if name in entry["input_specs"]]
    return {n: arrays[n] for n in named if fits(entry, n) or not any(fits(each, n) for each in entries.values())}


def made_up_input(name: str, shape: Sequence[int], dtype: str, random: np.random.Generator) -> Array:
    is_transform = tuple(shape[-2:]) == (3, 3) and len(shape) < 4 and numpy_dtype(dtype).kind == "f"
    if is_transform:
        return made_up_transform(shape, numpy_dtype(dtype), random)
    return made_up(name, shape, numpy_dtype(dtype), random)


def keywords_for(entry: Entry, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of one call. Inputs that `arrays` lacks are made up."""
    random, specs = np.random.default_rng(0), entry["input_specs"]
    inputs = {**{name: made_up_input(name, spec[0], spec[1], random) for name, spec in specs.items()}, **arrays}
    if isinstance(run := entry["run"], Replay):
        return run.signature.tensors({name: conform(name, inputs[name], *spec[:2]) for name, spec in specs.items()})
    keywords = input_tensors(specs, inputs)
    if "output_specs" in entry:
        keywords["output_buffers"] = {name: allocate(*spec) for name, spec in entry["output_specs"].items()}
    return keywords


def _time(name: str, entry: Entry, arrays: Mapping[str, Array], task: jobs.Measure, seconds: float) -> Json:
    context.progress(name)
    run, keywords, device = entry["run"], keywords_for(entry, arrays), Device[Device.DEFAULT]
    team: Team | None = None

    def call() -> Any:
        return team.run(task.threads) if team else (run(**keywords), device.synchronize())

    first_call_ms = milliseconds(call)
    direct = repeatable(run, keywords) if task.threads != 1 and Device.DEFAULT == "CPU" else None
    team = Team(direct) if isinstance(direct, DirectCall) and direct.most_threads > 1 else None
    found = latency(call, seconds) | {"first_call_ms": first_call_ms, "threads": team.size if team else 1}
    return {**found, "kernels": kernel_times(run, keywords) if task.by_kernel else []}


def kernel_times(run: Any, keywords: dict[str, Any]) -> list[Json]:
    """The time of each kernel, on a tree that lets us launch them one by one."""
    with contextlib.suppress(Exception):  # changed internals can raise anything
        from modelkiln.backends.tinygrad.internals.profile import time_kernels

        return time_kernels(run, *(run.signature.arguments(keywords) if isinstance(run, Replay) else ([], keywords)))
    return []
