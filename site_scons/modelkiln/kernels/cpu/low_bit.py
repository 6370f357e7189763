"""Products of float activations and weights of 2, 4 or 8 bits, with a scale for each block of a channel's weights.

The weights stay packed. A 32-bit word holds neighbouring codes of one channel, so a shift and a mask unpack a vector.
Where the model allows less precision, the activations are first rounded to 16 bits in each block, and each block's sum
is an exact integer. Arm's dot product takes those 16 bits as two planes of bytes.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelkiln.kernels.cpu import dots
from modelkiln.kernels.cpu.dots import Dot
from modelkiln.kernels.cpu.product import EACH_PANEL, KEEP_SUMS_IN_REGISTERS, best_rows
from modelkiln.kernels.epilogue import Epilogue, math_functions
from modelkiln.kernels.kernel import C_TYPES, FULL_WIDTH, Array, Kernel, name_of
from modelkiln.kernels.machine import Machine

# No block's integer sum overflows up to this length.
LONGEST_BLOCK = 256

# A block becomes LENGTH / 2 words of numbers, its scale and its sum. The largest number leaves room to split it.
_ROUND = """
  EACH_TASK(block, BLOCKS) {
    const float *from = x + block * LENGTH;
    int *to = out + block * (LENGTH / 2 + 2), sum = 0;
    union { int bits; float value; } largest = {0}, scale;
    for (long i = 0; i < LENGTH; i++) {
      const int bits = ((const int __attribute__((may_alias)) *)from)[i] & 0x7fffffff;
      largest.bits = bits > largest.bits ? bits : largest.bits;
    }
    // An infinity makes the block NaN. Tiny numbers are enlarged first, so that their inverse is finite.
    scale.value = largest.value / 32512 + (largest.value - largest.value);
    const float boost = largest.value < 1e-20f ? 0x1p64f : 1;
    const float inverse = largest.bits ? 32512 / (largest.value * boost) : 0;
    for (long i = 0; i < LENGTH; i++) {
      const int number = (short)quantized(from[i] * boost * inverse, 0, -32512, 32512);
      sum += number;
      if (PLANES == 1) ((short __attribute__((may_alias)) *)to)[i] = number;
      else ((signed char *)to)[i] = number, ((signed char *)to)[LENGTH + i] = (number + 128) >> 8;
    }
    to[LENGTH / 2] = scale.bits, to[LENGTH / 2 + 1] = sum;
  }
"""
_IN_INTEGERS = """
#define RECORD (LENGTH / 2 + 2)
#define START(r, v) (plane ? 0 : -centres[v] * a[r * BLOCKS * RECORD + LENGTH / 2 + 1])
#define CODES(shift, v) (column_type)((words_type)w[v] >> (shift) & MASK)
#define SCALED(r, v) __builtin_convertvector(sums[r][0][v] + (PLANES == 2 ? sums[r][PLANES - 1][v] << 8 : 0), floats) \\
  * ((const float __attribute__((may_alias)) *)a)[r * BLOCKS * RECORD + LENGTH / 2]
