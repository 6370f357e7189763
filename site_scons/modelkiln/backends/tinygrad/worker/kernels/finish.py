"""The epilogue that a kernel applies to each sum before it stores it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import cpu_level, has_tensor_cores

# Branch-free, so that a loop over them vectorises. Each gives NaN for NaN.
_CPU_FUNCTIONS = """
#define FUNCTION static inline __attribute__((always_inline))
#pragma clang fp contract(fast)
FUNCTION float exponential(float x) {
  union { float value; unsigned bits; } whole = {x * 1.44269504f + 12582912.f}, power;
  float n = whole.value - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = ((((1.98756915e-4f * r + 1.39819995e-3f) * r + 8.33345191e-3f) * r + 4.16657959e-2f) * r
    + 1.66666655e-1f) * r + 0.5f;
  power.bits = (whole.bits << 23) + 0x3f800000;
  float result = (series * r * r + r + 1) * power.value;
  result = x < -87.f ? 0 : result;
  return x > 88.f ? __builtin_inff() : result;
}
FUNCTION float rounded_product(float a, float b) {
  #pragma clang fp contract(off)
  return a * b;
}
#define magnitude __builtin_fabsf
#define square_root __builtin_sqrtf
"""
_CUDA_FUNCTIONS = """
#define FUNCTION __device__ __forceinline__
#define exponential __expf
#define rounded_product __fmul_rn
#define magnitude fabsf
#define square_root sqrtf
"""
_FUNCTIONS = """
FUNCTION float at_least(float x, float low) { return x < low ? low : x; }
FUNCTION float at_most(float x, float high) { return x > high ? high : x; }
FUNCTION float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
FUNCTION float hyperbolic_tangent(float x) {
  float near_zero = x * (1 + x * x * (x * x * (2.f / 15) - 1.f / 3)), elsewhere = 1 - 2 / (1 + exponential(2 * x));
  return magnitude(x) < 0.1f ? near_zero : elsewhere;
}
FUNCTION float exponential_less_one(float x) {
  float near_zero = x * (1 + x * (0.5f + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120)))));
  float elsewhere = exponential(x) - 1;
  return magnitude(x) < 0.1f ? near_zero : elsewhere;
}
// Abramowitz and Stegun, 7.1.26. Its error is absolute, which does for 1 + erf(x).
FUNCTION float rough_error_function(float x) {
  float t = 1 / (1 + 0.3275911f * magnitude(x));
  float series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  float size = 1 - series * exponential(-x * x);
  return x < 0 ? -size : size;
}
FUNCTION float error_function(float x) {
  float s = x * x, near_zero = x * (1.12837917f + s * (-0.37612639f + s * (0.11283792f - s * 0.02686617f)));
  float elsewhere = rough_error_function(x);
  return s < 0.0625f ? near_zero : elsewhere;
}
"""


def functions() -> str:
    """The C functions that a term may call."""
    if has_tensor_cores():
        return _CUDA_FUNCTIONS + _FUNCTIONS
    # Left to itself, clang vectorises a loop with half of a 512-bit register.
    width = '_Pragma("clang loop vectorize_width(16) interleave_count(1)")' if cpu_level() == "x86-64-v4" else ""
    return f"#define AT_FULL_WIDTH {width}{_CPU_FUNCTIONS}{_FUNCTIONS}"


@dataclass(frozen=True, eq=False)
class Term:
    """A C expression in which `{0}`, `{1}`... are its `arguments`, and `{array}` is its `array`.

    `CHANNEL` is the output's channel, and `PLACE` its index in memory.
    """

    text: str
    arguments: tuple["Term", ...] = ()
    array: Tensor | None = None

    @cached_property
    def parts(self) -> tuple["Term", ...]:
        """Each term that this one needs, once and after its own arguments, and then itself."""
        return (*dict.fromkeys(part for argument in self.arguments for part in argument.parts), self)

    def applied_to(self, start: "Term") -> "Term":
        """This term, with `start` in the place of the sum."""
        made = {SUM: start}
        for part in self.parts:
            made.setdefault(part, Term(part.text, tuple(made[argument] for argument in part.arguments), part.array))
        return made[self]


SUM = Term("(SUM)")


@dataclass(frozen=True)
class Finish:
    """What a kernel stores for each sum, and as which type."""

    term: Term = SUM
    dtype: Any = dtypes.float32

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {f"operand{i}": part.array for i, part in enumerate(self.term.parts) if part.array is not None}

    @property
    def source(self) -> str:
        return self.storing("out[PLACE]")

    def storing(self, target: str) -> str:
        """The definition of the statement `FINISH(sum, channel, place)`, which assigns to `target`."""
        names = {part: f"term{i}" for i, part in enumerate(self.term.parts)}
        steps = (
            f"float {name} = {part.text.format(*map(names.get, part.arguments), array=f'operand{i}')};"
            for i, (part, name) in enumerate(names.items())
        )
        store = f"{target} = {names[self.term]};"
        return f"{functions()}#define FINISH(SUM, CHANNEL, PLACE) {{ {' '.join(steps)} {store} }}\n"
