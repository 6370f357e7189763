"""Float operations that give IEEE's result on every device, though tinygrad or the device's compiler would not.

The operands are float32 or float64, except where a function only compares and selects.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from tinygrad import Device, Tensor, dtypes

from modelkiln.compiler import backend, tensors
from modelkiln.compiler.lowerings import integers


class Format(NamedTuple):
    """How a float type is stored. `integer` is the signed type of the same size."""

    mantissa_bits: int
    exponent_bits: int
    integer: Any

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1


def format_of(x: Tensor) -> Format:
    return Format(52, 11, dtypes.int64) if is_double(x) else Format(23, 8, dtypes.int32)


def is_double(x: Tensor) -> bool:
    return bool(x.dtype == dtypes.float64)


def absolute(x: Tensor) -> Tensor:
    return (x < 0).where(-x, x)


def is_finite(x: Tensor) -> Tensor:
    return absolute(x) < math.inf


def with_sign_of(x: Tensor, size: Tensor) -> Tensor:
    return (x < 0).where(-size, size)


def clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """Limit `x`, of any type, and pass NaN on."""
    x = x if low is None else (x < low).where(low, x)
    return x if high is None else (x > high).where(high, x)


def unfused(x: Tensor) -> Tensor:
    """`x`, rounded before its next use.

    Compilers fuse a product with the sum that reads it, and tinygrad writes `a + (b + c)` in C with no brackets.
    """
    return x.isnan().where(-x, x)


def floor(x: Tensor) -> Tensor:
    # Older trees go through int32, which loses NaN and large numbers.
    return (absolute(x) < 2.0 ** format_of(x).mantissa_bits).where(x.floor(), x)


def round_even(x: Tensor) -> Tensor:
    """Round half to even. floor(x + 0.5) is wrong just under a half, and for large odd numbers."""
    low = floor(x)
    rest = x - low
    return ((rest > 0.5) | ((rest == 0.5) & is_odd(low))).where(-floor(-x), low)


def is_odd(whole: Tensor) -> Tensor:
    return floor(whole * 0.5) * 2 != whole


def upper_half(x: Tensor) -> Tensor:
    """`x` with the lower half of its digits cleared. The product of two halves is exact."""
    if is_double(x):
        return (x.bitcast(dtypes.uint64) & (1 << 64) - (1 << 27)).bitcast(dtypes.float64)
    return (x.bitcast(dtypes.int32) & -(1 << 12)).bitcast(dtypes.float32)


def quotient(a: Tensor, divisor: Tensor | float) -> Tensor:
    """`a / divisor`, correctly rounded. tinygrad's is the product with a reciprocal."""
    b = divisor if isinstance(divisor, Tensor) else tensors.filled_like(a, divisor)
    if Device.DEFAULT == "CPU" and backend.current().renders("FDIV"):
        # tinygrad turns that product back into a division, if the divisor is not a constant and seems to depend on `a`.
        return a / _hidden_false(backend.current()).where(a, b)
    scale = _scale_into_range(absolute(b))
    a, b = a * scale, b * scale
    inverse = b.reciprocal()
    estimate = unfused(a * inverse)
    corrected = estimate + _residual(a, estimate, b) * inverse
    return (is_finite(corrected) & (absolute(a) > 2.0 ** (27 - format_of(a).bias))).where(corrected, estimate)


@functools.cache
def _hidden_false(owner: backend.Backend) -> Tensor:
    """False in a buffer, so that no compiler can fold it. It is cached by backend: the recorder's is empty."""
    return tensors.buffer(np.array(False))


def square_root(x: Tensor) -> Tensor:
    """The correctly rounded root. Under LLVM tinygrad's is a power, and a GPU's may be an estimate."""
    if Device.DEFAULT in ("CPU", "CUDA") and backend.current().renders("SQRT"):
        return x.sqrt()
    scale = _scale_into_range(x)
    scaled = x * scale
    estimate = scaled.sqrt()
    corrected = estimate + _residual(scaled, estimate, estimate) / (2 * estimate)
    unscale = (scale == 1).where(scale, (scale > 1).where(tensors.filled_like(x, 2.0**-32), 2.0**32))
    return (x < 0).where(math.nan, is_finite(corrected).where(corrected * unscale, x))


def _scale_into_range(size: Tensor) -> Tensor:
    """A power of two that moves `size` away from both ends of its type's range."""
    limit = 2.0 ** (format_of(size).bias - 37)
    return (size > limit).where(2.0**-64, (size < 1 / limit).where(2.0**64, tensors.filled_like(size, 1)))


def _residual(a: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`a - x * y` with no rounding, where the two nearly cancel."""
    x_high, y_high = upper_half(x), upper_half(y)
    x_low, y_low = x - x_high, y - y_high
    return a - x_high * y_high - x_high * y_low - x_low * y_high - x_low * y_low


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """C's `fmod`, exactly. With each operand as digits times a power of two, it is modular arithmetic on the digits."""
    layout, dtype = format_of(a), _plain_type(a)
    (dividend, high), (modulus, low) = _digits_and_exponent(a), _digits_and_exponent(b)
    modulus, gap = (modulus == 0).where(1, modulus), (high < low).where(0, high - low)
    inverse = modulus.cast(dtype).reciprocal()

    def reduced_product(x: Tensor, y: Tensor) -> Tensor:
        """A number of either sign that is congruent to `x * y`, and hardly larger than the modulus."""
        # The estimate is a few off, so the difference fits in the type even where the products do not.
        times = (x.cast(dtype) * y.cast(dtype) * inverse).cast(layout.integer)
        rest = integers.wrapping(lambda x, y, q, m: x * y - q * m, x, y, times, modulus)
        return rest - (rest.cast(dtype) * inverse).cast(layout.integer) * modulus

    power = tensors.filled_like(gap, 1)
    for bit in reversed(range(layout.exponent_bits)):
        power = reduced_product(power, ((gap & 1 << bit) != 0).where(power * 2, power))
    unit = (low * (1 << layout.mantissa_bits)).bitcast(dtype)
    digits = reduced_product(dividend, power)
    for _ in range(2):
        digits = (digits < 0).where(digits + modulus, (digits >= modulus).where(digits - modulus, digits))
    size = digits.cast(dtype) * 2.0**-layout.mantissa_bits * unit
    rest = (absolute(a) < absolute(b)).where(a, with_sign_of(a, size))
    return (is_finite(a) & (absolute(b) > 0)).where(rest, math.nan)


def _digits_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    """The significand as a whole number, and the biased exponent. A subnormal's exponent is 1."""
    layout = format_of(x)
    bits, unit = x.bitcast(layout.integer) & tensors.most(layout.integer), 1 << layout.mantissa_bits
    digits = bits & unit - 1
    exponent = ((bits - digits).cast(_plain_type(x)) * (1 / unit)).cast(layout.integer)
    return (exponent == 0).where(digits, digits | unit), (exponent == 0).where(1, exponent)


def _plain_type(x: Tensor) -> Any:
    return dtypes.float64 if is_double(x) else dtypes.float32  # in older trees an image has a type of its own
