"""What a schedule holds: its programs, its devices, and the bytes that go to the GPU.

Trees after 0.14 drop some ops and add others, so ops go by name. Their `toposort` enters a call only when asked.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

from modelkiln.backends.tinygrad.loader import host_info, outside_programs


def nodes_in(linear: Any) -> Iterator[Any]:
    """Every UOp of a schedule, with the kernels in each `host_info`, where `toposort` does not look."""
    for node in linear.toposort(enter_calls=True):
        yield node
        for kernel in getattr(host_info(node), "kernels", ()):
            for part in kernel:
                if isinstance(part, type(node)):
                    yield from part.toposort(enter_calls=True)


def devices_in(linear: Any) -> set[str]:
    """The devices of a schedule's buffers and parameters."""
    storage = (node for node in outside_programs(linear) if node.op.name in ("BUFFER", "PARAM", "ALLOC", "EXTERN"))
    devices = {node.device for node in storage} - {None}
    return {name for device in devices for name in ((device,) if isinstance(device, str) else device)}


def payload_hashes(linear: Any, host_programs: list[Any]) -> list[str]:
    """The SHA-256 of each kernel binary and command buffer: all binaries but the host programs' own."""
    host_binaries = {program.src[-1] for program in host_programs}
    payloads = {node for node in nodes_in(linear) if node.op.name == "BINARY"} - host_binaries
    return sorted({hashlib.sha256(node.arg).hexdigest() for node in payloads})


def cpu_kernels(linear: Any) -> list[Any]:
    """The programs that a schedule launches on the CPU, in order."""
    # After 0.14, the stores that link a host program wrap its call in an AFTER.
    bodies = (getattr(entry, "without_after", entry).src[0] for entry in linear.src)
    return [body for body in bodies if getattr(getattr(body.arg, "target", None), "device", None) == "CPU"]
