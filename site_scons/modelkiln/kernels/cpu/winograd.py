"""3x3 convolutions by Winograd's F(2x2, 3x3), which takes 16 multiplications in place of 36.

One kernel transforms each 4x4 patch of the input. A batched matrix product multiplies each of the 16 positions by its
own matrix. A last kernel transforms the products into 2x2 outputs. The weights take 16/9 of their original memory.
"""

import math

from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import Array, Kernel, Shape, name_of
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import PANEL
from modelkiln.kernels.window import Window

# With fewer channels the transforms cost more than they save. With fewer patches the larger weights do.
_FEWEST_CHANNELS, _FEWEST_PATCHES = 48, 36
_MOST_BYTES = 16 << 20

_EACH_PATCH = """
  EACH_TASK(patch, PATCHES) {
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
            EPILOGUE(sum, c, ((image * OUT_H + top + i) * OUT_W + left + j) * CHANNELS + c)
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
      for (long c = 0; c < CHANNELS; c++) EPILOGUE(sums[c], c, ((image * OUT_H + row) * OUT_W + column) * CHANNELS + c)
    }
  }
"""
# The plain sum, for patches with an infinite input. It recovers the 3x3 weights from the transformed ones: along each
# axis, the first and last taps are stored unchanged, and the middle tap is the difference of two positions.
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


def is_faster(window: Window, depth: int, output: Shape) -> bool:
    """Whether Winograd beats the direct convolution, for `depth` input channels and a channels-last `output`."""
    if (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return False
    channels, count = output[-1], patches(output)["PATCHES"]
    fits = depth % 8 == channels % PANEL == 0 and 64 * count * max(depth, channels) <= _MOST_BYTES
    return fits and min(depth, channels) >= _FEWEST_CHANNELS and count >= _FEWEST_PATCHES


def transform_input(x: Array, channels: int, window: Window) -> Kernel:
    output, depth = window.output_shape(x.shape, channels), x.shape[-1]
    constants = {**window.constants(*x.shape[:3]), **patches(output), "CHANNELS": depth}
    name, shape = name_of("winograd_in", *output[1:]), (16, constants["PATCHES"], depth)
    return Kernel(name, _EACH_PATCH + _INPUT, shape, "float32", {"x": "float32"}, constants, tasks=shape[1])


def transform_output(
    machine: Machine, x: Array, panels: Array, channels: int, window: Window, epilogue: Epilogue
) -> Kernel:
    """The last kernel. Its inputs are the products, and for the plain sum the original images and the panels."""
    output = window.output_shape(x.shape, channels)
    sizes = {"CHANNELS": channels, "DEPTH": x.shape[-1], "PANEL": panels.shape[-1]}
    return Kernel(
        name_of("winograd_out", *output[1:]),
        _EACH_PATCH + _OUTPUT,
        output,
        epilogue.dtype,
        {"x": "float32", "images": "float32", "panels": "float32", **epilogue.inputs},
        {**window.constants(*x.shape[:3]), **patches(output), **sizes},
        preamble=epilogue.source(machine) + _DIRECT_SUM,
        operations=8 * math.prod(output),
        tasks=patches(output)["PATCHES"],
    )


def patches(output: Shape) -> dict[str, int]:
    down, across = (-(-size // 2) for size in output[1:3])
    return {"DOWN": down, "ACROSS": across, "PATCHES": output[0] * down * across}
