"""The choices that a trace makes before it can know whether they work, and the retries that correct them.

A slice with a live start may be cut short at the end of its axis. If its reader needs a fixed size, the slice must be
whole, and a call that would cut it short is refused. A loop stays a loop, unless its results must be constants.
A live length has a bound, which grows to the size that its readers need.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from modelkiln.base.errors import KilnError
from modelkiln.compiler.traced import Traced

Result = TypeVar("Result")

# After this many failed attempts, all slices must be whole and no bound grows.
_MOST_FAILURES = 8


class Attempts:
    """The choices for one model. A slice or a length goes by its node's label."""

    def __init__(self) -> None:
        self.failures = 0
        self.may_keep_loops = True
        # What the present attempt has chosen.
        self.clamped: set[str] = set()
        self.has_kept_a_loop = False
        # For each length that no reader of fixed size has limited yet, the error that this would be.
        self.unconfirmed: dict[str, str] = {}
        self.bounds: dict[str, int] = {}
        self.longest_axis = 1
        self._whole: set[str] = set()
        self._blamed: set[str] = set()
        self._has_grown = False

    def may_clamp(self, label: str) -> bool:
        if allowed := label not in self._whole and self.failures < _MOST_FAILURES:
            self.clamped.add(label)
        return allowed

    def follow(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        """Note that the results' sizes depend on the same slices and lengths as the inputs' sizes."""
        for result in results:
            if isinstance(result, Traced) and result.has_dynamic_size:
                result.slices |= _slices_of(inputs)

    def blame(self, values: Sequence[Any]) -> None:
        """Note the inputs of a node that could not be traced."""
        self._blamed |= _slices_of(values)

    def need(self, values: Sequence[Any], most: int, wanted: int) -> None:
        """Note that a size of these values must be `wanted`. If it can be only `most`, end this attempt."""
        for label in _slices_of(values) & self.bounds.keys():
            self.unconfirmed.pop(label, None)
            if most < wanted:
                self.bounds[label], self._has_grown = -(-self.bounds[label] * wanted // max(most, 1)), True
                raise KilnError(f"a size that comes from {label} cannot reach {wanted}")

    def retrying(self, trace: Callable[[], Result]) -> Result:
        """Call `trace`. If it fails and one of the choices may be the cause, change that one and try again."""
        with_loops: KilnError | None = None
        while True:
            self.clamped, self._blamed, self.unconfirmed = set(), set(), {}
            self.has_kept_a_loop = self._has_grown = False
            try:
                return trace()
            except KilnError as error:
                if self._has_grown and self.failures < _MOST_FAILURES:
                    pass
                elif self.clamped:
                    self._whole |= self._blamed & self.clamped or self.clamped
                elif self.has_kept_a_loop:
                    with_loops, self.may_keep_loops = error, False
                else:
                    raise with_loops or error from None
            self.failures += 1


def _slices_of(items: Sequence[Any]) -> frozenset[str]:
    return frozenset().union(*(item.slices for item in items if isinstance(item, Traced)))
