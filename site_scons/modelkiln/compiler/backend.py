"""What the compiler needs from a backend, beyond tinygrad's public API.

The compiler is given a `Backend` as an argument. Lowerings are plain functions of tensors, and find it with `current`,
as they find tinygrad's default device. Passes and kernels never do: they take a `Machine`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from tinygrad import Tensor

from modelkiln.kernels.kernel import Kernel, Shape
from modelkiln.kernels.machine import Machine

# One step of a loop. From the state and the fixed tensors, it gives the next state and some rows.
Body = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
Repeat = Callable[[Body, Sequence[Tensor], Sequence[Tensor], int], tuple[list[Tensor], list[Tensor]]]


@dataclass(frozen=True)
class Backend:
    machine: Machine
    # Runs one of our kernels on its inputs, and returns its output.
    launch: Callable[[Kernel, Sequence[Tensor]], Tensor]
    # Makes a tensor of a shape and a tinygrad type from blocks of bytes, without scheduling a kernel.
    upload: Callable[[Shape, Any, Iterable[bytes | memoryview]], Tensor]
    # Sliding windows over the last axes, given their size, strides and dilations.
    windows: Callable[..., Tensor]
    # Whether a tensor is a cast from the given type.
    is_cast_from: Callable[[Tensor, Any], bool]
    # Whether a tensor is a whole buffer, so that a kernel reads it with no copy.
    is_in_memory: Callable[[Tensor], bool]
    # Whether the device's generated code has an operation, such as "FDIV", as one instruction or call.
    renders: Callable[[str], bool]
    # Runs a body while the first tensor of its state is true. The second is the step's number, which must stay below
    # the last argument. It returns the last state, and each kind of row stacked. None if loops must be unrolled.
    repeat: Repeat | None = None

    def for_shapes_only(self) -> "Backend":
        """A backend whose tensors have the right shapes and types, and no contents."""
        return replace(self, launch=_empty_output, upload=_empty, repeat=self.repeat and _one_step)


def _empty_output(kernel: Kernel, inputs: Sequence[Tensor]) -> Tensor:
    return Tensor.empty(*kernel.shape, dtype=kernel.dtype)


def _one_step(
    body: Body, state: Sequence[Tensor], fixed: Sequence[Tensor], most: int
) -> tuple[list[Tensor], list[Tensor]]:
    return list(state), [_empty((most, *row.shape), row.dtype, ()) for row in body(state, fixed)[1]]


def _empty(shape: Shape, dtype: Any, blocks: object) -> Tensor:
    return Tensor.empty(*shape, dtype=dtype) if shape else Tensor.empty(1, dtype=dtype).reshape(())


_current: ContextVar[Backend] = ContextVar("backend")
current = _current.get


@contextlib.contextmanager
def using(backend: Backend) -> Iterator[None]:
    token = _current.set(backend)
    try:
        yield
    finally:
        _current.reset(token)
