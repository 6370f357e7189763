"""Products of a few rows with live matrices, as in a decoder's attention. Packing those would not pay."""

import math

from modelkiln.kernels.kernel import FULL_WIDTH, Kernel, Shape, name_of

MOST_ROWS, LANES = 8, 16

_LOOPS = """
typedef float lanes __attribute__((ext_vector_type(16), aligned(4)));
#define EACH_ROW _Pragma("unroll") for (long r = 0; r < ROWS; r++)
#pragma clang fp contract(fast)
"""
_BY_ROWS = """
  EACH_TASK(task, BATCHES * LENGTH) {
    const long batch = task / LENGTH;
    lanes sums[ROWS] = {0};
    for (long k = 0; k < WIDTH; k += 16)
      EACH_ROW sums[r] += *(const lanes *)(a + (batch * ROWS + r) * WIDTH + k) * *(const lanes *)(b + task * WIDTH + k);
    EACH_ROW {
      const __auto_type eight = sums[r].lo + sums[r].hi;
      const __auto_type four = eight.lo + eight.hi;
      const __auto_type two = four.lo + four.hi;
      out[(batch * ROWS + r) * LENGTH + task % LENGTH] = two.x + two.y;
    }
  }
"""
_BY_COLUMNS = """
  EACH_TASK(task, BATCHES * WIDTH / 16) {
    const long batch = task / (WIDTH / 16), k = task % (WIDTH / 16) * 16;
    lanes sums[ROWS] = {0};
    for (long n = 0; n < LENGTH; n++)
      EACH_ROW sums[r] += a[(batch * ROWS + r) * LENGTH + n] * *(const lanes *)(b + (batch * LENGTH + n) * WIDTH + k);
    EACH_ROW *(lanes *)(out + (batch * ROWS + r) * WIDTH + k) = sums[r];
  }
"""


def multiply(rows: int, b: Shape, is_transposed: bool) -> Kernel:
    """`a @ b`, or `a @ b.T`, for each batch. The width of `b` is a multiple of `LANES`."""
    *outer, length, width = b
    batches = math.prod(outer)
    return Kernel(
        name_of("few_rows", batches, rows, length, width, "t" if is_transposed else "n"),
        _BY_ROWS if is_transposed else _BY_COLUMNS,
        (*outer, rows, length if is_transposed else width),
        "float32",
        {"a": "float32", "b": "float32"},
        {"BATCHES": batches, "ROWS": rows, "LENGTH": length, "WIDTH": width},
        preamble=_LOOPS + FULL_WIDTH,
        operations=2 * rows * math.prod(b),
        tasks=batches * (length if is_transposed else width // LANES),
    )
