"""Convolutions and matrix products as one register-tiled kernel.

A tile is ROWS output pixels by one panel of output channels. For each tap of the window, each row of the tile points
at its input pixel, or at zeros where that is padding, so nothing is ever unfolded in memory.
"""

import math
from dataclasses import replace
from typing import Any

from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import cpu_level, launch
from modelkiln.backends.tinygrad.internals.views import in_place
from modelkiln.backends.tinygrad.worker.kernels.finish import Finish
from modelkiln.backends.tinygrad.worker.kernels.window import FULL_WIDTH, Window2d

PANEL = 16
# The inputs of a block of tiles should stay in the second-level cache while every panel passes over them.
_BLOCK_BYTES = 192 << 10
# Each block reads all the weights. Where they do not stay cached, that costs more than inputs which do not.
_FEWEST_PIXELS = 200
# With fewer channels than this, finding a tap's pixels costs as much as using them.
_SHALLOW = 8
# A sum of more terms would drift, so it is taken in stages of about its square root.
_DEEP = 8192

_PRODUCT = """
  #pragma clang fp contract(fast)
  typedef float panel __attribute__((ext_vector_type(PANEL), aligned(4)));
  typedef WEIGHT stored __attribute__((ext_vector_type(PANEL), aligned(2)));
  static const float zeros[PADDED ? DEPTH : 1] = {0};
  const long panels = (CHANNELS + PANEL - 1) / PANEL;
  for (long batch = 0; batch < BATCHES; batch++)
  for (long block = 0; block < PIXELS; block += BLOCK * ROWS)
  for (long p = 0; p < panels; p++)
  for (long start = block; start < block + BLOCK * ROWS && start < PIXELS; start += ROWS) {
    // The last tile overlaps the one before it, so that every tile is whole.
    const long first = PIXELS % ROWS == 0 || start + ROWS <= PIXELS ? start : PIXELS - ROWS;
    const long group = GROUPS > 1 ? p * PANEL / (CHANNELS / GROUPS) : 0;
    panel sums[ROWS], totals[ROWS];
    long summed = 0;
    long top[ROWS], left[ROWS], corner[ROWS];
    #pragma unroll
    for (int r = 0; r < ROWS; r++) {
      unsigned long pixel = first + r;
      top[r] = (long)(pixel / OUT_W % OUT_H) * STRIDE_H - PAD_H;
      left[r] = (long)(pixel % OUT_W) * STRIDE_W - PAD_W;
      long image = batch * (PIXELS / (OUT_H * OUT_W)) + pixel / (OUT_H * OUT_W);
      corner[r] = ((image * IN_H + top[r]) * IN_W + left[r]) * IN_C;
      sums[r] = totals[r] = 0;
    }
    const stored *w = (const stored *)weights + (batch * panels + p) * KERNEL_H * KERNEL_W * DEPTH;
    #pragma nounroll
    for (long tap = 0; tap < KERNEL_H * KERNEL_W; tap++) {
      long down = tap / KERNEL_W * DILATION_H, across = tap % KERNEL_W * DILATION_W;
      const float *rows[ROWS];
      #pragma unroll
      for (int r = 0; r < ROWS; r++) {
        int outside = ((unsigned long)(top[r] + down) >= IN_H) | ((unsigned long)(left[r] + across) >= IN_W);
        rows[r] = PADDED && outside ? zeros : x + (corner[r] + (down * IN_W + across) * IN_C + group * DEPTH);
      }
      for (long from = 0; from < DEPTH; from += STAGE) {
        const long to = from + STAGE < DEPTH ? from + STAGE : DEPTH;
        #pragma clang loop unroll_count(UNROLL)
        for (long k = from; k < to; k++, w++) {
          if (AHEAD) __builtin_prefetch(w + AHEAD);
          panel column = __builtin_convertvector(*w, panel);
          #pragma unroll
          for (int r = 0; r < ROWS; r++) sums[r] += rows[r][k] * column;
        }
        if (IS_DEEP && (summed += to - from) >= STAGE) {
          summed = 0;
          #pragma unroll
          for (int r = 0; r < ROWS; r++) totals[r] += sums[r], sums[r] = 0;
        }
      }
    }
    float tile[ROWS][PANEL];
    #pragma unroll
    for (int r = 0; r < ROWS; r++) *(panel *)tile[r] = IS_DEEP ? totals[r] + sums[r] : sums[r];
    // With only 16 registers, clang would keep the epilogue's constants in them and the sums in memory.
    #if defined(__x86_64__) && !defined(__AVX512F__)
    __asm__ volatile("" ::: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
      "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory");
    #endif
    #define STORE(width, hint) _Pragma("nounroll") for (long r = 0; r < ROWS; r++) \\
      _Pragma(#hint) for (long c = 0; c < width; c++) \\
        FINISH(tile[r][c], p * PANEL + c, (batch * PIXELS + first + r) * CHANNELS + p * PANEL + c)
    if (p < CHANNELS / PANEL) STORE(PANEL, clang loop vectorize_width(LANES) interleave(disable) unroll(disable))
    else STORE(CHANNELS % PANEL, clang loop vectorize_width(FEWER_LANES) interleave(disable) unroll(disable))
  }
"""
_INTERLEAVE = """
  for (long line = 0; line < IMAGES * HEIGHT; line++, out += WIDTH * IN_C) {
    unsigned long row = line % HEIGHT - PAD_H;
    for (long i = 0; i < WIDTH * IN_C; i++) out[i] = 0;
    if (row < IN_H)
      for (long column = 0; column < IN_W; column++)
        #pragma unroll
        for (long c = 0; c < IN_C; c++)
          out[(PAD_W + column) * IN_C + c] = x[((line / HEIGHT * IN_C + c) * IN_H + row) * IN_W + column];
  }
"""


