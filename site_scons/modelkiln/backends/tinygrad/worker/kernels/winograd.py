"""3x3 convolutions by Winograd's F(2x2, 3x3), which takes 16 multiplications in place of 36.

Each 4x4 patch is transformed, each of its 16 places is multiplied by a matrix of its own, and the products are
transformed into 2x2 outputs. The transformed weights take 16/9 of the memory.
"""

import math
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import launch
from modelkiln.backends.tinygrad.worker.kernels import product
from modelkiln.backends.tinygrad.worker.kernels.finish import Finish
from modelkiln.backends.tinygrad.worker.kernels.window import Window2d

# With fewer channels the transforms cost what is saved, and with fewer patches the larger weights do.
_FEWEST_CHANNELS, _FEWEST_PATCHES = 48, 36
_MOST_BYTES = 16 << 20

_EACH_PATCH = """
  for (long patch = 0; patch < PATCHES; patch++) {
    const long image = patch / (DOWN * ACROSS), top = patch / ACROSS % DOWN * 2, left = patch % ACROSS * 2;
"""
_INPUT = """
    typedef float lanes __attribute__((ext_vector_type(8), aligned(4)));
    static const float zeros[CHANNELS] = {0};
    const float *from[16];
    for (long i = 0; i < 16; i++) {
      unsigned long row = top + i / 4 - PAD_H, column = left + i % 4 - PAD_W;
      from[i] = row < IN_H && column < IN_W ? x + ((image * IN_H + row) * IN_W + column) * CHANNELS : zeros;
    }
    #define AT(i, j) *(const lanes *)(from[i * 4 + j] + c)
    #define MIX(i, j) (i == 0 ? AT(0, j) - AT(2, j) : i == 1 ? AT(1, j) + AT(2, j) \\
      : i == 2 ? AT(2, j) - AT(1, j) : AT(1, j) - AT(3, j))
    #define TO(j) *(lanes *)(out + ((i * 4 + j) * PATCHES + patch) * CHANNELS + c)
    #pragma unroll
    for (long i = 0; i < 4; i++)
      #pragma nounroll
      for (long c = 0; c < CHANNELS; c += 8) {
        lanes m0 = MIX(i, 0), m1 = MIX(i, 1), m2 = MIX(i, 2), m3 = MIX(i, 3);
        TO(0) = m0 - m2, TO(1) = m1 + m2, TO(2) = m2 - m1, TO(3) = m1 - m3;
      }
  }
"""
_OUTPUT = """
    #define AT(i, j) x[((i * 4 + j) * PATCHES + patch) * CHANNELS + c]
    #define MIX(j) (i ? AT(1, j) - AT(2, j) - AT(3, j) : AT(0, j) + AT(1, j) + AT(2, j))
    #pragma unroll
    for (long i = 0; i < 2; i++)
      #pragma unroll
      for (long j = 0; j < 2; j++)
        if (top + i < OUT_H && left + j < OUT_W)
          for (long c = 0; c < CHANNELS; c++) {
            float sum = j ? MIX(1) - MIX(2) - MIX(3) : MIX(0) + MIX(1) + MIX(2);
            FINISH(sum, c, ((image * OUT_H + top + i) * OUT_W + left + j) * CHANNELS + c)
          }
    // An infinite input shows in every channel. The transforms have subtracted it from itself, so they are not used.
    float witness = 0;
    for (long place = 0; place < 16; place++) witness += x[(place * PATCHES + patch) * CHANNELS];
    if (__builtin_expect(witness - witness == 0, 1)) continue;
    #pragma nounroll
    for (long corner = 0; corner < 4; corner++) {
      const long row = top + corner / 2, column = left + corner % 2;
      if (row >= OUT_H || column >= OUT_W) continue;
      float sums[CHANNELS];
      sum_directly(sums, images + image * IN_H * IN_W * DEPTH, panels, row - PAD_H, column - PAD_W);
      #pragma clang loop vectorize(disable) unroll(disable)
      for (long c = 0; c < CHANNELS; c++) FINISH(sums[c], c, ((image * OUT_H + row) * OUT_W + column) * CHANNELS + c)
    }
  }
"""
# Along each axis, the first and the last tap are stored as they are, and the middle one is a difference of two places.
_DIRECT_SUM = """
FUNCTION void sum_directly(float *restrict sums, const float *image, const float *panels, long top, long left) {
  #define STORED(i, j) panels[((i * 4 + j) * CHANNELS + c / PANEL * PANEL) * DEPTH + d * PANEL + c % PANEL]
  for (long c = 0; c < CHANNELS; c++) sums[c] = 0;
  #pragma nounroll
  for (long tap = 0; tap < 9; tap++) {
    const unsigned long row = top + tap / 3, column = left + tap % 3;
    if (row >= IN_H || column >= IN_W) continue;
    const long i = tap / 3 * 3 / 2, j = tap % 3 * 3 / 2;
    for (long d = 0; d < DEPTH; d++) {
      const float value = image[(row * IN_W + column) * DEPTH + d];
      if (value != value) {
        for (long c = 0; c < CHANNELS; c++) sums[c] = value;
        return;
      }
      #pragma clang loop vectorize(disable) unroll(disable)
      for (long c = 0; value != 0 && c < CHANNELS; c++) {
        float own = STORED(i, j), below = (i == 1) * STORED(2, j), beside = (j == 1) * STORED(i, 2);
        float weight = own - below - beside + (i == 1 && j == 1) * STORED(2, 2);
        float rounding = 2.4e-7f * (magnitude(own) + magnitude(below) + magnitude(beside));
        sums[c] += value * (magnitude(weight) < rounding ? 0 : weight);
      }
    }
  }
}
"""


