"""C kernels for the operators that a CPU does best one element after another. Each has a tensor form as well."""

import math

from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import is_available, launch
from modelkiln.backends.tinygrad.worker.kernels import product
from modelkiln.backends.tinygrad.worker.kernels.finish import Finish

__all__ = ["is_available"]

# A heap with the least entry on top. An entry is a key and then a position, so that the earlier of equals wins.
_HEAP = """
#define ENTRY(key, at) ((long)(key) * 4294967296L + (at))
#define SIFT(from, size) { \\
  long hole = from, moved = heap[hole], child; \\
  while ((child = 2 * hole + 1) < (size)) { \\
    child += child + 1 < (size) && heap[child + 1] < heap[child]; \\
    if (moved <= heap[child]) break; \\
    heap[hole] = heap[child]; hole = child; } \\
  heap[hole] = moved; }
  typedef long __attribute__((may_alias)) entry;
  entry *heap = (entry *)out;
  int *result = out + 2 * HEAP;
"""

# Entries are complemented, which puts the worst of the best so far on top.
_LEAST = """
  for (long row = 0; row < ROWS; row++, keys += SIZE, result += HEAP) {
    for (long i = 0; i < HEAP; i++) heap[i] = ~ENTRY(keys[i], i);
    for (long i = HEAP / 2; i-- > 0;) SIFT(i, HEAP)
    for (long i = HEAP; i < SIZE; i++)
      if (~ENTRY(keys[i], i) > heap[0]) { heap[0] = ~ENTRY(keys[i], i); SIFT(0, HEAP) }
    for (long left = HEAP; left-- > 0;) { result[left] = (int)~heap[0]; heap[0] = heap[left]; SIFT(0, left) }
  }
"""

_SUPPRESS = """
  for (long row = 0; row < ROWS; row++, keys += HEAP, result += MOST) {
    #pragma clang fp contract(off)
    const float *boxes = corners + row / CLASSES * HEAP * 4;
    long left = 0, kept = 0;
    for (long i = 0; i < HEAP; i++) if (keys[i] != 2147483647) heap[left++] = ENTRY(keys[i], i);
    for (long i = left / 2; i-- > 0;) SIFT(i, left)
    while (left && kept < MOST) {
      int next = (int)heap[0], overlaps = 0;
      heap[0] = heap[--left];
      SIFT(0, left)
      const float *a = boxes + 4L * next;
      for (long i = 0; i < kept && !overlaps; i++) {
        const float *b = boxes + 4L * result[i];
        float high = (a[2] < b[2] ? a[2] : b[2]) - (a[0] > b[0] ? a[0] : b[0]);
        float wide = (a[3] < b[3] ? a[3] : b[3]) - (a[1] > b[1] ? a[1] : b[1]);
        float shared = high * wide, both = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
        overlaps = high > 0 && wide > 0 && shared / (both - shared) > limit[0];
      }
      if (!overlaps) result[kept++] = next;
    }
    while (kept < MOST) result[kept++] = -1;
  }
"""

_POSITIONS = """
  long count = 0;
  for (long i = 0; i < SIZE; i++) { out[count] = i; count += chosen[i]; }
  for (long i = count; i < SIZE; i++) out[i] = 0;
  out[SIZE] = count;
"""

_LAST = """
  for (long cell = 0; cell < CELLS; cell++) out[cell] = -1;
  for (long i = 0; i < POINTS; i++) if ((unsigned)targets[i] < CELLS) out[targets[i]] = i;
"""

_SCATTER = """
  if (FILLS) for (long i = 0; i < CELLS * WIDTH; i++) out[i] = NEUTRAL;
  for (long i = 0; i < POINTS; i++) {
    if ((unsigned)targets[i] >= CELLS) continue;
    float *cell = out + targets[i] * WIDTH;
    for (long c = 0; c < WIDTH; c++) { float a = cell[c], b = updates[i * WIDTH + c]; cell[c] = COMBINED; }
  }
"""
_COMBINED = {
    "none": ("0", "b"),
    "add": ("0", "a + b"),
    "mul": ("1", "a * b"),
    "max": ("-__builtin_inff()", "(a < b) | (b != b) ? b : a"),
    "min": ("__builtin_inff()", "(b < a) | (b != b) ? b : a"),
}

