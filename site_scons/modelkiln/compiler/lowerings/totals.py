"""Sums that do not drift, and extremes that keep NaN. The reduced axes stay, with a size of 1."""

import math

from tinygrad import Tensor, dtypes, getenv

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import images, own_kernels
from modelkiln.compiler.lowerings.floats import format_of, quotient
from modelkiln.compiler.lowerings.registry import Ints

# tinygrad adds one term after another, so the error grows with their number. Longer sums are taken in blocks.
LONGEST_PLAIN_SUM = 2048
_BLOCK = 256
# The same for a product, if it has few enough terms in all for the blocks' sums to be stored.
DEEPEST_PLAIN_PRODUCT, _MOST_BLOCKED_TERMS = 8192, 1 << 31
# Among images of float16, a sum this long drifts by less than they round, and another kernel would cost more.
_LONGEST_AMONG_HALVES = 32768


def total(x: Tensor, axes: Ints, longest: int = LONGEST_PLAIN_SUM) -> Tensor:
    summed = sorted(axis % x.ndim for axis in axes)
    count = math.prod(x.shape[axis] for axis in summed)
    if longest == LONGEST_PLAIN_SUM and images.are_on() and getenv("FLOAT16"):
        longest = _LONGEST_AMONG_HALVES
    if count <= longest or not x.is_floating_point() or not x.numel():
        return x.sum(summed, keepdim=True)
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    block = next((size for size in range(_BLOCK, _BLOCK // 4, -1) if count % size == 0), _BLOCK)
    rows = x.permute(*kept, *summed).reshape(-1, count).pad((0, -count % block))
    blocks = rows.reshape(rows.shape[0], -1, block).sum(-1).contiguous()
    return total(blocks, [1], 2 * _BLOCK).reshape([size if axis in kept else 1 for axis, size in enumerate(x.shape)])


def is_deep(depth: int, outputs: int) -> bool:
    """Whether a product of matrices should be taken as the `total` of its terms."""
    return depth > DEEPEST_PLAIN_PRODUCT and depth * outputs <= _MOST_BLOCKED_TERMS and not images.are_on()


def mean(x: Tensor, axes: Ints) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.is_floating_point():
        return quotient(total(x, axes), count)
    return total(x.cast(dtypes.int64), axes).div(count, rounding_mode="trunc")


def largest(x: Tensor, axes: Ints) -> Tensor:
    """The maximum, or NaN if there is one. It is one reduction, over integers that are in the floats' order."""
    if not x.numel():
        return _empty(x, axes, tensors.least(x.dtype))
    if not x.is_floating_point():
        return x.max(axes, keepdim=True)
    if [axis % x.ndim for axis in axes] == [x.ndim - 1] and own_kernels.has_long_rows(x):
        return own_kernels.largest(x)
    wide, whole = x if x.dtype == dtypes.float64 else x.float(), format_of(x).integer

    def reordered(bits: Tensor) -> Tensor:
        return (bits < 0).where(bits ^ tensors.most(whole), bits)

    ranks = wide.isnan().where(tensors.most(whole), reordered(wide.bitcast(whole))).cast(whole)
    return reordered(ranks.max(axes, keepdim=True)).bitcast(wide.dtype).cast(x.dtype)


def smallest(x: Tensor, axes: Ints) -> Tensor:
    if x.is_floating_point():
        return -largest(-x, axes)
    return x.min(axes, keepdim=True) if x.numel() else _empty(x, axes, tensors.most(x.dtype))


def softmax(x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] <= LONGEST_PLAIN_SUM:
        return x.softmax(axis)
    shares = (x - x.max(axis, keepdim=True)).exp()
    return shares / total(shares, [axis])


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - x.max(axis, keepdim=True)
    return shifted - total(shifted.exp(), [axis]).log()


def _empty(x: Tensor, axes: Ints, value: float) -> Tensor:
    reduced = {axis % x.ndim for axis in axes}
    return tensors.filled([1 if a in reduced else size for a, size in enumerate(x.shape)], value, tensors.dtype_of(x))
