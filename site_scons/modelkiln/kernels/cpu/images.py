"""Kernels that resample, normalize, average, join or transpose images. Inner loops run over a pixel's channels."""

import itertools
import math
from collections.abc import Sequence

from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import BYTES, Array, Kernel, Shape, Strided, name_of
from modelkiln.kernels.machine import Machine

# These kernels keep a few numbers for each channel, and for each tap, on the stack.
MOST_CHANNELS, MOST_TAPS = 4096, 4
# Each part of a concatenation is an argument, and a kernel takes only so many.
MOST_PARTS = 20

_RESAMPLE = """
  #pragma clang fp contract(fast)
  EACH_TASK(line, IMAGES * OUT_H)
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
        EPILOGUE(sum, c, (line * OUT_W + column) * CHANNELS + c)
      }
    }
"""
# Adding up in two stages loses fewer digits.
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
  const float *all = x;
  EACH_TASK(image, IMAGES) {
    const float *x = all + image * PIXELS * CHANNELS;
    AVERAGE(means, x[at])
    AVERAGE(spreads, (x[at] - means[c]) * (x[at] - means[c]))
    for (long c = 0; c < CHANNELS; c++) spreads[c] = 1 / square_root(spreads[c] + EPSILON);
    for (long pixel = 0; pixel < PIXELS; pixel++)
      for (long c = 0; c < CHANNELS; c++)
        EPILOGUE((x[pixel * CHANNELS + c] - means[c]) * spreads[c], c, (image * PIXELS + pixel) * CHANNELS + c)
  }
"""
# A task is a run of one image's channels. A sum in two stages loses fewer digits.
_MEAN = """
  EACH_TASK(task, IMAGES * CHANNELS / RUN) {
    const long image = task / (CHANNELS / RUN), channel = task % (CHANNELS / RUN) * RUN;
    const __typeof__(*x) *from = x + image * PIXELS * CHANNELS + channel;
    double totals[RUN];
    for (long c = 0; c < RUN; c++) totals[c] = 0;
    for (long first = 0; first < PIXELS; first += 64) {
      TOTAL sums[RUN];
      for (long c = 0; c < RUN; c++) sums[c] = from[first * CHANNELS + c];
      for (long pixel = first + 1; pixel < first + 64 && pixel < PIXELS; pixel++)
        for (long c = 0; c < RUN; c++) sums[c] += from[pixel * CHANNELS + c];
      for (long c = 0; c < RUN; c++) totals[c] += sums[c];
    }
    for (long c = 0; c < RUN; c++) EPILOGUE(totals[c] / PIXELS - ZERO, channel + c, image * CHANNELS + channel + c)
  }
"""
_TRANSPOSE = """
  typedef float four __attribute__((ext_vector_type(4), aligned(4)));
  #define MIX __builtin_shufflevector
  // The last tile of each axis overlaps the one before it, so the last block takes in the remainder.
  const long blocks = LONGER < BLOCK ? 1 : LONGER / BLOCK;
  EACH_TASK(task, BATCHES * blocks)
  for (long across = 0, block = task % blocks, base = task / blocks * ROWS * COLUMNS; across < SHORTER; across += 4)
  for (long along = block * BLOCK; along < (block + 1 < blocks ? (block + 1) * BLOCK : LONGER); along += 4) {
    const long i = across + 4 <= SHORTER ? across : SHORTER - 4, j = along + 4 <= LONGER ? along : LONGER - 4;
    const long row = ROWS == SHORTER ? i : j, column = ROWS == SHORTER ? j : i;
    #define FROM(k) *(const four *)(x + base + (row + k) * COLUMNS + column)
    #define TO(k) *(four *)(out + base + (column + k) * ROWS + row)
    four a = MIX(FROM(0), FROM(1), 0, 4, 1, 5), b = MIX(FROM(0), FROM(1), 2, 6, 3, 7);
    four c = MIX(FROM(2), FROM(3), 0, 4, 1, 5), d = MIX(FROM(2), FROM(3), 2, 6, 3, 7);
    TO(0) = MIX(a, c, 0, 1, 4, 5), TO(1) = MIX(a, c, 2, 3, 6, 7);
    TO(2) = MIX(b, d, 0, 1, 4, 5), TO(3) = MIX(b, d, 2, 3, 6, 7);
  }
