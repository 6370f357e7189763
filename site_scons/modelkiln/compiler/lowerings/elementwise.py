"""Arithmetic, comparisons and logic. Several differ from tinygrad's own operators at the edges."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from tinygrad import Device, Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import floats, integers
from modelkiln.compiler.lowerings.registry import Site, lowers

_LARGEST_UNROLLED_POWER = 16
# Whole exponents of up to this many bits are taken by repeated squaring.
_SQUARINGS = 6
# Readers with which no compiler can regroup or fuse a sum or a product, to any effect on the result.
_SAFE_READERS = {"Conv", "Gemm", "MatMul", "Relu", "Sigmoid"}

lowers("And", "BitwiseAnd")(lambda a, b: a & b)
lowers("Or", "BitwiseOr")(lambda a, b: a | b)
lowers("Xor", "BitwiseXor")(lambda a, b: a ^ b)
lowers("Not")(lambda x: x.logical_not())
lowers("BitwiseNot")(lambda x: ~x)
lowers("Where")(lambda condition, a, b: condition.where(a, b))
lowers("IsNaN", widen=True)(lambda x: x.isnan())
lowers("IsInf", widen=True)(
    lambda x, detect_negative=1, detect_positive=1: x.isinf(bool(detect_positive), bool(detect_negative))
)
lowers("Equal")(lambda a, b: a == b)
lowers("Greater")(lambda a, b: a > b)
lowers("Less")(lambda a, b: a < b)
# tinygrad's >= is "not <", which holds for NaN.
lowers("GreaterOrEqual")(lambda a, b: (a > b) | (a == b))
lowers("LessOrEqual")(lambda a, b: (a < b) | (a == b))
lowers("Clip")(lambda x, min=None, max=None: floats.clip(x, min, max))
lowers("Floor", widen=True)(floats.floor)
lowers("Ceil", widen=True)(lambda x: -floats.floor(-x))
lowers("Round", widen=True)(floats.round_even)
lowers("Sqrt", widen=True)(floats.square_root)


def wrapping_if_integer(operation: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Sums and products of floats or of integers."""
    return integers.wrapping(operation, *operands) if dtypes.is_int(operands[0].dtype) else operation(*operands)


def _rounded_for(site: Site, result: Tensor) -> Tensor:
    is_safe = bool(site.read_by) and _SAFE_READERS.issuperset(site.read_by)
    return floats.unfused(result) if result.is_floating_point() and not is_safe else result


lowers("Add")(lambda a, b, *, site: _rounded_for(site, wrapping_if_integer(operator.add, a, b)))
lowers("Sub")(lambda a, b, *, site: _rounded_for(site, wrapping_if_integer(operator.sub, a, b)))
lowers("Mul")(lambda a, b, *, site: _rounded_for(site, wrapping_if_integer(operator.mul, a, b)))


@lowers("Sum", widen=True)
def add_all(*xs: Tensor, site: Site) -> Tensor:
    return _rounded_for(site, functools.reduce(functools.partial(wrapping_if_integer, operator.add), xs))


@lowers("Mean", widen=True)
def mean_of_all(*xs: Tensor, site: Site) -> Tensor:
    return floats.quotient(add_all(*xs, site=site), len(xs))


@lowers("Neg")
def negated(x: Tensor) -> Tensor:
    return -x if x.is_floating_point() else integers.negated(x)


