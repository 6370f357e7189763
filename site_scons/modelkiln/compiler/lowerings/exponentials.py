"""Exponentials, logarithms and their relatives, with a small relative error near zero and at large arguments too."""

import functools
import math
from collections.abc import Sequence

from tinygrad import Tensor

from modelkiln.compiler.lowerings.floats import (
    absolute,
    is_double,
    is_finite,
    square_root,
    upper_half,
    with_sign_of,
)
from modelkiln.compiler.lowerings.registry import lowers
from modelkiln.compiler.tensors import filled_like
from modelkiln.kernels.cpu.functions import ERFC

# log2(e) to 12 bits, and the share of it that those leave out.
_SHORT_LOG2_E, _LOG2_E_REST = 2954 / 2048, 0.00021642022750075976
# From here on, x * x + 1 is x * x.
_HUGE = 2.0**28


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The coefficients start with the constant term."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, term: (total + term) * x, lower[:0:-1], x * highest) + lower[0]


@lowers("Exp", widen=True)
def exp(x: Tensor) -> Tensor:
    """The rounding of `x * log2(e)` would grow with `x`, so that product is made exact and the rest is a series."""
    high = upper_half(x)
    rest = (absolute(x) < 2000).where(x - high + high * _LOG2_E_REST, 0)
    series = polynomial(rest, [1 / math.factorial(n) for n in range(13 if is_double(x) else 5)])
    return (high * _SHORT_LOG2_E).exp2() * series


@lowers("Expm1", widen=True)
def expm1(x: Tensor) -> Tensor:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 16 if is_double(x) else 9)])
    return (absolute(x) < 0.5).where(series, exp(x) - 1)


@lowers("Log", widen=True)
def log(x: Tensor) -> Tensor:
    return (x < 0).where(math.nan, x.log())


@lowers("Log1p", widen=True)
def log1p(x: Tensor) -> Tensor:
    total = 1 + x
    lost = (x - (total - 1)) / total
    return log(total) + is_finite(lost).where(lost, 0)


@lowers("Sigmoid", widen=True)
def sigmoid(x: Tensor) -> Tensor:
    # -|x| as a product, since selecting a value that was read from an image counts as a gated read.
    small = exp(x * (x < 0).where(filled_like(x, 1), -1))
    return (x < 0).where(small, 1) / (1 + small)


@lowers("Sinh", widen=True)
def sinh(x: Tensor) -> Tensor:
    size = absolute(x)
    grown = expm1((size < 20).where(size, size * 0.5))
    return with_sign_of(x, (size < 20).where((grown + grown / (grown + 1)) * 0.5, (grown + 1) * 0.5 * (grown + 1)))


@lowers("Cosh", widen=True)
def cosh(x: Tensor) -> Tensor:
    size = absolute(x)
    grown = exp((size < 20).where(size, size * 0.5))  # exp(x) overflows before its half does
    return (size < 20).where((grown + 1 / grown) * 0.5, grown * 0.5 * grown)


@lowers("Tanh", widen=True)
def tanh(x: Tensor) -> Tensor:
    shrunk = expm1(-2 * absolute(x))
    return with_sign_of(x, -shrunk / (shrunk + 2))


@lowers("Asinh", widen=True)
def asinh(x: Tensor) -> Tensor:
    size = absolute(x)
    return with_sign_of(x, _area(size, size + size * size / (1 + square_root(1 + size * size))))


@lowers("Acosh", widen=True)
def acosh(x: Tensor) -> Tensor:
    return (x < 1).where(math.nan, _area(x, x - 1 + square_root((x - 1) * (x + 1))))


def _area(x: Tensor, excess: Tensor) -> Tensor:
    """log(1 + excess), which is log(2 * x) where `x` is so large that `excess` may overflow."""
    return log1p((x > _HUGE).where(x, excess)) + (x > _HUGE).cast(x.dtype) * math.log(2)


@lowers("Atanh", widen=True)
def atanh(x: Tensor) -> Tensor:
    size = absolute(x)
    return (size > 1).where(math.nan, with_sign_of(x, 0.5 * log1p(2 * size / (1 - size))))


@lowers("Erf", widen=True)
def erf(x: Tensor) -> Tensor:
    square = x * x
    if is_double(x):  # all terms of this series are positive
        series = polynomial(square, [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(100)])
        return (square > 36).where(
            with_sign_of(x, filled_like(x, 1)), 2 / math.sqrt(math.pi) * x * (exp(-square) * series)
        )
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    return (square < 0.4).where(x * polynomial(square, terms), with_sign_of(x, 1 - erfc_of_size(x)))


def erfc_of_size(x: Tensor) -> Tensor:
    """1 - erf(|x|), to the precision of float32."""
    t = 1 / (1 + 0.5 * absolute(x))
    return (-(x * x)).exp() * t * polynomial(t, ERFC)
