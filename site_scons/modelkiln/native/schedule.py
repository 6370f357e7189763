"""One call of a model as data: its buffers, and the kernels that run on them in order, or in a loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from modelkiln.kernels.kernel import Load

# The caller owns inputs and outputs. State lasts from call to call, and scratch does not.
Role = Literal["input", "output", "state", "weight", "scratch"]
# The widest vector that a CPU kernel loads or stores as aligned.
ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Buffer:
    role: Role
    # In bytes.
    size: int
    # For a weight, the function that reads its bytes.
    contents: Callable[[], bytes | memoryview] | None = None
    # In place of contents, for a pool of weights: each of them, at the next aligned offset.
    members: Sequence["Buffer"] = ()

    def pieces(self) -> Iterator[bytes | memoryview]:
        """A weight's bytes, one member at a time."""
        if self.contents:
            yield self.contents()
        for member in self.members:
            yield from (*member.pieces(), bytes(-member.size % ALIGNMENT))

    @property
    def is_written(self) -> bool:
        return self.role not in ("input", "weight")


class Argument(NamedTuple):
    buffer: Buffer
    # In bytes.
    offset: int = 0


@dataclass(frozen=True)
class Step:
    """One launch of a kernel."""

    name: str
    # Machine code that runs at any address and starts at its first byte. None if the step has no such form.
    code: bytes | None
    arguments: tuple[Argument, ...]
    load: Load = field(default_factory=Load)
    # In place of code, for a kernel that calls libm.
    object_file: bytes | None = None
    # In place of code, for a copy: how many bytes go from the second argument to the first.
    copied: int = 0
    # With empty code: if the byte at its one argument is not zero, the step this many places away comes next.
    jump: int = 0


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]

    @property
    def buffers(self) -> list[Buffer]:
        """Each buffer once, in the order of first use."""
        return list(dict.fromkeys(argument.buffer for step in self.steps for argument in step.arguments))
