"""Call a pickle once, for `modelkiln run`, or only read its inputs' shapes."""

from collections.abc import Mapping

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import Array, numpy_dtype
from modelkiln.backends.tinygrad.recipes.diff_jobs import Call, FindShapes
from modelkiln.backends.tinygrad.runtime.runner import require_names
from modelkiln.backends.tinygrad.worker import timing
from modelkiln.backends.tinygrad.worker.diff.observe import call_entry, state_pairs_of
from modelkiln.base.errors import KilnError
from modelkiln.onnx.npz import described, write_npz


def call_pickle(task: Call) -> dict[str, str]:
    loaded, _ = timing.load_timed(task.artifact)
    entries, _ = timing.callable_entries(loaded, task.captures)
    if not entries:
        raise KilnError("holds nothing that can be called", "Name a model, a warp or a script's pickle.")
    arrays = timing.sample_for(task.artifact, task.inputs)
    entry = _entry_for(entries, arrays)
    specs, state = entry["input_specs"], state_pairs_of(entry)
    inputs = {name: np.zeros(specs[name][0], numpy_dtype(specs[name][1])) for name in state}
    # A sample may also hold the outputs that it should give.
    inputs |= {name: a for name, a in arrays.items() if name in specs or name not in entry.get("output_specs", ())}
    require_names("input", specs, inputs)
    write_npz(task.outputs, outputs := call_entry(entry, inputs, state))
    return described(outputs)


def find_shapes(task: FindShapes) -> dict[str, tuple[int, ...]]:
    entries, _ = timing.callable_entries(timing.load_timed(task.artifact)[0], task.captures)
    return {name: spec[0] for entry in entries.values() for name, spec in entry["input_specs"].items()}


def _entry_for(entries: Mapping[str, timing.Entry], arrays: Mapping[str, Array]) -> timing.Entry:
    """Of several variants or captures, the one that takes arrays of these names and shapes."""

    def fits(entry: timing.Entry) -> bool:
        specs, state = entry["input_specs"], state_pairs_of(entry)
        return all(arrays[n].shape == tuple(spec[0]) if n in arrays else n in state for n, spec in specs.items())

    fitting = list(entries.values()) if len(entries) == 1 else list(filter(fits, entries.values()))
    if len(fitting) != 1:
        ports = {n: [f"{port} {list(spec[0])}" for port, spec in e["input_specs"].items()] for n, e in entries.items()}
        takes = "; ".join(f"{name} takes {', '.join(each)}" for name, each in ports.items())
        raise KilnError(f"{'several' if fitting else 'none'} of its variants or captures fit the inputs", f"{takes}.")
    return fitting[0]
