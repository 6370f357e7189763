"""Translate our settings and facts for tinygrad trees other than 0.14."""

import functools
import os

from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base.errors import KilnError
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.compiler_tree import CompilerTree
from modelkiln.toolchain.cpu import choose_cpu
from modelkiln.workers.limits import core_quota, usable_cores

# The most threads that a script's CPU kernels may have. It belongs to the machine, so an import does not compare it.
THREADS = "hardware CPU threads"

# How a tree spells its settings, by the text that one of its files holds.
_SIGNS = {
    "counts cores": ("helpers.py", b'("CPU_COUNT"'),
    "obeys quotas": ("helpers.py", b"cpu.max"),
    "device variables": ("device.py", b"from_env"),
    "renderer variables": ("helpers.py", b'ContextVar("CPU_LLVM"'),
    "reads DEV": ("device.py", b'"DEV"'),
    "native only": ("runtime/support/compiler_cpu.py", b"'x86_64': '-march=native'"),
    "CLANGJIT": ("renderer/cstyle.py", b"class ClangJITRenderer"),
    "OpenCL is GPU": ("runtime/ops_gpu.py", b"class "),
    "images from 2": ("tensor.py", b"IMAGE >= 2"),
    "host programs": ("device.py", b"class BufferStorage"),
    "host compiler": ("helpers.py", b'"HCQ_RUNTIME_DEV"'),
}


def _signs_of(tree: CompilerTree, session: Session) -> list[str]:
    def look(watch: Watch) -> list[str]:
        @functools.cache
        def contents(name: str) -> bytes:
            watch(path := tree.folder / "tinygrad" / name)
            return path.read_bytes() if path.is_file() else b""

        return [sign for sign, (name, text) in _SIGNS.items() if text in contents(name)]

    return session.remember(f"spelling 9 {tree.folder}", look)


def host_programs_use_llvm(tree: CompilerTree, settings: dict[str, str], session: Session) -> bool:
    """Whether LLVM compiles the programs that submit a GPU's kernels, as the newest trees have it by default."""
    chosen = settings.get("HCQ_RUNTIME_DEV", "CPU:LLVM")
    return "host compiler" in _signs_of(tree, session) and "LLVM" in chosen.upper().split(":")


def adapt_settings(
    tree: CompilerTree, settings: dict[str, str], facts: dict[str, str], target: Target, session: Session
) -> None:
    """Changes `settings`, and the facts that follow from them, in place."""
    signs = _signs_of(tree, session)
    has_bare_dev = "device variables" in signs or "renderer variables" in signs
    if "OpenCL is GPU" in signs and settings["DEV"] == "CL":
        settings["DEV"] = "GPU"
    if "CLANGJIT" in signs:
        settings["DEV"] = settings["DEV"].replace("CPU:CLANG:", "CPU:CLANGJIT:")
    if "counts cores" in signs and "NUM_CPU_THREADS" in settings:
        settings.setdefault("CPU_COUNT", settings["NUM_CPU_THREADS"])
    if not settings.keys() & {"NUM_CPU_THREADS", "CPU_COUNT"} and settings.get("THREADS") != "0":
        # As many as the tree would count for itself.
        cores = len({core for core in target.cores if core < (os.cpu_count() or 1)}) or usable_cores()
        facts[THREADS] = str(("obeys quotas" in signs and core_quota()) or cores)
    if "images from 2" in signs and settings.get("IMAGE") == "1" and "IMAGE" not in target.settings:
        settings["IMAGE"] = "2"  # there, 1 gives the layout of images and plain buffers
    if (has_bare_dev or "native only" in signs) and settings["DEV"].startswith("CPU:"):
        # Until April 2026, DEV names no instruction set, and kernels use all that this very CPU has.
        if target.cpu and target.cpu.strip().lower() != "native":
            raise KilnError(
                f"this tinygrad tree compiles only for the native CPU, not {target.cpu}", "Unset MODELKILN_CPU."
            )
        settings["DEV"] = ":".join(settings["DEV"].split(":")[:2])
        if has_bare_dev:  # nor a renderer
            settings.update(DEV="CPU", CPU_LLVM=str(int(settings["DEV"] == "CPU:LLVM")))
        facts["hardware CPU"] = choose_cpu("native").fact
    if "host programs" in signs and target.device != "CPU":
        # After 0.14, a GPU's pickle holds code for this very CPU, which submits its kernels.
        facts["hardware CPU"] = choose_cpu("native").fact
    if has_bare_dev and "reads DEV" not in signs:
        settings[settings["DEV"]] = "1"  # before 0.11, each device has a variable of its own
