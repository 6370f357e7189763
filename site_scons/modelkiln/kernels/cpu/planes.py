"""Kernels that pick, pool, fold or sample the pixels of images, outside the runs of channels-last convolutions."""

import math
from collections.abc import Sequence

from modelkiln.kernels.kernel import FULL_WIDTH, Kernel, Shape, name_of
from modelkiln.kernels.window import Window

# In the middle of a row, a run of the input's columns is copied with no table.
_PICK = """
  EACH_TASK(line, PLANES * OUT_H) {
    const long row = rows[line % OUT_H];
    const float *from = x + (line / OUT_H * IN_H + row) * IN_W;
    float *to = out + line * OUT_W;
    #define BY_TABLE(first, end) for (long c = first; c < end; c++) to[c] = columns[c] < 0 ? *fill : from[columns[c]];
    if (row < 0) for (long c = 0; c < OUT_W; c++) to[c] = *fill;
    else {
      BY_TABLE(0, START)
      for (long c = 0; c < RUN; c++)
        #pragma unroll
        for (long copy = 0; copy < COPIES; copy++) to[START + c * COPIES + copy] = from[c];
      BY_TABLE(START + RUN * COPIES, OUT_W)
    }
  }
"""
_FOLD = """
  EACH_TASK(plane, PLANES) {
    float *image = out + plane * IN_H * IN_W;
    for (long i = 0; i < IN_H * IN_W; i++) image[i] = 0;
    for (long tap = 0; tap < KERNEL_H * KERNEL_W; tap++)
      #pragma unroll
      for (long across = 0; across < KERNEL_W; across++) {
        if (tap % KERNEL_W != across) continue;
        const long left = across * DILATION_W - PAD_W, first = left < 0 ? (STRIDE_W - 1 - left) / STRIDE_W : 0;
        const long room = (IN_W - left + STRIDE_W - 1) / STRIDE_W, end = room < OUT_W ? room : OUT_W;
        for (long r = 0; r < OUT_H; r++) {
          const unsigned long row = r * STRIDE_H + tap / KERNEL_W * DILATION_H - PAD_H;
          const float *from = x + ((plane * KERNEL_H * KERNEL_W + tap) * OUT_H + r) * OUT_W;
          if (row < IN_H) for (long c = first; c < end; c++) image[row * IN_W + left + c * STRIDE_W] += from[c];
        }
      }
  }
"""
# The offsets have a row and a column for each group, tap and pixel. A corner outside the image adds nothing.
_DEFORM = """
  static const float zeros[DEPTH] = {0};
  const long taps = KERNEL_H * KERNEL_W, area = OUT_H * OUT_W;
  EACH_TASK(task, IMAGES * area)
  for (long tap = 0; tap < taps; tap++)
  for (long group = 0; group < GROUPS; group++) {
    const long image = task / area, pixel = task % area, plane = (image * GROUPS + group) * taps + tap;
    const float *offset = offsets + 2 * plane * area + pixel, share = mask[plane * area + pixel];
    const float y = (pixel / OUT_W * STRIDE_H - PAD_H + tap / KERNEL_W * DILATION_H) + offset[0];
    const float z = (pixel % OUT_W * STRIDE_W - PAD_W + tap % KERNEL_W * DILATION_W) + offset[area];
    const int is_near = y > -1 && y < IN_H && z > -1 && z < IN_W;
    const long top = is_near ? (long)y - (y < 0) : -2, left = is_near ? (long)z - (z < 0) : -2;
    const float down = is_near ? y - top : y - y, right = is_near ? z - left : z - z;
    #define CORNER(row, column) ((unsigned long)(row) < IN_H && (unsigned long)(column) < IN_W \\
      ? x + (((image * IN_H + row) * IN_W + column) * GROUPS + group) * DEPTH : zeros)
    const float *a = CORNER(top, left), *b = CORNER(top, left + 1);
    const float *c = CORNER(top + 1, left), *d = CORNER(top + 1, left + 1);
    float *to = out + ((task * taps + tap) * GROUPS + group) * DEPTH;
    for (long i = 0; i < DEPTH; i++)
      to[i] = share * ((1 - down) * ((1 - right) * a[i] + right * b[i]) + down * ((1 - right) * c[i] + right * d[i]));
  }
"""
# The greatest of each column goes into a padded line, and then the line is pooled. NaN is the greatest.
_MAX_POOL = """
  #define GREATER(a, b) ((a < b) | (b != b) ? b : a)
  EACH_TASK(plane, PLANES) {
    float line[LINE];
    for (long c = 0; c < LINE; c++) line[c] = -__builtin_inff();
    for (long r = 0; r < OUT_H; r++) {
      for (long c = 0; c < IN_W; c++) {
        float most = -__builtin_inff();
        #pragma unroll
        for (long tap = 0; tap < KERNEL_H; tap++) {
          const unsigned long row = r * STRIDE_H - PAD_H + tap * DILATION_H;
          const float value = row < IN_H ? x[(plane * IN_H + row) * IN_W + c] : most;
          most = GREATER(most, value);
        }
        line[PAD_W + c] = most;
      }
      for (long c = 0; c < OUT_W; c++) {
        float most = line[c * STRIDE_W];
        #pragma unroll
        for (long tap = 1; tap < KERNEL_W; tap++) most = GREATER(most, line[c * STRIDE_W + tap * DILATION_W]);
        out[(plane * OUT_H + r) * OUT_W + c] = most;
      }
    }
  }
"""
# A sample lies within the image, or has a row of -1 and adds nothing.
_AVERAGE_BINS = """
  EACH_TASK(box, BOXES)
  for (long bin = 0; bin < OUT_H * OUT_W; bin++) {
    const float *image = x + ((unsigned)chosen[box] < IMAGES ? chosen[box] : 0) * IN_H * IN_W * DEPTH;
    float sums[DEPTH] = {0};
    for (long i = 0; i < SAMPLES * SAMPLES; i++) {
      const long line = (box * OUT_H + bin / OUT_W) * SAMPLES + i / SAMPLES;
      const long at = (line * OUT_W + bin % OUT_W) * SAMPLES + i % SAMPLES;
      if (rows[at] < 0) continue;
      const long top = rows[at], left = columns[at];
      const float down = rows[at] - top, right = columns[at] - left, *a = image + (top * IN_W + left) * DEPTH;
      const long across = left + 1 < IN_W ? DEPTH : 0, below = top + 1 < IN_H ? IN_W * DEPTH : 0;
      const float *b = a + across, *c = a + below, *d = c + across;
      for (long k = 0; k < DEPTH; k++)
        sums[k] += (1 - down) * ((1 - right) * a[k] + right * b[k]) + down * ((1 - right) * c[k] + right * d[k]);
    }
    for (long k = 0; k < DEPTH; k++) out[(box * DEPTH + k) * OUT_H * OUT_W + bin] = sums[k] / (SAMPLES * SAMPLES);
  }
"""
_MOST_COPIES = 8


