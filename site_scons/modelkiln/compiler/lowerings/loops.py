"""A loop over tensors, whose step is compiled once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinygrad import Tensor

from modelkiln.compiler import backend, tensors

Tensors = Sequence[Tensor]
# From the step's number, the carried tensors and the fixed ones: whether to go on, the next tensors, and some rows.
# It must read no other tensor, except for weights that it uploads itself.
StepFunction = Callable[[Tensor, Tensors, Tensors], tuple[Tensor, Tensors, Tensors]]


class TooLong(Exception):
    """An operator has too many steps to unroll. The message follows the node's name."""


class Repeated(NamedTuple):
    steps: Tensor
    # Whether the last step asked for another.
    is_unfinished: Tensor
    carried: Tensors
    # Each kind of row, with room for the most steps.
    stacks: Tensors


def repeated(step: StepFunction, going: Tensor, carried: Tensors, fixed: Tensors, most: int) -> Repeated:
    """Take steps for as long as each asks for another, up to `most`. The backend must have `repeat`."""

    def whole_step(state: Tensors, fixed: Tensors) -> tuple[Tensors, Tensors]:
        again, updated, rows = step(number := state[1], state[3:], fixed)
        return [again.reshape(()) & (number + 1 < most), number + 1, again.reshape(()), *updated], rows

    repeat, going = backend.current().repeat, going.reshape(())
    assert repeat
    state, stacks = repeat(whole_step, [going, tensors.filled((), 0, "int32"), going, *carried], fixed, most)
    return Repeated(state[1], state[2], state[3:], stacks)
