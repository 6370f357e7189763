"""One call of a model as data: its buffers, and the kernels that run on them in order."""

from collections.abc import Callable, Sequence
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


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]

    @property
    def buffers(self) -> list[Buffer]:
        """Each buffer once, in the order of first use."""
        return list(dict.fromkeys(argument.buffer for step in self.steps for argument in step.arguments))
