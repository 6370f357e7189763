"""Which products use tinygrad's image kernels, under IMAGE=1.

Left alone, tinygrad sends every product there. That rounds integers to floats, misreads a broadcast batch and
cannot do three dimensions. So lowerings are traced with images off, and a product that suits them turns them on.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tinygrad import Context, Tensor, dtypes, getenv

from modelkiln.compiler import backend


def are_on() -> bool:
    return bool(getenv("IMAGE"))


def off() -> Any:
    return Context(IMAGE=0) if are_on() else contextlib.nullcontext()


@contextlib.contextmanager
def enabled_for(*operands: Tensor, if_shapes_suit: bool) -> Iterator[Sequence[Tensor]]:
    """Turn images on if they suit the product, and yield the operands to use."""
    are_floats = all(operand.dtype in (dtypes.float16, dtypes.float32) and operand.numel() for operand in operands)
    if not (are_on() and are_floats and if_shapes_suit):
        yield operands
        return
    with Context(IMAGE=getenv("IMAGE")):
        yield [_as_stored(operand) for operand in operands]


def _as_stored(operand: Tensor) -> Tensor:
    """Undo a widening of float16. tinygrad cannot widen, pad and narrow an image in one kernel."""
    was_half = getenv("FLOAT16") and backend.current().is_cast_from(operand, dtypes.float16)
    return operand.half() if was_half else operand
