"""Check and clean Mesa's output for the Adreno 630, without running it."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any

from tinygrad.runtime.autogen import mesa
from tinygrad.runtime.support.compiler_mesa import IR3Compiler

from modelkiln.base.errors import KilnError

_WAVE = 128  # work items that run in step
_WAVES_TIMES_REGISTERS = 96  # the register file: the more registers a kernel uses, the fewer waves fit
_LARGEST_GROUP = 1024


def without_pointers(library: bytes) -> bytes:
    """Clear the unused pointers in the Mesa struct that starts a library. They differ in each run."""
    cleaned = bytearray(library)
    for offset in _pointer_offsets(mesa.struct_ir3_shader_variant):
        cleaned[offset : offset + 8] = bytes(8)
    return bytes(cleaned)


def require_launchable(name: str, library: bytes, local_size: tuple[int, ...]) -> None:
    """Refuse a work group that is too large for the kernel's registers."""
    usage = IR3Compiler.unpack_lib(library)[0].info
    registers = max(1, usage.max_reg + 1 + math.ceil((usage.max_half_reg + 1) / 2))
    most = min(_LARGEST_GROUP, _WAVES_TIMES_REGISTERS // registers * _WAVE)
    if math.prod(local_size) > most:
        raise KilnError(
            f"kernel {name} has groups of {math.prod(local_size)} work items, and with {registers} registers each the "
            f"Adreno 630 fits {most}",
            "Build it on the device, with the qcom target.",
        )


def _pointer_offsets(struct: Any) -> Iterator[int]:
    for _, kind, offset, *_ in struct._real_fields_:
        if hasattr(kind, "_real_fields_"):
            yield from (offset + inner for inner in _pointer_offsets(kind))
        elif issubclass(kind, ctypes._Pointer | ctypes.c_void_p):
            yield offset
