"""Where a library keeps each buffer of a schedule: in the caller's arrays, an instance's memory, or the weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from modelkiln.backends.c.interface import Interface, Port
from modelkiln.native import link
from modelkiln.native.schedule import ALIGNMENT, Buffer, Schedule


class Place(NamedTuple):
    # As model.h has it: a port's index, "MEMORY" or "WEIGHTS".
    base: int | str
    offset: int


class Shared:
    """What a library's variants have in common: the weights, and each state that has the same shape in them."""

    def __init__(self, schedules: Sequence[Schedule], variants: Sequence[Interface]) -> None:
        weights = [buffer for schedule in schedules for buffer in schedule.buffers if buffer.role == "weight"]
        self.weights, self.weight_offsets = link.pooled(weights)
        # The state starts the instance's memory.
        self._state, self.state_size = dict[tuple[str, tuple[int, ...]], int](), 0
        for port in (port for variant in variants for port in variant.having("state")):
            if (key := (port.name, tuple(port.shape))) not in self._state:
                self._state[key], self.state_size = self.state_size, self.state_size + _rounded(port.size)

    def place_of(self, state: Port) -> int:
        return self._state[state.name, tuple(state.shape)]


class Layout:
    """`ports` has the caller's buffers. A state's input and output share one place, which the capture allows."""

    def __init__(
        self,
        schedule: Schedule,
        interface: Interface,
        ports: Mapping[Buffer, Port],
        shared: Shared,
        takes_unaligned: bool,
    ) -> None:
        self.memory_size = shared.state_size
        # For each parameter, where a copy of the caller's array goes.
        self.copies = [self._reserve(port.size) for port in interface.parameters]
        homes = {port.identifier: Place(index, 0) for index, port in enumerate(interface.parameters)}
        homes |= {port.identifier: Place("MEMORY", shared.place_of(port)) for port in interface.having("state")}
        self.places = {buffer: homes[port.identifier] for buffer, port in ports.items()}

        # A capture's own result is the number of its refusal.
        result = next((each for each in schedule.buffers if each.role == "output" and each not in ports), None)
        self.refusal_place = self._reserve(result.size) if result else -1
        self.places |= {result: Place("MEMORY", self.refusal_place)} if result else {}

        scratch = link.scratch_offsets(schedule)
        start = self._reserve(max((at + buffer.size for buffer, at in scratch.items()), default=0))
        self.places |= {buffer: Place("MEMORY", start + at) for buffer, at in scratch.items()}

        self.places |= {buffer: Place("WEIGHTS", at) for buffer, at in shared.weight_offsets.items()}

        # An array that is aligned as its elements are needs no copy, if the kernels take it.
        elements = [port.size // max(math.prod(port.shape), 1) or 1 for port in interface.parameters]
        self.alignments = [size if takes_unaligned else ALIGNMENT for size in elements]

    def _reserve(self, size: int) -> int:
        start, self.memory_size = self.memory_size, self.memory_size + _rounded(size)
        return start


def _rounded(size: int) -> int:
    return size + -size % ALIGNMENT
