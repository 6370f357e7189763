"""`<artifact>.calls.npz`: the oracle's calls and its rounding, so that a device can check a model with numpy alone."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from modelkiln.backends.tinygrad.constants import STORED_CALLS
from modelkiln.backends.tinygrad.internals.buffers import Array, numpy_dtype
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.oracles.calls import Arrays, Call, Expected, Rounding, from_index, to_index
from modelkiln.oracles.parts import Layout
from modelkiln.oracles.tolerance import Tolerance

VERSION = 2


@dataclass(frozen=True)
class StoredCalls:
    expected: Expected
    tolerance: Tolerance
    rounding: Rounding | None
    # The outputs that the build held to a metric.
    measured: Sequence[str] = ()

    @property
    def inputs(self) -> list[Arrays]:
        return [call.inputs for call in self.expected.calls]

    @property
    def outputs(self) -> list[Arrays]:
        return [call.outputs for call in self.expected.calls]


def keep_for_the_device(stored: StoredCalls, artifact: Path, variant: int = 0) -> None:
    """A later variant is added to the file, in a folder of its own."""
    arrays, numbers = list[Array](), dict[int, int]()

    def listed(named: Arrays) -> Json:
        for array in named.values():
            if numbers.setdefault(id(array), len(arrays)) == len(arrays):
                arrays.append(array)
        return {name: (numbers[id(array)], array.dtype.name) for name, array in named.items()}

    roundings = {stored.tolerance.arithmetic: stored.rounding} if stored.rounding else {}
    tolerance = {name: value for name, value in vars(stored.tolerance).items() if name != "may_flush"}
    index = {"version": VERSION, "tolerance": tolerance, **to_index(stored.expected, roundings, listed)}
    index |= {"measured": stored.measured} if stored.measured else {}
    members = {"index": np.array(json.dumps(index)), **{f"arr_{n}": array for n, array in enumerate(arrays)}}
    with zipfile.ZipFile(f"{artifact}{STORED_CALLS}", "a" if variant else "w") as archive:
        for name, array in members.items():
            with archive.open(f"{_folder(variant)}{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _folder(variant: int) -> str:
    return f"{variant}/" if variant else ""


def read(artifact: Path, variant: int = 0) -> StoredCalls:
    with np.load(f"{artifact}{STORED_CALLS}") as stored:
        index, loaded = json.loads(str(stored[f"{_folder(variant)}index"])), dict[int, Array]()
        if index["version"] not in (1, VERSION):
            raise KilnError(
                f"its {STORED_CALLS} file has version {index['version']}, not {VERSION}", "Upgrade modelkiln."
            )

        def arrays(listed: Json) -> Arrays:
            loaded.update(
                {
                    n: stored[f"{_folder(variant)}arr_{n}"].view(numpy_dtype(kind))
                    for n, kind in listed.values()
                    if n not in loaded
                }
            )
            return {name: loaded[n] for name, (n, _) in listed.items()}

        tolerance = Tolerance(**index["tolerance"])
        if index["version"] == VERSION:
            expected, roundings = from_index(index, arrays)
            return StoredCalls(expected, tolerance, roundings.get(tolerance.arithmetic), index.get("measured", ()))
        pairs = enumerate(zip(index["inputs"], index["outputs"], strict=True))
        calls = [Call(arrays(inputs), arrays(outputs), follows=n > 0) for n, (inputs, outputs) in pairs]
    # Version 1 has no measured rounding, and its tolerance is already as wide as the host needed.
    is_quantized = tolerance.precision == "quantized"
    stepped = [
        name for name, array in calls[0].outputs.items() if is_quantized and array.dtype.name in ("int8", "uint8")
    ]
    expected = Expected(None, index["oracle"], calls, index["state"], dict.fromkeys(stepped, Layout("steps")))
    return StoredCalls(expected, replace(tolerance, fixed=True, is_spread=is_quantized), None)
