"""Integer arithmetic that wraps around, as onnxruntime's does.

tinygrad and C's compilers both assume that a sum never overflows, and move comparisons across it. So the arithmetic is
unsigned, and its result is hidden from tinygrad's analysis of ranges.
"""

import operator
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors

_UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}


def wrapping(operation: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Apply sums and products to integers of one type."""
    dtype = operands[0].dtype
    wide = _UNSIGNED[max(dtype.itemsize, 4)]
    return low_bits(operation(*(operand.cast(wide) for operand in operands)), dtype)


def low_bits(x: Tensor, dtype: Any) -> Tensor:
    """Convert an integer to a type that may not hold it."""
    bits = x.cast(_UNSIGNED[dtype.itemsize])
    bits = bits | (bits & 1)  # the same number, of which tinygrad knows nothing
    return bits if bits.dtype == dtype else bits.bitcast(dtype)


def negated(x: Tensor) -> Tensor:
    return wrapping(operator.sub, tensors.filled_like(x, 0), x)


def quotient(a: Tensor, b: Tensor) -> Tensor:
    """The quotient, rounded toward zero."""
    divisor = _safe_divisor(b)
    # Where a tree has `idiv`, its `div` may go through floats.
    result = a.idiv(divisor) if hasattr(a, "idiv") else a.div(divisor, rounding_mode="trunc")
    return result if dtypes.is_unsigned(a.dtype) else (b == -1).where(negated(a), result)


def remainder(a: Tensor, b: Tensor, has_sign_of_dividend: bool) -> Tensor:
    rest = wrapping(lambda a, times, b: a - times * b, a, quotient(a, b), b)
    if has_sign_of_dividend or dtypes.is_unsigned(a.dtype):
        return rest
    return ((rest != 0) & ((rest < 0) != (b < 0))).where(wrapping(operator.add, rest, b), rest)


def _safe_divisor(b: Tensor) -> Tensor:
    """Replace 0, and -1, by which the least integer overflows. Both crash, even in a branch that is not taken."""
    return ((b == 0) if dtypes.is_unsigned(b.dtype) else (b == 0) | (b == -1)).where(tensors.filled_like(b, 1), b)


def from_float(x: Tensor, dtype: Any) -> Tensor:
    """Truncate. The standard leaves a value out of range open, and it is converted as x86-64 does."""
    if dtype == dtypes.uint64:
        return x.cast(dtype)
    wide = dtypes.int64 if dtype in (dtypes.int64, dtypes.uint32) else dtypes.int32
    x = x.float() if x.dtype.itemsize < 4 else x
    fits = (x > float(tensors.least(wide))) & (x < -float(tensors.least(wide)))
    whole = fits.where(x.cast(wide), tensors.least(wide)).cast(wide)
    return whole if wide == dtype else low_bits(whole, dtype)