"""
_IN_FLOATS = """
#define VECTOR(type, length) type __attribute__((ext_vector_type(length), aligned(1), may_alias))
typedef float operand, row_type;
typedef VECTOR(int, LANES) ints;
typedef VECTOR(float, LANES) sums_type, column_type;
#define ROW(pointer) *(pointer)
#define DOT(sums, row, column, step) sums += row * column
#define RECORD LENGTH
#define START(r, v) 0
#define CODES(shift, v) __builtin_convertvector((ints)((words_type)w[v] >> (shift) & MASK) - centres[v], column_type)
#define SCALED(r, v) sums[r][0][v]
"""
_PRODUCT = f"""
  #pragma clang fp contract(fast)
  typedef VECTOR(float, LANES) floats;
  typedef VECTOR(unsigned, LANES) words_type;
  typedef VECTOR(SCALE, LANES) scales_type;
  typedef VECTOR(unsigned char, LANES) zeros_type;
  #define EACH_VECTOR _Pragma("unroll") for (int v = 0; v < PANEL / LANES; v++)
  #define EACH_ROW _Pragma("unroll") for (int r = 0; r < ROWS; r++)
  #define EACH_PLANE _Pragma("unroll") for (int plane = 0; plane < PLANES; plane++)
  #define RUNS_IN_WORD (32 / BITS / RUN)
  const long panels = (CHANNELS + PANEL - 1) / PANEL;
  {EACH_PANEL}
  for (long task = first_task > 0 ? first_task : 0, end = end_task < size ? end_task : size; task < end; task++) {{
    // The last tile overlaps the one before it, and stores only its own rows.
    const long start = (first_tile + task) * ROWS, first = start + ROWS <= PIXELS ? start : PIXELS - ROWS;
    const ints *w = (const ints *)(weights + p * PANEL * BLOCKS * (LENGTH * BITS / 32));
    float tile[ROWS][PANEL];
    EACH_ROW EACH_VECTOR *(floats *)&tile[r][v * LANES] = 0;
    #pragma nounroll
    for (long block = 0; block < BLOCKS; block++) {{
      const __typeof__(*x) *a = x + (first * BLOCKS + block) * RECORD;
      const long at = (p * BLOCKS + block) * PANEL;
      ints centres[PANEL / LANES];
      EACH_VECTOR centres[v] = CENTRES(at + v * LANES);
      sums_type sums[ROWS][PLANES][PANEL / LANES];
      EACH_ROW EACH_PLANE EACH_VECTOR sums[r][plane][v] = START(r, v);
      __builtin_prefetch(scales + at + 256);
      #pragma nounroll
      for (long k = 0; k < LENGTH; k += RUNS_AT_ONCE * RUN) {{
        #pragma unroll
        for (int run = 0; run < RUNS_AT_ONCE; run += STEPS) {{
          row_type rows[ROWS][PLANES];
          EACH_ROW EACH_PLANE
            rows[r][plane] = ROW((const operand *)(a + r * BLOCKS * RECORD) + plane * LENGTH + k + run * RUN);
          #define STEP(step) {{ \\
            column_type columns[PANEL / LANES]; \\
            EACH_VECTOR columns[v] = CODES((run + step) % RUNS_IN_WORD * BITS, v); \\
            EACH_ROW EACH_PLANE EACH_VECTOR DOT(sums[r][plane][v], rows[r][plane], columns[v], step); \\
            if ((run + step + 1) % RUNS_IN_WORD == 0) {{ \\
              EACH_VECTOR if (v * LANES % 16 == 0) __builtin_prefetch((const char *)(w + v) + AHEAD); \\
              w += PANEL / LANES; }} \\
            if (ROWS > 1) __asm__ volatile("" ::: "memory"); }}
          EACH_STEP(STEP)
        }}
      }}
      EACH_ROW EACH_VECTOR *(floats *)&tile[r][v * LANES] +=
        SCALED(r, v) * __builtin_convertvector(*(const scales_type *)(scales + at + v * LANES), floats);
    }}{KEEP_SUMS_IN_REGISTERS}
    #define STORE(width) _Pragma("nounroll") for (long r = start - first; r < ROWS; r++) \\
      _Pragma("clang loop vectorize_width(LANES) interleave(disable) unroll(disable)") \\
      for (long c = 0; c < width; c++) \\
        EPILOGUE(tile[r][c], p * PANEL + c, (first + r) * CHANNELS + p * PANEL + c)
    if (p < CHANNELS / PANEL) STORE(PANEL) else STORE(CHANNELS % PANEL)
  }}
