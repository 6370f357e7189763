"""Convolutions and matrix products of 8-bit integers, or in float16 arithmetic.

The kernel first gathers the windows of a block of pixels onto its stack, in the type that the multiply instruction
takes. Every panel of weights then passes over that block, a tile of ROWS pixels at a time.

With activations a, weights w and zero points a0 and w0, the sum of (a - a0)(w - w0) is
sum(a w) - w0 sum(a) - a0 sum(w - w0). The last sum is the input `column_sums`. 16-bit operands hold a - a0 already.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from modelkiln.kernels.cpu import dots, integer_winograd, saturation, winograd
from modelkiln.kernels.cpu.dots import Dot
from modelkiln.kernels.cpu.product import EACH_PANEL, FETCHING, KEEP_SUMS_IN_REGISTERS, best_rows, prefetching
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import C_TYPES, FULL_WIDTH, Array, Kernel, name_of
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.window import Window

# No sum of this many products of bytes overflows 32 bits, and one window fits the stack.
DEEPEST = 1 << 15
# The gathered block takes at most this much of the stack. It is smaller where the weights are cheap to read again.
_LARGEST_BLOCK, _SMALL_BLOCK = 128 << 10, 12 << 10
# A float16 sum moves into a float32 one after this many terms.
_FLOAT16_TERMS = 64
# Sums of up to this many terms count as short.
_SHORT = 256
# The inputs that an integer kernel may have. The last is for pmaddubsw alone.
_CORRECTIONS = {"column_sums": "int32", "weight_zeros": "int32", "large_weights": "uint8"}

_GATHER = """
  #pragma nounroll
  for (long r = 0; r < count; r++) {
    const unsigned long pixel = start + r < PIXELS ? start + r : PIXELS - 1;
    const long top = (long)(pixel / OUT_W % OUT_H) * STRIDE_H - PAD_H, left = (long)(pixel % OUT_W) * STRIDE_W - PAD_W;
    const ELEMENT *corner = x + ((long)(pixel / (OUT_H * OUT_W) * IN_H + top) * IN_W + left) * IN_C + group * TAP;
    operand *to = block[r];
    if (!PADDED || (top >= 0 && top < IN_H - (KERNEL_H - 1) * DILATION_H
                    && left >= 0 && left < IN_W - (KERNEL_W - 1) * DILATION_W)) {
      // Where a row of the window is one run of memory, it is copied as one.
      #pragma clang loop unroll_count(3)
      for (long i = 0; i < KERNEL_H; i++)
        #pragma clang loop unroll_count(3)
        for (long j = 0; j < KERNEL_W; j += TAPS_IN_RUN)
          COPY(to + (i * KERNEL_W + j) * TAP, corner + (i * DILATION_H * IN_W + j * DILATION_W) * IN_C,
               TAPS_IN_RUN * TAP)
    } else {
      #pragma clang loop unroll_count(TAP <= 16 && KERNEL_H * KERNEL_W <= 9 ? 9 : 1)
      for (long tap = 0; tap < KERNEL_H * KERNEL_W; tap++) {
        const long down = tap / KERNEL_W * DILATION_H, across = tap % KERNEL_W * DILATION_W;
        if ((unsigned long)(top + down) < IN_H && (unsigned long)(left + across) < IN_W)
          COPY(to + tap * TAP, corner + (down * IN_W + across) * IN_C, TAP)
        else for (long c = 0; c < TAP; c++) to[tap * TAP + c] = padding;
      }
    }
    for (long k = DEPTH; k < (DEPTH + 15) / 16 * 16 && k < BLOCK_WIDTH; k++) to[k] = 0;
    #if HAS_WEIGHT_ZEROS
    int sum = 0;
    for (long k = 0; k < DEPTH; k++) sum += to[k];
    row_sums[r] = sum;
    #endif
  }
"""
# The pieces of a run overlap at its end, so that each has one size.
_COPY = """
#define PIECE(to, from, length) { \\
  typedef VECTOR(ELEMENT, length) given; typedef VECTOR(operand, length) gathered; \\
  *(gathered *)(to) = SHIFTED(__builtin_convertvector(*(const given *)(from), gathered)); }
#define PIECES(to, from, count, length) { \\
  _Pragma("clang loop unroll_count(4)") \\
  for (long c = 0; c + length <= count; c += length) PIECE(to + c, from + c, length) \\
  if (count % length) PIECE(to + count - length, from + count - length, length) }
