"""Circular functions and their inverses, with a small relative error for every argument."""

import math

from tinygrad import Tensor

from modelkiln.compiler.lowerings.exponentials import polynomial
from modelkiln.compiler.lowerings.floats import (
    absolute,
    is_double,
    is_finite,
    square_root,
    with_sign_of,
)
from modelkiln.compiler.lowerings.registry import lowers
from modelkiln.compiler.tensors import filled_like
from modelkiln.kernels.cpu.functions import PI_BITS, two_over_pi

# An angle has four digits. Its product with 2 / pi has one before the point, and needs six after it.
_ANGLE_DIGITS, _COLUMNS = 4, 7


def _reduced(size: Tensor) -> tuple[Tensor, Tensor]:
    """An angle that is not negative, as whole quarter turns and the radians that are left, at most pi / 4.

    It is multiplied by 2 / pi in digits so short that every product and sum is exact. The digits of 2 / pi that
    would only add whole turns are skipped.
    """
    width, shifts = (24, (32, 16, 8, 4, 2, 1)) if is_double(size) else (11, (8, 4, 2, 1))
    base, window = 2.0**width, _ANGLE_DIGITS + _COLUMNS - 1
    places = range(1 - _ANGLE_DIGITS, 1 - _ANGLE_DIGITS + window + sum(shifts))
    table = [filled_like(size, (two_over_pi() >> PI_BITS - width * place) % (1 << width)) for place in places]
    rest = size
    for shift in shifts:
        is_large = rest >= base**shift
        rest = is_large.where(rest * base**-shift, rest)
        table = [is_large.where(later, digit) for digit, later in zip(table, table[shift:], strict=False)]
    digits = []
    for _ in range(_ANGLE_DIGITS):
        digits.append(_whole_part(rest))
        rest = (rest - digits[-1]) * base
    carry = fraction = filled_like(size, 0)
    for column in reversed(range(_COLUMNS)):
        total = sum((digit * table[column + _ANGLE_DIGITS - 1 - i] for i, digit in enumerate(digits)), carry)
        if column:  # Carries round to nearest, so that a fraction near zero loses nothing to cancellation.
            carry = _whole_part(total * (1 / base) + 0.5)
            fraction = (total - carry * base + fraction) * (1 / base)
    turns = total - _whole_part(total * 0.25) * 4
    is_small = size < math.pi / 4
    return is_small.where(0, turns).int(), is_small.where(size, fraction * (math.pi / 2))


def _whole_part(x: Tensor) -> Tensor:
    """For a number from 0 to 2 ** 52, or to 2 ** 31 in float32."""
    return x.cast("int64" if is_double(x) else "int32").cast(x.dtype)


def _sine_and_cosine(x: Tensor) -> tuple[Tensor, Tensor]:
    turns, angle = _reduced(is_finite(x).where(absolute(x), 0))
    terms = range(9 if is_double(x) else 6)
    sine = angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n) for n in terms])
    sine, cosine = ((turns & 1) != 0).where(cosine, sine), ((turns & 1) != 0).where(-sine, cosine)
    sine, cosine = (is_finite(x).where(((turns & 2) != 0).where(-each, each), math.nan) for each in (sine, cosine))
    return with_sign_of(x, sine), cosine


lowers("Sin", widen=True)(lambda x: _sine_and_cosine(x)[0])
lowers("Cos", widen=True)(lambda x: _sine_and_cosine(x)[1])
lowers("Tan", widen=True)(lambda x: Tensor.div(*_sine_and_cosine(x)))


def _angle(y: Tensor, x: Tensor) -> Tensor:
    """The angle of a point with no negative coordinate. The series is used only up to pi / 8."""
    is_steep = y > x
    near, far = is_steep.where(x, y), is_steep.where(y, x)
    is_diagonal = near > far * math.tan(math.pi / 8)
    slope = is_diagonal.where(near - far, near) / is_diagonal.where(near + far, far)
    angle = slope * polynomial(slope * slope, [(-1) ** n / (2 * n + 1) for n in range(20 if is_double(y) else 9)])
    angle = is_diagonal.where(angle + math.pi / 4, angle)
    return is_steep.where(math.pi / 2 - angle, angle)


@lowers("Atan", widen=True)
def atan(x: Tensor) -> Tensor:
    return with_sign_of(x, _angle(absolute(x), filled_like(x, 1)))


@lowers("Asin", widen=True)
def asin(x: Tensor) -> Tensor:
    return with_sign_of(x, _angle(absolute(x), square_root((1 - x) * (1 + x))))


@lowers("Acos", widen=True)
def acos(x: Tensor) -> Tensor:
    angle = _angle(square_root((1 - x) * (1 + x)), absolute(x))
    return (x < 0).where(math.pi - angle, angle)
