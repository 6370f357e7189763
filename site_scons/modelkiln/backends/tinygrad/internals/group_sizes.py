"""Choose the work-group size of each kernel that leaves it open, as all do under NOLOCALS=1.

tinygrad's own search starts again in every build. Here its results are cached, so that a rebuild gives the same bytes.
That search needs the kernel's UOps. Where we do not store them, ours tries the same sizes.
"""

import itertools
import json
import math
import time
from typing import Any

from modelkiln.backends.tinygrad.internals import generation, patches
from modelkiln.backends.tinygrad.internals.traced_cache import TracedCache
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.workers.process import context

LARGEST_GROUP = 1024
# For each kernel. The Adreno gets the whole search, as upstream gives it; elsewhere it would take minutes.
SECONDS_ELSEWHERE = 0.03

Size = tuple[int, ...]


class _RememberedSizes(dict[bytes, Size]):
    """Takes the place of tinygrad's own table of sizes, which it has by a program's key from late April 2026 on."""

    def __init__(self, entries: TracedCache) -> None:
        self._entries = entries

    def get(self, key: bytes, default: Any = None) -> Any:
        if key not in self and (size := _stored(f"{self._entries.state()} {key.hex()}")):
            super().__setitem__(key, size)
        return super().get(key, default)

    def __setitem__(self, key: bytes, size: Size) -> None:
        super().__setitem__(key, _store(f"{self._entries.state()} {key.hex()}", size))


def remember(entries: TracedCache) -> None:
    """Have tinygrad take the sizes that it has found before from the cache."""
    from tinygrad.engine import realize

    def search(loaded: Any, extent: Size, buffers: Any) -> list[int]:
        name = f"{entries.state()} {loaded.name} {sha256_bytes(getattr(loaded, 'lib', b''))} {extent}"
        return list(_stored(name) or _store(name, plain(loaded, extent, buffers)))

    if hasattr(realize, "local_size_cache"):
        patches.install("tinygrad.engine.realize:local_size_cache", _RememberedSizes(entries))
    elif generation.has_records():
        plain = patches.install("tinygrad.engine.realize:optimize_local_size", search)


def choose(program: Any) -> None:
    """Put the best size where tinygrad looks before it searches."""
    from tinygrad import Device
    from tinygrad.engine import realize

    device, extent = program.arg.target.device, program.arg.global_size
    if program.arg.local_size is not None or not Device[device].renderer.has_local:
        return
    if all(isinstance(length, int) for length in extent) and not realize.local_size_cache.get(program.key):
        realize.local_size_cache[program.key] = _fastest(program, device)


def _stored(name: str) -> Size:
    return tuple(json.loads(context.blob_cache.get("kernels", f"group size {name}") or "[]"))


def _store(name: str, size: Size) -> Size:
    context.blob_cache.put("kernels", f"group size {name}", json.dumps(size).encode())
    return tuple(size)


def candidates(extent: Size) -> list[Size]:
    """Group sizes for a launch of `extent` items. Those that divide it, and are near 64 items, come first."""
    lengths = [sorted({whole, *(2**power for power in range(11) if 2**power <= whole)}) for whole in extent]
    sizes = [size for size in itertools.product(*lengths) if math.prod(size) <= LARGEST_GROUP]

    def rank(size: Size) -> tuple[bool, float]:
        is_uneven = any(whole % part for whole, part in zip(extent, size, strict=True))
        return is_uneven, abs(math.log2(math.prod(size) / 64))

    return sorted(sizes, key=rank)


def _fastest(program: Any, device: str) -> Size:
    from tinygrad.device import Buffer
    from tinygrad.engine import realize

    parameters = {uop.arg.slot: uop for uop in program.src[1].src if uop.op.name == "PARAM"}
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
