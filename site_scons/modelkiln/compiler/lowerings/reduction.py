"""Reductions, products and the operators built on them."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import images, ordering, own_kernels, totals
from modelkiln.compiler.lowerings.elementwise import absolute
from modelkiln.compiler.lowerings.floats import square_root
from modelkiln.compiler.lowerings.indexing import gather_elements
from modelkiln.compiler.lowerings.registry import Ints, Site, along, lowers, single

_LARGEST_DETERMINANT = 4
# tinygrad sums each prefix anew.
_LONGEST_QUADRATIC = 4
_SMALLEST_HEAT, _LARGEST_HEAT = 128, 2048


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _log_sum_exp(x: Tensor, axes: Ints) -> Tensor:
    peak = totals.largest(_real(x), axes)
    peak = peak.isfinite().where(peak, 0)
    return totals.total((x - peak).exp(), axes).log() + peak


def _reduction(combine: Callable[[Tensor, Ints], Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        listed = [axes] if isinstance(axes, int) else axes or ([] if noop_with_empty_axes else range(x.ndim))
        chosen = sorted({range(x.ndim)[axis] for axis in listed})
        result = combine(x, chosen).cast(x.dtype)
        return result if keepdims else result.reshape([size for a, size in enumerate(x.shape) if a not in chosen])

    return reduce


_COMBINERS: dict[str, Callable[[Tensor, Ints], Tensor]] = {
    "L1": lambda x, axes: totals.total(absolute(x), axes),
    "L2": lambda x, axes: square_root(totals.total(_real(x).square(), axes)),
    "LogSum": lambda x, axes: totals.total(_real(x), axes).log(),
    "LogSumExp": _log_sum_exp,
    "Max": totals.largest,
    "Mean": totals.mean,
    "Min": totals.smallest,
    "Prod": lambda x, axes: x.prod(axes, keepdim=True),
    "Sum": totals.total,
    "SumSquare": lambda x, axes: totals.total(x.square(), axes),
}
for _name, _combine in _COMBINERS.items():
    lowers(f"Reduce{_name}", widen=True, reduces=True)(_reduction(_combine))


def _position_of(x: Tensor, extreme: Tensor, axis: int, last: int = 0) -> Tensor:
    size = x.shape[axis]
    index, hit = along(Tensor.arange(size), axis, x.ndim), (x == extreme) | x.isnan()
    found = hit.where(index, 0).max(axis, keepdim=True) if last else hit.where(index, size - 1).min(axis, keepdim=True)
    return found.cast(dtypes.int64)


def _arg(extreme: Callable[[Tensor, Ints], Tensor]) -> Callable[..., Tensor]:
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        # Stored first: computed twice, in two kernels, a value need not equal itself.
        x = x.contiguous()
        found = _position_of(x, extreme(x, [axis]), axis, select_last_index)
        return found if keepdims else found.squeeze(axis)

    return position


arg_max = lowers("ArgMax", reduces=True)(_arg(totals.largest))
lowers("ArgMin", reduces=True)(_arg(totals.smallest))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    index = along(Tensor.arange(x.shape[axis]), axis, x.ndim)
    return (index == _arg(totals.largest)(x, axis=axis)).cast(x.dtype)


def _rowwise(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int | None = None, site: Site) -> Tensor:
        if site.opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Before opset 13 a row is everything from the axis on.
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return apply


lowers("Softmax", widen=True, reduces=True)(_rowwise(totals.softmax))
lowers("LogSoftmax", widen=True, reduces=True)(_rowwise(totals.log_softmax))
lowers("Hardmax", widen=True, reduces=True)(_rowwise(_hardmax))


@lowers("TopK", reduces=True)
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    rows, count = x.transpose(axis, -1).contiguous(), single(k)
    if count > rows.shape[-1]:
        raise ValueError(f"k is {count}, more than the {rows.shape[-1]} elements")
    chosen = _best(rows, count, largest)
    return [gather_elements(rows, chosen, axis=-1).transpose(axis, -1), chosen.cast(dtypes.int64).transpose(axis, -1)]


def _best(rows: Tensor, count: int, largest: int) -> Tensor:
    """The positions of each row's top elements. Ranking is quadratic, so long rows go in blocks, or are sorted."""
    size, heat = rows.shape[-1], max(4 * count, _SMALLEST_HEAT)
    keys = [~key if largest else key for key in ordering.keys_of(rows.reshape(-1, size))] if rows.numel() else []
    if count and len(keys) == 1 and own_kernels.are_available():
        return own_kernels.least(keys[0], count).reshape(*rows.shape[:-1], count)
    if keys and min(size, heat) > _LARGEST_HEAT:
        return ordering.argsort(keys)[:, :count].reshape(*rows.shape[:-1], count)
    if len(keys) == 1 and rows.is_floating_point():  # Keys rank NaN too, above every number.
        rows, largest = keys[0].reshape(rows.shape), 0
    if size <= 2 * heat or not count:
        return _ranked(rows, count, largest)
    # Of equal elements the first wins, so the padding never does.
    padded = rows.pad((0, -size % heat), value=tensors.least(rows.dtype) if largest else tensors.most(rows.dtype)).cast(
        rows.dtype
    )
    heats = padded.reshape(*rows.shape[:-1], -1, heat).contiguous()
    local = _ranked(heats, count, largest)
    positions = (local + Tensor.arange(heats.shape[-2])[:, None] * heat).flatten(-2).contiguous()
    winners = _best(gather_elements(heats, local, axis=-1).flatten(-2), count, largest)
    return gather_elements(positions, winners, axis=-1)


