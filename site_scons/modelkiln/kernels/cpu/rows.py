"""Softmax and layer normalization along the last axis."""

import math

from modelkiln.kernels.epilogue import math_functions
from modelkiln.kernels.kernel import FULL_WIDTH, Array, Kernel, name_of
from modelkiln.kernels.machine import Machine

# Past this length, the running sums lose accuracy.
LONGEST_ROW = 16384

_LOOPS = """
#define EACH_ROW _Pragma("clang fp reassociate(on)") EACH_TASK(row, ROWS)
#define EACH AT_FULL_WIDTH for (long i = 0, at = row * WIDTH; i < WIDTH; i++, at++)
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
    number.bits = largest ^ (largest >> 31 & 2147483647);
    float most = number.value, sum = 0;
    EACH sum += out[at] = exponential(x[at] - most);
    float share = 1 / sum;
    EACH out[at] *= share;
  }
"""
_LAYER_NORM = """
  EACH_ROW {
    float sum = 0, squares = 0;
    EACH sum += x[at];
    float mean = sum / WIDTH;
    EACH squares += deviation(x[at], mean) * deviation(x[at], mean);
    float inverse = 1 / square_root(squares / WIDTH + EPSILON);
    EACH out[at] = deviation(x[at], mean) * inverse * scale[i] + bias[i];
  }
"""
# Defined outside the kernel's body, so that the compiler never reassociates this subtraction.
_DEVIATION = "FUNCTION float deviation(float x, float mean) { return x - mean; }"


def softmax(machine: Machine, x: Array) -> Kernel:
    return _by_row(machine, "softmax", _SOFTMAX, x, ("x",), "")


def layer_norm(machine: Machine, x: Array, epsilon: float) -> Kernel:
    preamble = f"#define EPSILON {float(epsilon)!r}f\n{_DEVIATION}"
    return _by_row(machine, "layer_norm", _LAYER_NORM, x, ("x", "scale", "bias"), preamble)


def _by_row(machine: Machine, kind: str, body: str, x: Array, inputs: tuple[str, ...], preamble: str) -> Kernel:
    rows, width, dtype = math.prod(x.shape[:-1]), x.shape[-1], machine.working_type(x.dtype)
    return Kernel(
        name_of(kind, rows, width),
        body,
        x.shape,
        dtype,
        dict.fromkeys(inputs, dtype),
        {"ROWS": rows, "WIDTH": width},
        preamble=f"{math_functions(machine)}{_LOOPS}{preamble}\n{FULL_WIDTH}",
        operations=8 * rows * width,
        tasks=rows,
    )
