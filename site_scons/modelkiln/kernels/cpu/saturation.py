"""Makes int8 weights safe for x86's pmaddubsw, which adds two products of bytes in 16 bits and saturates.

That cannot happen while the two weights add up to at most 128 either way. In trained weights few pairs exceed that.
The second weight of each such pair moves into an extra run, which the kernel multiplies after the others.
"""

from typing import Any, NamedTuple

import numpy as np

# With a larger share of extra runs, the instruction for 16-bit operands is faster.
_MOST_EXTRA = 0.15


class Extras(NamedTuple):
    # For each panel and one more, the number of extra runs before it. Then, each extra run's place in its panel.
    places: Any
    weights: Any


def _unsafe(panels: Any) -> Any:
    return np.abs(panels[..., 0::2].astype(np.int16) + panels[..., 1::2]) > 128


def extras_of(panels: Any) -> Extras | None:
    """For (groups, panels, runs, panel width, 4) weights. None if they need too many extra runs."""
    unsafe = _unsafe(panels := panels.reshape(-1, *panels.shape[2:]))
    if (needed := unsafe.any((2, 3))).mean() > _MOST_EXTRA:
        return None
    weights = np.zeros((max(needed.sum(), 1), *panels.shape[2:]), np.int8)
    weights[: needed.sum(), :, 1::2] = panels[needed][..., 1::2] * unsafe[needed]
    return Extras(np.concatenate([[0], needed.sum(1).cumsum(), needed.nonzero()[1]]).astype(np.int32), weights)


def without_extras(panels: Any) -> Any:
    safe = np.array(panels)
    safe[..., 1::2] *= ~_unsafe(panels)
    return safe