def pick(x: Shape, rows: int, columns: Sequence[int]) -> Kernel:
    """Each plane at the rows and the columns that two tables list. An entry of -1 gives the fill."""
    (*outer, height, width), run = x, {"START": 0, "RUN": 0, "COPIES": 1}
    for copies in range(1, min(len(columns) // width, _MOST_COPIES) + 1):
        whole = [column for column in range(width) for _ in range(copies)]
        for start in (at for at, column in enumerate(columns) if not column and columns[at : at + len(whole)] == whole):
            run = {"START": start, "RUN": width, "COPIES": copies}
    sizes = {"PLANES": math.prod(outer), "IN_H": height, "IN_W": width, "OUT_H": rows, "OUT_W": len(columns)}
    return Kernel(
        name_of("pick", sizes["PLANES"], rows, len(columns)),
        _PICK,
        (*outer, rows, len(columns)),
        "float32",
        {"x": "float32", "rows": "int32", "columns": "int32", "fill": "float32"},
        sizes | run,
        tasks=sizes["PLANES"] * rows,
    )


def average_bins(x: Shape, grid: Shape, samples: int) -> Kernel:
    """RoiAlign of channels-last images. `grid` counts the boxes, and each box's samples down and across."""
    shape = (grid[0], x[3], grid[1] // samples, grid[2] // samples)
    names = ("IMAGES", "IN_H", "IN_W", "BOXES", "DEPTH", "OUT_H", "OUT_W", "SAMPLES")
    return Kernel(
        name_of("average_bins", *shape),
        _AVERAGE_BINS,
        shape,
        "float32",
        {"x": "float32", "rows": "float32", "columns": "float32", "chosen": "int32"},
        dict(zip(names, (*x[:3], *shape, samples), strict=True)),
        preamble=FULL_WIDTH,
        operations=10 * math.prod(grid) * x[3],
        tasks=grid[0],
    )


def can_pool(x: Shape, window: Window) -> bool:
    """Whether `max_pool` takes these sizes. It unrolls its window, and keeps a line on the stack."""
    if len(x) != 4 or min(map(min, window.pads)) < 0 or min(window.output_size(x[2:])) < 1:
        return False
    return max(*window.kernel, *window.dilations, *window.strides) <= 16 and x[3] + sum(window.pads[1]) <= 8192


def max_pool(x: Shape, window: Window) -> Kernel:
    shape, constants = (*x[:2], *window.output_size(x[2:])), window.constants(1, *x[2:])
    reach = shape[3] * window.strides[1] + window.kernel[1] * window.dilations[1]
    constants |= {"PLANES": x[0] * x[1], "LINE": max(reach, constants["PAD_W"] + x[3])}
    name = name_of("max_pool_planes", *shape[1:])
    return Kernel(name, _MAX_POOL, shape, "float32", {"x": "float32"}, constants, tasks=x[0] * x[1])


def fold(planes: int, size: Shape, window: Window) -> Kernel:
    """Col2Im: add each window's elements to the pixels that they stand for."""
    constants = {**window.constants(1, *size), "PLANES": planes}
    name = name_of("col2im", planes, *size)
    return Kernel(name, _FOLD, (planes, *size), "float32", {"x": "float32"}, constants, tasks=planes)


def deform(x: Shape, groups: int, window: Window) -> Kernel:
    """For a deformable convolution of channels-last images: the samples, by pixel, tap and channel."""
    shape = (*window.output_shape(x, 1)[:3], math.prod(window.kernel), x[3])
    return Kernel(
        name_of("deform", *shape[1:]),
        _DEFORM,
        shape,
        "float32",
        dict.fromkeys(("x", "offsets", "mask"), "float32"),
        {**window.constants(*x[:3]), "IMAGES": x[0], "GROUPS": groups, "DEPTH": x[3] // groups},
        preamble=FULL_WIDTH,
        operations=10 * math.prod(shape),
        tasks=math.prod(shape[:3]),
    )
