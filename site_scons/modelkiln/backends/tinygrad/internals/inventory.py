"""What a schedule holds: its devices, and the bytes that go to the GPU."""

import hashlib
from collections.abc import Iterator

from tinygrad.uop.ops import Ops, UOp


def nodes_in(linear: UOp) -> Iterator[UOp]:
    """Every UOp of a schedule, with the kernels that HCQ calls keep in `aux`, where `toposort` does not look."""
    for node in linear.toposort():
        yield node
        if node.op is Ops.CALL:
            for kernel in getattr(getattr(node.arg, "aux", None), "kernels", ()):
                for part in kernel:
                    if isinstance(part, UOp):
                        yield from part.toposort()


def devices_in(linear: UOp) -> set[str]:
    """The devices of a schedule's buffers and parameters."""
    outside_programs = linear.toposort(gate=lambda node: node.op is not Ops.PROGRAM)
    devices = {node.device for node in outside_programs if node.op in (Ops.BUFFER, Ops.PARAM)} - {None}
    return {name for device in devices for name in ((device,) if isinstance(device, str) else device)}


def payload_hashes(linear: UOp, host_programs: list[UOp]) -> list[str]:
    """The SHA-256 of each kernel binary and command buffer: all binaries but the host programs' own."""
    host_binaries = {program.src[-1] for program in host_programs}
    payloads = {node for node in nodes_in(linear) if node.op is Ops.BINARY} - host_binaries
    return sorted({hashlib.sha256(node.arg).hexdigest() for node in payloads})
