"""Reductions, softmax and normalization along the last axis, and running totals along any."""

import math

from modelkiln.kernels.epilogue import math_functions
from modelkiln.kernels.kernel import FULL_WIDTH, Array, Kernel, Shape, name_of
from modelkiln.kernels.machine import Machine

# A long sum is taken in stages, so that its error does not grow with its length.
_LOOPS = """
#define EACH_ROW _Pragma("clang fp reassociate(on)") EACH_TASK(row, ROWS)
#define EACH AT_FULL_WIDTH for (long i = 0, at = row * WIDTH; i < WIDTH; i++, at++)
#define ADD_UP(term) ({ double total = 0; \\
  for (long start = row * WIDTH, end = start + WIDTH; start < end; start += 4096) { float sum = 0; \\
    const long length = WIDTH <= 4096 ? WIDTH : end - start < 4096 ? end - start : 4096; \\
    SUMMING for (long at = start; at < start + length; at++) sum += term; \\
    total += sum; } \\
  (float)total; })
// Over integers that sort as the floats do, because that loop vectorizes. NaN is the greatest.
#define GREATEST(term) ({ union { float value; int bits; } number; int largest = -2147483647 - 1; \\
  SUMMING for (long at = row * WIDTH; at < (row + 1) * WIDTH; at++) { number.value = term; \\
    int rank = number.value != number.value ? 2147483647 : number.bits ^ (number.bits >> 31 & 2147483647); \\
    largest = rank > largest ? rank : largest; } \\
  number.bits = largest ^ (largest >> 31 & 2147483647); number.value; })
// Defined outside the kernel's body, so that the compiler never reassociates this subtraction.
FUNCTION float deviation(float x, float mean) { return x - mean; }
// For a number from 1 on, or NaN.
FUNCTION float logarithm(float x) {
  union { float value; int bits; } number = {x};
  const int exponent = (number.bits >> 23) - 127;
  number.bits -= exponent << 23;
  double ratio = (number.value - 1.0) / (number.value + 1.0), series = 0;
  for (int odd = 17; odd > 0; odd -= 2) series = series * ratio * ratio + 2.0 / odd;
  return x == x ? exponent * 0.6931471805599453 + ratio * series : x;
}
"""
_SOFTMAX = """
  EACH_ROW {
    const float most = GREATEST(x[at]), share = 1 / ADD_UP(out[at] = exponential(x[at] - most));
    EACH out[at] *= share;
  }
"""
_LOG_SOFTMAX = """
  EACH_ROW {
    const float most = GREATEST(x[at]), shift = logarithm(ADD_UP(exponential(x[at] - most)));
    EACH out[at] = deviation(deviation(x[at], most), shift);
  }
"""
_NORM = """
  EACH_ROW {
    const float mean = ADD_UP(x[at]) / WIDTH, squares = ADD_UP(deviation(x[at], mean) * deviation(x[at], mean));
    const float inverse = 1 / square_root(squares / WIDTH + EPSILON);
    EACH out[at] = deviation(x[at], mean) * inverse * scale[CHANNEL] + bias[CHANNEL];
  }
"""
REDUCTIONS = {
    "Max": "GREATEST(x[at])",
    "Mean": "ADD_UP(x[at]) / WIDTH",
    "Min": "-GREATEST(-x[at])",
    "Sum": "ADD_UP(x[at])",
}
# A task is a block of columns. A long run of floats is totalled in double precision.
_RUNNING = """
  const long blocks = (COLUMNS + BLOCK - 1) / BLOCK;
  EACH_TASK(task, OUTER * blocks) {
    const long first = task % blocks * BLOCK, width = first + BLOCK <= COLUMNS ? BLOCK : COLUMNS % BLOCK;
    TOTAL totals[BLOCK];
    for (long c = 0; c < BLOCK; c++) totals[c] = NEUTRAL;
    for (long step = 0; step < LENGTH; step++) {
      const long at = (task / blocks * LENGTH + (REVERSE ? LENGTH - 1 - step : step)) * COLUMNS + first;
      for (long c = 0; c < (COLUMNS % BLOCK ? width : BLOCK); c++) {
        const TOTAL before = totals[c];
        totals[c] = before OPERATOR (TOTAL)x[at + c];
        out[at + c] = EXCLUSIVE ? before : totals[c];
      }
    }
  }
"""
_LONGEST_IN_FLOAT32 = 256


def softmax(machine: Machine, x: Array, is_log: bool = False) -> Kernel:
    return _by_row(machine, "log_softmax" if is_log else "softmax", _LOG_SOFTMAX if is_log else _SOFTMAX, x, x.shape)


def layer_norm(machine: Machine, x: Array, epsilon: float, is_by_row: bool = False) -> Kernel:
    """The scale and the bias have a number for each column, or else for each place along the second last axis."""
    macros = f"#define EPSILON {float(epsilon)!r}f\n#define CHANNEL {f'row % {x.shape[-2]}' if is_by_row else 'i'}"
    return _by_row(
        machine, "instance_norm" if is_by_row else "layer_norm", _NORM, x, x.shape, ("scale", "bias"), macros
    )


def reduce(machine: Machine, x: Array, kind: str) -> Kernel:
    return _by_row(machine, f"row_{kind.lower()}", f"EACH_ROW out[row] = {REDUCTIONS[kind]};", x, x.shape[:-1])


def _by_row(
    machine: Machine, kind: str, body: str, x: Array, shape: Shape, vectors: tuple[str, ...] = (), macros: str = ""
) -> Kernel:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    # Several sums at once hide each addition's latency, where the row is long enough to fill them.
    hint = f"clang loop vectorize_width({machine.vector_floats}) interleave_count({4 if width >= 256 else 1})"
    return Kernel(
        name_of(kind, rows, width),
        body,
        shape,
        "float32",
        dict.fromkeys(("x", *vectors), "float32"),
        {"ROWS": rows, "WIDTH": width},
        preamble=f'{math_functions(machine)}#define SUMMING _Pragma("{hint}"){_LOOPS}{macros}\n{FULL_WIDTH}',
        operations=8 * rows * width,
        tasks=rows,
    )


def running(x: Array, axis: int, is_product: bool, exclusive: int, reverse: int) -> Kernel:
    """CumSum or CumProd, for floats and integers of 32 or 64 bits."""
    outer, length, columns = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    # A product stays in its own type, so that it overflows where the graph's does.
    is_short = x.dtype == "float32" and (is_product or length <= _LONGEST_IN_FLOAT32)
    total, block = "unsigned long" if "int" in x.dtype else "float" if is_short else "double", min(columns, 64)
    sizes = {"OUTER": outer, "LENGTH": length, "COLUMNS": columns, "BLOCK": block}
    return Kernel(
        name_of("running", outer, length, columns),
        _RUNNING,
        x.shape,
        x.dtype,
        {"x": x.dtype},
        {**sizes, "NEUTRAL": is_product, "EXCLUSIVE": exclusive, "REVERSE": reverse},
        preamble=f"#define TOTAL {total}\n#define OPERATOR {'*' if is_product else '+'}\n{FULL_WIDTH}",
        operations=16 * outer * length * columns,
        tasks=outer * -(-columns // block),
    )
