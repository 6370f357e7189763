"""Kernels that only apply an epilogue, and those that find the scale and zero point for dynamic quantization."""

import math

from modelkiln.kernels.epilogue import QUANTIZING, Epilogue
from modelkiln.kernels.kernel import BYTES, FULL_WIDTH, Array, Kernel, Shape, name_of
from modelkiln.kernels.machine import Machine

# The elements in a task, and the most pieces in which a tensor's extremes are found.
_TASK, _PIECES = 1024, 32

_EACH_ELEMENT = """
  EACH_TASK(row, (SIZE + WIDTH - 1) / WIDTH) {
    #define ROW(width) AT_ONCE for (long c = 0; c < width; c++) EPILOGUE(x[row * WIDTH + c], c, row * WIDTH + c)
    if (row < SIZE / WIDTH) ROW(WIDTH) else ROW(SIZE % WIDTH)
  }
"""
# A function of one byte has only 256 results.
_BY_TABLE = """
  __typeof__(*out) table[256];
  AT_ONCE for (int byte = 0; byte < 256; byte++) EPILOGUE((__typeof__(*x))byte, 0, byte)
  long at = FIRST_TASK(SIZE), end = END_TASK(SIZE);
  #ifdef __AVX2__
  // A shuffle looks up 16 entries, and gives 0 for a negative index. So each row holds its difference from the one
  // before, and the rows up to a byte's own add up to its entry. The sign bit chooses between the table's halves.
  typedef char bytes __attribute__((vector_size(32), aligned(1), may_alias));
  bytes rows[16];
  for (long row = 0; sizeof *out == 1 && row < 16; row++)
    for (long i = 0; i < 32; i++)
      rows[row][i] = (int)table[row * 16 + i % 16] ^ (row % 8 ? (int)table[row * 16 - 16 + i % 16] : 0);
  for (; sizeof *out == 1 && at + 32 <= end; at += 32) {
    bytes given = *(const bytes *)(x + at), index = given & 127, low = {0}, high = {0};
    #pragma unroll
    for (long row = 0; row < 8; row++, index -= 16)
      low ^= __builtin_ia32_pshufb256(rows[row], index), high ^= __builtin_ia32_pshufb256(rows[row + 8], index);
    *(bytes *)(out + at) = __builtin_ia32_pblendvb256(low, high, given);
  }
  #endif
  _Pragma("clang loop vectorize(disable) unroll_count(8)")
  for (; at < end; at++) out[at] = table[(unsigned char)x[at]];
"""
_COSTLY = ("error_function", "exponential", "hyperbolic_tangent", "sigmoid")
# Zero is always within the range, and NaN is passed over.
_EXTREMES = """
  EACH_TASK(piece, PIECES) {
    float lows[32] = {0}, highs[32] = {0}, low = 0, high = 0;
    long at = piece * PIECE;
    const long end = at + PIECE < SIZE ? at + PIECE : SIZE;
    for (; at + 32 <= end; at += 32)
      #pragma unroll
      for (long i = 0; i < 32; i++) lows[i] = LESSER(x[at + i], lows[i]), highs[i] = GREATER(x[at + i], highs[i]);
    for (; at < end; at++) low = LESSER(x[at], low), high = GREATER(x[at], high);
    for (long i = 0; i < 32; i++) low = LESSER(lows[i], low), high = GREATER(highs[i], high);
    out[2 * piece] = low, out[2 * piece + 1] = high;
  }
"""
_PARAMETER = """
  float low = 0, high = 0;
  for (long i = 0; i < PIECES; i++) low = LESSER(extremes[2 * i], low), high = GREATER(extremes[2 * i + 1], high);
  const float scale = byte_scale(low, high);
  *out = IS_SCALE ? scale : quantized(-low / scale, 0, 0, 255);
"""


def elementwise(machine: Machine, x: Array, epilogue: Epilogue) -> Kernel:
    """Apply the epilogue to each element. The last axis is the channel."""
    size, text = math.prod(x.shape), " ".join(part.text for part in epilogue.expression.parts)
    width = x.shape[-1] if "CHANNEL" in text else min(size, _TASK)
    is_of_one_byte = x.dtype in BYTES and "CHANNEL" not in text and "PLACE" not in text
    is_table = is_of_one_byte and size > _TASK and any(name in text for name in _COSTLY)
    lanes = 16 if width % 16 == 0 or width > 64 else 8 if width >= 8 else 4
    hint = f'#define AT_ONCE _Pragma("clang loop vectorize_width({lanes}) interleave(disable) unroll(disable)")\n'
    return Kernel(
        name_of("elementwise", size, width),
        _BY_TABLE if is_table else _EACH_ELEMENT,
        x.shape,
        epilogue.dtype,
        {"x": x.dtype, **epilogue.inputs},
        {"SIZE": size, "WIDTH": width},
        preamble=epilogue.source(machine, "table[PLACE]" if is_table else "out[PLACE]") + hint + FULL_WIDTH,
        operations=3 * size * len(epilogue.expression.parts),
        tasks=-(-size // width),
    )


def extremes_shape(size: int) -> Shape:
    return min(-(-size // (8 * _TASK)), _PIECES), 2


def extremes(size: int) -> Kernel:
    """The least and the greatest value in each piece of a float32 tensor."""
    pieces, _ = shape = extremes_shape(size)
    constants = {"SIZE": size, "PIECE": -(-size // (32 * pieces)) * 32, "PIECES": pieces}
    name, preamble = name_of("extremes", size), QUANTIZING + FULL_WIDTH
    return Kernel(name, _EXTREMES, shape, "float32", {"x": "float32"}, constants, preamble=preamble, tasks=pieces)


def byte_parameter(pieces: int, is_scale: bool) -> Kernel:
    """From the result of `extremes`, the scale or else the zero point that fits the tensor into uint8."""
    name, dtype = ("scale", "float32") if is_scale else ("zero_point", "uint8")
    constants = {"PIECES": pieces, "IS_SCALE": is_scale}
    return Kernel(name_of(name, pieces), _PARAMETER, (1,), dtype, {"extremes": "float32"}, constants, None, QUANTIZING)