# Sums are taken for this many columns at once, in registers.
_COLUMNS = 64
_RECURRENT = """
  #pragma clang fp contract(fast)
#define EXP(power) ({ \\
  float x = (power); x = x < -87 ? -87 : x; x = x > 87 ? 87 : x; \\
  union { float f; unsigned u; } n = {x * 1.44269504f + 12583039.0f}; \\
  float whole = n.f - 12583039.0f, r = x - whole * 0.693359375f + whole * 2.12194440e-4f; n.u <<= 23; \\
  n.f * (1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f))))))); })
#define SIGMOID(v) (1 / (1 + EXP(-(v))))
#define TANH(of) ({ \\
  float t = (of), series = t * (1 + t * t * (t * t * (2.f / 15) - 1.f / 3)), other = 2 * SIGMOID(2 * t) - 1; \\
  t * t < 0.01f ? series : other; })
#define PRODUCT(vector, from, to) for (long p = (from) / 64; p * 64 < (to); p++) { \\
  const lanes *w = (const lanes *)panels + p * H * 4; lanes *sums = (lanes *)s + p * 4; \\
  lanes s0 = 0, s1 = 0, s2 = 0, s3 = 0; \\
  for (long k = 0; k < H; k++, w += 4) { \\
    float v = vector[k]; s0 += v * w[0]; s1 += v * w[1]; s2 += v * w[2]; s3 += v * w[3]; } \\
  const lanes *b = (const lanes *)bias + p * 4; \\
  sums[0] = s0 + b[0]; sums[1] = s1 + b[1]; sums[2] = s2 + b[2]; sums[3] = s3 + b[3]; }
#define EACH _Pragma("clang loop vectorize(assume_safety)") for (long j = 0; j < H; j++)
  typedef float lanes __attribute__((ext_vector_type(16), aligned(4), may_alias));
  float s[PADDED], gated[H], z[H], *cells = out + STEPS * BATCH * H;
  for (long i = 0; i < BATCH * H; i++) cells[i] = first[(GATES == 4) * BATCH * H + i];
  for (long step = 0; step < STEPS; step++) for (long row = 0; row < BATCH; row++) {
    long at = (BACK ? STEPS - 1 - step : step) * BATCH + row;
    const float *in = projected + at * GATES * H;
    const float *old = step ? out + (at + (BACK ? BATCH : -BATCH)) * H : first + row * H;
    float *new = out + at * H, *cell = cells + row * H;
    PRODUCT(old, 0, (RESETS_FIRST ? 2 : GATES) * H)
    if (GATES == 1) EACH new[j] = TANH(in[j] + s[j]);
    if (GATES == 4) EACH {
      cell[j] = SIGMOID(in[2 * H + j] + s[2 * H + j]) * cell[j]
        + SIGMOID(in[j] + s[j]) * TANH(in[3 * H + j] + s[3 * H + j]);
      new[j] = SIGMOID(in[H + j] + s[H + j]) * TANH(cell[j]);
    }
    if (GATES == 3) {
      EACH {
        z[j] = SIGMOID(in[j] + s[j]);
        gated[j] = SIGMOID(in[H + j] + s[H + j]) * (RESETS_FIRST ? old[j] : s[2 * H + j]);
      }
      if (RESETS_FIRST) PRODUCT(gated, 2 * H, 3 * H)
      EACH new[j] = (1 - z[j]) * TANH(in[2 * H + j] + (RESETS_FIRST ? s[2 * H + j] : gated[j])) + z[j] * old[j];
    }
  }
"""


