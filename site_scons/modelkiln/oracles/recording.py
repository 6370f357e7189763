"""An expected-outputs file: an oracle's calls on one model, for machines that have no oracle.

It is an .npz archive. `index.json` describes every array, and says which model and options the calls belong to.
A generated input is stored as its `Draw`. All other arrays are cut into blocks, and a block is stored only if no draw
or earlier array has it, so a state queue that passes frames along takes next to no space. `blocks.npy` holds the new
blocks; `order.npy` holds the number of each array's each block, as the step from the number before.
"""

import contextlib
import io
import json
import math
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import LFS_POINTER, sha256_bytes
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json
from modelkiln.onnx.arrays import Array, numpy_dtype
from modelkiln.oracles.calls import Arrays, Call, EdgeCall, Expected, Rounding, from_index, to_index
from modelkiln.oracles.draws import Draw

FORMAT = "modelkiln expected outputs"
# Version 1 has no edge calls.
VERSION = 2
BLOCK = 256
# Of all arrays together, unpacked.
MOST_BYTES = 4 << 30
RECORD_AGAIN = "Record it again with `modelkiln expect` or env.ExpectedOutputs"


@dataclass(frozen=True)
class Subject:
    """The model and options that the calls were recorded for."""

    # The model's file name, for messages alone.
    name: str
    # SHA-256 by role: "onnx", and "external <location>" for each file of weights. Chunks count as joined.
    files: Mapping[str, str]
    shapes: Mapping[str, Sequence[int]]
    # The SHA-256 of each frozen input's value.
    constants: Mapping[str, str]
    # The settings of each input that takes frames. A file with none leaves this out.
    preprocess: Mapping[str, Json] = field(default_factory=dict)


@dataclass(frozen=True)
class Recording:
    subject: Subject
    expected: Expected
    # By arithmetic.
    roundings: Mapping[str, Rounding]


def write(path: Path, recording: Recording, draws: Sequence[Draw], variant: int = 0) -> None:
    """Write the file, or add a later variant in a folder of its own. Inputs equal to one of `draws` are not stored."""
    calls: list[Call | EdgeCall] = [*recording.expected.calls, *recording.expected.edges]
    inputs = {(a.dtype.name, a.shape, a.tobytes()) for call in calls for a in call.inputs.values()}
    kinds = sorted({(dtype, shape) for dtype, shape, _ in inputs})
    drawn, known = list[Json](), list[bytes]()
    for draw, dtype in ((draw, dtype) for draw in draws for dtype, shape in kinds if shape == draw.shape):
        with np.errstate(all="ignore"):
            array = draw.values().astype(numpy_dtype(dtype))
        if array.nbytes > BLOCK and (dtype, array.shape, array.tobytes()) in inputs:
            drawn.append({**vars(draw), "dtype": dtype})
            known += _blocks(array)
    numbers = {block: number for number, block in enumerate(known)}
    first_new, order = len(known), []

    def described(arrays: Arrays) -> Json:
        for block in (block for array in arrays.values() for block in _blocks(array)):
            if numbers.setdefault(block, len(known)) == len(known):
                known.append(block)
            order.append(numbers[block])
        return {name: [a.dtype.name, a.shape, sha256_bytes(a.tobytes())] for name, a in arrays.items()}

    index = {
        "format": FORMAT,
        "version": VERSION,
        "subject": {name: value for name, value in vars(recording.subject).items() if value or name != "preprocess"},
        "draws": drawn,
        **to_index(recording.expected, recording.roundings, described),
        "edges": [
            [
                edge.style,
                described(edge.inputs),
                described(edge.outputs),
                {k: described(v) for k, v in edge.noise.items()},
            ]
            for edge in recording.expected.edges
        ],
    }
    if len(order) * BLOCK > MOST_BYTES:
        raise KilnError(f"its calls take more than {MOST_BYTES >> 30} GiB, the limit", "Use smaller shapes")
    members = {
        "index.json": json.dumps(index).encode(),
        "order.npy": _npy(np.diff(np.array(order, "<i8"), prepend=0)),
        "blocks.npy": _npy(np.frombuffer(b"".join(known[first_new:]), np.uint8).reshape(-1, BLOCK)),
    }
    with zipfile.ZipFile(path, "a" if variant else "w") as archive:
        for name, data in members.items():
            member = zipfile.ZipInfo(f"{variant}/{name}" if variant else name)  # dated 1980, whatever the clock says
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)


