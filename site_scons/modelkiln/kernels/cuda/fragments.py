"""CUDA C that loads the operands of NVIDIA's matrix instructions, and multiplies them.

Each lane loads 16 bytes of each operand straight into its fragments. That reorders the terms of a sum, which is
harmless because both operands are reordered alike.
"""

from modelkiln.kernels.machine import Machine

_HALVES = """
#define RUN 8
typedef __fp16 Element;
struct Sums {
  float of[4] = {};
  __device__ float operator[](int i) const { return of[i]; }
};
FUNCTION void multiply_add(Sums &sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
    : "+f"(sums.of[0]), "+f"(sums.of[1]), "+f"(sums.of[2]), "+f"(sums.of[3])
    : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
FUNCTION unsigned bits_of(__fp16 value) { return value.bits; }
FUNCTION unsigned rounded(float value) { __fp16 half; half = value; return half.bits; }
template <typename One> FUNCTION uint4 packed(One one) {
  return {one(0) | one(1) << 16, one(2) | one(3) << 16, one(4) | one(5) << 16, one(6) | one(7) << 16};
}
"""
# The instruction reads 11 of a float's 24 bits. Two more products, of the remaining bits, bring that to about 21.
_FLOATS = """
#define RUN 4
typedef float Element;
struct Sums {
  float of[4] = {}, rest[4] = {};
  // What is left over of an infinity is NaN.
  __device__ float operator[](int i) const { return of[i] - of[i] == 0 ? of[i] + rest[i] : of[i]; }
};
FUNCTION void tf32(float *sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
    : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
    : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
FUNCTION unsigned high(unsigned bits) { return bits & 0xffffe000; }
FUNCTION unsigned low(unsigned bits) { return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits))); }
FUNCTION void multiply_add(Sums &sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  tf32(sums.of, high(a0), high(a1), high(a2), high(a3), high(b0), high(b1));
  if (ONLY_TF32) return;
  tf32(sums.rest, low(a0), low(a1), low(a2), low(a3), high(b0), high(b1));
  tf32(sums.rest, high(a0), high(a1), high(a2), high(a3), low(b0), low(b1));
}
#define bits_of __float_as_uint
#define rounded __float_as_uint
template <typename One> FUNCTION uint4 packed(One one) { return {one(0), one(1), one(2), one(3)}; }
"""
_EITHER = """
// The terms of a sum that a warp takes at once.
#define STEP (4 * RUN)
// Sixteen rows, of which a lane has an upper and a lower one, times eight columns.
FUNCTION void multiply_step(Sums &sums, uint4 upper, uint4 lower, uint4 column) {
  multiply_add(sums, upper.x, lower.x, upper.y, lower.y, column.x, column.y);
  multiply_add(sums, upper.z, lower.z, upper.w, lower.w, column.z, column.w);
}
// A run of values from term `k` of a sum on. `place` gives a term's index, or -1 for a zero, and `moved` finds it.
template <bool IN_RUNS, typename Place, typename Moved>
FUNCTION uint4 run_from(const Element *restrict from, int k, Place place, Moved moved) {
  if (IN_RUNS) {
    int at = place(k);
    uint4 values = *(const uint4 *)(from + moved(max(at, 0)));
    return at >= 0 ? values : uint4{0, 0, 0, 0};
  }
  return packed([&](int i) {
    int at = place(k + i);
    unsigned bits = bits_of(from[moved(max(at, 0))]);
    return at >= 0 ? bits : 0u;
  });
}
"""


def run_length(dtype: str) -> int:
    """How many values a lane loads at once."""
    return 8 if dtype == "float16" else 4


def source(machine: Machine, dtype: str) -> str:
    return (_HALVES if dtype == "float16" else f"#define ONLY_TF32 {int(machine.allows_tf32)}{_FLOATS}") + _EITHER
