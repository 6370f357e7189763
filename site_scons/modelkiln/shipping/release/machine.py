"""Whether a release's artifacts suit the machine that it is installed for."""

import os
import sys
from collections.abc import Collection, Iterator

from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import Receipt
from modelkiln.shipping.release import provenance
from modelkiln.toolchain.cpu import NEEDED_CPU, X86_LEVELS, can_run, choose_cpu, lacks_extensions, this_machine
from modelkiln.toolchain.gpus import ADRENO

_NVIDIA = ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg")  # a PC, a Jetson, WSL
# A machine has the device if it has one of these. A USB GPU or an OpenCL runtime leaves no such trace.
_DEVICE_FILES = {"QCOM": (ADRENO,), "CUDA": _NVIDIA, "NV": _NVIDIA}


def misfits(name: str, receipt: Receipt, targets: Collection[str], cpu: str | None) -> Iterator[KilnError]:
    """Report an artifact for another device or CPU than those named, or where none is named, than this machine's."""
    if receipt.kind == "expected":
        return  # an oracle's record, which nothing runs
    yield from provenance.target_faults(name, receipt, targets)
    if not targets and not _has(device := provenance.device_in(receipt)):
        fix = f"To install it for another machine, give --target {provenance.target_of(receipt)}."
        yield KilnError(f"is for {device}, which this machine lacks", fix, name)
    if not targets and provenance.target_of(receipt) == "qcom-cl" and _has("QCOM"):
        yield KilnError("was built for qcom-cl, a rehearsal", "Build it for the target qcom.", name)
    if built_for := provenance.cpu_in(receipt):
        architecture, level = built_for.split(",")[:2]
        if not _runs(architecture, level := receipt.details.get(NEEDED_CPU, level), cpu):
            where = f"the CPU {cpu}" if cpu else f"this {this_machine()} machine"
            fix = f"Build it for that CPU. To install it for another machine, give --cpu {architecture}."
            yield KilnError(f"holds {architecture} code ({level}), which {where} cannot run", fix, name)


def _has(device: str) -> bool:
    if device == "METAL":
        return sys.platform == "darwin"
    return device not in _DEVICE_FILES or any(map(os.path.exists, _DEVICE_FILES[device]))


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
