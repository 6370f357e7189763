"""Costly functions of one float32, and conversions between float32 and float16, over a whole tensor.

An epilogue's functions trade the last digits and the ends of the range for speed. These keep both, as the lowerings do.
"""

import functools

from modelkiln.kernels.epilogue import math_functions
from modelkiln.kernels.kernel import FULL_WIDTH, Kernel, Shape, name_of
from modelkiln.kernels.machine import Machine

# A least-squares fit of erfc(x) * exp(x * x) / t, in t = 1 / (1 + x / 2), from 0 to 10.
ERFC = (
    0.282077104, 0.282562594, 0.241550218, 0.209643591, -0.0450786006, 0.307874404, -0.515953869, 0.299782948,
    -0.0624585816,
)  # fmt: skip
PI_BITS = 2000
_TASK = 1024
# From 2 to this power on, an angle is reduced by whole-number arithmetic, one element at a time.
_LARGE_ANGLE = 16

_FUNCTIONS = """
typedef union { float value; int bits; } Bits;
#define signed_as __builtin_copysignf
// The power of two is applied in halves, so that the result can overflow or be subnormal.
FUNCTION float exact_exponential(float x) {
  const float limited = at_most(at_least(x, -104.f), 89.f);
  const Bits shifted = {limited * 1.44269504f + 12583166.f};  // its last bits are the power, and twice a float's bias
  const float n = shifted.value - 12583166.f, r = limited - n * 0.693359375f + n * 2.12194440e-4f, s = r * r;
  const float rest = (0.5f + r * (1.f / 6)) + s * ((1.f / 24 + r * (1.f / 120)) + s * (1.f / 720 + r * (1.f / 5040)));
  const unsigned power = shifted.bits;
  const Bits first = {.bits = power << 22 & 0x7f800000}, second = {.bits = (power << 23) - first.bits};
  return rounded_product(1 + (r + s * rest), first.value) * second.value;
}
FUNCTION float exact_sigmoid(float x) {
  const float small = exact_exponential(-magnitude(x));
  return (x < 0 ? small : 1) / (1 + small);
}
FUNCTION float exact_tanh(float x) {
  // Near zero it is the start of Lambert's continued fraction. Both forms share one division.
  const float s = x * x, grown = exponential(2 * magnitude(x));
  const float above = s < 0.5f ? x * s * (315 + s * 14) : 2, below = s < 0.5f ? 945 + s * (420 + s * 15) : grown + 1;
  return s < 0.5f ? x - above / below : signed_as(1 - above / below, x);
}
FUNCTION float exact_erfc(float x) {
  const float t = 1 / (1 + 0.5f * magnitude(x));
  return exact_exponential(-rounded_product(x, x)) * t * ERFC(t);
}
FUNCTION float exact_erf(float x) {
  const float s = x * x, tail = -0.0268661707f + s * (0.00522397763f + s * (-0.000854832702f + s * 0.000120553330f));
  const float near_zero = x * (1.12837917f + s * (-0.376126389f + s * (0.112837917f + s * tail)));
  return s < 0.4f ? near_zero : signed_as(1 - exact_erfc(x), x);
}
FUNCTION float exact_gelu(float x) {
  const float tail = 0.5f * exact_erfc(x * 0.70710678f);
  return x * (x < 0 ? tail : 1 - tail);
}
// The arcsine of x, or past a half that of sqrt((1 - |x|) / 2), by Taylor's series.
FUNCTION float folded_arcsine(float x) {
  const float s = magnitude(x) > 0.5f ? 0.5f - 0.5f * magnitude(x) : x * x, root = square_root(s);
  const float a = magnitude(x) > 0.5f ? root : x;
  const float tail = 63.f / 2816 + s * (231.f / 13312 + s * (143.f / 10240 + s * (6435.f / 557056 + s * 0.0125f)));
  return a + a * s * (1.f / 6 + s * (3.f / 40 + s * (5.f / 112 + s * (35.f / 1152 + s * tail))));
}
FUNCTION float exact_asin(float x) {
  const float a = folded_arcsine(x);
  return magnitude(x) > 0.5f ? signed_as(1.57079637f - (2 * a + 4.37113883e-8f), x) : a;
}
FUNCTION float exact_acos(float x) {
  const float a = folded_arcsine(x);
  const float near_ends = x > 0 ? 2 * a : 3.14159274f - (2 * a + 8.74227766e-8f);
  return magnitude(x) > 0.5f ? near_ends : 1.57079637f - (a + 4.37113883e-8f);
}
// The sine of so many quarter turns and `a` radians.
FUNCTION float turned_sine(int turns, float a) {
  const float s = a * a;
  const float sine = a + a * s * (-1.f / 6 + s * (1.f / 120 + s * (-1.f / 5040 + s * (1.f / 362880))));
  const float cosine = 1 + s * (-0.5f + s * (1.f / 24 + s * (-1.f / 720 + s * (1.f / 40320 - s * (1.f / 3628800)))));
  const float size = turns & 1 ? cosine : sine;
  return turns & 2 ? -size : size;
}
FUNCTION float shifted_sine(float x, int quarters) {
  const Bits shifted = {x * 0.636619772f + 12582912.f};
  const double n = shifted.value - 12582912.f;
  return turned_sine(shifted.bits + quarters, x - n * 1.5707963267341256 - n * 6.077100506506192e-11);
}
"""
_EACH = """
  EACH_TASK(task, (SIZE + TASK - 1) / TASK) {
    const long first = task * TASK, last = first + TASK < SIZE ? first + TASK : SIZE;
    int has_large_angle = 0;
    AT_FULL_WIDTH for (long i = first; i < last; i++) {
      const float x = in[i];
      out[i] = FORMULA, has_large_angle |= magnitude(x) >= 1 << LARGE_ANGLE;
    }
    #ifdef QUARTERS
    for (long i = first; has_large_angle && i < last; i++) {
      const Bits angle = {in[i]};
      const int exponent = (angle.bits >> 23 & 255) - 127;
      if (exponent < LARGE_ANGLE || exponent > 127) continue;
      // The angle in quarter turns, with two bits before the point. Whole turns overflow.
      const unsigned long digits = (angle.bits & 0x7fffff) | 0x800000, *factor = two_over_pi[exponent - LARGE_ANGLE];
      const unsigned long size = digits * factor[0] + (unsigned long)((unsigned __int128)digits * factor[1] >> 64);
      const unsigned long turns = angle.bits < 0 ? -size : size;
      out[i] = turned_sine((turns + (1UL << 61) >> 62) + QUARTERS, (long)(turns << 2) * (1.5707963267948966 * 0x1p-64));
    }
    #endif
  }
"""
_CONVERT = """
  typedef __typeof__(*in) given __attribute__((ext_vector_type(8), aligned(2)));
  typedef __typeof__(*out) wanted __attribute__((ext_vector_type(8), aligned(2)));
  EACH_TASK(run, SIZE / 8) ((wanted *)out)[run] = __builtin_convertvector(((const given *)in)[run], wanted);
  if (part + 1 == parts) for (long i = SIZE / 8 * 8; i < SIZE; i++) out[i] = in[i];
"""
# By name, a C expression in `x` and `ALPHA`.
FORMULAS = {
    "Acos": "exact_acos(x)",
    "Asin": "exact_asin(x)",
    "Cos": "shifted_sine(x, 1)",
    "Erf": "exact_erf(x)",
    "Exp": "exact_exponential(x)",
    "Gelu": "exact_gelu(x)",
    "Sigmoid": "exact_sigmoid(x)",
    "Sin": "(x == 0 ? x : shifted_sine(x, 0))",
    "Sqrt": "square_root(x)",
    "Swish": "x * exact_sigmoid(ALPHA * x)",
    "Tanh": "exact_tanh(x)",
    "TanhGelu": "x * exact_sigmoid(1.59576912f * (x + 0.044715f * x * x * x))",
}


