"""Propose tuning choices: variations on the best so far, or random ones."""

import random
from collections.abc import Sequence
from typing import Any

from tinygrad.codegen.opt import Opt, OptOps
from tinygrad.uop.ops import AxisType

from modelkiln.backends.tinygrad.internals import choices
from modelkiln.backends.tinygrad.internals.generation import Pending
from modelkiln.backends.tinygrad.internals.scheduling import applied, unoptimised

_AMOUNTS = (2, 2, 3, 4, 4, 4, 5, 6, 7, 8, 8, 14, 16, 16, 32, 64)
_OUTPUT_AXES = (AxisType.GLOBAL, AxisType.WEAK)


class TunableProposals:
    """For one of our kernels."""

    patience = 4

    def __init__(self, tunables: dict[str, list[int]]) -> None:
        self._tunables = tunables

    def propose(self, best: Sequence[str], draw: random.Random) -> str | None:
        settings = choices.settings_in(draw.choice(best[:2]), self._tunables)
        for name in draw.sample(sorted(self._tunables), min(draw.randint(1, 2), len(self._tunables))):
            settings[name] = draw.choice(self._tunables[name])
        changed = [f"{name}={value}" for name, value in sorted(settings.items()) if value != self._tunables[name][0]]
        return " ".join(changed) or None


class OptProposals:
    """For a kernel that tinygrad generates."""

    patience = 12

    def __init__(self, kernel: Pending, default: Any) -> None:
        self._start, self._default = unoptimised(kernel), choices.format_opts(default.src[0].arg.applied_opts)
        self._seen: set[bytes] = set()

    def propose(self, best: Sequence[str], draw: random.Random) -> str | None:
        if self._start is None:
            return None
        # Fresh draws explore until a few have been timed; then most proposals alter one of the best.
        if draw.random() < (0.7 if len(best) < 4 else 0.15):
            kept, added = [], draw.randint(0, 7)
            if self._start.ren.tensor_cores and draw.random() < 0.4:
                kept = [Opt(OptOps.TC, draw.randrange(9), (-1, 2, 1))]
        else:
            parent = best[min(draw.randrange(4), draw.randrange(4), len(best) - 1)]
            kept = list(choices.opts_in(self._default if parent == choices.DEFAULT else parent))
            for _ in range(min(draw.choice((0, 1, 1, 2)), len(kept))):
                kept.pop(draw.randrange(len(kept)))
            added = draw.choice((0, 1, 1, 1, 2))
        state = self._start
        for opt in kept:
            state = applied(state, opt) or state
        for _ in range(8 * added):
            if added and (further := applied(state, _random_opt(state, draw))):
                state, added = further, added - 1
        if state.ast.key in self._seen:
            return None
        self._seen.add(state.ast.key)
        return choices.format_opts(state.applied_opts)


def _random_opt(state: Any, draw: random.Random) -> Any:
    outputs, reductions = state.axes_of(*_OUTPUT_AXES), state.axes_of(AxisType.REDUCE)
    moves = [(OptOps.UPCAST, axis, axis) for axis in outputs]
    moves += [(OptOps.UNROLL, place, axis) for place, axis in enumerate(state.unrollable_dims)]
    if state.ren.has_local:
        moves += [(OptOps.LOCAL, axis, axis) for axis in outputs]
        moves += [(op, place, axis) for op in (OptOps.GROUP, OptOps.GROUPTOP) for place, axis in enumerate(reductions)]
        if len(outputs) > 1 and draw.random() < 0.05:
            return Opt(OptOps.SWAP, *sorted(draw.sample(outputs, 2)))
    if not moves:
        return None
    op, place, axis = draw.choice(moves)
    amounts = [amount for amount in _AMOUNTS if state.full_shape[axis] % amount == 0]
    return Opt(op, place, draw.choice(amounts)) if amounts else None
