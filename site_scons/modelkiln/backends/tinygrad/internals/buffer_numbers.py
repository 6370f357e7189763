"""Move the counter from which tinygrad numbers its buffers.

It starts at 0 in each process, and a loader takes two buffers with one number for the same buffer.
"""

import itertools
import sys
from collections.abc import Callable

# More buffers than any compile script makes.
_SCRIPTS_BUFFERS = 1 << 24


def skip_scripts_buffer_numbers() -> None:
    """Number new buffers above those in a plain script's pickle, or an input could overwrite one of its weights."""
    move_counters(lambda now: max(now, _SCRIPTS_BUFFERS))


def move_counters(moved: Callable[[int], int]) -> None:
    node = getattr(sys.modules.get("tinygrad"), "UOp", object)
    for name, value in list(vars(node).items()):
        if isinstance(value, itertools.count):
            setattr(node, name, itertools.count(moved(next(value))))