@lowers("Abs")
def absolute(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return floats.absolute(x) + 0  # which makes minus zero positive
    return x if dtypes.is_unsigned(x.dtype) else (x < 0).where(negated(x), x)


def _keeping_nan(x: Tensor, result: Tensor) -> Tensor:
    return x.isnan().where(x, result) if x.is_floating_point() else result


@lowers("Sign")
def sign(x: Tensor) -> Tensor:
    return (x > 0).where(1, x if dtypes.is_unsigned(x.dtype) else (x < 0).where(-1, (x == 0).where(0, x)))


@lowers("Max")
def maximum(*xs: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: _keeping_nan(b, (a < b).where(b, a)), xs)


@lowers("Min")
def minimum(*xs: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: _keeping_nan(b, (b < a).where(b, a)), xs)


@lowers("Div", widen=True)
def divide(a: Tensor, b: Tensor) -> Tensor:
    return floats.quotient(a, b) if a.is_floating_point() else integers.quotient(a, b)


@lowers("Reciprocal", widen=True)
def reciprocal(x: Tensor) -> Tensor:
    return floats.unfused(floats.quotient(tensors.filled_like(x, 1), x))


@lowers("Mod", widen=True)
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not a.is_floating_point():
        return integers.remainder(a, b, has_sign_of_dividend=bool(fmod))
    rest = floats.remainder(a, b)
    return rest if fmod else ((rest != 0) & ((rest < 0) != (b < 0))).where(rest + b, rest)


@lowers("Pow", peek=(1,), widen=True)
def power(x: Tensor, exponent: Any, *, site: Site) -> Tensor:
    if not isinstance(exponent, Tensor):
        number = float(exponent.flat[0]) if exponent.size == 1 else math.nan
        x = x.reshape((1,) * (exponent.ndim - x.ndim) + x.shape)
        if number.is_integer() and 0 < number <= _LARGEST_UNROLLED_POWER:
            return _rounded_for(
                site, wrapping_if_integer(lambda x: functools.reduce(operator.mul, [x] * int(number)), x)
            )
        if x.is_floating_point() and number in (0.5, -0.5, -1, -2):
            # Unlike a root, a power of a half is positive for minus zero and for minus infinity.
            unsigned = (x == -math.inf).where(math.inf, x + 0)
            root = floats.square_root(unsigned) if abs(number) == 0.5 else x if number == -1 else x * x
            return root if number > 0 else reciprocal(root)
        exponent = tensors.buffer(exponent)
    if x.is_floating_point():
        return _real_power(x, exponent)
    if exponent.is_floating_point():
        return integers.from_float(_real_power(x.cast(_widest_float()), exponent).contiguous(), x.dtype)
    magnitude = absolute(exponent)
    result = integers.wrapping(lambda x: _by_squaring(x, magnitude), x)
    # A larger exponent overflows, unless the base is 0, 1 or -1.
    return (((exponent < 0) & (absolute(x) != 1)) | ((exponent > 0) & (x == 0))).where(0, result)


def _widest_float() -> Any:
    return dtypes.float64 if Device.DEFAULT in ("CPU", "CUDA") else dtypes.float32


def _real_power(base: Tensor, exponent: Tensor) -> Tensor:
    """C's `pow`. The logarithm's rounding grows with the result, so float32 goes through float64 where there is one."""
    wide = dtypes.float64 if floats.is_double(base) else _widest_float()
    x, y = base.cast(wide), exponent.cast(wide)
    size, count, is_whole = absolute(x), absolute(y), floats.floor(y) == y
    result = (size.log2() * y).exp2()
    if wide.itemsize == base.dtype.itemsize:
        is_short = is_whole & (count < 1 << _SQUARINGS)
        product = _by_squaring(size, is_short.where(count, 0).int())
        is_short = is_short & ((y > 0) | floats.is_finite(product))
        result = is_short.where((y < 0).where(reciprocal(product), product), result)
    result = ((size == 1) | (y == 0)).where(1, result)
    negative = is_whole.where(
        floats.is_odd(y).where(-result, result), ((size == math.inf) | (x == 0)).where(result, math.nan)
    )
    has_minus = (x < 0) | (x.reciprocal() < 0)
    return (has_minus & (y != 0)).where(negative, result).cast(dtypes.float64 if floats.is_double(base) else "float32")


def _by_squaring(x: Tensor, exponent: Tensor) -> Tensor:
    result = tensors.filled_like(x, 1)
    for bit in range(_SQUARINGS):
        result, x = ((exponent & 1 << bit) != 0).where(result * x, result), x * x
    return result


@lowers("BitShift")
def shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    bits = x.dtype.itemsize * 8
    within = (by >= 0) & (by < bits)
    by = within.where(by, bits - 1)
    if direction == "LEFT":
        return within.where(integers.wrapping(operator.lshift, x, by), 0)
    return within.where(x >> by, 0) if dtypes.is_unsigned(x.dtype) else x >> by


@lowers("Dropout", peek=(1,))
def dropout(x: Tensor, ratio: Any = 0.5, training: Any = False, *, seed: int = 0, is_test: int = 1) -> list[Tensor]:
    if training and (isinstance(ratio, Tensor) or ratio != 0):
        raise NotImplementedError("in training mode it is random, which cannot be checked")
    return [x, tensors.filled(x.shape, True, "bool")]
