"""Convolutions and matrix products, as one register-tiled kernel.

A tile is ROWS output pixels by one panel of output channels. For each tap of the window, each row of the tile points
at its input pixel, or at zeros where that pixel is padding. So the input is never unfolded in memory.
"""

import math

from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import C_TYPES, FULL_WIDTH, Array, Kernel, Shape, name_of
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import PANEL
from modelkiln.kernels.window import Window

# Each block of pixels reads all the weights. When those do not fit in the cache, a block has at least this many pixels.
_FEWEST_PIXELS = 200
# With fewer input channels than this, locating a tap's pixels costs as much as multiplying them.
_SHALLOW = 8
# A running sum of more terms loses accuracy, so a deeper one is added up in stages.
_DEEP = 8192
# Weights of up to this size are soon in the cache in any case.
_FEW_BYTES = 32 << 10

# A loop over the panels of each block of tiles. A task is one panel of one tile. Of the `size` tasks from `first_tile`
# on, this part has those from `first_task` to `end_task`, and both of these may lie outside the block.
EACH_PANEL = """const long tiles = (PIXELS + ROWS - 1) / ROWS;
  long first_task = FIRST_TASK(BATCHES * tiles * panels), end_task = END_TASK(BATCHES * tiles * panels);
  for (long batch = 0; batch < BATCHES && end_task > 0; batch++)
  for (long first_tile = 0; first_tile < tiles && end_task > 0; first_tile += BLOCK)
  for (long p = 0, size = tiles - first_tile < BLOCK ? tiles - first_tile : BLOCK; p < panels;
       p++, first_task -= size, end_task -= size)"""
# While a panel's tiles run, each fetches its share of the next panel. Otherwise the first tile would wait for it all.
FETCHING = """
#define NEXT_PANEL(panel, steps, step_bytes) const long pace = ((long)(step_bytes) + size - 1) / size; \\
  const char *next = (const char *)(panel) + (steps) * (step_bytes + task * pace);
#define FETCH_NEXT_PANEL if (FETCHES) __builtin_prefetch(next, 0, 2), next += pace;
"""
# With only 16 registers, clang would keep the epilogue's constants in them and the sums in memory.
KEEP_SUMS_IN_REGISTERS = """
    #if defined(__x86_64__) && !defined(__AVX512F__)
    __asm__ volatile("" ::: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
      "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory");
    #endif"""

