"""CUDA C that loads the operands of NVIDIA's matrix instructions, and multiplies them.

Each lane loads 16 bytes of each operand straight into its fragments. That reorders the terms of a sum, which is
harmless because both operands are reordered alike.
"""

import math

from modelkiln.kernels.cuda.runs import RUNS
from modelkiln.kernels.kernel import BYTE_SIZES, BYTES
from modelkiln.kernels.machine import Machine

# By the type of the activations: the shape of one instruction, the types of its sums and operands, and its constraint.
_INSTRUCTIONS = {
    "float16": ("k16", "f32.f16.f16", "f32", "f"),
    "float32": ("k8", "f32.tf32.tf32", "f32", "f"),
    "int8": ("k32", "s32.s8.s8", "s32", "r"),
    "uint8": ("k32", "s32.u8.s8", "s32", "r"),
}
_EXACT = """
struct Sums {
  Sum of[4] = {};
  __device__ Sum operator[](int i) const { return of[i]; }
};
FUNCTION void accumulate(Sums &sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_add(sums.of, a, b0, b1);
}
"""
_HALVES = """
FUNCTION unsigned rounded(float value) { __fp16 half; half = value; return half.bits; }
template <typename One> FUNCTION uint4 packed(One one) {
  return {one(0) | one(1) << 16, one(2) | one(3) << 16, one(4) | one(5) << 16, one(6) | one(7) << 16};
}
"""
# The instruction reads 11 of a float's 24 bits. Two more products, of the remaining bits, bring that to about 21.
_FLOATS = """
struct Sums {
  float of[4] = {}, rest[4] = {};
  // What is left over of an infinity is NaN.
  __device__ float operator[](int i) const { return of[i] - of[i] == 0 ? of[i] + rest[i] : of[i]; }
};
FUNCTION unsigned high(unsigned bits) { return bits & 0xffffe000; }
FUNCTION unsigned low(unsigned bits) { return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits))); }
FUNCTION void accumulate(Sums &sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_add(sums.of, {high(a[0]), high(a[1]), high(a[2]), high(a[3])}, high(b0), high(b1));
  if (ONLY_TF32) return;
  multiply_add(sums.rest, {low(a[0]), low(a[1]), low(a[2]), low(a[3])}, high(b0), high(b1));
  multiply_add(sums.rest, {high(a[0]), high(a[1]), high(a[2]), high(a[3])}, low(b0), low(b1));
}
#define rounded __float_as_uint
template <typename One> FUNCTION uint4 packed(One one) { return {one(0), one(1), one(2), one(3)}; }
"""
_EITHER = """
// The terms of a sum that a warp takes at once.
#define STEP (4 * RUN)
// Sixteen rows, of which a lane has an upper and a lower one, times eight columns.
FUNCTION void multiply_step(Sums &sums, uint4 upper, uint4 lower, uint4 column) {
  accumulate(sums, {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
  accumulate(sums, {upper.z, lower.z, upper.w, lower.w}, column.z, column.w);
}
// A run of values from term `k` of a sum on, N at a time. `place` gives a term's index, and `moved` finds it. Where
// the index is -1, the bits are those of `padding`.
template <int N, typename T, typename Place, typename Moved>
FUNCTION uint4 run_from(const T *from, int k, Place place, Moved moved, unsigned padding = 0) {
  typedef typename Loaded<T, N>::Word Word;
  unsigned words[4] = {};
  UNROLLED for (int i = 0; i < RUN; i += N) {
    const int at = place(k + i), byte = i * sizeof(T);
    const Loaded<T, N> piece = load<N>(from + moved(max(at, 0)));
    UNROLLED for (int w = 0; w < piece.COUNT; w++)
      words[byte / 4 + w] |= (unsigned)(at >= 0 ? piece.words.of[w] : (Word)padding) << byte % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}
"""


def run_length(dtype: str) -> int:
    """How many values a lane loads for one step."""
    return 16 // BYTE_SIZES[dtype]


def piece_length(dtype: str, adjacent: int) -> int:
    """How many of those it can load at once, if values lie together in aligned groups of `adjacent`."""
    return math.gcd(run_length(dtype), adjacent)


def warp_instruction(dtype: str) -> str:
    """`Sum`, and `multiply_add`, with which a warp adds the product of 16 rows and 8 columns to its sums."""
    depth, types, result, register = _INSTRUCTIONS[dtype]
    sums = ", ".join(f'"+{register}"(sums[{i}])' for i in range(4))
    return f"""typedef {"int" if dtype in BYTES else "float"} Sum;
FUNCTION void multiply_add(Sum *sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {{
  asm("mma.sync.aligned.m16n8{depth}.row.col.{types}.{result} "
    "{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"
    : {sums} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}}
"""


def warpgroup_instruction(dtype: str, width: int) -> str:
    """As `warp_instruction`, for Hopper's four warps, 64 rows and `width` columns. It does not wait for the result."""
    (depth, types, _, register), count = _INSTRUCTIONS[dtype], width // 2
    places, sums = ",".join(f"%{i}" for i in range(count)), ", ".join(f'"+{register}"(sums[{i}])' for i in range(count))
    operands = f"%{count}, %{count + 1}, {'1' if dtype in BYTES else '1, 1, 1, 0, 0'}"
    return f"""typedef {"int" if dtype in BYTES else "float"} Sum;
#define KEEP_IN_ORDER(sum) asm volatile("" : "+{register}"(sum) :: "memory")
FUNCTION void multiply_add(Sum *sums, unsigned long long a, unsigned long long b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}{depth}.{types} {{{places}}}, {operands};"
    : {sums} : "l"(a), "l"(b));
}}
"""


def source(machine: Machine, dtype: str) -> str:
    floats = f"#define ONLY_TF32 {int(machine.allows_tf32)}{_FLOATS}"
    sums = {"float32": floats, "float16": _EXACT + _HALVES}.get(dtype, _EXACT)
    return f"{RUNS}#define RUN {run_length(dtype)}\n{warp_instruction(dtype)}{sums}{_EITHER}"
