"""Kernels for images whose rows lie together, as a model's input and its output do."""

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