def _integers(size: int) -> Tensor:
    return Tensor.empty(size, dtype=dtypes.int32)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a matrix `b`, by the tiled kernel where there is one."""
    if not is_available() or (a.dtype, b.dtype) != (dtypes.float32,) * 2 or not a.numel() * b.numel():
        return a @ b
    channels = int(b.shape[1])
    return product.multiply(a, product.in_panels(b.pad((0, -channels % product.PANEL))), channels, Finish())


def least(keys: Tensor, count: int) -> Tensor:
    """The positions of each row's `count` least int32 keys, in order."""
    rows, size = keys.shape
    constants = {"ROWS": rows, "SIZE": size, "HEAP": count}
    name, operations = f"least_{rows}_{size}_{count}", rows * size * count.bit_length()
    found = launch(name, _HEAP + _LEAST, _integers((2 + rows) * count), {"keys": keys}, constants, None, operations)
    return found[2 * count :].reshape(rows, count)


def suppress(corners: Tensor, keys: Tensor, limit: Tensor, most: int) -> Tensor:
    """Greedy suppression; see `selection.suppress`."""
    (batch, size, _), rows = corners.shape, keys.shape[0]
    constants = {"ROWS": rows, "CLASSES": rows // batch, "HEAP": size, "MOST": most}
    inputs, output = {"corners": corners, "keys": keys, "limit": limit.reshape(1)}, _integers(2 * size + rows * most)
    found = launch(
        f"suppress_{rows}_{size}_{most}", _HEAP + _SUPPRESS, output, inputs, constants, None, rows * size * most
    )
    return found[2 * size :].reshape(rows, most)


def positions(chosen: Tensor) -> tuple[Tensor, Tensor]:
    size, inputs = chosen.shape[0], {"chosen": chosen.cast(dtypes.uint8)}
    found = launch(f"positions_{size}", _POSITIONS, _integers(size + 1), inputs, {"SIZE": size}, None, size)
    return found[:size], found[size]


def last_points(targets: Tensor, cells: int) -> Tensor:
    """For each cell the last point that targets it, or -1."""
    points = targets.shape[0]
    constants = {"CELLS": cells, "POINTS": points}
    return launch(
        f"last_{cells}_{points}", _LAST, _integers(cells), {"targets": targets}, constants, None, cells + points
    )


def scatter(targets: Tensor, updates: Tensor, cells: int, reduction: str) -> Tensor:
    """Each cell's float32 updates, combined. With no reduction, a cell that has none is left unwritten."""
    (points, width), (neutral, combined) = updates.shape, _COMBINED[reduction]
    return launch(
        f"scatter_{reduction}_{cells}_{points}_{width}",
        f"\n#define NEUTRAL {neutral}\n#define COMBINED {combined}{_SCATTER}",
        Tensor.empty(cells, width, dtype=dtypes.float32),
        {"targets": targets, "updates": updates},
        {"CELLS": cells, "POINTS": points, "WIDTH": width, "FILLS": reduction != "none"},
        operations=points * width,
    )


def recur(
    projected: Tensor, recurrence: Tensor, bias: Tensor, first: Tensor, backwards: bool, resets_first: bool
) -> tuple[Tensor, Tensor]:
    """Every step of one direction with the default activations: the hidden states, and an LSTM's last cell."""
    (steps, batch, width), hidden = projected.shape, recurrence.shape[0]
    spare = (0, -width % _COLUMNS)
    panels = recurrence.pad(spare).reshape(hidden, -1, _COLUMNS).transpose(0, 1)
    sizes = {"STEPS": steps, "BATCH": batch, "H": hidden, "GATES": width // hidden, "PADDED": width + spare[1]}
    found = launch(
        f"recur_{steps}_{batch}_{width}_k{hidden}",
        _RECURRENT,
        Tensor.empty(steps + 1, batch, hidden, dtype=dtypes.float32),
        {"projected": projected, "panels": panels, "bias": bias.pad(spare), "first": first},
        {**sizes, "BACK": backwards, "RESETS_FIRST": resets_first},
        operations=2 * math.prod(projected.shape) * hidden,
    )
    return found[:steps], found[steps]
