"""Link a C program with a library, using what this machine has, and find what can run the program."""

import importlib.util
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from modelkiln.base.errors import KilnError, error_text
from modelkiln.toolchain.cpu import this_machine


def launcher_for(machine: str) -> list[str] | None:
    """The words that precede a program for "x86_64" or "arm64". None if nothing here can link and run it."""
    if machine == this_machine():
        return []
    qemu = machine == "arm64" and (shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static"))
    return [qemu, "-cpu", "max"] if qemu and _compilers(machine) else None


def link(files: Sequence[Path], program: Path, machine: str) -> None:
    """A program for another machine is static, so that qemu needs no libraries."""
    faults = []
    for compiler in _compilers(machine):
        done = subprocess.run([*compiler, *files, "-lm", "-pthread", "-o", program], capture_output=True)
        if not done.returncode:
            return
        faults.append(f"{compiler[0]} failed ({error_text(done.stderr.decode(errors='replace'))})")
    raise KilnError(
        f"no program could be linked with it, for its check: {faults[0] if faults else 'there is no C compiler'}",
        "Install gcc, or run `pip install ziglang`.",
    )


def _compilers(machine: str) -> list[list[str]]:
    """zig comes last, because on first use it compiles a libc."""
    is_cross = machine != this_machine()
    compilers = [["aarch64-linux-gnu-gcc", "-static"]] if is_cross else [["cc"], ["clang"]]
    if (ziglang := importlib.util.find_spec("ziglang")) and ziglang.origin:
        zig = os.path.join(os.path.dirname(ziglang.origin), "zig")
        compilers.append([zig, "cc", *(["-target", "aarch64-linux-musl"] if is_cross else [])])
    return [compiler for compiler in compilers if shutil.which(compiler[0])]
