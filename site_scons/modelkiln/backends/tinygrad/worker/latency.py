"""Time a call, warmed, for its median and its tail."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modelkiln.core.job import Json

WARM_CALLS, FEWEST_CALLS, MOST_CALLS = 3, 10, 100_000


def latency(call: Callable[[], Any], seconds: float) -> Json:
    """Time `call`, which must return only when the device has finished."""
    times: list[float] = []
    while len(times) < WARM_CALLS + FEWEST_CALLS or (seconds > 0 and len(times) < MOST_CALLS):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
        seconds -= times[-1] if len(times) > WARM_CALLS else 0
    return {**summary(times[WARM_CALLS:]), "first_call_ms": times[0] * 1e3}


def milliseconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1e3


def summary(seconds: Sequence[float]) -> Json:
    spread = zip(("min", "median", "p90", "p99", "max"), np.percentile(seconds, (0, 50, 90, 99, 100)), strict=True)
    return {"calls": len(seconds), **{f"{name}_ms": float(value) * 1e3 for name, value in spread}}
