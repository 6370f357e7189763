"""Winograd's F(2x2, 3x3) in integers, as the first and the last step of the kernel in `gathered`. Its sums are exact.

A row of the block is a patch's 16 transformed pixels, and each of those has a tile of its own. The weights are
transformed at twice their size along each axis, so that they stay whole.
"""

from modelkiln.kernels.cpu import dots, winograd
from modelkiln.kernels.kernel import Shape
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.window import Window

GATHER = """
  #pragma nounroll
  for (long r = 0; r < count; r++) {
    typedef VECTOR(ELEMENT, 16) given;
    typedef VECTOR(short, 16) numbers;
    const unsigned long patch = start + r < PIXELS ? start + r : PIXELS - 1;
    const ELEMENT *from[16];
    #pragma unroll
    for (long i = 0; i < 16; i++) {
      unsigned long row = patch / ACROSS % DOWN * 2 + i / 4 - PAD_H, column = patch % ACROSS * 2 + i % 4 - PAD_W;
      const long pixel = (patch / (DOWN * ACROSS) * IN_H + row) * IN_W + column;
      from[i] = row < IN_H && column < IN_W ? x + pixel * IN_C : zeros;
    }
    #define AT(i, j) __builtin_convertvector(*(const given *)(from[i * 4 + j] + c), numbers)
    #define MIX(i, j) (i == 0 ? AT(0, j) - AT(2, j) : i == 1 ? AT(1, j) + AT(2, j) - (short)(2 * shift) \\
      : i == 2 ? AT(2, j) - AT(1, j) : AT(1, j) - AT(3, j))
    #define TO(j) *(numbers *)&block[r][(i * 4 + j) * IN_C + c]
    #pragma nounroll
    for (long c = 0; c < IN_C; c += 16)
      #pragma unroll
      for (long i = 0; i < 4; i++) {
        numbers m0 = MIX(i, 0), m1 = MIX(i, 1), m2 = MIX(i, 2), m3 = MIX(i, 3);
        TO(0) = m0 - m2, TO(1) = m1 + m2, TO(2) = m2 - m1, TO(3) = m1 - m3;
      }
  }
"""
STORE = """
      #pragma nounroll
      for (long r = 0; r < ROWS && first + r < PIXELS; r++) {
        typedef VECTOR(unsigned, LANES) wrapping;
        int corners[4][PANEL];
        #define SUM(i, j) *(wrapping *)&tile[(i * 4 + j) * ROWS + r][v * LANES]
        #define ALONG(i, j) (i ? SUM(1, j) - SUM(2, j) - SUM(3, j) : SUM(0, j) + SUM(1, j) + SUM(2, j))
        _Pragma("unroll") for (int v = 0; v < PANEL / LANES; v++) _Pragma("unroll") for (int i = 0; i < 2; i++) {
          *(ints *)&corners[2 * i][v * LANES] = (ints)(ALONG(i, 0) + ALONG(i, 1) + ALONG(i, 2)) >> 2;
          *(ints *)&corners[2 * i + 1][v * LANES] = (ints)(ALONG(i, 1) - ALONG(i, 2) - ALONG(i, 3)) >> 2;
        }
        const unsigned long patch = first + r;
        #pragma nounroll
        for (long corner = 0; corner < 4; corner++) {
          const long row = patch / ACROSS % DOWN * 2 + corner / 2, column = patch % ACROSS * 2 + corner % 2;
          const long pixel = (patch / (DOWN * ACROSS) * OUT_H + row) * OUT_W + column;
          if (row < OUT_H && column < OUT_W)
            _Pragma("clang loop vectorize_width(WIDE) interleave(disable) unroll(disable)")
            for (long c = 0; c < PANEL; c++) EPILOGUE(corners[corner][c], channel + c, pixel * CHANNELS + channel + c)
        }
      }
"""


def is_faster(machine: Machine, window: Window, depth: int, output: Shape) -> bool:
    """It pays only where bytes are multiplied as 16-bit numbers in any case. Up to 256 channels, no sum overflows."""
    is_suited = dots.of_bytes(machine).operand == "int16" and depth % 16 == 0 and depth <= 256
    return is_suited and winograd.is_faster(window, depth, output)