def panel_width(channels: int) -> int:
    """Two vectors where they fit, so that each input that is loaded serves two multiply-adds."""
    return 2 * PANEL if -channels % (2 * PANEL) < PANEL and cpu_level() == "x86-64-v4" else PANEL


def in_panels(weights: Any, width: int = PANEL) -> Any:
    """Pack (..., depth, channels), a tensor or an array padded to whole panels, as the kernel reads it."""
    split = weights.reshape(*weights.shape[:-1], -1, width)
    return split.transpose(-2, -3) if isinstance(weights, Tensor) else split.swapaxes(-2, -3)


def convolve(x: Tensor, panels: Tensor, channels: int, window2d: Window2d, finish: Finish, groups: int = 1) -> Tensor:
    """Convolve channels-last `x`. A panel's depth runs over window rows, columns, then input channels.

    With `groups`, each panel must lie within one.
    """
    images, height, width, depth = x.shape
    shape = (images, *window2d.output_size(height, width), channels)
    name = f"conv_{'_'.join(map(str, shape[1:]))}_k{window2d.kernel[0]}x{window2d.kernel[1]}x{depth}"
    joined = depth < _SHALLOW and groups == 1 and window2d.dilations[1] == 1
    if joined:
        x, window2d = _padded(x, window2d), replace(window2d, pads=((0, 0), (0, 0)))
    # A pointwise convolution is a plain product, whose rows need no arithmetic to find.
    size = (math.prod(x.shape[:3]), 1, 1) if window2d == Window2d() else x.shape[:3]
    constants = {**window2d.constants(*size), "IN_C": depth, "DEPTH": depth // groups, "BATCHES": 1}
    if joined:  # a row of the window is now one run of memory
        constants |= {"KERNEL_W": 1, "DEPTH": depth * window2d.kernel[1]}
    constants |= {"PADDED": any(map(any, window2d.pads)), "GROUPS": groups}
    return _product(name, x, panels, shape, constants, finish)


def _padded(x: Tensor, window2d: Window2d) -> Tensor:
    """Channels-last `x` with its padding. A model's input lies in planes, which are interleaved on the way."""
    padded, planes = x.pad((None, *window2d.pads, None)), x.permute(0, 3, 1, 2)
    if not in_place(x)[1] or in_place(planes)[1]:
        return padded
    images, height, width, depth = padded.shape
    constants = {**window2d.constants(*x.shape[:3]), "IMAGES": images, "HEIGHT": height, "WIDTH": width, "IN_C": depth}
    output = Tensor.empty(*padded.shape, dtype=dtypes.float32)
    return launch(f"interleave_{height}_{width}_{depth}", _INTERLEAVE, output, {"x": planes}, constants)


def multiply(a: Tensor, panels: Tensor, channels: int, finish: Finish) -> Tensor:
    """Multiply `a`, which is (..., rows, depth), by `panels` with the same leading axes or none."""
    batches, depth = math.prod(panels.shape[:-3]), a.shape[-1]
    rows = math.prod(a.shape[:-1]) // batches
    constants = {**Window2d().constants(rows, 1, 1), "IN_C": depth, "DEPTH": depth, "BATCHES": batches, "PADDED": 0}
    name = f"matmul_{batches}_{rows}_{channels}_k{depth}"
    return _product(name, a, panels, (*a.shape[:-1], channels), constants, finish)


def _product(
    name: str, x: Tensor, panels: Tensor, shape: tuple[int, ...], constants: dict[str, int], finish: Finish
) -> Tensor:
    pixels, level = constants["PIXELS"], cpu_level()
    # As many rows as leave registers for a panel of weights; fewer where that wastes less of the last tile.
    most = {"x86-64": 3, "x86-64-v2": 3, "x86-64-v4": 10}.get(level, 6 if panels.shape[-1] >= PANEL else 8)
    overhead = 0.25 if panels.shape[-1] > PANEL else 1
    rows = sorted(range(1, min(most, pixels) + 1), key=lambda count: -(-pixels // count) * max(count + overhead, 5))
    pixel_bytes = 4 * constants["IN_C"] * constants["STRIDE_H"] * constants["STRIDE_W"]
    if panels.nbytes() <= _BLOCK_BYTES:  # the weights stay cached, so a block can be small enough to keep its outputs
        pixel_bytes += 4 * shape[-1]
    block = max(_BLOCK_BYTES // (pixel_bytes * rows[0]), 1)
    if panels.nbytes() // constants["BATCHES"] > 2 * _BLOCK_BYTES:
        block = max(block, -(-_FEWEST_PIXELS // rows[0]))
    tunables = {
        "ROWS": [*rows[:4], *([most + 2] if 6 < most <= pixels - 2 else [])],
        "BLOCK": [block, 1, 4, max(block // 4, 1), max(block // 2, 1), block * 2, block * 4, pixels],
        "UNROLL": [4, 1, 2, 8],
        "AHEAD": [32, 0, 8, 128],
    }
    width = panels.shape[-1]
    lanes = {"LANES": min(width, 16), "FEWER_LANES": max(math.gcd(shape[-1], 16), 4)}
    terms = panels.shape[-2]
    stages = {"IS_DEEP": terms > _DEEP, "STAGE": max(math.isqrt(terms), 256) if terms > _DEEP else terms}
    weight = "__fp16" if panels.dtype == dtypes.float16 else "float"
    return launch(
        name,
        _PRODUCT,
        Tensor.empty(*shape, dtype=dtypes.float32),
        {"x": x, "weights": panels, **finish.inputs},
        {"GROUPS": 1, **constants, "CHANNELS": shape[-1], "PANEL": width, **lanes, **stages},
        tunables,
        2 * math.prod(shape) * terms,
        f"{finish.source}#define WEIGHT {weight}\n{FULL_WIDTH}",
    )
