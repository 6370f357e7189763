"""The kernels that find the scale and the zero point for dynamic quantization."""

import math

from modelkiln.kernels.cuda.runs import RUNS
from modelkiln.kernels.epilogue import math_functions
from modelkiln.kernels.kernel import Grid, Kernel, name_of
from modelkiln.kernels.machine import Machine

_THREADS = 1024
# Zero is always within the range, and NaN is passed over.
_OVER_WARP = """
FUNCTION void over_warp(float &low, float &high) {
  UNROLLED for (int apart = 16; apart; apart /= 2)
    low = fminf(low, __shfl_xor_sync(~0u, low, apart)), high = fmaxf(high, __shfl_xor_sync(~0u, high, apart));
}
"""
_EXTREMES = """
  float low = 0, high = 0;
  #pragma unroll 4
  for (int at = (blockIdx.x * THREADS + threadIdx.x) * RUN; at < SIZE; at += PIECES * THREADS * RUN) {
    const auto values = load<RUN>(x + at);
    UNROLLED for (int i = 0; i < RUN; i++) low = fminf(low, values[i]), high = fmaxf(high, values[i]);
  }
  __shared__ float2 by_warp[THREADS / 32];
  over_warp(low, high);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = {low, high};
  __syncthreads();
  if (threadIdx.x >= 32) return;
  over_warp(low = by_warp[threadIdx.x].x, high = by_warp[threadIdx.x].y);
  if (threadIdx.x == 0) out[2 * blockIdx.x] = low, out[2 * blockIdx.x + 1] = high;
"""
_PARAMETER = """
  float low = 0, high = 0;
  for (int i = threadIdx.x; i < PIECES; i += 32)
    low = fminf(low, extremes[2 * i]), high = fmaxf(high, extremes[2 * i + 1]);
  over_warp(low, high);
  const float scale = high == low ? 1 : (high - low) / 255;
  if (threadIdx.x == 0) *out = IS_SCALE ? scale : quantized(-low / scale, 0, 0, 255);
"""


def extremes(machine: Machine, size: int, pieces: int) -> Kernel:
    """The least and the greatest value in each piece of a float32 tensor."""
    return Kernel(
        name_of("extremes", size),
        _EXTREMES,
        (pieces, 2),
        "float32",
        {"x": "float32"},
        {"SIZE": size, "PIECES": pieces, "RUN": math.gcd(size, 4), "THREADS": _THREADS},
        preamble=math_functions(machine) + RUNS + _OVER_WARP,
        grid=Grid(pieces, _THREADS),
    )


def byte_parameter(machine: Machine, pieces: int, is_scale: bool) -> Kernel:
    """From the result of `extremes`, the scale or else the zero point that fits the tensor into uint8."""
    return Kernel(
        name_of("scale" if is_scale else "zero_point", pieces),
        _PARAMETER,
        (1,),
        "float32" if is_scale else "uint8",
        {"extremes": "float32"},
        {"PIECES": pieces, "IS_SCALE": is_scale},
        preamble=math_functions(machine) + RUNS + _OVER_WARP,
        grid=Grid(1, 32),
    )
