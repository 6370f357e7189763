"""Turns the schedule of one step into that of a whole loop.

The loop has one block of memory. That holds the state, the next state, one step's rows, their stacks and the scratch.
The state starts with the flag that says whether to run a step, and with the step's number.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace

from modelkiln.native import link
from modelkiln.native.schedule import ALIGNMENT, Argument, Buffer, Schedule, Step

# Copies `*size` bytes to the row with that number.
COPY = """
typedef char Block __attribute__((vector_size(64), aligned(1)));
void copy(char *restrict rows, const char *restrict from, const long *size, const int *row) {
  char *to = rows + *row * *size;
  long at = 0;
  #pragma nounroll
  for (; at + 64 <= *size; at += 64) *(Block *)(to + at) = *(const Block *)(from + at);
  for (; at < *size; at++) to[at] = from[at];
}
"""


class LoopLayout:
    """Where a loop keeps its values. `firsts` and `fixed` are its inputs, and `rows` are sizes in bytes."""

    def __init__(self, firsts: Sequence[Buffer], fixed: Sequence[Buffer], rows: Sequence[int], most: int) -> None:
        self._firsts, self._fixed, self._row_sizes, self._end = firsts, fixed, rows, 0
        self.state = [self._reserve(each.size) for each in firsts]
        self._next = [self._reserve(each.size) for each in firsts]
        self._rows = [*map(self._reserve, rows)]
        self.stacks = [self._reserve(size * most) for size in rows]

    def _reserve(self, size: int) -> int:
        start, self._end = self._end, self._end + size + -size % ALIGNMENT
        return start

    def schedule(self, body: Schedule, ports: Mapping[Buffer, int], copy: bytes) -> tuple[Schedule, Buffer]:
        """The loop, and its memory. `ports` numbers the body's state, fixed inputs, next state and rows, in that order.

        `copy` is the machine code of `COPY`.
        """
        scratch = link.scratch_offsets(body)
        memory = Buffer("output", self._end + max((at + each.size for each, at in scratch.items()), default=0))
        state, following, rows, stacks = (
            [Argument(memory, at) for at in part] for part in (self.state, self._next, self._rows, self.stacks)
        )
        homes = [*state, *map(Argument, self._fixed), *following, *rows]
        places = {buffer: homes[number] for buffer, number in ports.items()}
        places |= {buffer: Argument(memory, self._end + at) for buffer, at in scratch.items()}

        def copying(to: Argument, source: Argument, size: int, row: Argument | None = None) -> Step:
            return Step("copy", copy, (to, source, _number(size), row or _number(0)))

        inner = [
            copying(step.arguments[0], step.arguments[1], step.copied) if step.copied else step
            for step in link.moved(body.steps, places)
        ]
        inner += [copying(*each, state[1]) for each in zip(stacks, rows, self._row_sizes, strict=True)]
        inner.append(copying(state[0], following[0], self._next[0]))
        start = [copying(to, Argument(first), first.size) for to, first in zip(state, self._firsts, strict=True)]
        to_the_test = Step("jump", b"", (_number(1),), jump=len(inner) + 1)
        back = replace(to_the_test, arguments=(state[0],), jump=-len(inner))
        return Schedule([*start, to_the_test, *inner, back]), memory


def _number(value: int) -> Argument:
    return Argument(Buffer("weight", 8, lambda: struct.pack("<q", value)))
