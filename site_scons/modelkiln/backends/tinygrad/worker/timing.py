"""How long an artifact takes to load and to run, for `modelkiln bench`."""

import resource
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, GlobalCounters

from modelkiln.backends.tinygrad.internals.buffers import Array, allocate, numpy_dtype
from modelkiln.backends.tinygrad.internals.contract import KERNEL_TIMES, uses
from modelkiln.backends.tinygrad.internals.unpickle import unpickle
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.runtime.runner import input_tensors
from modelkiln.backends.tinygrad.worker.latency import latency
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.oracles.inputs import made_up
from modelkiln.workers.process import context


def measure(task: jobs.Measure) -> Json:
    loaded, load_ms = load_timed(task.artifact)
    if not (entries := callable_entries(loaded, task.captures)):
        raise KilnError(
            "has no input_specs, and no receipt gives them, so it cannot be called", "Build it with modelkiln."
        )
    seconds = task.seconds / len(entries)
    captures = {name: _time(name, entry["run"], entry, task, seconds) for name, entry in entries.items()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory = {"host_peak_bytes": peak, "device_bytes": GlobalCounters.mem_used}
    return {"device": Device.DEFAULT, "load_ms": load_ms, "memory": memory, "captures": captures}


def load_timed(artifact: Path) -> tuple[dict[Any, Any], float]:
    """The artifact, and the milliseconds that it took to load once the device was open."""
    device = Device[Device.DEFAULT]
    device.synchronize()
    started = time.perf_counter()
    loaded = unpickle(artifact, None)
    device.synchronize()
    return loaded, (time.perf_counter() - started) * 1e3


def callable_entries(loaded: Mapping[Any, Any], captures: Json | None) -> dict[str, Mapping[str, Any]]:
    """Each capture by name, with its `run` and its specs. `captures` has the specs of a fused file's."""
    if captures:
        named = {key if isinstance(key, str) else repr(key): entry for key, entry in loaded.items()}
        return {name: {**specs, "run": named[name]} for name, specs in captures.items()}
    return {"run": loaded} if "run" in loaded and "input_specs" in loaded else {}


def keywords_for(specs: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of one call. Inputs that `arrays` lacks are made up."""
    random = np.random.default_rng(0)
    inputs = {name: made_up(name, spec[0], numpy_dtype(spec[1]), random) for name, spec in specs["input_specs"].items()}
    keywords = input_tensors(specs["input_specs"], {**inputs, **arrays})
    if "output_specs" in specs:
        keywords["output_buffers"] = {name: allocate(*spec) for name, spec in specs["output_specs"].items()}
    return keywords


def _time(name: str, run: Any, specs: Mapping[str, Any], task: jobs.Measure, seconds: float) -> Json:
    context.progress(name)
    keywords, device = keywords_for(specs, read_sample(task.sample) if task.sample else {}), Device[Device.DEFAULT]
    found = latency(lambda: (run(**keywords), device.synchronize()), seconds)
    return {**found, "kernels": kernel_times(run, keywords) if task.by_kernel else []}


def kernel_times(run: Any, keywords: dict[str, Any]) -> list[Json]:
    """The time of each kernel, on a tree that lets us launch them one by one."""
    if not uses(KERNEL_TIMES):
        return []
    from modelkiln.backends.tinygrad.internals.profile import time_kernels

    return time_kernels(run, keywords)


def read_sample(sample: Path) -> dict[str, Array]:
    try:
        with np.load(sample) as arrays:
            return dict(arrays)
    except Exception:  # numpy, zipfile and zlib each have their own
        raise KilnError("is no .npz file of arrays", "Write it with numpy.savez(file, name=array).", sample) from None
