"""Which instructions CPU kernels may use. Always named: a kernel with AVX-512 dies with SIGILL elsewhere."""

import functools
import itertools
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
# The flag for VNNI at each level that can have it. The two have different encodings.
VNNI_FLAGS = {"x86-64-v3": "avx_vnni", "x86-64-v4": "avx512_vnni"}
# Their bits in Linux's AT_HWCAP. Every Arm Mac has both.
_ARM_EXTENSIONS, _AT_HWCAP = {"dotprod": 20, "fp16": 10}, 16
# In a worker, this holds `Cpu.name`.
CPU_VARIABLE = "MODELKILN_KERNEL_CPU"
# In a receipt's details, this holds such a name if a kernel uses optional instructions.
NEEDED_CPU = "needed_cpu"
# In a receipt's details, this holds the x86-64 level of the machine for which "native" code was compiled.
NATIVE_LEVEL = "native_level"
_IDENTITY = ("flags", "Features", "cpu family", "model", "CPU implementer", "CPU part")


@dataclass(frozen=True)
class Cpu:
    # As tinygrad's DEV spells it, such as "x86_64,x86-64-v3".
    architecture: str
    fact: str
    # What our own kernels are chosen for, such as "x86-64-v4+vnni" or "cortex-a55+dotprod".
    name: str
    # In a cross build, what runs on this machine in its place.
    host: "Cpu | None" = None

    @property
    def facts(self) -> dict[str, str]:
        """For the key. VNNI is a fact of its own, because a tuning file for the level applies with it or without."""
        return {"hardware CPU": self.fact} | ({"hardware CPU extension": "vnni"} if "+vnni" in self.name else {})


def this_machine() -> str:
    """The architecture, as tinygrad names it: "x86_64" or "arm64"."""
    machine = platform.machine().lower()
    return {"aarch64": "arm64", "amd64": "x86_64"}.get(machine, machine)


def unknown_cpu(name: str) -> KilnError:
    return KilnError(
        f'there is no CPU level "{name}"',
        f"Choose from {', '.join(X86_LEVELS)}, native, or a 64-bit Arm CPU that clang knows, such as cortex-a75. "
        "Add +vnni to v3 or v4, or +dotprod to an Arm CPU, for those instructions.",
    )


def choose_cpu(wanted: str | None) -> Cpu:
    """Choose the CPU to compile for: by default the highest x86-64 level here, or on Arm this very CPU.

    On x86-64 Linux, a name that is no level is taken for an Arm CPU. The caller asks clang whether there is one.
    """
    machine, own = this_machine(), _own_name()
    name = wanted.strip().lower() if wanted else None
    is_x86_linux = machine == "x86_64" and sys.platform == "linux"
    if name == "native" or (name is None and not is_x86_linux):
        return Cpu(f"{machine},native", f"{machine} native {sha256_bytes(repr(_identity()).encode())}", own)
    name = name or own
    base, _, extension = name.partition("+")
    if not re.fullmatch(r"\w[\w-]*(\+\w+)?", name) or extension not in ("", _extension_of(base)):
        raise unknown_cpu(name)
    if is_x86_linux and base not in X86_LEVELS:
        return Cpu(f"arm64,{name.replace('+', ',')}", name, name, host=choose_cpu(_runnable_levels()[:3][-1]))
    if is_x86_linux and not can_run(name):
        raise KilnError(f"this machine cannot run, and so cannot check, {name} code", f"Choose {own} or less.")
    fact = name.removesuffix("+vnni")
    return Cpu(f"{machine},{fact.replace('+', ',')}", fact, name)


def native_level(fact: str) -> dict[str, str]:
    """A receipt's details for code that was compiled here under this `Cpu.fact`."""
    return {NATIVE_LEVEL: _own_name().partition("+")[0]} if fact.startswith("x86_64 native ") else {}


def can_run(name: str) -> bool:
    """Whether this x86 machine has a level's instructions, such as those of "x86-64-v3+vnni"."""
    level, _, extension = name.partition("+")
    return level in _runnable_levels() and (not extension or VNNI_FLAGS[level] in cpu_flags())


def lacks_extensions(name: str) -> bool:
    """Whether a CPU of this machine's architecture is named with optional instructions that this one lacks."""
    base, *extensions = name.split("+")
    if this_machine() == "x86_64":
        return base in X86_LEVELS and not can_run(name)
    return base not in X86_LEVELS and not set(extensions) <= set(_arm_extensions())


def _extension_of(base: str) -> str:
    return "vnni" if base in VNNI_FLAGS else "" if base in X86_LEVELS else "dotprod"


def _own_name() -> str:
    if this_machine() != "x86_64":
        return "+".join(["generic", *_arm_extensions()])
    level = _runnable_levels()[-1] if sys.platform == "linux" else "x86-64-v3"
    return f"{level}+vnni" if VNNI_FLAGS.get(level) in cpu_flags() else level


def _arm_extensions() -> list[str]:
    import ctypes

    bits = ctypes.CDLL(None).getauxval(_AT_HWCAP) if sys.platform == "linux" else -1
    return [name for name, bit in _ARM_EXTENSIONS.items() if bits >> bit & 1 and this_machine() == "arm64"]


def processor_name() -> str:
    """For reports. Linux on Arm gives no name, and then this is the architecture."""
    return next((value for name, value in _description() if name in ("model name", "chip")), this_machine())


def cpu_flags() -> set[str]:
    """This CPU's instruction sets, as /proc/cpuinfo names them."""
    return {flag for name, value in _identity() if name in ("flags", "Features") for flag in value.split()}


def _runnable_levels() -> list[str]:
    flags = cpu_flags()
    return list(itertools.takewhile(lambda level: X86_LEVELS[level] <= flags, X86_LEVELS))


def _identity() -> list[tuple[str, str]]:
    return [pair for pair in _description() if pair[0] != "model name"]


@functools.cache
def _description() -> list[tuple[str, str]]:
    if sys.platform == "darwin":
        return [("chip", output_of(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], {}).strip())]
    with open("/proc/cpuinfo") as lines:
        pairs = {(name.strip(), value.strip()) for name, _, value in (line.partition(":") for line in lines)}
    return sorted(pair for pair in pairs if pair[0] in (*_IDENTITY, "model name"))
