"""Reads a capture back as a `Schedule`."""

import functools
from typing import Any

from tinygrad.runtime.support.elf import jit_loader
from tinygrad.uop.ops import Ops, buffers

from modelkiln.native.schedule import Argument, Buffer, Role, Schedule, Step


def extract(capture: Any) -> tuple[Schedule, dict[Buffer, Any]]:
    """A step for each of the capture's calls, and the UOp behind each buffer."""
    calls, code_of = capture._linear.src, functools.cache(_code_of)
    written = {base for call in calls for base in _written(call)}
    found: dict[Any, Buffer] = {}

    def step(call: Any) -> Step:
        code = code_of(program := call.src[0])
        places = [_place(call.src[1 + slot]) for slot in program.arg.globals] if code else []
        if not code or any(base.op not in (Ops.BUFFER, Ops.PARAM) for base, _ in places):
            return Step(program.op.name, None, ())
        found.update({base: _buffer(base, base in written) for base, _ in places if base not in found})
        return Step(program.arg.name, code, tuple(Argument(found[base], offset) for base, offset in places))

    return Schedule([*map(step, calls)]), {buffer: base for base, buffer in found.items()}


def relocatable(binary: bytes) -> bytes | None:
    """An object file as code that runs at any address, or None if it calls a library."""
    try:
        return bytes(jit_loader(binary)) if binary.startswith(b"\x7fELF") else None
    except RuntimeError:
        return None


def _code_of(program: Any) -> bytes | None:
    if program.op is not Ops.PROGRAM or program.arg.target.device != "CPU" or program.arg.target.renderer == "LVP":
        return None
    return None if program.arg.vars or program.arg.global_size[0] != 1 else relocatable(program.src[3].arg)


def _buffer(base: Any, is_written: bool) -> Buffer:
    has_contents = base in buffers and base.buffer.is_allocated()
    if has_contents and not is_written:
        return Buffer("weight", base.nbytes(), base.buffer.as_memoryview)
    own: Role = "state" if has_contents else "scratch"
    return Buffer(("output" if is_written else "input") if base.op is Ops.PARAM else own, base.nbytes())


def _place(argument: Any) -> tuple[Any, int]:
    """The whole buffer of which an argument is a part, and the part's offset in bytes."""
    offset = 0
    while argument.op is Ops.BITCAST or (argument.op is Ops.SHRINK and len(argument.shape) == 1):
        if argument.op is Ops.SHRINK:
            offset += int(argument.marg[0][0]) * argument.dtype.itemsize
        argument = argument.src[0]
    return argument, offset


def _written(call: Any) -> list[Any]:
    slots = call.src[0].arg.outs if call.src[0].op is Ops.PROGRAM else range(len(call.src) - 1)
    return [uop for slot in slots for uop in call.src[1 + slot].toposort() if uop.op in (Ops.BUFFER, Ops.PARAM)]
