"""Which slices with a live start may be cut short. One whose reader needs a fixed size must be whole, or is refused."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.base.errors import KilnError

Result = TypeVar("Result")

# After this many traces, all slices must be whole.
_MOST_TRACES = 8


class LiveSlices:
    """A slice is named by its node's label."""

    def __init__(self) -> None:
        self.clamped: set[str] = set()
        self._whole: set[str] = set()
        self._blamed: set[str] = set()
        self._failures = 0

    def may_clamp(self, label: str) -> bool:
        if allowed := label not in self._whole and self._failures < _MOST_TRACES:
            self.clamped.add(label)
        return allowed

    def follow(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        for result in results:
            if isinstance(result, Value) and (result.extent or result.sizes is not None):
                result.slices |= _slices_of(inputs)

    def blame(self, values: Sequence[Any]) -> None:
        """Note the inputs of a node that could not be traced."""
        self._blamed |= _slices_of(values)

    def settled(self, trace: Callable[[], Result]) -> Result:
        """Trace, and after a failure that a slice may have caused, again with that slice whole."""
        while True:
            self.clamped, self._blamed = set(), set()
            try:
                return trace()
            except KilnError:
                if not self.clamped:
                    raise
            self._whole |= self._blamed or self.clamped
            self._failures += 1


def _slices_of(items: Sequence[Any]) -> frozenset[str]:
    return frozenset().union(*(item.slices for item in items if isinstance(item, Value)))
