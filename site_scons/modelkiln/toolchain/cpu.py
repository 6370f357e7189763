"""Which instructions CPU kernels may use. Always named: a kernel with AVX-512 dies with SIGILL elsewhere."""

import functools
import platform
import re
import sys
from dataclasses import dataclass

from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.toolchain.programs import output_of

# What each level adds, as /proc/cpuinfo names it.
X86_LEVELS = {
    "x86-64": set(),
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "x86-64-v4": {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}
_IDENTITY = ("flags", "Features", "cpu family", "model", "CPU implementer", "CPU part")


@dataclass(frozen=True)
class Cpu:
    # As tinygrad's DEV spells it, such as "x86_64,x86-64-v3".
    architecture: str
    fact: str
    # In a cross build, what runs on this machine in its place.
    host: "Cpu | None" = None


def this_machine() -> str:
    """The architecture, as tinygrad names it: "x86_64" or "arm64"."""
    machine = platform.machine().lower()
    return {"aarch64": "arm64", "amd64": "x86_64"}.get(machine, machine)


def unknown_cpu(name: str) -> KilnError:
    return KilnError(
        f'there is no CPU level "{name}"',
        f"Choose from {', '.join(X86_LEVELS)}, native, or a 64-bit Arm CPU that clang knows, such as cortex-a75.",
    )


def choose_cpu(wanted: str | None) -> Cpu:
    """Choose the CPU to compile for: by default the highest x86-64 level here, or on Arm this very CPU.

    On x86-64 Linux, a name that is no level is taken for an Arm CPU. The caller asks clang whether there is one.
    """
    machine = this_machine()
    name = wanted.strip().lower() if wanted else None
    if machine == "x86_64" and sys.platform == "linux" and name != "native":
        runnable = _runnable_levels()
        if name is not None and name not in X86_LEVELS:
            if not re.fullmatch(r"\w[\w-]*", name):
                raise unknown_cpu(name)
            # The host's level shapes the graph. v3 gives the one that Arm gets: fp16 weights, and the same tiles.
            return Cpu(f"arm64,{name}", name, host=choose_cpu(runnable[:3][-1]))
        if name is not None and name not in runnable:
            raise KilnError(
                f"this machine cannot run, and so cannot check, {name} code", f"Choose {runnable[-1]} or less."
            )
        name = name or runnable[-1]
    if name in (None, "native"):
        return Cpu(f"{machine},native", f"{machine} native {sha256_bytes(repr(_identity()).encode())}")
    return Cpu(f"{machine},{name}", f"{name}")


def _runnable_levels() -> list[str]:
    flags = {flag for name, value in _identity() if name == "flags" for flag in value.split()}
    runnable = []
    for level, needed in X86_LEVELS.items():
        if not needed <= flags:
            break
        runnable.append(level)
    return runnable


@functools.cache
def _identity() -> list[tuple[str, str]]:
    if sys.platform == "darwin":
        return [("chip", output_of(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], {}).strip())]
    with open("/proc/cpuinfo") as lines:
        pairs = {(name.strip(), value.strip()) for name, _, value in (line.partition(":") for line in lines)}
    return sorted(pair for pair in pairs if pair[0] in _IDENTITY)