def read(path: Path, shapes: Mapping[str, Sequence[int]] | None = None) -> Recording:
    """The recording of the variant with these shapes, or else of the first."""
    with _opened(path) as archive:
        return _unpacked(archive, path, {name: list(shape) for name, shape in (shapes or {}).items()})


def shapes_in(path: Path) -> list[dict[str, tuple[int, ...]]]:
    """The inputs' shapes in each variant."""
    with _opened(path) as archive:
        indexes = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("index.json")]
        _require(bool(indexes))
        return [{name: tuple(shape) for name, shape in index["subject"]["shapes"].items()} for index in indexes]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with chunks.open_joined(path) as file:
        if file.read(64).startswith(LFS_POINTER):
            raise KilnError(f"{display_path(path)} is a Git LFS pointer", "Run `git lfs pull`")
        try:
            with zipfile.ZipFile(file) as archive:
                _require(sum(member.file_size for member in archive.infolist()) <= 2 * MOST_BYTES)
                yield archive
        except KilnError:
            raise
        except ModuleNotFoundError as error:
            raise KilnError(
                f"{display_path(path)} holds arrays of a type that needs {error.name}",
                f"Install it for {sys.executable}",
            ) from None
        except Exception:  # zipfile, zlib, json and numpy each have their own, and so has a field of the wrong type.
            raise KilnError(f"{display_path(path)} is damaged, or is no expected-outputs file", RECORD_AGAIN) from None


def _unpacked(archive: zipfile.ZipFile, path: Path, shapes: Json) -> Recording:
    later = (name for name in archive.namelist() if name.endswith("/index.json"))
    chosen = next(
        (name for name in later if json.loads(archive.read(name))["subject"]["shapes"] == shapes), "index.json"
    )
    folder, index = chosen.removesuffix("index.json"), json.loads(archive.read(chosen))
    _require(index["format"] == FORMAT)
    if index["version"] not in (1, VERSION):
        raise KilnError(
            f"{display_path(path)} has version {index['version']!r:.20}, not {VERSION}", "Upgrade modelkiln"
        )
    order, new = (
        np.load(io.BytesIO(archive.read(f"{folder}{name}.npy")), allow_pickle=False) for name in ("order", "blocks")
    )
    _require(max(order.size * BLOCK, sum(math.prod(draw["shape"]) for draw in index["draws"])) <= MOST_BYTES)
    drawn = []
    for draw in index["draws"]:
        dtype = numpy_dtype(draw.pop("dtype"))
        drawn.append(np.frombuffer(_padded(Draw(**draw).values().astype(dtype)), np.uint8).reshape(-1, BLOCK))
    blocks, order, position = np.concatenate([*drawn, new]), np.cumsum(order), 0

    def array(dtype_name: str, shape: list[int], sha256: str) -> Array:
        nonlocal position
        size = math.prod(shape) * (dtype := numpy_dtype(dtype_name)).itemsize
        start, position = position, position + -(-size // BLOCK)
        data = blocks[order[start:position]].ravel()[:size]
        _require(sha256_bytes(data.tobytes()) == sha256)
        unpacked: Array = data.view(dtype).reshape(shape)
        return unpacked

    def arrays(described: Json) -> Arrays:
        return {name: array(*description) for name, description in described.items()}

    expected, roundings = from_index(index, arrays)
    _require(expected.has_outputs)
    edges = [
        EdgeCall(style, arrays(inputs), arrays(outputs), {kind: arrays(each) for kind, each in noise.items()})
        for style, inputs, outputs, noise in index.get("edges", ())
    ]
    return Recording(Subject(**index["subject"]), replace(expected, edges=edges), roundings)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _padded(array: Array) -> bytes:
    return array.tobytes() + bytes(-array.nbytes % BLOCK)


def _blocks(array: Array) -> Iterator[bytes]:
    data = _padded(array)
    return (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))


def _npy(array: Array) -> bytes:
    np.save(stream := io.BytesIO(), array, allow_pickle=False)
    return stream.getvalue()