_PRODUCT = f"""
  #pragma clang fp contract(fast)
  typedef float panel __attribute__((ext_vector_type(PANEL), aligned(4)));
  typedef WEIGHT stored __attribute__((ext_vector_type(PANEL), aligned(2)));
  static const float zeros[PADDED ? DEPTH : 1] = {{0}};
  const long panels = (CHANNELS + PANEL - 1) / PANEL;
  {EACH_PANEL}
  for (long task = first_task > 0 ? first_task : 0, end = end_task < size ? end_task : size; task < end; task++) {{
    const long start = (first_tile + task) * ROWS;
    // The last tile overlaps the one before it, so that every tile is whole. It stores only its own rows.
    const long first = PIXELS % ROWS == 0 || start + ROWS <= PIXELS ? start : PIXELS - ROWS;
    const long group = GROUPS > 1 ? p * PANEL / (CHANNELS / GROUPS) : 0;
    panel sums[ROWS], totals[ROWS];
    long summed = 0;
    long top[ROWS], left[ROWS], corner[ROWS];
    #pragma unroll
    for (int r = 0; r < ROWS; r++) {{
      unsigned long pixel = first + r;
      top[r] = (long)(pixel / OUT_W % OUT_H) * STRIDE_H - PAD_H;
      left[r] = (long)(pixel % OUT_W) * STRIDE_W - PAD_W;
      long image = batch * (PIXELS / (OUT_H * OUT_W)) + pixel / (OUT_H * OUT_W);
      corner[r] = ((image * IN_H + top[r]) * IN_W + left[r]) * IN_C;
      sums[r] = totals[r] = 0;
    }}
    const stored *w = (const stored *)weights + (batch * panels + p) * KERNEL_H * KERNEL_W * DEPTH;
    NEXT_PANEL(w, KERNEL_H * KERNEL_W * DEPTH, sizeof(stored))
    #pragma clang loop unroll_count(GROUPS > 1 && DEPTH <= 8 && KERNEL_H * KERNEL_W <= 9 ? 9 : 1)
    for (long tap = 0; tap < KERNEL_H * KERNEL_W; tap++) {{
      long down = tap / KERNEL_W * DILATION_H, across = tap % KERNEL_W * DILATION_W;
      const float *rows[ROWS];
      #pragma unroll
      for (int r = 0; r < ROWS; r++) {{
        int outside = ((unsigned long)(top[r] + down) >= IN_H) | ((unsigned long)(left[r] + across) >= IN_W);
        rows[r] = PADDED && outside ? zeros : x + (corner[r] + (down * IN_W + across) * IN_C + group * DEPTH);
      }}
      for (long from = 0; from < DEPTH; from += STAGE) {{
        const long to = from + STAGE < DEPTH ? from + STAGE : DEPTH;
        #pragma clang loop unroll_count(UNROLL)
        for (long k = from; k < to; k++, w++) {{
          if (AHEAD) __builtin_prefetch(w + AHEAD);
          FETCH_NEXT_PANEL
          panel column = __builtin_convertvector(*w, panel);
          #pragma unroll
          for (int r = 0; r < ROWS; r++) sums[r] += rows[r][k] * column;
        }}
        if (IS_DEEP && (summed += to - from) >= STAGE) {{
          summed = 0;
          #pragma unroll
          for (int r = 0; r < ROWS; r++) totals[r] += sums[r], sums[r] = 0;
        }}
      }}
    }}
    float tile[ROWS][PANEL];
    #pragma unroll
    for (int r = 0; r < ROWS; r++) *(panel *)tile[r] = IS_DEEP ? totals[r] + sums[r] : sums[r];{KEEP_SUMS_IN_REGISTERS}
    #define STORE(width, hint) _Pragma("nounroll") for (long r = start - first; r < ROWS; r++) \\
      _Pragma(#hint) for (long c = 0; c < width; c++) \\
        EPILOGUE(tile[r][c], p * PANEL + c, (batch * PIXELS + first + r) * CHANNELS + p * PANEL + c)
    if (p < CHANNELS / PANEL) STORE(PANEL, clang loop vectorize_width(LANES) interleave(disable) unroll(disable))
    else STORE(CHANNELS % PANEL, clang loop vectorize_width(FEWER_LANES) interleave(disable) unroll(disable))
  }}
"""
_INTERLEAVE = """
  EACH_TASK(line, IMAGES * HEIGHT) {
    unsigned long row = line % HEIGHT - PAD_H;
    for (long i = 0; i < WIDTH * IN_C; i++) out[line * WIDTH * IN_C + i] = 0;
    if (row < IN_H)
      for (long column = 0; column < IN_W; column++)
        #pragma unroll
        for (long c = 0; c < IN_C; c++)
          out[(line * WIDTH + PAD_W + column) * IN_C + c] =
            x[((line / HEIGHT * IN_C + c) * IN_H + row) * IN_W + column];
  }
"""


def reads_whole_rows(depth: int, window: Window, groups: int) -> bool:
    """Whether a convolution reads each row of its window as one run of memory. Its input must then come padded."""
    return depth < _SHALLOW and groups == 1 and window.dilations[1] == 1


