"""Check a user's captured function over several calls, so that state counts too."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import Array, numpy_dtype, to_array
from modelkiln.backends.tinygrad.runtime.runner import input_tensors
from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.core.receipt import Check
from modelkiln.oracles.inputs import made_up
from modelkiln.oracles.judge import judge_arrays
from modelkiln.oracles.tolerance import TOLERANCES, Tolerance, overridden

if TYPE_CHECKING:
    from modelkiln.backends.tinygrad.worker.capture.captures import Capture

CALLS = 3


def check_function(capture: "Capture", loaded: Any, name: str) -> Check:
    """Compare a capture with its oracle, or else with the uncaptured function, which proves less."""
    random, results, wanted = np.random.default_rng(2), list[dict[str, Array]](), list[dict[str, Array]]()
    reference = "the oracle" if capture.oracle else "the uncaptured function"
    for call in range(1, CALLS + 1):
        arrays = {key: made_up(key, spec[0], numpy_dtype(spec[1]), random) for key, spec in capture.input_specs.items()}
        arrays.update(capture.sample(random) if capture.sample else {})
        actual = _call(loaded, capture, arrays)
        expected = _named(capture.oracle(**arrays)) if capture.oracle else _call(capture.function, capture, arrays)
        if missing := {key for key in actual if not key.startswith("input ")} ^ {
            key for key in expected if not key.startswith("input ")
        }:
            raise KilnError(
                f"the function and {reference} do not both give {min(missing)}", "Make their results match."
            )
        if strange := [key for key in expected if not np.isfinite(actual[key]).all()]:
            raise CheckFailed(
                f"failed its check: at call {call}, {strange[0]} is not finite",
                "Give inputs that suit it with sample=.",
            )
        results.append(actual)
        wanted.append({key: _as(actual[key].dtype, np.asarray(value)) for key, value in expected.items()})
    verdict = judge_arrays(results, wanted, _tolerance(capture, results[0]))
    if failure := verdict.failure:
        what = f"at call {failure.number + 1}, {failure.subject[1:-1]}"
        raise CheckFailed(
            f"failed its check: {what} differs from {reference}: {failure.detail}", "Nothing was published."
        )
    if capture.oracle is None:
        note = f"{name} has no oracle, and matches only its own uncaptured function"
        return Check(name, "not run", note, verdict.largest)
    return Check(name, "passed", f"the script's oracle, {CALLS} calls", verdict.largest, verdict.weak)


def _tolerance(capture: "Capture", results: Mapping[str, Array]) -> Tolerance:
    halves = any(array.dtype == np.float16 for array in results.values()) or os.environ.get("FLOAT16", "0") != "0"
    return overridden(TOLERANCES["float16" if halves else "float32"], capture.rtol, capture.atol)


def _as(dtype: np.dtype[Any], expected: Array) -> Array:
    """numpy widens freely, and that is no fault of the capture."""
    same_kind = expected.dtype.kind == dtype.kind == "f" or np.array_equal(expected.astype(dtype), expected)
    return expected.astype(dtype) if same_kind else expected


def _call(function: Any, capture: "Capture", arrays: Mapping[str, Any]) -> dict[str, Array]:
    """The results, and the inputs as the call left them: a function may write into those."""
    inputs = input_tensors(capture.input_specs, arrays)
    tensors = {**_named(function(**inputs)), **{f"input {key}": tensor for key, tensor in inputs.items()}}
    return {key: to_array(tensor) for key, tensor in tensors.items()}


def _named(result: Any, prefix: str = "result") -> dict[str, Any]:
    if not isinstance(result, Mapping | tuple | list):
        return {} if result is None else {prefix: result}
    items = result.items() if isinstance(result, Mapping) else enumerate(result)
    return {name: leaf for key, item in items for name, leaf in _named(item, f"{prefix}[{key!r}]").items()}
