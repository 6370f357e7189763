"""Decides which slices with a live start may be cut short at the end of their axis.

If a slice's reader needs a fixed size, the slice must be whole, and a call that would cut it short is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from modelkiln.base.errors import KilnError
from modelkiln.compiler.traced import Traced

Result = TypeVar("Result")

# After this many failed attempts, all slices must be whole.
_MOST_FAILURES = 8


class LiveSlices:
    """Which of one model's slices may be cut short, and which must be whole. Each goes by its node's label."""

    def __init__(self) -> None:
        self.clamped: set[str] = set()
        self._whole: set[str] = set()
        self._blamed: set[str] = set()
        self.failures = 0

    def may_clamp(self, label: str) -> bool:
        if allowed := label not in self._whole and self.failures < _MOST_FAILURES:
            self.clamped.add(label)
        return allowed

    def follow(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        """Note that the results' sizes depend on the same slices as the inputs' sizes."""
        for result in results:
            if isinstance(result, Traced) and result.has_dynamic_size:
                result.slices |= _slices_of(inputs)

    def blame(self, values: Sequence[Any]) -> None:
        """Note the inputs of a node that could not be traced."""
        self._blamed |= _slices_of(values)

    def retrying(self, trace: Callable[[], Result]) -> Result:
        """Call `trace`. If it fails and a slice may be the cause, require that slice to be whole and try again."""
        while True:
            self.clamped, self._blamed = set(), set()
            try:
                return trace()
            except KilnError:
                if not self.clamped:
                    raise
            self._whole |= self._blamed or self.clamped
            self.failures += 1


def _slices_of(items: Sequence[Any]) -> frozenset[str]:
    return frozenset().union(*(item.slices for item in items if isinstance(item, Traced)))
