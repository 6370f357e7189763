"""Softmax and layer normalization along the last axis, for a CPU or a GPU. On a GPU, one warp handles each row."""

import math

from modelkiln.kernels.epilogue import math_functions
from modelkiln.kernels.kernel import FULL_WIDTH, Array, Grid, Kernel, name_of
from modelkiln.kernels.machine import Machine

_WARPS = 4

_ON_CPU = """
#define EACH_ROW _Pragma("clang fp reassociate(on)") EACH_TASK(row, ROWS)
#define EACH AT_FULL_WIDTH for (long i = 0, at = row * WIDTH; i < WIDTH; i++, at++)
#define sum_of_lanes(own) own
#define largest_of_lanes(own) own
#define KEEP(value) (out[at] = value)
#define KEPT(value) out[at]
"""
_ON_GPU = """
#define EACH_ROW const int row = blockIdx.x * WARPS + threadIdx.x / 32; if (row < ROWS)
#define EACH _Pragma("unroll") \\
  for (int n = 0, i = threadIdx.x % 32, at = row * WIDTH + i; n < (WIDTH + 31) / 32; n++, i += 32, at += 32) \\
    if (WIDTH % 32 == 0 || i < WIDTH)
FUNCTION float sum_of_lanes(float own) {
  for (int lanes = 16; lanes; lanes /= 2) own += __shfl_xor_sync(~0u, own, lanes);
  return own;
}
#define largest_of_lanes(own) __reduce_max_sync(~0u, own)
#define KEEP(value) value
#define KEPT(value) value
"""
# The maximum is taken over integers that sort as the floats do, because that loop vectorizes.
_SOFTMAX = """
  EACH_ROW {
    union { float value; int bits; } number;
    int largest = -2147483647 - 1;
    EACH {
      number.value = x[at];
      int rank = number.bits ^ (number.bits >> 31 & 2147483647);
      largest = rank > largest ? rank : largest;
    }
    largest = largest_of_lanes(largest);
    number.bits = largest ^ (largest >> 31 & 2147483647);
    float most = number.value, sum = 0;
    EACH sum += KEEP(exponential(x[at] - most));
    float share = 1 / sum_of_lanes(sum);
    EACH out[at] = KEPT(exponential(x[at] - most)) * share;
  }
"""
_LAYER_NORM = """
  EACH_ROW {
    float sum = 0, squares = 0;
    EACH sum += x[at];
    float mean = sum_of_lanes(sum) / WIDTH;
    EACH squares += deviation(x[at], mean) * deviation(x[at], mean);
    float inverse = 1 / square_root(sum_of_lanes(squares) / WIDTH + EPSILON);
    EACH out[at] = deviation(x[at], mean) * inverse * scale[i] + bias[i];
  }
"""
# Defined outside the kernel's body, so that the compiler never reassociates this subtraction.
_DEVIATION = "FUNCTION float deviation(float x, float mean) { return x - mean; }"


def longest_row(machine: Machine) -> int:
    """Past this length, one warp is too slow on a GPU, and a CPU's running sums lose accuracy."""
    return 4096 if machine.runs_cuda else 16384


def softmax(machine: Machine, x: Array) -> Kernel:
    return _by_row(machine, "softmax", _SOFTMAX, x, ("x",), "")


def layer_norm(machine: Machine, x: Array, epsilon: float) -> Kernel:
    preamble = f"#define EPSILON {float(epsilon)!r}f\n{_DEVIATION}"
    return _by_row(machine, "layer_norm", _LAYER_NORM, x, ("x", "scale", "bias"), preamble)


def _by_row(machine: Machine, kind: str, body: str, x: Array, inputs: tuple[str, ...], preamble: str) -> Kernel:
    rows, width, dtype = math.prod(x.shape[:-1]), x.shape[-1], machine.working_type(x.dtype)
    preamble = f"{_ON_GPU}{preamble}" if machine.runs_cuda else f"{_ON_CPU}{preamble}\n{FULL_WIDTH}"
    return Kernel(
        name_of(kind, rows, width),
        body,
        x.shape,
        dtype,
        dict.fromkeys(inputs, dtype),
        {"ROWS": rows, "WIDTH": width, "WARPS": _WARPS},
        preamble=math_functions(machine) + preamble,
        operations=8 * rows * width,
        tasks=rows,
        grid=Grid(-(-rows // _WARPS), 32 * _WARPS) if machine.runs_cuda else None,
    )