def _ranked(rows: Tensor, count: int, largest: int) -> Tensor:
    """Ranks each element by counting those ahead of it: two kernels, where a sorting network takes dozens."""
    index, mine, other = Tensor.arange(rows.shape[-1]), rows.unsqueeze(-1), rows.unsqueeze(-2)
    ahead = (other > mine if largest else other < mine) | ((other == mine) & (index < index[:, None]))
    rank = ahead.sum(-1).contiguous()
    return (rank.unsqueeze(-2) == Tensor.arange(count)[:, None]).where(index, 0).max(-1).contiguous()


def _cumulative(accumulate: Callable[[Tensor, int], Tensor], neutral: int) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = single(axis) % x.ndim
        is_long = x.numel() and x.shape[axis] > _LONGEST_QUADRATIC and x.dtype.itemsize >= 4
        if is_long and own_kernels.are_available() and not dtypes.is_unsigned(x.dtype):
            return own_kernels.running(x, axis, bool(neutral), exclusive, reverse)
        terms = x.flip(axis) if reverse else x
        if exclusive:
            terms = terms.pad([(1, -1) if a == axis else (0, 0) for a in range(x.ndim)], value=neutral)
        result = accumulate(terms, axis).cast(x.dtype)
        return result.flip(axis) if reverse else result

    return apply


lowers("CumSum", widen=True, reduces=True)(_cumulative(Tensor.cumsum, 0))
lowers("CumProd", widen=True, reduces=True)(_cumulative(lambda x, axis: x.cumprod(axis), 1))


@lowers("MatMul", widen=True, reduces=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] > totals.DEEPEST_PLAIN_PRODUCT and a.dtype.itemsize >= 4:
        terms = a * b if b.ndim == 1 else (a if a.ndim == 1 else a.unsqueeze(-2)) * _as_columns(b, a.ndim)
        if totals.is_deep(a.shape[-1], math.prod(terms.shape[:-1])):
            return totals.total(terms, [-1]).squeeze(-1)
    with images.enabled_for(a, b, if_shapes_suit=min(a.ndim, b.ndim) >= 2 and b.shape[:-2] in ((), a.shape[:-2])) as (
        a,
        b,
    ):
        return a @ b


def _as_columns(b: Tensor, rank_of_a: int) -> Tensor:
    return b.transpose(-1, -2) if rank_of_a == 1 else b.transpose(-1, -2).unsqueeze(-3)


@lowers("Gemm", widen=True, reduces=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    product = matmul(a.transpose(-1, -2) if transA else a, b.T if transB else b)
    result = product if alpha == 1 else product * alpha
    if c is not None and beta:
        result = result + (c if beta == 1 else c * beta)
    return result.cast(a.dtype)


@lowers("Einsum", widen=True, reduces=True)
def einsum(*xs: Tensor, equation: str) -> Tensor:
    operands, arrow, kept = equation.replace(" ", "").partition("->")
    letters = sorted(set(filter(str.isalpha, operands)))
    kept = kept if arrow else "..." * ("..." in operands) + "".join(c for c in letters if operands.count(c) == 1)
    if summed := [letter for letter in letters if letter not in kept]:
        terms = Tensor.einsum(f"{operands}->{kept}{''.join(summed)}", *xs)
        if totals.is_deep(math.prod(terms.shape[-len(summed) :]), math.prod(terms.shape[: -len(summed)])):
            return totals.total(terms, range(-len(summed), 0)).reshape(terms.shape[: -len(summed)]).cast(xs[0].dtype)
    return Tensor.einsum(equation, *xs).cast(xs[0].dtype)


@lowers("Det", widen=True)
def determinant(x: Tensor) -> Tensor:
    size = x.shape[-1]
    if size > _LARGEST_DETERMINANT:
        raise NotImplementedError(f"matrices larger than {_LARGEST_DETERMINANT} by {_LARGEST_DETERMINANT}")
    terms = (
        math.prod(x[..., row, column] for row, column in enumerate(order))
        * (-1) ** sum(a > b for a, b in itertools.combinations(order, 2))
        for order in itertools.permutations(range(size))
    )
    return sum(terms)
