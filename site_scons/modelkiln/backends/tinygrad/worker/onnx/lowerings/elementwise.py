"""Arithmetic, logic and activations, where tinygrad's own differ from ONNX at the edges."""

import functools
import math
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.lowerings.registry import Site, lowers

_LARGEST_UNROLLED_POWER = 16

lowers("Add")(lambda a, b: a + b)
lowers("Sub")(lambda a, b: a - b)
lowers("And")(lambda a, b: a & b)
lowers("Or")(lambda a, b: a | b)
# tinygrad's own turns NaN into 0.
lowers("Relu")(lambda x: (x < 0).where(tensors.filled_like(x, 0), x))
# tinygrad's >= is "not <", which holds for NaN.
lowers("GreaterOrEqual")(lambda a, b: (a > b) | (a == b))
lowers("LessOrEqual")(lambda a, b: (a < b) | (a == b))
lowers("HardSwish", widen=True)(lambda x: x * (x / 6 + 0.5).clip(0, 1))


def keeping_nan(x: Tensor, result: Tensor) -> Tensor:
    return x.isnan().where(x, result) if x.is_floating_point() else result


@lowers("Abs")
def absolute(x: Tensor) -> Tensor:
    return x if dtypes.is_unsigned(x.dtype) else (x < 0).where(-x, x)


@lowers("Sign")
def sign(x: Tensor) -> Tensor:
    return keeping_nan(x, x.sign())


@lowers("Max")
def maximum(*xs: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: keeping_nan(b, (a < b).where(b, a)), xs)


@lowers("Min")
def minimum(*xs: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: keeping_nan(b, (b < a).where(b, a)), xs)


@lowers("Round", widen=True)
def round_even(x: Tensor) -> Tensor:
    """Round half to even. floor(x + 0.5) is wrong just under a half, and for large odd numbers."""
    low = x.floor()
    rest = x - low
    return ((rest > 0.5) | ((rest == 0.5) & ((low * 0.5).floor() * 2 != low))).where(low + 1, low)


def exact_quotient(a: Tensor, b: Tensor | float) -> Tensor:
    """A correctly rounded quotient, for where its last bit decides a rounding.

    Compilers multiply by the reciprocal of a divisor that stays the same, so this one appears to vary with `a`.
    """
    return a / a.isnan().where(a, b)


def _whole_quotient(a: Tensor, b: Tensor) -> Tensor:
    """A quotient that is exact where `b` divides `a`, even on a device that has only reciprocals."""
    quotient = exact_quotient(a, b)
    nearest = (quotient + 0.5).floor()
    return (nearest * b == a).where(nearest, quotient)


@lowers("Div", widen=True)
def divide(a: Tensor, b: Tensor, *, site: Site) -> Tensor:
    if not a.is_floating_point():
        return a.div(_safe_divisor(b), rounding_mode="trunc")
    if {"Cast", "Ceil", "Floor"} & {*site.readers}:
        return _whole_quotient(a, b)
    # A single number is often a quantizer's scale.
    return exact_quotient(a, b) if "Round" in site.readers or a.numel() == 1 else a / b


def _safe_divisor(b: Tensor) -> Tensor:
    """Replace zero divisors. Integer division by zero crashes, even in a branch that is not taken."""
    return (b == 0).where(tensors.filled_like(b, 1), b)


@lowers("Mod", widen=True)
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not a.is_floating_point():
        # The smallest integer over -1 overflows; any remainder by -1 is that by 1.
        b = _safe_divisor(b if dtypes.is_unsigned(b.dtype) else (b == -1).where(tensors.filled_like(b, 1), b))
        return a.fmod(b) if fmod else a % b
    rest = (b.isinf() & a.isfinite()).where(a, a - _whole_quotient(a, b).trunc() * b)
    return rest if fmod else ((rest != 0) & ((rest < 0) != (b < 0))).where(rest + b, rest)


@lowers("Pow", peek=(1,), widen=True)
def power(x: Tensor, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor):
        number = float(exponent.flat[0]) if exponent.size == 1 else math.nan
        x = x.reshape((1,) * (exponent.ndim - x.ndim) + x.shape)
        if number.is_integer() and 0 < number <= _LARGEST_UNROLLED_POWER:
            return functools.reduce(Tensor.mul, [x] * int(number))
        if x.is_floating_point() and number in (0.5, -0.5, -1, -2):
            return x**number
        exponent = tensors.buffer(exponent)
    if x.is_floating_point():
        return x.pow(exponent.cast(x.dtype))
    if exponent.is_floating_point():
        approximate = x.float().pow(exponent).contiguous()
        return (exponent == exponent.trunc()).where(approximate.round(), approximate).cast(x.dtype)
    result, square, magnitude = tensors.filled_like(x, 1), x, absolute(exponent)
    for bit in range(6):
        result, square = ((magnitude >> bit) & 1 == 1).where(result * square, result), square * square
    return ((exponent < 0) & (absolute(x) != 1)).where(0, result)


@lowers("BitShift")
def shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    bits = x.dtype.itemsize * 8
    within = (by >= 0) & (by < bits)
    by = within.where(by, bits - 1)
    if direction == "LEFT":
        return within.where(x << by, 0)
    return within.where(x >> by, 0) if dtypes.is_unsigned(x.dtype) else x >> by


@lowers("Log1p", widen=True)
def log1p(x: Tensor) -> Tensor:
    # Near zero, the series of 2 artanh(x / (2 + x)).
    t = x / (2 + x)
    return (absolute(x) < 0.1).where(2 * t * _series(t * t, [1 / (2 * n + 1) for n in range(6)]), (1 + x).log())


@lowers("Expm1", widen=True)
def expm1(x: Tensor) -> Tensor:
    return (absolute(x) < 0.1).where(x * _series(x, [1 / math.factorial(n) for n in range(1, 10)]), x.exp() - 1)


def _series(x: Tensor, coefficients: list[float]) -> Tensor:
    return functools.reduce(
        lambda total, coefficient: total * x + coefficient, reversed(coefficients), tensors.filled_like(x, 0)
    )


@lowers("Softplus", widen=True)
def softplus(x: Tensor) -> Tensor:
    return x.relu() + log1p((-absolute(x)).exp())


@lowers("Mish", widen=True)
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).tanh()


@lowers("Asinh", widen=True)
def asinh(x: Tensor) -> Tensor:
    return x.sign() * absolute(x).asinh()


@lowers("Atan", widen=True)
def atan(x: Tensor) -> Tensor:
    """The arctangent. Above 1 it uses the reciprocal, as tinygrad's loses half its digits there."""
    large = absolute(x) > 1
    angle = large.where(x.reciprocal(), x).atan()
    return large.where(x.sign() * (math.pi / 2) - angle, angle)


@lowers("Selu", widen=True)
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * (x > 0).where(x, alpha * (x.exp() - 1))


@lowers("Celu", widen=True)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x > 0).where(x, alpha * ((x / alpha).exp() - 1))


@lowers("Dropout", peek=(1,))
def dropout(x: Tensor, ratio: Any = 0.5, training: Any = False, *, seed: int = 0, is_test: int = 1) -> list[Tensor]:
    if training and (isinstance(ratio, Tensor) or ratio != 0):
        raise NotImplementedError("in training mode it is random, which cannot be checked")
    return [x, tensors.filled(x.shape, True, "bool")]
