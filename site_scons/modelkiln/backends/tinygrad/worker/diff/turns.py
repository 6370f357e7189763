"""Let two processes take turns, through marker files in a folder that they share."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from modelkiln.backends.tinygrad.recipes.diff_jobs import gone_marker

_POLL_SECONDS = 0.004


class Turns:
    """Side 0 goes first. A side whose partner has gone no longer waits."""

    def __init__(self, folder: Path, side: int) -> None:
        self._folder, self._side, self._taken = folder, side, 0

    @contextlib.contextmanager
    def mine(self) -> Iterator[None]:
        other, awaited = 1 - self._side, self._taken + self._side
        while awaited and not (self._marker(other, awaited).exists() or gone_marker(self._folder, other).exists()):
            time.sleep(_POLL_SECONDS)
        yield
        self._taken += 1
        self._marker(self._side, self._taken).touch()

    def meet(self) -> None:
        """Take an empty turn, so that the next one starts only when the other side has come this far."""
        with self.mine():
            pass

    def _marker(self, side: int, count: int) -> Path:
        return self._folder / f"turn-{side}-{count}"
