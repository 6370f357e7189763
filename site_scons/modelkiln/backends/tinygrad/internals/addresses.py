"""Moves an HCQ capture between processes.

Word 0 of each command in a CPU command buffer is the address of the program to run, good only in the process that
captured it. `unbind` zeroes those words and notes the programs beside the buffer; `bind` puts new addresses in.
tinygrad cannot link a buffer that still has its note, so a loader that skips `bind` gets an exception, not a crash.
"""

import os
import struct
from collections.abc import Callable
from typing import Any

from tinygrad.device import Device
from tinygrad.engine import realize
from tinygrad.helpers import getenv
from tinygrad.runtime.support import hcq2
from tinygrad.uop.ops import Ops, UOp

from modelkiln.backends.tinygrad.constants import NOTE, RUNTIME_DEVICE
from modelkiln.backends.tinygrad.internals import patches
from modelkiln.backends.tinygrad.internals.inventory import nodes_in
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.base.errors import KilnError

_COMMAND_BYTES = 512
_ADDRESS = struct.Struct("<Q")


def unbind(artifact: object) -> None:
    """Clear the program addresses, so that the captures can be saved. They cannot run until `bind`."""
    for capture in captures_in(artifact).values():
        capture._linear = _unbound(capture._linear)


def bind(capture: Any) -> None:
    """Load the programs of an unbound capture into this process."""
    # With the default, other work is submitted from a thread of tinygrad's, which would race with this capture.
    Device["CPU"].synchronize()
    hcq2.HCQ_RUNTIME_DEV.value = RUNTIME_DEVICE
    # With no call, tinygrad would first open it at exit, while it walks the set of open devices.
    Device[RUNTIME_DEVICE]
    capture._linear = _each_command_buffer(capture._linear, _bind_buffer)


def switch_on() -> None:
    """Do what HCQ2=1 does at tinygrad's import. Safe only before anything has been captured or run."""
    os.environ.update(HCQ2="1", HCQ_RUNTIME_DEV=RUNTIME_DEVICE)
    getenv.cache_clear()
    for name in ("hcq_compile", "hcq_link", "HCQ_RUNTIME_DEV"):
        patches.install(f"tinygrad.engine.realize:{name}", getattr(hcq2, name))


def _unbound(linear: UOp) -> UOp:
    # The device's own programs (wait, signal) are rebuilt in each process, so their names are enough.
    programs = {
        program.addr: UOp(Ops.CUSTOM_FUNCTION, arg=function.__name__)
        for function, program in Device["CPU"].prgs.items()
    }
    for node in nodes_in(linear):
        if node.op is Ops.PROGRAM and (loaded := realize.runtime_cache.get((node.key, "CPU"))) is not None:
            programs[loaded.addr] = node

    def unbind_buffer(buffer: UOp) -> UOp:
        commands = bytearray(_binary(buffer).arg)
        called = []
        for offset in range(0, len(commands), _COMMAND_BYTES):
            (address,) = _ADDRESS.unpack_from(commands, offset)
            if address not in programs:
                raise KilnError("a command buffer calls a program that is not in the capture, so it cannot be saved")
            called.append(programs[address])
            _ADDRESS.pack_into(commands, offset, 0)
        note = UOp(Ops.CUSTOM_FUNCTION, src=tuple(called), arg=NOTE)
        return buffer.replace(src=(*_with_commands(buffer, commands), note))

    return _each_command_buffer(linear, unbind_buffer)


def _bind_buffer(buffer: UOp) -> UOp:
    own = {function.__name__: program for function, program in Device["CPU"].prgs.items()}
    commands = bytearray(_binary(buffer).arg)
    for position, called in enumerate(buffer.src[-1].src):
        program = realize.get_runtime("CPU", called) if called.op is Ops.PROGRAM else own[called.arg]
        _ADDRESS.pack_into(commands, position * _COMMAND_BYTES, program.addr)
    return buffer.replace(src=_with_commands(buffer, commands)[:-1])


def _each_command_buffer(linear: UOp, change: Callable[[UOp], UOp]) -> UOp:
    def visit(argument: UOp) -> UOp:
        return change(argument) if argument.op is Ops.AFTER and argument.src[0].tag == "cmdbuf" else argument

    calls = (call.replace(src=(call.src[0], *map(visit, call.src[1:]))) for call in linear.src)
    return linear.replace(src=tuple(calls))


def _binary(buffer: UOp) -> UOp:
    """The BINARY that holds a command buffer's commands. Later stores only fill in addresses."""
    (binary,) = (node for node in buffer.src[1].toposort() if node.op is Ops.BINARY)
    return binary


def _with_commands(buffer: UOp, commands: bytearray) -> tuple[UOp, ...]:
    store = buffer.src[1].substitute({_binary(buffer): UOp(Ops.BINARY, arg=bytes(commands))})
    return (buffer.src[0], store, *buffer.src[2:])