def convolve(
    machine: Machine, x: Array, panels: Array, channels: int, window: Window, epilogue: Epilogue, groups: int = 1
) -> Kernel:
    """Convolve channels-last images. A panel's depth runs over window rows, window columns, then input channels.

    With `groups`, no panel may span two groups.
    """
    depth, shape = x.shape[-1], window.output_shape(x.shape, channels)
    # A pointwise convolution is a plain matrix product, so its rows are found with no index arithmetic.
    size = (math.prod(x.shape[:3]), 1, 1) if window == Window() else x.shape[:3]
    constants = {**window.constants(*size), "IN_C": depth, "DEPTH": depth // groups, "BATCHES": 1}
    if reads_whole_rows(depth, window, groups) and not window.is_padded:
        constants |= {"KERNEL_W": 1, "DEPTH": depth * window.kernel[1]}
    constants |= {"PADDED": window.is_padded, "GROUPS": groups}
    return _product(machine, name_of("conv", *shape[1:], window.suffix(depth)), panels, shape, constants, epilogue)


def interleave(planes: Array, window: Window) -> Kernel:
    """Turn channels-first images, such as a model's input, into channels-last ones with the window's padding."""
    images, depth, *size = planes.shape
    height, width = (length + sum(pads) for length, pads in zip(size, window.pads, strict=True))
    constants = {**window.constants(images, *size), "IMAGES": images, "HEIGHT": height, "WIDTH": width, "IN_C": depth}
    shape = (images, height, width, depth)
    name = name_of("interleave", *shape[1:])
    return Kernel(name, _INTERLEAVE, shape, planes.dtype, {"x": planes.dtype}, constants, tasks=images * height)


def multiply(machine: Machine, a: Shape, panels: Array, channels: int, epilogue: Epilogue) -> Kernel:
    """Multiply a (..., rows, depth) matrix by `panels`, which have the same leading axes or none."""
    batches, depth = math.prod(panels.shape[:-3]), a[-1]
    rows = math.prod(a[:-1]) // batches
    constants = {**Window().constants(rows, 1, 1), "IN_C": depth, "DEPTH": depth, "BATCHES": batches}
    name = name_of("matmul", batches, rows, channels, f"k{depth}")
    return _product(machine, name, panels, (*a[:-1], channels), {**constants, "PADDED": 0, "GROUPS": 1}, epilogue)


def _product(
    machine: Machine, name: str, panels: Array, shape: Shape, constants: dict[str, int], epilogue: Epilogue
) -> Kernel:
    terms, width = panels.shape[-2:]
    lanes = {"LANES": min(width, 16), "FEWER_LANES": max(math.gcd(shape[-1], 16), 4)}
    stages = {"IS_DEEP": terms > _DEEP, "STAGE": max(math.isqrt(terms), 256) if terms > _DEEP else terms}
    return Kernel(
        name,
        _PRODUCT,
        shape,
        epilogue.dtype,
        {"x": "float32", "weights": panels.dtype, **epilogue.inputs},
        {**constants, "CHANNELS": shape[-1], "PANEL": width, **lanes, **stages},
        _tile_sizes(machine, panels, shape[-1], constants),
        f"{epilogue.source(machine)}{FETCHING}#define WEIGHT {C_TYPES[panels.dtype]}\n{FULL_WIDTH}",
        operations=2 * math.prod(shape) * terms,
        tasks=constants["BATCHES"] * -(-constants["PIXELS"] // 8) * panels.shape[-3],
    )


def best_rows(pixels: int, most: int, overhead: float) -> list[int]:
    """The rows that a tile may have, the best first. Fewer are better if the last tile then repeats less work."""
    counts = range(1, max(min(most, pixels), 1) + 1)
    return sorted(counts, key=lambda count: -(-pixels // count) * max(count + overhead, 5))


def prefetching(has_several_tiles: bool, weight_bytes: int, ahead: int) -> dict[str, list[int]]:
    """The tunables for fetching weights: the next panel where tiles share one, or else `ahead` in this one."""
    fetches = has_several_tiles and weight_bytes > _FEW_BYTES
    return {
        "AHEAD": [0 if has_several_tiles else ahead, 0, ahead // 4, ahead, 4 * ahead],
        "FETCHES": [int(fetches), 0, 1],
    }


def _tile_sizes(machine: Machine, panels: Array, channels: int, constants: dict[str, int]) -> dict[str, list[int]]:
    """The tunables. A block of tiles should keep its inputs in the cache while every panel passes over them."""
    pixels, width = constants["PIXELS"], panels.shape[-1]
    weight_bytes = math.prod(panels.shape) * (2 if panels.dtype == "float16" else 4)
    # As many rows as leave registers for a panel of weights.
    floats = machine.vector_floats * machine.vector_registers
    most = 3 if floats <= 64 else 10 if floats >= 512 else 6 if width >= PANEL else 8
    rows = best_rows(pixels, most, 0.25 if width > PANEL else 1)
    pixel_bytes = 4 * constants["IN_C"] * constants["STRIDE_H"] * constants["STRIDE_W"]
    if weight_bytes <= machine.cache_bytes:  # the weights stay cached, so make room for the block's outputs too
        pixel_bytes += 4 * channels
    block = max(machine.cache_bytes // (pixel_bytes * rows[0]), 1)
    if weight_bytes // constants["BATCHES"] > 2 * machine.cache_bytes:
        block = max(block, -(-_FEWEST_PIXELS // rows[0]))
    return {
        "ROWS": [*rows[:4], *([most + 2] if 6 < most <= pixels - 2 else [])],
        "BLOCK": [block, 1, 4, max(block // 4, 1), max(block // 2, 1), block * 2, block * 4, pixels],
        "UNROLL": [4, 1, 2, 8],
        **prefetching(pixels > rows[0], weight_bytes, 32),
    }