@functools.cache
def two_over_pi() -> int:
    """2 / pi with `PI_BITS` bits after the point, from Machin's formula."""

    def arccot(x: int) -> int:
        return sum((-1) ** n * ((1 << PI_BITS) // (x ** (2 * n + 1) * (2 * n + 1))) for n in range(PI_BITS // 4))

    return (1 << 2 * PI_BITS + 1) // (16 * arccot(5) - 4 * arccot(239))


def function(machine: Machine, name: str, alpha: float, size: int) -> Kernel:
    series = functools.reduce(lambda rest, term: f"({term!r}f + t * {rest})", ERFC[-2::-1], f"({ERFC[-1]!r}f)")
    macros = f"#define ERFC(t) {series}\n#define ALPHA {float(alpha)!r}f\n#define FORMULA {FORMULAS[name]}\n"
    if name in ("Cos", "Sin"):
        # An angle is 24 digits times 2^(exponent - 23), and the product has 126 bits after its point.
        factors = ((two_over_pi() >> PI_BITS - exponent - 103) % 2**128 for exponent in range(_LARGE_ANGLE, 128))
        table = ", ".join("{{{}UL, {}UL}}".format(*divmod(factor, 2**64)) for factor in factors)
        macros += f"#define QUARTERS {int(name == 'Cos')}\nstatic const unsigned long two_over_pi[][2] = {{{table}}};\n"
    return Kernel(
        name_of(name.lower(), size),
        _EACH,
        (size,),
        "float32",
        {"in": "float32"},
        {"SIZE": size, "TASK": _TASK, "LARGE_ANGLE": _LARGE_ANGLE},
        preamble=math_functions(machine) + macros + _FUNCTIONS + FULL_WIDTH,
        operations=24 * size,
        tasks=-(-size // _TASK),
    )


def convert(shape: Shape, size: int, given: str, wanted: str) -> Kernel:
    tasks = max(size // _TASK, 1)
    return Kernel(name_of("convert", size), _CONVERT, shape, wanted, {"in": given}, {"SIZE": size}, tasks=tasks)
