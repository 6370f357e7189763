"""Which kernels of a trace depend on its inputs, and which can run once at build time."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tinygrad.helpers import IMAGE
from tinygrad.uop.ops import Ops

# A constant may grow this much before it is computed at each call in place of being stored.
GROWTH, SLACK_BYTES = 1.05, 4096


@dataclass(frozen=True, eq=False)
class TracedCall:
    """A call in tinygrad's schedule, with the buffers that it touches."""

    call: Any
    # These are BUFFER UOps.
    arguments: tuple[Any, ...]
    writes: frozenset[Any]
    reads: frozenset[Any]

    @classmethod
    def of(cls, call: Any) -> "TracedCall":
        body, *arguments = call.src
        written = {0}
        if body.op is Ops.SINK:
            targets = (uop.src[0].buf_uop for uop in body.toposort() if uop.op is Ops.STORE)
            written = {target.arg.slot for target in targets if target.op is Ops.PARAM}
        buffers = [[uop for uop in argument.toposort() if uop.op is Ops.BUFFER] for argument in arguments]
        writes = frozenset(buffer for slot in written for buffer in buffers[slot])
        touched = tuple(buffer for group in buffers for buffer in group)
        return cls(call, touched, writes, frozenset(touched) - writes)

    @property
    def ast(self) -> Any:
        return self.call.src[0]


def buffer_under(tensor: Any) -> Any:
    """The BUFFER of which a scheduled tensor is a view, or None if the tensor is not stored."""
    base = tensor.uop.base
    return base if base.op is Ops.BUFFER else None


def touching(steps: list[TracedCall], varying: set[Any]) -> tuple[set[TracedCall], set[Any]]:
    """The steps and the buffers that `varying` reaches. A step counts even if it comes before the write."""
    users = defaultdict(list)
    for step in steps:
        for buffer in step.reads | step.writes:
            users[buffer].append(step)
    live: set[TracedCall] = set()
    reached, frontier = set(varying), list(varying)
    while frontier:
        for step in users[frontier.pop()]:
            live.add(step)
            frontier += step.writes - reached
            reached |= step.writes
    return live, reached


def split_constants(steps: list[TracedCall], varying: set[Any]) -> tuple[list[TracedCall], list[TracedCall]]:
    """The steps to run once, and those to run at each call."""
    live, _ = touching(steps, varying)
    # Weights are padded to make images, and doing that at each call would cost a kernel apiece.
    growth = math.inf if IMAGE else GROWTH
    # Storing half-precision weights widened to float, or a broadcast, would bloat the file.
    stored_size: dict[Any, int] = {}
    bloating: set[Any] = set()
    for step in steps:
        if step not in live:
            source = sum(stored_size.get(buffer, buffer.nbytes()) for buffer in step.reads)
            if sum(buffer.nbytes() for buffer in step.writes) > max(source, 1) * growth + SLACK_BYTES:
                bloating |= step.writes
                stored_size.update(dict.fromkeys(step.writes, source))
    wanted = {buffer for step in live for buffer in step.reads}
    for step in reversed(steps):
        if step.writes & wanted & bloating:
            live.add(step)
            wanted |= step.reads
    return [step for step in steps if step not in live], [step for step in steps if step in live]


def needed_for(steps: list[TracedCall], buffers: set[Any]) -> tuple[list[TracedCall], list[TracedCall]]:
    """The steps that fill `buffers`, and the others."""
    wanted, needed = set(buffers), set()
    for step in reversed(steps):
        if step.writes & wanted:
            needed.add(step)
            wanted |= step.reads
    return [step for step in steps if step in needed], [step for step in steps if step not in needed]
