"""Time the kernels of a capture one by one."""

from collections import defaultdict
from typing import Any

import numpy as np
from tinygrad import GlobalCounters
from tinygrad.engine import jit, realize
from tinygrad.helpers import ansistrip
from tinygrad.uop.ops import Ops, UOp

from modelkiln.backends.tinygrad.internals.linking import unlinked
from modelkiln.core.job import Json


def time_kernels(run: Any, arguments: list[Any], keywords: dict[str, Any]) -> list[Json]:
    """The time of each kernel, launched alone in the order of a real call."""
    if not hasattr(run, "captured"):
        return []
    inputs = jit._prepare_jit_inputs(tuple(arguments), keywords)[0]
    calls = [
        inner
        for call in run.captured.linear.src
        for inner in (call.src[0].src[0].src if call.src[0].arg == "graph" else unlinked(call))
    ]
    times = np.empty((5, len(calls)))
    for repeat, index in np.ndindex(*times.shape):
        before = GlobalCounters.time_sum_s
        realize.run_linear(UOp(Ops.LINEAR, src=(calls[index],)), input_uops=inputs, jit=True, wait=True)
        times[repeat, index] = GlobalCounters.time_sum_s - before
    totals: dict[str, list[float]] = defaultdict(list)
    for call, median in zip(calls, np.median(times, axis=0), strict=True):
        if call.src[0].op is not Ops.COPY:
            totals[ansistrip(realize.get_call_name(call, []))].append(float(median) * 1e3)
    rows = [{"name": name, "launches": len(each), "ms": sum(each)} for name, each in totals.items()]
    return sorted(rows, key=lambda row: -row["ms"])