"""


@dataclass(frozen=True)
class Form:
    """How one product is computed, which decides the layout of its weights."""

    dot: Dot
    bits: int
    # The weights in a block, and the channels in a panel.
    length: int
    panel: int

    @property
    def planes(self) -> int:
        return 2 if self.dot.operand == "int8" else 1

    @property
    def rounds(self) -> bool:
        return self.dot.operand != "float32"

    def in_panels(self, by_channel: Any) -> Any:
        """A (channels, count) array as (panels, count, panel width)."""
        padded = np.pad(by_channel, [(0, -len(by_channel) % self.panel), (0, 0)])
        return padded.reshape(-1, self.panel, by_channel.shape[1]).swapaxes(1, 2)

    def packed(self, codes: Any) -> Any:
        """Each channel's bytes, low bits first, as panels of words. A run's codes go equally far apart in a word."""
        words, run, count = np.ascontiguousarray(codes).view("<u4"), self.dot.run, 32 // self.bits
        spread = np.zeros_like(words)
        for code in range(count):
            spread |= (
                words >> code * self.bits & (1 << self.bits) - 1
            ) << code // run * self.bits + code % run * 32 // run
        return self.in_panels(spread.view("<i4"))


def form_for(machine: Machine, rows: int, bits: int, length: int, may_round: bool) -> Form:
    lanes, instruction = machine.vector_floats, machine.integer_product
    dot = Dot(_IN_FLOATS, lanes, 1, 1, "float32")
    if may_round and instruction in ("pmaddwd", "vpdpbusd"):
        dot = dots.of_pairs(machine, lanes)
    elif may_round and instruction == "sdot" and bits < 8:
        dot = dots.of_bytes(machine)
    # A single row needs several sums in flight.
    return Form(dot, bits, length, lanes * (4 if rows == 1 else 2))


def round_blocks(machine: Machine, form: Form, size: int) -> Kernel:
    blocks = size // form.length
    return Kernel(
        name_of("round_blocks", blocks, form.length),
        _ROUND,
        (blocks, form.length // 2 + 2),
        "int32",
        {"x": "float32"},
        {"BLOCKS": blocks, "LENGTH": form.length, "PLANES": form.planes},
        preamble=math_functions(machine),
        operations=32 * size,
        tasks=blocks,
    )


def multiply(
    machine: Machine, form: Form, rows: int, channels: int, scales: Array, has_zeros: bool, epilogue: Epilogue
) -> Kernel:
    """The inputs are the rows, or `round_blocks` of them, the packed weights, and scales and zero points in panels."""
    dot, (panels, blocks, _), bits = form.dot, scales.shape, form.bits
    vectors, depth = form.panel // dot.lanes, blocks * form.length
    # Beside the sums, the registers hold the columns, a mask, and a row with its product or else every row.
    free = machine.vector_registers - vectors - 1
    most = (free - 2 - vectors * (not form.rounds)) // vectors if dot.steps == 1 else free // (vectors + 1) // 2
    counts = best_rows(rows, min(most, 10), 1)
    given = "__builtin_convertvector(*(const zeros_type *)(zeros + at), ints)" if has_zeros else 1 << bits - 1
    mask = sum((1 << bits) - 1 << lane * 32 // dot.run for lane in range(dot.run))
    macros = f"#define CENTRES(at) {given}\n#define MASK {mask}u\n#define SCALE {C_TYPES[scales.dtype]}\n"
    sizes = {"PIXELS": rows, "CHANNELS": channels, "PANEL": form.panel, "BLOCKS": blocks, "LENGTH": form.length}
    sizes |= {"BITS": bits, "PLANES": form.planes, "RUNS_AT_ONCE": max(32 // bits // dot.run, dot.steps), "BATCHES": 1}
    inputs = {"x": "int32" if form.rounds else "float32", "weights": "int32", "scales": scales.dtype}
    return Kernel(
        name_of(f"int{bits}_blocks", rows, channels, f"k{depth}"),
        _PRODUCT,
        (rows, channels),
        epilogue.dtype,
        inputs | ({"zeros": "uint8"} if has_zeros else {}) | epilogue.inputs,
        {**sizes, **dot.constants},
        {
            "ROWS": counts[:3],
            "BLOCK": [max(machine.cache_bytes // (depth * (2 if form.rounds else 4) * counts[0]), 1), 1, 4],
            "AHEAD": [2048, 512, 4096],
        },
        "".join([epilogue.source(machine), dot.text, _IN_INTEGERS * form.rounds, dot.each_step, macros, FULL_WIDTH]),
        operations=2 * rows * channels * depth,
        tasks=panels * math.ceil(rows / 8),
    )
