"""Move an image's channels to the other end, in tiles. tinygrad's copy would miss the cache at every element."""

from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import is_available, launch
from modelkiln.backends.tinygrad.internals.views import swapped_axes

# Smaller tensors stay in the cache, and fewer channels share a cache line anyway.
_FEWEST_ELEMENTS, _FEWEST_CHANNELS = 1 << 15, 8

_TRANSPOSE = """
  typedef float four __attribute__((ext_vector_type(4), aligned(4)));
  #define MIX __builtin_shufflevector
  for (long batch = 0; batch < BATCHES; batch++, x += ROWS * COLUMNS, out += ROWS * COLUMNS)
  for (long block = 0; block < LONGER; block += BLOCK)
  for (long across = 0; across < SHORTER; across += 4)
  for (long along = block; along < block + BLOCK && along < LONGER; along += 4) {
    // The last tile of each axis overlaps the one before it.
    const long i = across + 4 <= SHORTER ? across : SHORTER - 4, j = along + 4 <= LONGER ? along : LONGER - 4;
    const long row = ROWS == SHORTER ? i : j, column = ROWS == SHORTER ? j : i;
    #define FROM(k) *(const four *)(x + (row + k) * COLUMNS + column)
    #define TO(k) *(four *)(out + (column + k) * ROWS + row)
    four a = MIX(FROM(0), FROM(1), 0, 4, 1, 5), b = MIX(FROM(0), FROM(1), 2, 6, 3, 7);
    four c = MIX(FROM(2), FROM(3), 0, 4, 1, 5), d = MIX(FROM(2), FROM(3), 2, 6, 3, 7);
    TO(0) = MIX(a, c, 0, 1, 4, 5), TO(1) = MIX(a, c, 2, 3, 6, 7);
    TO(2) = MIX(b, d, 0, 1, 4, 5), TO(3) = MIX(b, d, 2, 3, 6, 7);
  }
"""


def in_order(x: Tensor) -> Tensor:
    """`x` in the order of its own axes, if it is a large stored matrix read transposed. Else `x` as it is."""
    if not is_available() or x.dtype != dtypes.float32 or x.numel() < _FEWEST_ELEMENTS:
        return x
    if (memory := swapped_axes(x)) is None or min(memory.shape[1:]) < _FEWEST_CHANNELS:
        return x
    batches, rows, columns = memory.shape
    sizes = {"ROWS": rows, "COLUMNS": columns, "SHORTER": min(rows, columns), "LONGER": max(rows, columns)}
    output = Tensor.empty(*x.shape, dtype=dtypes.float32)
    tunables = {"BLOCK": [64, 16, 256]}
    return launch(
        f"transpose_{rows}_{columns}", _TRANSPOSE, output, {"x": memory}, {"BATCHES": batches, **sizes}, tunables
    )
