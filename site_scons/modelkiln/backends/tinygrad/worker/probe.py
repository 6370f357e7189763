"""Tests optimizations on a compiler tree: builds a small artifact with them, or loads that artifact and checks it."""

import ctypes
import os
import sys
import threading
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, dtypes

from modelkiln.backends.tinygrad.internals import buffers, contract, generation, launch, portable
from modelkiln.backends.tinygrad.internals.contract import uses
from modelkiln.backends.tinygrad.internals.unpickle import unpickle
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.steps import finish_captures, write_artifact
from modelkiln.base.blob_cache import BlobCache
from modelkiln.kernels.kernel import Grid, Kernel
from modelkiln.workers.process import context

_SIZE = 16
_LOOP = "for (int i = 0; i < SIZE; i++) out[SIZE + i] = a[i] * b[i];"
_THREAD = "int i = blockIdx.x * blockDim.x + threadIdx.x; out[SIZE + i] = a[i] * b[i];"
_PRODUCT = Kernel(
    "product", _LOOP, (_SIZE,), "float32", {"a": "float32", "b": "float32"}, {"SIZE": _SIZE}, scratch=_SIZE
)
_PRODUCTS = {"c": _PRODUCT, "cuda": replace(_PRODUCT, body=_THREAD, grid=Grid(2, _SIZE // 2))}


@dataclass(frozen=True, kw_only=True)
class _OwnKernels(BlobCache):
    """Keeps the probe's kernels apart. Hashing the tree's code takes seconds, so those hashes are the build's."""

    shared: BlobCache

    def get(self, section: str, name: str) -> bytes | None:
        return (self.shared.get(section, name) if section == "code" else None) or super().get(section, name)


class _Lacking(Exception):
    """These optimizations do not work, each for its reason."""

    def __init__(self, reasons: dict[str, str]) -> None:
        self.reasons = reasons


def probe(task: jobs.Probe) -> jobs.Probed:
    os.environ[contract.VARIABLE] = ",".join(task.off)
    fault, blamed = None, {}
    try:
        if task.index is None:
            _check(list(task.files))
        else:
            _build(task.index, task.files[task.index])
    except (MemoryError, OSError):
        raise  # the machine's fault, which must not be remembered as the tree's
    except _Lacking as lacking:
        fault, blamed = next(iter(lacking.reasons.values())), lacking.reasons
    except Exception as error:
        fault = f"{type(error).__name__}: {' '.join(str(error).partition(' (/')[0].split())[:120]}"
    assert context.tracer is not None
    return jobs.Probed(fault, blamed, context.tracer.reads)


def _require_features() -> None:
    """Name at once the optimizations for which a tree plainly lacks something. Finding those one by one takes long."""
    Device[device := Device.DEFAULT]
    realize = sys.modules.get("tinygrad.engine.realize")
    lacks = {
        contract.STORAGE: not buffers.direct_buffers_behave(device) and "buffers cannot be made and filled as in 0.14",
        contract.KERNEL_CACHE: not generation.generator() and "its code generator is not where it has been since 2026",
        contract.CAPTURE: not hasattr(realize, "lower_and_compile") and "it has no lower_and_compile, as 0.14 has",
        contract.KERNELS: not (generation.generator() and hasattr(Tensor, "custom_kernel"))
        and "it takes no machine code",
        contract.WARM_DEVICE: device == "CPU"
        and threading.active_count() > 1
        and "the CPU device starts threads, which do not survive a fork",
    }
    if reasons := {name: reason for name, reason in lacks.items() if reason and uses(name)}:
        raise _Lacking(reasons)


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _weight(index: int) -> buffers.Array:
    return np.arange(_SIZE, dtype=np.float32) + 10 * index


def _build(index: int, file: Path) -> None:
    if not index:
        _require_features()
    cache = None
    if uses(contract.KERNEL_CACHE):
        from modelkiln.backends.tinygrad.internals import tuned_kernels

        # The second artifact finds the first one's kernels here.
        context.blob_cache = _OwnKernels(file.parent, shared=context.blob_cache)
        cache = tuned_kernels.install("probe")
    if not uses(contract.STORAGE):
        portable.number_buffers_from(str(index))
    weight = buffers.upload((_SIZE,), dtypes.float32, [_weight(index).tobytes()])

    def run(x: Tensor, output_buffers: dict[str, Tensor]) -> Tensor:
        output_buffers["y"].assign(_product(_product(x, weight), x)).realize()
        return (x + (weight * 2).contiguous()).realize()  # one kernel here reads no input

    x, y = (buffers.allocate((_SIZE,), "float32") for _ in range(2))
    artifact = {"run": portable.capture(run, x=x, output_buffers={"y": y})}
    if cache:
        _require(cache.reused if index else cache.generated, "tinygrad went around the kernel cache")
        if not index and uses(contract.CAPTURE):
            _try_tuning(cache)
    finish_captures(artifact, links=True)
    write_artifact(artifact, file, "plain")


def _product(a: Tensor, b: Tensor) -> Tensor:
    machine = launch.machine()
    return launch.launch(_PRODUCTS[machine.language], [a, b]) if machine.language else a * b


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
        x = np.arange(_SIZE, dtype=np.float32) + call
        keywords = [{"x": buffers.to_tensor(x), "output_buffers": {"y": buffers.to_tensor(0 * x)}} for _ in runs]
        results = [run(**each) for run, each in zip(runs, keywords, strict=True)]
        for index, (result, each) in enumerate(zip(results, keywords, strict=True)):
            written = each["output_buffers"]["y"]
            _require(np.array_equal(buffers.to_array(written), x * _weight(index) * x), "an output buffer is wrong")
            _require(np.array_equal(buffers.to_array(result), x + 2 * _weight(index)), "a result is wrong")
    # Forked jobs would take each other's signals for their own, and read results before they are written.
    is_untouched = not inherited or all(inherited.get(place, now) == now for place, now in _shared_memory().items())
    if not is_untouched:
        raise _Lacking({contract.WARM_DEVICE: "the CPU device keeps its state in memory that forks would share"})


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
