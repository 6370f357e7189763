"""Compiles our kernels with clang or NVRTC. The results are cached by their text, so no tinygrad tree has a part."""

import ctypes
import functools
import os
import subprocess
from pathlib import Path

from modelkiln.base.errors import KilnError, error_text
from modelkiln.core.job import TOOLCHAIN_VARIABLE
from modelkiln.workers.process import context

# With errno, a square root would be a call to a library.
_CLANG_FLAGS = ("-c", "-x", "c", "-O2", "-fPIC", "-ffreestanding", "-fno-math-errno", "-nostdlib", "-fno-ident")
# Only this target has Hopper's own matrix instructions. Its PTX runs on no other GPU, so the result is machine code.
_HOPPER = "sm_90a"


def compiled(text: str, architecture: str) -> bytes:
    """An object file for a CPU, such as "x86_64,x86-64-v3", or a module for a GPU, such as "sm_87"."""
    if (binary := cached(text, architecture)) is None:
        compiler = _nvrtc if _is_gpu(architecture) else _clang
        binary = compiler(text, _flags(architecture))
        if TOOLCHAIN_VARIABLE in os.environ:
            context.blob_cache.put("kernels", _name(text, architecture), binary)
    return binary


def macros(architecture: str) -> set[str]:
    """The names that clang defines for a CPU, which show the instructions that it may use."""
    return {line.split()[1] for line in _clang("", [*_flags(architecture), "-E", "-dM"]).decode().splitlines()}


def cached(text: str, architecture: str) -> bytes | None:
    return context.blob_cache.get("kernels", _name(text, architecture))


def _name(text: str, architecture: str) -> str:
    return f"native {os.environ.get(TOOLCHAIN_VARIABLE)} {_flags(architecture)} {text}"


def _is_gpu(architecture: str) -> bool:
    return architecture.startswith("sm_")


def _flags(architecture: str) -> list[str]:
    if _is_gpu(architecture):
        return [f"--gpu-architecture={_HOPPER if architecture == 'sm_90' else architecture}", "-default-device"]
    machine, cpu, *features = architecture.split(",")
    common = [*_CLANG_FLAGS, f"--target={machine}-none-unknown-elf"]
    if machine == "x86_64":
        return [*common, f"-march={cpu}", *(f"-mno{name}" if name[0] == "-" else f"-m{name}" for name in features)]
    if machine == "arm64":
        extensions = (f"no{name[1:]}" if name[0] == "-" else name for name in features)
        return [*common, "-ffixed-x18", f"-mcpu={'+'.join([cpu, *extensions])}"]  # macOS reserves x18
    return [*common, f"-march={'_'.join(['rv64g' if cpu == 'native' else cpu, *features])}"]


def _clang(text: str, flags: list[str]) -> bytes:
    return subprocess.check_output([os.environ.get("CC", "clang"), *flags, "-", "-o", "-"], input=text.encode())


@functools.cache
def load_nvrtc_builtins() -> None:
    """pip's NVRTC 13 does not look beside itself for this part."""
    if os.path.isabs(path := os.environ.get("NVRTC_PATH", "")):
        for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(os.fspath(builtins))


@functools.cache
def _nvrtc_library() -> ctypes.CDLL:
    load_nvrtc_builtins()
    return ctypes.CDLL(os.environ.get("NVRTC_PATH", "libnvrtc.so"))


def nvrtc_version() -> tuple[int, int]:
    _nvrtc_library().nvrtcVersion(ctypes.byref(major := ctypes.c_int()), ctypes.byref(minor := ctypes.c_int()))
    return major.value, minor.value


def _nvrtc(text: str, flags: list[str]) -> bytes:
    library, program = _nvrtc_library(), ctypes.c_void_p()
    # This leaves out declarations that no kernel of ours uses, which saves most of the time.
    options = [flag.encode() for flag in flags] + [b"--minimal"] * (nvrtc_version() >= (12, 4))

    def output(kind: str) -> bytes:
        getattr(library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(library, f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    library.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
    try:
        if status := library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            log = error_text(output("ProgramLog").rstrip(b"\0").decode(errors="replace"))
            raise KilnError(f"NVRTC failed with status {status}: {log}", "`modelkiln doctor` checks the toolchain.")
        return output("CUBIN" if flags[0].endswith(_HOPPER) else "PTX")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