#define COPY(to, from, count) { \\
  if (count >= 32 && sizeof(operand) == 1) PIECES(to, from, count, 32) \\
  else if (count >= 16) PIECES(to, from, count, 16) \\
  else if (count >= 8) PIECES(to, from, count, 8) \\
  else if (count >= 4) PIECES(to, from, count, 4) \\
  else for (long c = 0; c < count; c++) (to)[c] = SHIFTED((operand)(from)[c]); }
"""
_STEP = """
#ifdef TWO_DOTS
#define STEP(step) if (step < steps) _Pragma("unroll") for (int v = 0; v < PANEL / LANES; v += 2) { \\
  row_type columns = TWO_COLUMNS(w + step * PANEL + v * LANES); \\
  _Pragma("unroll") for (int r = 0; r < ROWS; r++) { TWO_DOTS(sums[r][v], sums[r][v + 1], rows[r], columns, step); } }
#else
#define STEP(step) if (step < steps) { \\
  column_type columns[PANEL / LANES]; \\
  _Pragma("unroll") for (int v = 0; v < PANEL / LANES; v++) \\
    columns[v] = COLUMN(w + (step * PANEL + v * LANES) * RUN); \\
  _Pragma("unroll") for (int r = 0; r < ROWS; r++) \\
    _Pragma("unroll") for (int v = 0; v < PANEL / LANES; v++) DOT(sums[r][v], rows[r], columns[v], step); }
#endif
#define MULTIPLY(k, count) { \\
  const int steps = count; row_type rows[ROWS]; \\
  _Pragma("unroll") for (int r = 0; r < ROWS; r++) rows[r] = ROW(first_row + r * BLOCK_WIDTH + (k)); \\
  EACH_STEP(STEP) w += steps * RUN * PANEL; }
#define EACH_SUM \\
  _Pragma("unroll") for (int r = 0; r < ROWS; r++) _Pragma("unroll") for (int v = 0; v < PANEL / LANES; v++)
"""
_INTEGERS = """
#define SHIFTED(value) (value - shift)
#define TOTAL int
#define KEEP(is_first) EACH_SUM *(ints *)&tile[(TILES > 1 ? from / STAGE : 0) * ROWS + r][v * LANES] = sums[r][v];
#if HAS_WEIGHT_ZEROS
#define WEIGHT_TERM(channel) (unsigned)weight_zeros[channel] * row_sums[lead * ROWS + r]
#else
#define WEIGHT_TERM(channel) 0u
#endif
#if HAS_COLUMN_SUMS
#define RESULT(channel) (int)(tile[r][c] - WEIGHT_TERM(channel) - (unsigned)padding * column_sums[channel])
#else
#define RESULT(channel) (int)(tile[r][c] - WEIGHT_TERM(channel))
#endif
"""
_FLOATS = """
#define SHIFTED(value) (value)
#define TOTAL float
#define KEEP(is_first) EACH_SUM *(wide_type *)&tile[r][v * LANES] = \\
  __builtin_convertvector(sums[r][v], wide_type) + (is_first ? 0 : *(wide_type *)&tile[r][v * LANES]);
