"""Arrays by name in .npz files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from modelkiln.base.errors import KilnError
from modelkiln.onnx.arrays import Array


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in arrays.files}
    except Exception:  # numpy, zipfile and zlib each have their own
        raise KilnError("is no .npz file of arrays", "Write it with numpy.savez(file, name=array).", path) from None


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Unlike numpy.savez, this takes any name, such as "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(array), allow_pickle=False)


def storable(array: Array) -> Array:
    """The array in a type that the format keeps. It would lose that of bfloat16 and float8."""
    if array.dtype.kind in "OU":
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def described(arrays: Mapping[str, Array], prefix: str = "") -> dict[str, str]:
    """Each array's type and shape, as reports give them."""
    return {prefix + name: f"{array.dtype.name} {list(array.shape)}" for name, array in arrays.items()}
