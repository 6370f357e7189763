"""Sorting and searching. Small inputs compare every pair, in two kernels; larger ones take logarithmic passes."""

import functools
from collections.abc import Sequence

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import own_kernels
from modelkiln.compiler.lowerings.indexing import gather

# Up to this many comparisons cost less than the launches that would avoid them.
MOST_PAIRS = 1 << 20
LAST_KEY = 2**31 - 1
_RUN = 64


def as_data(number: int) -> Tensor:
    """A number that kernels load, so that passes which differ only in it share their code."""
    return tensors.buffer(np.array(number, np.int32))


def keys_of(x: Tensor) -> list[Tensor]:
    """int32 words that order as `x` does, the most significant first."""
    if x.is_floating_point():
        wide = x.dtype == dtypes.float64
        bits = (x if wide else x.float()).bitcast(dtypes.int64 if wide else dtypes.int32)
        x = (bits < 0).where(-(bits & tensors.most(bits.dtype)), bits)
    if x.dtype in (dtypes.uint32, dtypes.uint64):
        signed = dtypes.int32 if x.dtype == dtypes.uint32 else dtypes.int64
        x = x.bitcast(signed) ^ tensors.least(signed)
    return [(x >> 32).int(), ((x & 0xFFFFFFFF) - 2**31).int()] if x.dtype == dtypes.int64 else [x.int()]


def _precedes(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    pairs = list(zip(first, second, strict=True))
    return functools.reduce(
        lambda rest, p: (p[0] < p[1]) | ((p[0] == p[1]) & rest), pairs[-2::-1], first[-1] < second[-1]
    )


def argsort(keys: Sequence[Tensor]) -> Tensor:
    """The stable ascending order of each row of (rows, size) keys."""
    rows, size = keys[0].shape
    if own_kernels.are_available():
        return own_kernels.argsort(Tensor.stack(*keys))
    if size * size <= MOST_PAIRS:
        index = Tensor.arange(size)
        words = [*(key.contiguous() for key in keys), index[None]]
        rank = _precedes([word[:, None] for word in words], [word[..., None] for word in words]).sum(-1).contiguous()
        return (rank[:, None] == index[:, None]).where(index, 0).max(-1).contiguous()
    # A bitonic network. The position is the last word, so no two entries are equal.
    levels = (size - 1).bit_length()
    index = Tensor.arange(1 << levels)
    padded = [key.pad((0, (1 << levels) - size), value=LAST_KEY).int() for key in keys]
    entries = Tensor.stack(*padded, index.expand(rows, -1)).contiguous()
    for level in range(1, levels + 1):
        rises = (index & as_data(1 << level)) == 0
        for stride in (1 << power for power in reversed(range(level))):
            others = entries.reshape(len(keys) + 1, rows, -1, 2, stride).flip(3).reshape(entries.shape)
            ahead = _precedes(others.split(1), entries.split(1))
            entries = (ahead == (((index & stride) == 0) == rises)).where(others, entries).contiguous()
    return entries[-1, :, :size]


def count_up_to(ordered: Tensor, limits: Tensor) -> Tensor:
    """How many of an ascending vector's elements are at most each limit."""
    size, ordered = ordered.shape[0], ordered.contiguous()
    if size * limits.shape[0] <= MOST_PAIRS:
        return (ordered <= limits[:, None]).sum(-1).int().contiguous()
    found = as_data(0).expand(limits.shape).contiguous()
    for power in reversed(range(size.bit_length())):
        probe = found + as_data(1 << power)
        found = ((probe <= size) & (gather(ordered, probe - 1) <= limits)).where(probe, found).contiguous()
    return found


def running_total(x: Tensor) -> Tensor:
    """The cumulative sum of a vector, in linear time."""
    if (size := x.shape[0]) <= _RUN:
        return x.cumsum(0).contiguous()
    runs = x.pad((0, -size % _RUN)).reshape(-1, _RUN).contiguous().cumsum(1).contiguous()
    return (runs + running_total(runs[:, -1]).pad((1, -1))[:, None]).flatten()[:size].contiguous()


def positions(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Where a boolean vector is true, padded to its length, and at how many places."""
    if own_kernels.are_available():
        return own_kernels.positions(chosen)
    totals = running_total(chosen.int())
    return count_up_to(totals, Tensor.arange(chosen.shape[0])), totals[-1]
