"""The files in which each side leaves its outputs, one a step."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from modelkiln.backends.tinygrad.recipes.diff_jobs import UnpackStoredCalls
from modelkiln.base.files import sha256_bytes
from modelkiln.onnx.arrays import Array


def step_path(folder: Path, side: int, step: int) -> Path:
    return folder / f"outputs-{side}-{step}.npz"


def _plain(array: Array) -> Array:
    """An .npz file loses the type of bfloat16 and float8."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def write_step(path: Path, outputs: Mapping[str, Array], inputs_digest: str = "") -> None:
    index = json.dumps({"names": list(outputs), "inputs": inputs_digest})
    np.savez(path, *map(_plain, outputs.values()), index=np.array(index))


def read_step(path: Path) -> tuple[dict[str, Array], str]:
    """The outputs, and for a stored call the digest of its inputs."""
    with np.load(path) as stored:
        index = json.loads(str(stored["index"]))
        return {name: stored[f"arr_{n}"] for n, name in enumerate(index["names"])}, index["inputs"]


def unpack_stored_calls(task: UnpackStoredCalls) -> list[Path]:
    import zipfile

    from modelkiln.backends.tinygrad.worker.checks import stored_calls

    stored, samples = stored_calls.read(task.artifact), list[Path]()
    for step, (inputs, outputs) in enumerate(zip(stored.inputs, stored.outputs, strict=True)):
        digest = sha256_bytes(b"".join(name.encode() + inputs[name].tobytes() for name in sorted(inputs)))
        write_step(step_path(task.folder, task.side, step), outputs, digest)
        samples.append(task.folder / f"inputs-{task.side}-{step}.npz")
        with zipfile.ZipFile(samples[-1], "w") as archive:  # savez cannot take an input named "file"
            for name, array in inputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _plain(array))
    return samples
