"""Sizes that are known only at run time, as linear forms in live counts. So `n + (20 - n)` is the plain number 20."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from tinygrad import Tensor, dtypes

# Sizes are computed in int32, so one that may reach this is an ordinary tensor.
LARGEST = 1 << 30


@dataclass(frozen=True, eq=False)
class Count:
    """A live int32 scalar from `low` to `high`. `derived` holds the sizes made from it, so that each is made once."""

    tensor: Tensor
    low: int
    high: int
    derived: dict[Any, "Length"] = field(default_factory=dict)


@dataclass(frozen=True)
class Size:
    """`constant` plus each count times its factor. Arithmetic gives an int once no count is left."""

    constant: int
    terms: tuple[tuple[Count, int], ...]

    @cached_property
    def tensor(self) -> Tensor:
        return sum((count.tensor * factor for count, factor in self.terms), tensor_of(self.constant))

    def __add__(self, other: "Length") -> "Length":
        if not isinstance(other, Size):
            return Size(self.constant + int(other), self.terms)
        factors = dict(self.terms)
        for count, factor in other.terms:
            factors[count] = factors.get(count, 0) + factor
        terms, constant = tuple(term for term in factors.items() if term[1]), self.constant + other.constant
        return Size(constant, terms) if terms else constant

    def __mul__(self, other: "Length") -> "Length":
        if isinstance(other, Size):
            ends = [a * b for a in (low(self), high(self)) for b in (low(other), high(other))]
            return _derived("times", self, other, self.tensor * other.tensor, min(ends), max(ends))
        scaled = tuple((count, factor * int(other)) for count, factor in self.terms)
        return Size(self.constant * int(other), scaled) if other else 0

    def __neg__(self) -> "Length":
        return self * -1

    def __sub__(self, other: "Length") -> "Length":
        return self + -other

    def __rsub__(self, other: int) -> "Length":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Length: TypeAlias = int | Size


def counted(tensor: Tensor, least: int, most: int) -> Length:
    return Size(0, ((Count(tensor.reshape(()).int().contiguous(), least, most), 1),)) if least < most else most


def low(size: Length) -> int:
    if not isinstance(size, Size):
        return size
    return size.constant + sum(min(count.low * factor, count.high * factor) for count, factor in size.terms)


def high(size: Length) -> int:
    return -low(-size)


def tensor_of(size: Length) -> Tensor:
    return size.tensor if isinstance(size, Size) else Tensor(size, dtype=dtypes.int32)


def minimum(a: Length, b: Length) -> Length:
    if high(a - b) <= 0 or high(b - a) <= 0:
        return a if high(a - b) <= 0 else b
    return _derived("least", a, b, tensor_of(a).minimum(tensor_of(b)), min(low(a), low(b)), min(high(a), high(b)))


def maximum(a: Length, b: Length) -> Length:
    return -minimum(-a, -b)


def quotient(a: Length, b: Length) -> Length:
    """`a // b`, for sizes that are not negative."""
    if not isinstance(b, Size):
        if not isinstance(a, Size):
            return a // b
        if all(factor % b == 0 for _, factor in a.terms):
            return Size(a.constant // b, tuple((count, factor // b) for count, factor in a.terms))
    elif a == b * (ratio := high(a) // high(b)):
        return ratio
    tensor = tensor_of(a) // tensor_of(b).maximum(1)
    return _derived("over", a, b, tensor, low(a) // max(high(b), 1), high(a) // max(low(b), 1))


def broadcast(a: Length, b: Length) -> Length:
    """The size of two axes together, given that they are equal or one is 1."""
    if a == b or b == 1 or a == 1:
        return b if a == 1 else a
    if not isinstance(a, Size) or not isinstance(b, Size):
        return b if isinstance(a, Size) else a
    return _derived("with", a, b, (a.tensor == 1).where(b.tensor, a.tensor), min(low(a), low(b)), max(high(a), high(b)))


def either(condition: Tensor, a: Length, b: Length) -> Length:
    if a == b:
        return a
    return counted(condition.where(tensor_of(a), tensor_of(b)), min(low(a), low(b)), max(high(a), high(b)))


def _derived(how: str, a: Length, b: Length, tensor: Tensor, least: int, most: int) -> Length:
    first = next(size for size in (a, b) if isinstance(size, Size)).terms[0][0]
    return first.derived.setdefault((how, a, b), counted(tensor, least, most))
