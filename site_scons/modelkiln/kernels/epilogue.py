"""An epilogue: the elementwise arithmetic that a kernel applies to each sum before storing it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from modelkiln.kernels.machine import Machine

QUANTIZING = """
#define LESSER(a, b) (a < b ? a : b)
#define GREATER(a, b) (a > b ? a : b)
// Adding 1.5 * 2^23 rounds half to even. NaN gives the least number.
static inline __attribute__((always_inline)) int quantized(float steps, int zero, int least, int most) {
  #pragma clang fp contract(off)
  const float low = least - zero, high = most - zero, above = GREATER(steps, low);
  union { float value; int bits; } whole = {LESSER(above, high) + 12582912.f};
  return whole.bits + (zero - 0x4b400000);
}
static inline __attribute__((always_inline)) float byte_scale(float low, float high) {
  return high == low ? 1 : (high - low) / 255;
}
"""
# These have no branches, so that loops over them vectorize. Each returns NaN for NaN.
_CPU_FUNCTIONS = """
#define FUNCTION static inline __attribute__((always_inline))
#pragma clang fp contract(fast)
// 2^(n + r * unit), where `shifted` is n + 1.5 * 2^23. At -127 and 128 the exponent's bits are those of zero and of
// infinity. The polynomials here are evaluated in pairs of terms, as one long chain would leave the processor waiting.
FUNCTION float scaled_series(float shifted, float r, float unit) {
  union { float value; unsigned bits; } whole = {shifted}, power;
  const float s = r * r, square = unit * unit;
  power.bits = (whole.bits << 23) + 0x3f800000;
  const float low = square * 0.24022242f + r * (square * unit * 0.0555073375f);
  const float high = square * square * 0.00967151667f + r * (square * square * unit * 0.00132647387f);
  return ((1 + r * (unit * 0.693146978f)) + s * (low + s * high)) * power.value;
}
FUNCTION float power_of_two(float x) { return scaled_series(x + 12582912.f, x - (x + 12582912.f - 12582912.f), 1); }
FUNCTION float exponential(float x) {
  const float above = GREATER(-88.f, x), limited = LESSER(88.7f, above);
  const float shifted = limited * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  return scaled_series(shifted, limited - n * 0.693359375f + n * 2.12194440e-4f, 1.44269504f);
}
FUNCTION float rounded_product(float a, float b) {
  #pragma clang fp contract(off)
  return a * b;
}
#define reciprocal(x) (1 / (x))
#define in_steps(x, scale) ((x) / (scale))
#define magnitude __builtin_fabsf
#define square_root __builtin_sqrtf
"""
_CUDA_FUNCTIONS = """
#define FUNCTION __device__ __forceinline__
#define exponential __expf
FUNCTION float power_of_two(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
// Within one unit in the last place, and zero in place of a subnormal number.
FUNCTION float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
#define rounded_product __fmul_rn
#define in_steps(x, scale) __fmul_rn(x, reciprocal(scale))
// Adding 1.5 * 2^23 rounds half to even. NaN gives the least number.
FUNCTION float quantized(float steps, float zero, float least, float most) {
  return (fminf(fmaxf(steps, least - zero), most - zero) + 12582912.f) + (zero - 12582912.f);
}
#define magnitude fabsf
#define square_root sqrtf
"""
_FUNCTIONS = """
FUNCTION float at_least(float x, float low) { return x < low ? low : x; }
FUNCTION float at_most(float x, float high) { return x > high ? high : x; }
FUNCTION float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }
FUNCTION float hyperbolic_tangent(float x) {
  float near_zero = x * (1 + x * x * (x * x * (2.f / 15) - 1.f / 3)), elsewhere = 1 - 2 / (1 + exponential(2 * x));
  return magnitude(x) < 0.1f ? near_zero : elsewhere;
}
FUNCTION float exponential_less_one(float x) {
  float near_zero = x * (1 + x * (0.5f + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120)))));
  float elsewhere = exponential(x) - 1;
  return magnitude(x) < 0.1f ? near_zero : elsewhere;
}
// 1 - erf(|x|), within 2e-7. The polynomial is a minimax fit of its logarithm, and reaches -127 at the limit.
FUNCTION float tail_of_error_function(float x) {
  const float a = at_most(magnitude(x), 7.499f), s = a * a;
  const float low = (-1.62791011f - a * 0.918389762f) + s * (-0.148632053f + a * 0.0286381722f);
  const float high = (-0.00127790933f - a * 0.00114170359f) + s * (0.000325587806f - a * 2.9189987e-5f);
  return power_of_two(a * (low + s * s * high));
}
FUNCTION float one_plus_error_function(float x) {
  float tail = tail_of_error_function(x), rest = 2 - tail;
  return x < 0 ? tail : rest;
}
FUNCTION float error_function(float x) {
  float s = x * x, near_zero = x * (1.12837917f + s * (-0.37612639f + s * (0.11283792f - s * 0.02686617f)));
  float size = 1 - tail_of_error_function(x), elsewhere = x < 0 ? -size : size;
  return s < 0.0625f ? near_zero : elsewhere;
}
"""


def math_functions(machine: Machine) -> str:
    """The definitions of the C functions that an expression may call."""
    if machine.runs_cuda:
        return _CUDA_FUNCTIONS + _FUNCTIONS
    # By default, clang vectorizes a loop with only half of a 512-bit register.
    width = '_Pragma("clang loop vectorize_width(16) interleave_count(1)")' if machine.vector_floats == 16 else ""
    return f"#define AT_FULL_WIDTH {width}{QUANTIZING}{_CPU_FUNCTIONS}{_FUNCTIONS}"


@dataclass(frozen=True, eq=False)
class Expression:
    """A C expression in which `{0}`, `{1}`... stand for its `arguments`, and `{array}` for its `array`.

    `CHANNEL` is the output element's channel, and `PLACE` is that element's index in memory.
    """

    text: str
    arguments: tuple["Expression", ...] = ()
    # An extra input of the kernel. Only its `dtype` is used here.
    array: Any = None

    @cached_property
    def parts(self) -> tuple["Expression", ...]:
        """All subexpressions in evaluation order, each listed once, ending with this one."""
        return (*dict.fromkeys(part for argument in self.arguments for part in argument.parts), self)

    @property
    def arrays(self) -> list[Any]:
        return [part.array for part in self.parts if part.array is not None]

    def applied_to(self, start: "Expression") -> "Expression":
        """This expression with `start` substituted for the sum."""
        return self.replacing(SUM, start)

    def replacing(self, old: "Expression", new: "Expression") -> "Expression":
        copies = {old: new}
        for part in self.parts:
            arguments = tuple(copies[each] for each in part.arguments)
            copies.setdefault(
                part, part if arguments == part.arguments else Expression(part.text, arguments, part.array)
            )
        return copies[self]


SUM = Expression("(SUM)")
LOOKED_UP = "{array}_table[__float_as_uint({0} + 12582912.f) % 256]"


def averaged(divisors: Any) -> Expression:
    """An average pool's sum, divided by the number of cells in its window. There is one divisor for each pixel."""
    return Expression("{0} / {array}[pixel % (OUT_H * OUT_W)]", (SUM,), divisors)