"""


def resample(machine: Machine, x: Shape, rows: Shape, columns: Shape, epilogue: Epilogue) -> Kernel:
    """Compute each output pixel as a weighted sum of a few input rows and columns.

    Each axis has a table of indices and a table of weights. `rows` and `columns` are their (taps, outputs) shapes.
    """
    (images, height, width, channels), (down, out_height), (across, out_width) = x, rows, columns
    shape = (images, out_height, out_width, channels)
    constants = {"IMAGES": images, "IN_H": height, "IN_W": width, "OUT_H": out_height, "OUT_W": out_width}
    tables = {"rows": "int32", "row_weights": "float32", "columns": "int32", "column_weights": "float32"}
    return Kernel(
        name_of("resample", *shape[1:], f"k{down}x{across}"),
        _RESAMPLE,
        shape,
        epilogue.dtype,
        {"x": "float32", **tables, **epilogue.inputs},
        {**constants, "CHANNELS": channels, "DOWN": down, "ACROSS": across},
        preamble=epilogue.source(machine),
        operations=2 * math.prod(shape) * down * across,
        tasks=images * out_height,
    )


def group_norm(machine: Machine, x: Shape, groups: int, epsilon: float, epilogue: Epilogue) -> Kernel:
    """Standardize each group of channels. The scale and the bias belong in the epilogue."""
    images, channels, pixels = x[0], x[-1], math.prod(x[1:-1])
    return Kernel(
        name_of("group_norm", pixels, channels),
        _GROUP_NORM,
        x,
        epilogue.dtype,
        {"x": "float32", **epilogue.inputs},
        {"IMAGES": images, "PIXELS": pixels, "CHANNELS": channels, "SIZE": channels // groups},
        preamble=f"#define EPSILON {float(epsilon)!r}f\n{epilogue.source(machine)}",
        operations=6 * math.prod(x),
        tasks=images,
    )


def mean(machine: Machine, x: Array, epilogue: Epilogue) -> Kernel:
    """The mean of each channel of each image. If `x` holds bytes, the next input is their zero point."""
    images, height, width, channels = x.shape
    has_zero = x.dtype in BYTES
    run = next((run for run in (64, 48, 32, 16) if channels % run == 0), channels)
    macros = "#define TOTAL int\n#define ZERO zero[0]" if has_zero else "#define TOTAL float\n#define ZERO 0"
    return Kernel(
        name_of("mean", *x.shape[1:]),
        _MEAN,
        (images, channels),
        epilogue.dtype,
        {"x": x.dtype} | ({"zero": x.dtype} if has_zero else {}) | epilogue.inputs,
        {"IMAGES": images, "PIXELS": height * width, "CHANNELS": channels, "RUN": run},
        preamble=epilogue.source(machine) + macros,
        operations=math.prod(x.shape),
        tasks=images * channels // run,
    )


def concatenate(parts: Sequence[Strided], dtype: str) -> Kernel:
    """Join (pixels, channels) matrices along their channels, reading each part in place."""
    *starts, channels = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    pixels = parts[0].shape[0]
    copies = "".join(
        f"\n    for (long c = 0; c < {part.shape[1]}; c++)"
        f" out[pixel * CHANNELS + {start} + c] ="
        f" part{i}[{part.offset} + pixel * {part.strides[0]} + c * {part.strides[1]}];"
        for i, (part, start) in enumerate(zip(parts, starts, strict=True))
    )
    return Kernel(
        name_of("concat", pixels, channels),
        f"\n  EACH_TASK(pixel, PIXELS) {{{copies}\n  }}\n",
        (pixels, channels),
        dtype,
        {f"part{i}": dtype for i in range(len(parts))},
        {"PIXELS": pixels, "CHANNELS": channels},
        tasks=pixels,
    )


def transposing_pays(batches: int, rows: int, columns: int) -> bool:
    """Whether `transpose` beats a plain copy. Small matrices stay in the cache, and short rows share a cache line."""
    return batches * rows * columns >= 1 << 15 and min(rows, columns) >= 8


def transpose(batches: int, rows: int, columns: int) -> Kernel:
    """Transpose matrices in 4x4 tiles. A plain copy would miss the cache at every element."""
    sizes = {"ROWS": rows, "COLUMNS": columns, "SHORTER": min(rows, columns), "LONGER": max(rows, columns)}
    return Kernel(
        name_of("transpose", rows, columns),
        _TRANSPOSE,
        (batches, columns, rows),
        "float32",
        {"x": "float32"},
        {"BATCHES": batches, **sizes},
        {"BLOCK": [64, 16, 256]},
        tasks=batches * max(sizes["LONGER"] // 64, 1),
    )