#define RESULT(channel) tile[r][c]
"""
_STORE = """
      const long rows = (PIXELS % ROWS == 0 || start + stop * ROWS <= PIXELS ? start + stop * ROWS : PIXELS) - first;
      #define STORE(width, hint) _Pragma("nounroll") for (long r = 0; r < rows; r++) \\
        _Pragma(#hint) for (long c = 0; c < width; c++) \\
          EPILOGUE(RESULT(channel + c), channel + c, (first + r) * CHANNELS + channel + c)
      if (p < GROUP_CHANNELS / PANEL) STORE(PANEL, clang loop vectorize_width(WIDE) interleave(disable) unroll(disable))
      else STORE(GROUP_CHANNELS % PANEL, clang loop vectorize_width(FEWER_LANES) interleave(disable) unroll(disable))
"""
_PRODUCT = f"""
  #pragma clang fp contract(fast)
  const operand shift = SHIFT, padding = SHIFTED((operand)ZERO);
  operand block[BLOCK * ROWS][BLOCK_WIDTH] __attribute__((aligned(64)));
  int row_sums[BLOCK * ROWS];
  #if HAS_LARGE_WEIGHTS
  unsigned char large_inputs[BLOCK][CHUNKS];
  #endif
  ELEMENT zeros[TILES > 1 ? IN_C : 1];
  for (long c = 0; TILES > 1 && c < IN_C; c++) zeros[c] = ZERO;
  const long panels = (GROUP_CHANNELS + PANEL - 1) / PANEL;
  {EACH_PANEL} {{
    if (first_task >= size || end_task <= 0) continue;
    const long group = batch, start = first_tile * ROWS;
    // The first panel of a part gathers for all the others.
    if (p == 0 || first_task >= 0) {{
      const long count = size * ROWS;<gather>
      #if HAS_LARGE_WEIGHTS
      FIND_LARGE_INPUTS
      #endif
    }}
    // Short sums are stored for several tiles at once, so that their epilogues overlap in the processor.
    const long end = end_task < size ? end_task : size;
    for (long lead = first_task > 0 ? first_task : 0; lead < end; lead += LATE) {{
      TOTAL totals[LATE * TILES * ROWS][PANEL], (*tile)[PANEL] = totals;
      const long stop = LATE > 1 && end < lead + LATE ? end : lead + LATE;
      #pragma nounroll
      for (long task = lead; task < stop; task++, tile += ROWS) {{
        const WEIGHT *w = weights + (group * panels + p) * PANEL * PADDED_DEPTH;
        NEXT_PANEL(w, PADDED_DEPTH / (RUN * STEPS), RUN * STEPS * PANEL * sizeof(WEIGHT))
        const operand *first_row = block[task * ROWS];
        #pragma nounroll
        for (long from = 0; from < PADDED_DEPTH; from += STAGE) {{
          const long to = from + STAGE < PADDED_DEPTH ? from + STAGE : PADDED_DEPTH;
          sums_type sums[ROWS][PANEL / LANES];
          EACH_SUM sums[r][v] = (sums_type){{0}};
          long k = from;
          #if HAS_LARGE_WEIGHTS
          const unsigned char *is_large = large_weights + (group * panels + p) * CHUNKS;
          const unsigned char *has_large = large_inputs[task];
          #pragma nounroll
          for (; k + CHUNK <= to; k += CHUNK, is_large++, has_large++) MULTIPLY_CHUNK(CHUNK)
          if (PADDED_DEPTH % CHUNK) MULTIPLY_CHUNK(PADDED_DEPTH % CHUNK)
          #else
          #pragma clang loop unroll_count(UNROLL)
          for (; k + RUN * STEPS <= to; k += RUN * STEPS) {{
            if (AHEAD) __builtin_prefetch(w + AHEAD);
            FETCH_NEXT_PANEL
            MULTIPLY(k, STEPS)
          }}
          if (PADDED_DEPTH % (RUN * STEPS) && k < to) MULTIPLY(k, PADDED_DEPTH / RUN % STEPS)
          #endif
          KEEP(from == 0)
        }}
      }}{KEEP_SUMS_IN_REGISTERS}
      tile = totals;
      const long first = start + lead * ROWS, channel = group * GROUP_CHANNELS + p * PANEL;
      <store>
    }}
  }}
"""


def panel_width(machine: Machine, channels: int, rows: int) -> int:
    """The width of the integer kernel's panels: the widest that pads a group's channels little."""
    is_arm = machine.integer_product in ("smlal", "sdot")
    widest = 16 if is_arm else machine.vector_floats * (4 if rows <= 2 or machine.vector_registers == 32 else 2)
    widths = [width for width in (64, 32, 16, 8, 4) if 4 + 4 * (machine.integer_product == "smlal") <= width <= widest]
    # A narrow vector takes as long as a full one, and a narrow panel reads the block more often.
    return min(widths, key=lambda width: -(-channels // width) * (max(width, machine.vector_floats) + 1.5))


def integer_product(
    machine: Machine,
    dot: Dot,
    x: Array,
    panels: Array,
    channels: int,
    window: Window,
    epilogue: Epilogue,
    corrections: Collection[str],
) -> Kernel:
    """Convolve channels-last images of bytes. `panels` are (groups, panels, runs, panel width, run).

    The further inputs are the images' zero point and then `corrections`, which are named as in `_CORRECTIONS`.
    Panels of int16 hold centred weights after Winograd's transform.
    """
    # Adding 128 turns one kind of byte into the other.
    shift = "zero[0]" if dot.operand == "int16" else "0" if dot.operand == x.dtype else "(operand)128"
    flags = "".join(f"#define HAS_{name.upper()} {int(name in corrections)}\n" for name in _CORRECTIONS)
    macros = f"{flags}#define STORED WEIGHT\n#define ZERO zero[0]\n#define SHIFT {shift}{_INTEGERS}"
    macros += saturation.MACROS * ("large_weights" in corrections)
    inputs = {"zero": x.dtype} | {name: _CORRECTIONS[name] for name in corrections}
    return _product(machine, "int8", dot, x, panels, channels, window, epilogue, inputs, macros)


def float16_product(
    machine: Machine, x: Array, panels: Array, channels: int, window: Window, epilogue: Epilogue
) -> Kernel:
    """The same for float32 images and float16 weights. It rounds the images, and the sums of a few products."""
    macros = f"#define ZERO 0\n#define SHIFT 0{_FLOATS}"
    kernel = _product(machine, "float16", dots.of_float16(), x, panels, channels, window, epilogue, {}, macros)
    return replace(kernel, constants={**kernel.constants, "STAGE": _FLOAT16_TERMS})


def _product(
    machine: Machine,
    kind: str,
    dot: Dot,
    x: Array,
    panels: Array,
    channels: int,
    window: Window,
    epilogue: Epilogue,
    inputs: Mapping[str, str],
    macros: str,
) -> Kernel:
    (groups, count, runs, width, run), shape = panels.shape, window.output_shape(x.shape, channels)
    tap, pixels = x.shape[-1] // groups, math.prod(shape[:3])
    # An odd number of cache lines keeps a tile's rows in different sets of the cache.
    row_bytes = -(-runs * run * dot.operand_bytes // 16) * 16
    row_bytes = row_bytes if row_bytes < 256 else (-(-row_bytes // 64) | 1) * 64
    constants = {
        **window.constants(*((pixels, 1, 1) if window == Window() else x.shape[:3])),
        **dot.constants,
        "PADDED": window.is_padded,
        "IN_C": x.shape[-1],
        "TAP": tap,
        "TAPS_IN_RUN": window.kernel[1] if groups == window.dilations[1] == 1 else 1,
        "DEPTH": tap * math.prod(window.kernel),
        "PADDED_DEPTH": runs * run,
        "STAGE": runs * run,
        "TILES": 1,
        "LATE": 8 if runs * run <= _SHORT else 1,
        "BLOCK_WIDTH": row_bytes // dot.operand_bytes,
        "BATCHES": groups,
        "CHANNELS": channels,
        "GROUP_CHANNELS": channels // groups,
        "PANEL": width,
        "WIDE": min(width, 16),
        "FEWER_LANES": max(math.gcd(channels // groups, 16), 4),
    }
    form, gather, store = "matmul" if window == Window() else "conv", _GATHER, _STORE
    if panels.dtype == "int16":
        form, gather, store, patches = (
            "winograd",
            integer_winograd.GATHER,
            integer_winograd.STORE,
            winograd.patches(shape),
        )
        constants |= patches | {"PIXELS": patches["PATCHES"], "STAGE": tap, "TILES": 16}
    types = f"#define ELEMENT {C_TYPES[x.dtype]}\n#define WEIGHT {C_TYPES[panels.dtype]}\n"
    return Kernel(
        name_of(f"{kind}_{form}", *shape[1:], window.suffix(tap)),
        _PRODUCT.replace("<gather>", gather).replace("<store>", store),
        shape,
        epilogue.dtype,
        {"x": x.dtype, "weights": panels.dtype, **inputs, **epilogue.inputs},
        constants,
        _tile_sizes(machine, dot, panels, constants["PIXELS"], row_bytes),
        "".join([epilogue.source(machine), types, macros, dot.text, dot.each_step, FETCHING, _COPY, _STEP, FULL_WIDTH]),
        operations=2 * math.prod(shape) * constants["DEPTH"],
        tasks=groups * count * -(-constants["PIXELS"] // 8),
    )


def _tile_sizes(machine: Machine, dot: Dot, panels: Array, pixels: int, row_bytes: int) -> dict[str, list[int]]:
    vectors = panels.shape[3] // dot.lanes
    weight_bytes = math.prod(panels.shape[1:]) * (1 if panels.dtype == "int8" else 2)
    # Beside the sums, x86 holds the columns, a row and a product. Arm holds the columns and every row.
    free = machine.vector_registers - vectors
    most = (free - (6 if dot.may_saturate else 2)) // vectors if dot.steps == 1 else free // (vectors + 1)
    rows = best_rows(pixels, min(most, 8, _LARGEST_BLOCK // row_bytes), 1)
    are_cached = weight_bytes <= machine.cache_bytes * 3 // 4
    most_tiles = max((_SMALL_BLOCK if are_cached else _LARGEST_BLOCK) // (row_bytes * rows[0]), 1)
    tiles = -(-pixels // rows[0])
    block = -(-tiles // -(-tiles // most_tiles))  # blocks of even size
    return {
        "ROWS": [count for count in rows[:3] if count <= rows[0] + 1],
        "BLOCK": [block, 1, max(block // 4, 1), max(block // 2, 1)],
        "UNROLL": [4 if dot.steps == 1 else 1, 1, 2],
        **prefetching(tiles > 1, weight_bytes, 1024),
    }