def looked_up(table: Any, byte: Expression) -> Expression:
    """In a GPU's pipelined product, an entry of 256 floats. A negative byte counts from their end."""
    return Expression(LOOKED_UP, (byte,), table)


@dataclass(frozen=True)
class Epilogue:
    """The expression that a kernel stores for each sum, and the type that it is stored as."""

    expression: Expression = SUM
    dtype: str = "float32"

    @property
    def inputs(self) -> dict[str, str]:
        """The kernel's extra inputs, in the order of the expression's `arrays`."""
        parts = enumerate(self.expression.parts)
        return {f"operand{i}": part.array.dtype for i, part in parts if part.array is not None}

    @property
    def tables(self) -> tuple[str, ...]:
        """Those of the inputs in which results are looked up."""
        return tuple(f"operand{i}" for i, part in enumerate(self.expression.parts) if part.text == LOOKED_UP)

    def source(self, machine: Machine, target: str = "out[PLACE]") -> str:
        """The definition of the statement `EPILOGUE(sum, channel, place)`, which assigns to `target`."""
        names = {part: f"term{i}" for i, part in enumerate(self.expression.parts)}
        # An integer result must not pass through a float.
        types = {self.expression: "int"} if "int" in self.dtype else {}
        steps = " ".join(
            f"{types.get(part, 'float')} {name} = "
            f"{part.text.format(*map(names.get, part.arguments), array=f'operand{i}')};"
            for i, (part, name) in enumerate(names.items())
        )
        store = f"{target} = {names[self.expression]};"
        return f"{math_functions(machine)}#define EPILOGUE(SUM, CHANNEL, PLACE) {{ {steps} {store} }}\n"
