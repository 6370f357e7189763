"""Exact sums with x86's pmaddubsw, which adds two products of bytes in 16 bits, and saturates.

To saturate takes both two weights that add up to over 128 either way, and two inputs that add up to over 256.
A chunk of the depth that has both is multiplied in 16 bits. These are the macros for that, for `gathered`.
"""

from typing import Any

import numpy as np

CHUNK = 16
# With a larger share of chunks that have large weights, multiplying all in 16 bits is faster.
MOST_LARGE_WEIGHTS = 0.2

MACROS = (
    f"#define CHUNK {CHUNK}"
    + """
#define CHUNKS ((PADDED_DEPTH + CHUNK - 1) / CHUNK)
#define FIND_LARGE_INPUTS for (long task = 0; task < size; task++) for (long chunk = 0; chunk < CHUNKS; chunk++) { \\
  typedef char sixteen __attribute__((vector_size(16))); \\
  typedef VECTOR(short, 8) pairs; typedef long long halves __attribute__((vector_size(16))); \\
  pairs excess = 0; \\
  _Pragma("unroll") for (int r = 0; r < ROWS; r++) excess |= (short)256 - (pairs)__builtin_ia32_pmaddubsw128( \\
    (sixteen)*(pairs *)&block[task * ROWS + r][chunk * CHUNK], (sixteen)(pairs)(short)0x101); \\
  large_inputs[task][chunk] = !__builtin_ia32_ptestz128((halves)excess, (halves)(pairs)(short)0x8000); }
#define MULTIPLY_CHUNK(length) { \\
  if (__builtin_expect(*is_large & *has_large, 0)) { \\
    _Pragma("nounroll") for (long run = 0; run < length; run += RUN, w += RUN * PANEL) \\
      _Pragma("unroll") for (int odd = 0; odd < 2; odd++) EACH_SUM \\
        WIDENED_DOT(sums[r][v], ROW(first_row + r * BLOCK_WIDTH + k + run), COLUMN(w + v * LANES * RUN), odd) \\
  } else _Pragma("unroll") for (long run = 0; run < length; run += RUN) { FETCH_NEXT_PANEL MULTIPLY(k + run, 1) } }
"""
)


def large_weights(panels: Any, chunk: int = CHUNK) -> Any:
    """For each panel and each chunk of its depth, whether a pair of weights there could saturate pmaddubsw."""
    by_run = (np.abs(panels[..., 0::2].astype(np.int16) + panels[..., 1::2]) > 128).any((-1, -2))
    return np.maximum.reduceat(by_run, range(0, by_run.shape[-1], chunk // 4), -1).astype(np.uint8)
