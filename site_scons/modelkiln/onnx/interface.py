"""The options that change what a model takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelkiln.base.errors import KilnError


@dataclass(frozen=True)
class Interface:
    """`scan` applies these, so that a compiler and its oracle read the same graph."""

    # The outputs to keep. With none, all are kept.
    outputs: Sequence[str] = ()
    # For an input, the output that holds its next value.
    state: Mapping[str, str] = field(default_factory=dict)
    # Shapes that replace the declared ones.
    reshaped: Mapping[str, Any] = field(default_factory=dict)
    random_inputs: bool = False


def checked_outputs(outputs: Any) -> tuple[str, ...]:
    names = [outputs] if isinstance(outputs, str) else () if outputs is None else outputs
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise KilnError(f"outputs is {outputs!r:.60}", 'Write it as outputs=["actions"].')
    return tuple(sorted(set(names)))
