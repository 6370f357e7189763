"""Softmax and layer normalization along the last axis, each as one kernel. On a GPU a warp takes a row."""

import math

from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals.launch import has_tensor_cores, launch
from modelkiln.backends.tinygrad.worker.kernels.finish import functions
from modelkiln.backends.tinygrad.worker.kernels.window import FULL_WIDTH

# One warp is too few for a longer row.
WIDEST_ON_GPU = 4096
# In a longer row, the sum in each lane would drift.
WIDEST_ON_CPU = 16384
_WARPS = 4

_ON_CPU = """
#define EACH_ROW _Pragma("clang fp reassociate(on)") for (long row = 0; row < ROWS; row++)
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
# The largest is found among integers in the floats' order, as that loop vectorises.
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
# Outside the kernel's body, so that this difference is never reassociated.
_DEVIATION = "FUNCTION float deviation(float x, float mean) { return x - mean; }"


def softmax(x: Tensor) -> Tensor:
    return _by_row("softmax", _SOFTMAX, x, {}, "")


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    preamble = f"#define EPSILON {float(epsilon)!r}f\n{_DEVIATION}"
    return _by_row("layer_norm", _LAYER_NORM, x, {"scale": scale, "bias": bias}, preamble)


def _by_row(kind: str, body: str, x: Tensor, more: dict[str, Tensor], preamble: str) -> Tensor:
    rows, width, on_gpu = math.prod(x.shape[:-1]), x.shape[-1], has_tensor_cores()
    given = x if on_gpu else x.float()
    return launch(
        f"{kind}_{rows}_{width}",
        body,
        Tensor.empty(*x.shape, dtype=given.dtype),
        {"x": given, **more},
        {"ROWS": rows, "WIDTH": width, "WARPS": _WARPS},
        operations=8 * rows * width,
        preamble=f"{functions()}{_ON_GPU if on_gpu else _ON_CPU}{preamble}\n{'' if on_gpu else FULL_WIDTH}",
        grid=(-(-rows // _WARPS), 32 * _WARPS) if on_gpu else None,
    ).cast(x.dtype)
