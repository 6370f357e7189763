"""Whether a release's artifacts suit the machine that it is installed for."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from modelkiln.backends.tensorrt.recipes.host import Host
from modelkiln.backends.tensorrt.runtime.cuda import present_gpu
from modelkiln.backends.tensorrt.runtime.deployed import version_fits
from modelkiln.backends.tensorrt.runtime.packages import LEAN
from modelkiln.base.errors import KilnError
from modelkiln.core.session import Session
from modelkiln.shipping.release.check import Expectations
from modelkiln.shipping.release.needs import OR_LATER, Needs
from modelkiln.toolchain.cpu import X86_LEVELS, can_run, choose_cpu, lacks_extensions, this_machine
from modelkiln.toolchain.gpus import ADRENO

_NVIDIA = ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg")  # a PC, a Jetson, WSL
# A machine has the device if it has one of these. A USB GPU or an OpenCL runtime leaves no such trace.
_DEVICE_FILES = {"QCOM": (ADRENO,), "CUDA": _NVIDIA, "NV": _NVIDIA}


def misfits(name: str, needs: Needs, expected: Expectations) -> Iterator[KilnError]:
    """Report an artifact for another device, GPU or CPU than those named, or where none is, than this machine's."""
    targets, cpu = expected.targets, expected.cpu
    yield from needs.target_faults(name, targets)
    if not targets and has_device(needs.device) is False:
        fix = f"To install it for another machine, give --target {needs.target}."
        yield KilnError(f"is for {needs.device}, which this machine lacks", fix, name)
    if not targets and needs.target == "qcom-cl" and has_device("QCOM"):
        yield KilnError("was built for qcom-cl, a rehearsal", "Build it for the target qcom.", name)
    if needs.gpus:
        yield from needs.gpu_faults(name, expected.gpus or _nvidia_gpus())
    architecture, _, level = needs.cpu.partition(",")
    if architecture and not _runs(architecture, level, cpu):
        where = f"the CPU {cpu}" if cpu else f"this {this_machine()} machine"
        fix = f"Build it for that CPU. To install it for another machine, give --cpu {architecture}."
        yield KilnError(f"holds {architecture} code ({level}), which {where} cannot run", fix, name)


def tensorrt_fault(needs: Needs, python: Path | str | None, session: Session) -> str | None:
    """Why a Python's TensorRT cannot load a plan, or "" if it can. None if no TensorRT loads there."""
    host, (package, _, version) = Host(python, (), None, session), needs.compiler.partition(" ")
    for wanted in (package, None):
        with contextlib.suppress(KilnError):
            found = host.tensorrt(wanted, loads_only=True)
            is_compatible = version.endswith(OR_LATER)
            fits = version_fits(found.version, version, is_compatible) and (is_compatible or found.package != LEAN)
            return "" if fits and wanted else f"this machine has {found.package} {found.version}"
    return None


def has_device(device: str) -> bool | None:
    """Whether this machine has a tinygrad device. None for one that leaves no trace."""
    if device in ("CPU", "METAL"):
        return device == "CPU" or sys.platform == "darwin"
    if files := _DEVICE_FILES.get(device):
        return any(map(os.path.exists, files)) or (files == _NVIDIA and bool(_nvidia_gpus()))
    return None


@functools.cache
def _nvidia_gpus() -> list[str]:
    """The compute capability of the GPU that CUDA would use, if the driver finds one."""
    gpu, _ = present_gpu()
    return [gpu["capability"]] if gpu else []


def _runs(architecture: str, level: str, cpu: str | None) -> bool:
    """`cpu` is an architecture, an x86-64 level, an Arm CPU, or None for this machine."""
    named = (cpu or "native").strip().lower()
    if level.endswith("+vnni") and named not in ("x86_64", "amd64"):
        return can_run(level) if named == "native" else named == level
    if named == "native" and "+" in level and lacks_extensions(level):
        return False
    named, level = named.partition("+")[0], level.partition("+")[0]
    if named == "native":
        has_architecture, has_level = choose_cpu(None).architecture.split(",")[:2]
    elif named in (*X86_LEVELS, "x86_64", "amd64"):
        has_architecture, has_level = "x86_64", named if named in X86_LEVELS else ""
    elif named in ("arm64", "aarch64", level) or named.startswith(("cortex-", "neoverse-")):
        has_architecture, has_level = "arm64", ""
    else:
        raise KilnError(f'there is no CPU "{named}"', f"Give arm64, x86_64, or one of {', '.join(X86_LEVELS)}.")
    levels = list(X86_LEVELS)
    is_too_new = level in levels and has_level in levels and levels.index(level) > levels.index(has_level)
    return architecture == has_architecture and not is_too_new
