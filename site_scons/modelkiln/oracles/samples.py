"""The user's samples: real inputs, and perhaps the outputs that they should give."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from modelkiln.base.errors import KilnError
from modelkiln.cameras.options import Frame
from modelkiln.onnx.accuracy import MOST_SAMPLE_BYTES, Samples, sample_files
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Model
from modelkiln.onnx.shapes import check_names
from modelkiln.oracles.inputs import converted


@dataclass(frozen=True)
class Sample:
    name: str
    inputs: dict[str, Array]
    outputs: dict[str, Array] = field(default_factory=dict)


def load_samples(samples: Samples, model: Model) -> list[Sample]:
    """Read every file, whatever its shapes. Inputs take the model's types, and outputs stay as they are."""
    found, size = [], 0
    for path in sample_files(samples):
        arrays = _arrays_in(path, model)
        if (size := size + sum(array.nbytes for array in arrays.values())) > MOST_SAMPLE_BYTES:
            raise KilnError(f"the samples take more than {MOST_SAMPLE_BYTES >> 30} GiB, the limit", "Give fewer")
        for name in arrays.keys() & model.cameras.keys():
            arrays[name] = _as_frame(
                arrays[name], model.cameras[name].steps.frame, f'sample {path.name} gives "{name}"'
            )
        inputs = {p.name: converted(arrays[p.name], p) for p in model.passed_inputs if p.name in arrays}
        outputs = {p.name: arrays[p.name] for p in model.graph.outputs if p.name in arrays.keys() - inputs}
        check_names(f"sample {path.name}", {n: a for n, a in arrays.items() if n not in outputs}, model.graph.inputs)
        found.append(Sample(path.name, inputs, outputs))
    return found


def fitted(samples: Sequence[Sample], shapes: Mapping[str, tuple[int, ...]]) -> list[Sample]:
    """The samples, checked against the shapes of the live inputs. Values for frozen inputs are dropped."""
    found = [Sample(s.name, {n: a for n, a in s.inputs.items() if n in shapes}, s.outputs) for s in samples]
    for sample in found:
        for name, array in sample.inputs.items():
            if array.shape != shapes[name]:
                raise KilnError(
                    f'sample {sample.name} gives input "{name}" the shape {array.shape}, but the model takes '
                    f"{shapes[name]}"
                )
    return found


def _as_frame(array: Array, frame: Frame, giving: str) -> Array:
    if array.dtype != np.uint8 or array.size != frame.size:
        raise KilnError(
            f"{giving} as {array.dtype} {array.shape}, but with preprocess that input takes a camera's frame",
            f"Give the {frame.size:,} bytes of a {frame.width}x{frame.height} {frame.format} frame, as uint8",
        )
    return array.ravel()


def _arrays_in(path: Path, model: Model) -> dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            with loaded:
                return {name: np.asarray(loaded[name]) for name in loaded.files}
        (port,) = model.graph.inputs  # An .npy file names no input.
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise KilnError(f"sample {path.name} is not an .npz file of arrays", "Write it with numpy.savez") from None
    return {port.name: loaded}
