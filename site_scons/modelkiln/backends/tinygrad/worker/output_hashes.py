"""Hash what an artifact computes on the Qualcomm GPU, as evidence about an edit to the runtime."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import Array, numpy_dtype
from modelkiln.backends.tinygrad.internals.signatures import Replay
from modelkiln.backends.tinygrad.internals.unpickle import unpickle
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.runtime import runner
from modelkiln.backends.tinygrad.worker.checks.on_device import find_adreno
from modelkiln.backends.tinygrad.worker.jits import calls
from modelkiln.base.errors import KilnError
from modelkiln.oracles.inputs import made_up


def hash_outputs(task: jobs.HashOutputs) -> list[str]:
    if not find_adreno(jobs.FindAdreno()):
        raise KilnError("evidence needs the Adreno GPU (/dev/kgsl-3d0)", "Run this on the device.")
    artifact, hashes = unpickle(task.artifact, None), []
    for label in task.inputs:
        digest = hashlib.sha256()
        for array in _outputs(artifact, np.random.default_rng(list(label.encode()))):
            digest.update(f"{array.dtype.name} {array.shape}".encode() + array.tobytes())
        hashes.append(digest.hexdigest())
    return hashes


def _outputs(artifact: dict[Any, Any], random: np.random.Generator) -> Iterator[Array]:
    captures = captures_in(artifact)
    # Models and warps go by their specs, which mean the same in every generation of tinygrad.
    if artifact.keys() >= {"run", "input_specs"} and len(captures) == 1 and _is_model_or_warp(artifact):
        inputs = {
            name: made_up(name, spec[0], numpy_dtype(spec[1]), random, 0)
            for name, spec in artifact["input_specs"].items()
        }
        yield from runner.call(artifact, inputs).values()
    else:
        for capture in captures.values():
            yield from _replayed(capture, random)


def _is_model_or_warp(artifact: dict[Any, Any]) -> bool:
    return "output_specs" in artifact or artifact["input_specs"].keys() == {"input_frame", "M_inv"}


def _replayed(capture: Any, random: np.random.Generator) -> Iterator[Array]:
    """Call a capture that has no specs, on the inputs that it records."""
    replay = Replay(capture)
    arrays = {e.name: made_up(e.name, e.shape, numpy_dtype(e.dtype), random, 0) for e in replay.signature.inputs}
    results = [calls.call(replay, replay.signature, arrays)]
    # An input that it only reads would make any two labels differ.
    yield from calls.without_unwritten(results, calls.written_inputs([arrays], results))[0].values()
