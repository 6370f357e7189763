"""CPU kernels that move or normalize channels-last images. Each inner loop runs over a pixel's channels."""

import math
from collections.abc import Sequence

import numpy as np
from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import launch
from modelkiln.backends.tinygrad.internals.views import strided
from modelkiln.backends.tinygrad.worker.kernels.finish import Finish

# A kernel takes few arguments.
MOST_PARTS = 20
# The indices that each output takes along an axis, and their weights. Both are (taps, outputs).
Taps = tuple[Tensor, Tensor]

_RESAMPLE = """
  #pragma clang fp contract(fast)
  for (long line = 0; line < IMAGES * OUT_H; line++)
    for (long column = 0; column < OUT_W; column++) {
      const float *from[DOWN * ACROSS];
      float shares[DOWN * ACROSS];
      #pragma unroll
      for (long tap = 0; tap < DOWN * ACROSS; tap++) {
        long i = tap / ACROSS * OUT_H + line % OUT_H, j = tap % ACROSS * OUT_W + column;
        from[tap] = x + ((line / OUT_H * IN_H + rows[i]) * IN_W + columns[j]) * CHANNELS;
        shares[tap] = row_weights[i] * column_weights[j];
      }
      for (long c = 0; c < CHANNELS; c++) {
        float sum = from[0][c] * shares[0];
        #pragma unroll
        for (long tap = 1; tap < DOWN * ACROSS; tap++) sum += from[tap][c] * shares[tap];
        FINISH(sum, c, (line * OUT_W + column) * CHANNELS + c)
      }
    }
"""
# Sums in two stages lose fewer digits.
_GROUP_NORM = """
  #define AVERAGE(into, term) \\
    for (long c = 0; c < CHANNELS; c++) totals[c] = 0; \\
    for (long first = 0; first < PIXELS; first += 64) { \\
      float sums[CHANNELS]; \\
      for (long c = 0, at = first * CHANNELS; c < CHANNELS; c++, at++) sums[c] = term; \\
      for (long pixel = first + 1; pixel < first + 64 && pixel < PIXELS; pixel++) \\
        for (long c = 0, at = pixel * CHANNELS; c < CHANNELS; c++, at++) sums[c] += term; \\
      for (long c = 0; c < CHANNELS; c++) totals[c] += sums[c]; \\
    } \\
    for (long group = 0; group < CHANNELS; group += SIZE) { \\
      double sum = 0; \\
      for (long c = 0; c < SIZE; c++) sum += totals[group + c]; \\
      for (long c = 0; c < SIZE; c++) into[group + c] = sum / (PIXELS * SIZE); \\
    }
  double totals[CHANNELS];
  float means[CHANNELS], spreads[CHANNELS];
  for (long image = 0; image < IMAGES; image++, x += PIXELS * CHANNELS) {
    AVERAGE(means, x[at])
    AVERAGE(spreads, (x[at] - means[c]) * (x[at] - means[c]))
    for (long c = 0; c < CHANNELS; c++) spreads[c] = 1 / square_root(spreads[c] + EPSILON);
    for (long pixel = 0; pixel < PIXELS; pixel++)
      for (long c = 0; c < CHANNELS; c++)
        FINISH((x[pixel * CHANNELS + c] - means[c]) * spreads[c], c, (image * PIXELS + pixel) * CHANNELS + c)
  }
"""


def resample(x: Tensor, rows: Taps, columns: Taps, finish: Finish) -> Tensor:
    """Each output pixel as a weighted sum of a few rows and columns."""
    images, height, width, channels = x.shape
    (down, out_height), (across, out_width) = rows[0].shape, columns[0].shape
    constants = {"IMAGES": images, "IN_H": height, "IN_W": width, "OUT_H": out_height, "OUT_W": out_width}
    tables = {"rows": rows[0], "row_weights": rows[1], "columns": columns[0], "column_weights": columns[1]}
    output = Tensor.empty(images, out_height, out_width, channels, dtype=dtypes.float32)
    return launch(
        f"resample_{out_height}_{out_width}_{channels}_k{down}x{across}",
        _RESAMPLE,
        output,
        {"x": x, **tables, **finish.inputs},
        {**constants, "CHANNELS": channels, "DOWN": down, "ACROSS": across},
        operations=2 * output.numel() * down * across,
        preamble=finish.source,
    )


def group_norm(x: Tensor, groups: int, epsilon: float, finish: Finish) -> Tensor:
    images, channels, pixels = x.shape[0], x.shape[-1], math.prod(x.shape[1:-1])
    return launch(
        f"group_norm_{pixels}_{channels}",
        _GROUP_NORM,
        Tensor.empty(*x.shape, dtype=dtypes.float32),
        {"x": x, **finish.inputs},
        {"IMAGES": images, "PIXELS": pixels, "CHANNELS": channels, "SIZE": channels // groups},
        operations=6 * x.numel(),
        preamble=f"#define EPSILON {float(epsilon)!r}f\n{finish.source}",
    )


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Join along the last axis. A part that is a slice of another kernel's output is read where it lies."""
    views = [strided(part.reshape(-1, part.shape[-1])) for part in parts]
    *starts, channels = np.cumsum([0, *(view.shape[1] for view in views)]).tolist()
    copies = "".join(
        f"\n    for (long c = 0; c < {view.shape[1]}; c++)"
        f" out[{start} + c] = part{i}[{view.offset} + pixel * {view.strides[0]} + c * {view.strides[1]}];"
        for i, (view, start) in enumerate(zip(views, starts, strict=True))
    )
    return launch(
        f"concat_{views[0].shape[0]}_{channels}",
        f"\n  for (long pixel = 0; pixel < PIXELS; pixel++, out += CHANNELS) {{{copies}\n  }}\n",
        Tensor.empty(*parts[0].shape[:-1], channels, dtype=dtypes.float32),
        {f"part{i}": view.memory for i, view in enumerate(views)},
        {"PIXELS": views[0].shape[0], "CHANNELS": channels},
    )
