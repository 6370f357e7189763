"""Check a user's captured function over several calls, so that state counts too."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import Array, numpy_dtype, to_array
from modelkiln.backends.tinygrad.runtime.runner import input_tensors
from modelkiln.backends.tinygrad.worker.capture.captures import Capture
from modelkiln.backends.tinygrad.worker.jits.calls import WRITTEN, leaves, tolerance_of
from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.core.receipt import Check
from modelkiln.oracles.calls import Arrays
from modelkiln.oracles.inputs import made_up
from modelkiln.oracles.judge import judge_arrays

CALLS = 3


def check_function(capture: Capture, loaded: Any, name: str) -> Check:
    """Compare a capture with its oracle, or else with the uncaptured function."""
    random, results, wanted = np.random.default_rng(2), list[Arrays](), list[Arrays]()
    reference = "the oracle" if capture.oracle else "the uncaptured function"
    for number in range(1, CALLS + 1):
        arrays = {key: made_up(key, spec[0], numpy_dtype(spec[1]), random) for key, spec in capture.input_specs.items()}
        arrays.update(capture.sample(random) if capture.sample else {})
        actual = call(loaded, capture, arrays)
        expected = leaves(capture.oracle(**arrays)) if capture.oracle else call(capture.function, capture, arrays)
        if missing := [key for key in actual.keys() ^ expected.keys() if not key.startswith(WRITTEN)]:
            raise KilnError(
                f"the function and {reference} do not both give {min(missing)}", "Make their results match."
            )
        if strange := [key for key in expected if not np.isfinite(actual[key]).all()]:
            raise CheckFailed(
                f"failed its check: at call {number}, {strange[0]} is not finite",
                "Give inputs that suit it with sample=.",
            )
        results.append(actual)
        wanted.append({key: _as(actual[key].dtype, np.asarray(value)) for key, value in expected.items()})
        capture.checked_calls += [] if capture.oracle else [(arrays, wanted[-1])]
    tolerance = tolerance_of([array.dtype.name for array in results[0].values()], capture.rtol, capture.atol)
    verdict = judge_arrays(results, wanted, tolerance)
    if failure := verdict.failure:
        what = f"at call {failure.number + 1}, {failure.subject[1:-1]}"
        raise CheckFailed(
            f"failed its check: {what} differs from {reference}: {failure.detail}", "Nothing was published."
        )
    against = "the script's oracle" if capture.oracle else "in a fresh process, against the uncaptured function"
    return Check(name, "passed", f"{against}, {CALLS} calls", verdict.largest, verdict.weak)


def _as(dtype: np.dtype[Any], expected: Array) -> Array:
    """numpy widens freely, and that is no fault of the capture."""
    same_kind = expected.dtype.kind == dtype.kind == "f" or np.array_equal(expected.astype(dtype), expected)
    return expected.astype(dtype) if same_kind else expected


def call(function: Any, capture: Capture, arrays: Mapping[str, Any]) -> Arrays:
    """The results, and the inputs as the call left them: a function may write into those."""
    inputs = input_tensors(capture.input_specs, arrays)
    tensors = {**leaves(function(**inputs)), **{WRITTEN + key: tensor for key, tensor in inputs.items()}}
    return {key: to_array(tensor) for key, tensor in tensors.items()}
