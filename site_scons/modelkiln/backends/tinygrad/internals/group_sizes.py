"""Choose the work-group size of each kernel that leaves it open, as all do under NOLOCALS=1.

tinygrad's own search needs the kernel's UOps, which we do not store, and starts again in every build. This one
tries the same sizes, and its result is cached so that a rebuild gives the same bytes.
"""

import itertools
import json
import math
import time
from typing import Any

from tinygrad import Device
from tinygrad.device import Buffer
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops

from modelkiln.base.errors import KilnError
from modelkiln.workers.process import context

LARGEST_GROUP = 1024
# For each kernel. The Adreno gets the whole search, as upstream gives it; elsewhere it would take minutes.
SECONDS_ELSEWHERE = 0.03

Size = tuple[int, ...]


def choose(program: Any, scope: str) -> None:
    """Put the best size where tinygrad looks before it searches. `scope` stands for the device and its compiler."""
    device, extent = program.arg.target.device, program.arg.global_size
    if program.arg.local_size is not None or program.key in realize.local_size_cache:
        return
    if not Device[device].renderer.has_local or not all(isinstance(length, int) for length in extent):
        return
    name = f"group size {scope} {program.key.hex()}"
    if (stored := context.blob_cache.get("kernels", name)) is None:
        stored = json.dumps(_fastest(program, device)).encode()
        context.blob_cache.put("kernels", name, stored)
    realize.local_size_cache[program.key] = tuple(json.loads(stored))


def candidates(extent: Size) -> list[Size]:
    """Group sizes for a launch of `extent` items. Those that divide it, and are near 64 items, come first."""
    lengths = [sorted({whole, *(2**power for power in range(11) if 2**power <= whole)}) for whole in extent]
    sizes = [size for size in itertools.product(*lengths) if math.prod(size) <= LARGEST_GROUP]

    def rank(size: Size) -> tuple[bool, float]:
        is_uneven = any(whole % part for whole, part in zip(extent, size, strict=True))
        return is_uneven, abs(math.log2(math.prod(size) / 64))

    return sorted(sizes, key=rank)


def _fastest(program: Any, device: str) -> Size:
    parameters = {uop.arg.slot: uop for uop in program.src[1].src if uop.op is Ops.PARAM}
    buffers = [
        Buffer(device, parameters[slot].max_numel(), parameters[slot].dtype).allocate() for slot in program.arg.globals
    ]
    values = tuple(int(variable.vmin + variable.vmax) // 2 for variable in program.arg.vars)
    launch, extent = realize.get_runtime(device, program, cache=False), program.arg.global_size
    deadline = time.monotonic() + (math.inf if device == "QCOM" else SECONDS_ELSEWHERE)
    timed: list[tuple[float, Size]] = []
    refusal = None
    for size in candidates(extent) * 2:
        groups = tuple(
            whole / part if whole % part else whole // part for whole, part in zip(extent, size, strict=True)
        )
        try:
            memory = [buffer.get_buf(device) for buffer in buffers]
            timed.append((launch(*memory, global_size=groups, local_size=size, vals=values, wait=True), size))
        except Exception as error:  # each driver refuses some sizes, in its own way
            refusal = error
        if timed and time.monotonic() > deadline:
            break
    if not timed:
        raise KilnError(
            f"{device} ran the kernel {program.arg.function_name} with no work-group size ({refusal})",
            "Check the device's driver, or build with NOLOCALS=0 in MODELKILN_FLAGS.",
        )
    return min(timed)[1]
