"""The files in which each side leaves its outputs, one a step."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from modelkiln.backends.tinygrad.recipes.diff_jobs import UnpackStoredCalls, inputs_path
from modelkiln.base.files import sha256_bytes
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.npz import storable, write_npz


def step_path(folder: Path, side: int, step: int) -> Path:
    return folder / f"outputs-{side}-{step}.npz"


def write_step(path: Path, outputs: Mapping[str, Array], inputs_digest: str = "") -> None:
    index = json.dumps({"names": list(outputs), "inputs": inputs_digest})
    np.savez(path, *map(storable, outputs.values()), index=np.array(index))


def read_step(path: Path) -> tuple[dict[str, Array], str]:
    """The outputs, and for a stored call the digest of its inputs."""
    with np.load(path) as stored:
        index = json.loads(str(stored["index"]))
        return {name: stored[f"arr_{n}"] for n, name in enumerate(index["names"])}, index["inputs"]


def unpack_stored_calls(task: UnpackStoredCalls) -> list[Path]:
    from modelkiln.backends.tinygrad.worker.checks import stored_calls

    stored, samples = stored_calls.read(task.artifact), list[Path]()
    for step, (inputs, outputs) in enumerate(zip(stored.inputs, stored.outputs, strict=True)):
        digest = sha256_bytes(b"".join(name.encode() + inputs[name].tobytes() for name in sorted(inputs)))
        write_step(step_path(task.folder, task.side, step), outputs, digest)
        samples.append(inputs_path(task.folder, task.side, step))
        write_npz(samples[-1], inputs)
    return samples