def pays(window2d: Window2d, depth: int, shape: tuple[int, ...]) -> bool:
    """Whether it beats the direct form, for an output `shape` of (images, channels, height, width)."""
    if (window2d.kernel, window2d.strides, window2d.dilations) != ((3, 3), (1, 1), (1, 1)):
        return False
    images, channels, height, width = shape
    patches = images * -(-height // 2) * -(-width // 2)
    fits = depth % 8 == channels % product.PANEL == 0 and 64 * patches * max(depth, channels) <= _MOST_BYTES
    return fits and min(depth, channels) >= _FEWEST_CHANNELS and patches >= _FEWEST_PATCHES


def transformed(weights: Any) -> Any:
    """An array of (channels, depth, 3, 3) as 16 matrices in panels."""

    def spread(a: Any, b: Any, c: Any) -> Any:
        return np.stack([a, (a + b + c) / 2, (a - b + c) / 2, c])

    by_row = spread(*weights.astype(np.float64).transpose(3, 2, 1, 0))
    return product.in_panels(
        spread(*by_row.swapaxes(0, 1)).reshape(16, *weights.shape[1::-1]), product.panel_width(len(weights))
    )


def convolve(x: Tensor, panels: Tensor, channels: int, window2d: Window2d, finish: Finish) -> Tensor:
    images, height, width, depth = x.shape
    shape = (images, *window2d.output_size(height, width), channels)
    down, across = (-(-size // 2) for size in shape[1:3])
    patches, suffix = images * down * across, "_".join(map(str, shape[1:]))
    constants = {**window2d.constants(images, height, width), "DOWN": down, "ACROSS": across, "PATCHES": patches}
    spread = Tensor.empty(16, patches, depth, dtype=dtypes.float32)
    spread = launch(f"winograd_in_{suffix}", _EACH_PATCH + _INPUT, spread, {"x": x}, {**constants, "CHANNELS": depth})
    return launch(
        f"winograd_out_{suffix}",
        _EACH_PATCH + _OUTPUT,
        Tensor.empty(*shape, dtype=dtypes.float32),
        {"x": product.multiply(spread, panels, channels, Finish()), "images": x, "panels": panels, **finish.inputs},
        {**constants, "CHANNELS": channels, "DEPTH": depth, "PANEL": panels.shape[-1]},
        operations=8 * math.prod(shape),
        preamble=finish.source + _DIRECT_SUM,
    )
