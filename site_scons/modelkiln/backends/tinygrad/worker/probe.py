"""Tests optimizations on a compiler tree: builds a small artifact with them, or loads that artifact and checks it."""

import ctypes
import os
import threading
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, dtypes

from modelkiln.backends.tinygrad.internals import buffers, contract, launch, portable
from modelkiln.backends.tinygrad.internals.contract import uses
from modelkiln.backends.tinygrad.internals.unpickle import unpickle
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.steps import write_artifact
from modelkiln.base.blob_cache import BlobCache
from modelkiln.kernels.kernel import Kernel
from modelkiln.workers.process import context

_SIZE = 8
_BODY = "for (int i = 0; i < SIZE; i++) out[i] = a[i] * b[i];"
_PRODUCT = Kernel("product", _BODY, (_SIZE,), "float32", {"a": "float32", "b": "float32"}, {"SIZE": _SIZE})


@dataclass(frozen=True, kw_only=True)
class _OwnKernels(BlobCache):
    """Keeps the probe's kernels apart. Hashing the tree's code takes seconds, so those hashes are the build's."""

    shared: BlobCache

    def get(self, section: str, name: str) -> bytes | None:
        return (self.shared.get(section, name) if section == "code" else None) or super().get(section, name)


def probe(task: jobs.Probe) -> str | None:
    os.environ[contract.VARIABLE] = ",".join(task.off)
    try:
        if task.index is None:
            _check(list(task.files))
        else:
            _build(task.index, task.files[task.index])
    except (MemoryError, OSError):
        raise  # the machine's fault, which must not be remembered as the tree's
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).partition(' (/')[0].split())[:120]}"
    return None


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _weight(index: int) -> buffers.Array:
    return np.arange(_SIZE, dtype=np.float32) + 10 * index


def _build(index: int, file: Path) -> None:
    cache = None
    if uses(contract.CAPTURE):
        from modelkiln.backends.tinygrad.internals import kernel_cache

        # The second artifact finds the first one's kernels here.
        context.blob_cache = _OwnKernels(file.parent, shared=context.blob_cache)
        cache = kernel_cache.install("probe")
    Device[device := Device.DEFAULT]
    if uses(contract.WARM_DEVICE) and device == "CPU":
        _require(threading.active_count() == 1, "the CPU device starts threads, which do not survive a fork")
    if uses(contract.STORAGE):
        _require(buffers.direct_buffers_behave(device), "buffers cannot be made and filled as in 0.14")
    else:
        portable.number_buffers_from(str(index))
    weight = buffers.upload((_SIZE,), dtypes.float32, [_weight(index).tobytes()])

    def run(x: Tensor, output_buffers: dict[str, Tensor]) -> Tensor:
        product = launch.launch(_PRODUCT, [x, weight]) if launch.machine().runs_c else x * weight
        output_buffers["y"].assign(product).realize()
        return (x + (weight * 2).contiguous()).realize()  # one kernel here reads no input

    x, y = (buffers.allocate((_SIZE,), "float32") for _ in range(2))
    artifact = {"run": portable.capture(run, x=x, output_buffers={"y": y})}
    if cache:
        _require(cache.reused if index else cache.generated, "tinygrad went around the kernel cache")
        if not index:
            _try_tuning(cache)
    if uses(contract.KERNELS):
        launch.link_kernels(artifact["run"].captured)
    write_artifact(artifact, file, "plain")


def _try_tuning(cache: Any) -> None:
    from modelkiln.backends.tinygrad.internals import choices, proposals
    from modelkiln.backends.tinygrad.internals.trial import Trial

    kernel, program, _ = next(each for each in cache.live() if not launch.kernel_in(each[0][0]))
    proposals.OptProposals(kernel, program)
    trial = Trial(kernel, choices.program_for(kernel, choices.NONE), 1e-5)
    _require(trial.agrees(choices.program_for(kernel, "UPCAST:0:2")), "a tuned kernel gives other results")


def _check(files: list[Path]) -> None:
    is_warm = uses(contract.WARM_DEVICE) and Device.DEFAULT == "CPU" and Device["CPU"]
    inherited = _shared_memory() if is_warm else {}
    runs = [unpickle(file, None)["run"] for file in files]
    for call in (1, 2):
        x = np.linspace(call, call + 7, _SIZE, dtype=np.float32)
        keywords = [{"x": buffers.to_tensor(x), "output_buffers": {"y": buffers.to_tensor(0 * x)}} for _ in runs]
        results = [run(**each) for run, each in zip(runs, keywords, strict=True)]
        for index, (result, each) in enumerate(zip(results, keywords, strict=True)):
            written = each["output_buffers"]["y"]
            _require(np.array_equal(buffers.to_array(written), x * _weight(index)), "an output buffer is wrong")
            _require(np.array_equal(buffers.to_array(result), x + 2 * _weight(index)), "a result is wrong")
    # Forked jobs would take each other's signals for their own, and read results before they are written.
    is_untouched = not inherited or all(inherited.get(place, now) == now for place, now in _shared_memory().items())
    _require(is_untouched, "the CPU device keeps its state in memory that forks would share")


def _shared_memory() -> dict[str, int]:
    """A checksum of each mapping that has no file, and that a fork would share."""
    maps = Path("/proc/self/maps")
    found = {}
    for line in maps.read_text().splitlines() if maps.exists() else ():
        addresses, permissions, *_ = line.split()
        if permissions in ("rw-s", "rwxs") and line.endswith("(deleted)"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            found[line] = zlib.crc32((ctypes.c_char * (end - start)).from_address(start))
    return found
