"""Sorting, suppression, scattering and counting: work that a CPU does best one element after another."""

import functools
import math
from collections.abc import Sequence

from modelkiln.kernels.kernel import Kernel, Shape, name_of

# A min-heap in the kernel's scratch. An entry is a key followed by a position, so the earlier of two equal keys wins.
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
# The entries are complemented, which puts the worst of the best keys so far at the top of the heap.
_LEAST = """
  for (long row = 0; row < ROWS; row++, keys += SIZE, result += HEAP) {
    for (long i = 0; i < HEAP; i++) heap[i] = ~ENTRY(keys[i], i);
    for (long i = HEAP / 2; i-- > 0;) SIFT(i, HEAP)
    for (long i = HEAP; i < SIZE; i++)
      if (~ENTRY(keys[i], i) > heap[0]) { heap[0] = ~ENTRY(keys[i], i); SIFT(0, HEAP) }
    for (long left = HEAP; left-- > 0;) { result[left] = (int)~heap[0]; heap[0] = heap[left]; SIFT(0, left) }
  }
"""
# A radix sort from the last byte of the last word on. It skips a byte that is the same in all keys.
_ARGSORT = """
  for (long row = 0; row < ROWS; row++) {
    int *result = out + SIZE + row * SIZE, *order = result, *spare = out;
    for (long i = 0; i < SIZE; i++) order[i] = i;
    for (long word = WORDS; word-- > 0;) {
      const int *own = keys + (word * ROWS + row) * SIZE;
      unsigned differing = 0;
      for (long i = 0; i < SIZE; i++) differing |= own[i] ^ own[0];
      for (int shift = 0; shift < 32; shift += 8) {
        #define BYTE(i) (((unsigned)own[i] ^ 1u << 31) >> shift & 255)
        if (!(differing >> shift & 255)) continue;
        int starts[257], *sorted = spare;
        for (long i = 0; i < 257; i++) starts[i] = 0;
        for (long i = 0; i < SIZE; i++) starts[BYTE(i) + 1]++;
        for (long i = 1; i < 257; i++) starts[i] += starts[i - 1];
        for (long i = 0; i < SIZE; i++) sorted[starts[BYTE(order[i])]++] = order[i];
        spare = order, order = sorted;
      }
    }
    if (order != result) for (long i = 0; i < SIZE; i++) result[i] = order[i];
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
    if ((unsigned long)targets[i] >= CELLS) continue;
    float *cell = out + targets[i] * WIDTH;
    for (long c = 0; c < WIDTH; c++) { float a = cell[c], b = updates[i * WIDTH + c]; cell[c] = COMBINED; }
  }
"""
_COPY_ROWS = """
  EACH_TASK(row, COUNT) {
    const int is_within = (unsigned)positions[row] < ROWS;
    const float *from = table + (is_within ? positions[row] : 0) * WIDTH;
    for (long c = 0; c < WIDTH; c++) out[row * WIDTH + c] = is_within ? from[c] : 0;
  }
"""
_COUNT_MATCHES = """
  for (long i = 0; i < ROWS * GRAMS; i++) out[i] = 0;
  for (long row = 0; row < ROWS; row++)
  for (const long *run = runs + row * RUNS * LENGTH, *end = run + RUNS * LENGTH; run < end; run += LENGTH) {
    unsigned long mixed = 0;
    for (long i = 0; i < LENGTH; i++) mixed = (mixed + run[i]) * MIXER;
    for (unsigned long slot = mixed >> 32, gram; (gram = table[slot % SLOTS]) < GRAMS; slot++) {
      int is_equal = 1;
      for (long i = 0; i < LENGTH; i++) is_equal &= run[i] == grams[gram * LENGTH + i];
      out[row * GRAMS + gram] += is_equal;
    }
  }
"""
_MIXER = 0x1E3779B97F4A7C15
# By reduction: the initial value of a cell, and how the cell `a` is combined with an update `b`.
_REDUCTIONS = {
    "none": ("0", "b"),
    "onto_zeros": ("0", "b"),
    "add": ("0", "a + b"),
    "mul": ("1", "a * b"),
    "max": ("-__builtin_inff()", "(a < b) | (b != b) ? b : a"),
    "min": ("__builtin_inff()", "(b < a) | (b != b) ? b : a"),
}


def least(rows: int, size: int, count: int) -> Kernel:
    """The positions of the `count` smallest keys in each row, in ascending order of key."""
    return Kernel(
        name_of("least", rows, size, count),
        _HEAP + _LEAST,
        (rows, count),
        "int32",
        {"keys": "int32"},
        {"ROWS": rows, "SIZE": size, "HEAP": count},
        operations=rows * size * count.bit_length(),
        scratch=2 * count,
    )


def argsort(words: int, rows: int, size: int) -> Kernel:
    """The stable ascending order of each row. A key has several words, of which the first counts most."""
    name, constants = name_of("argsort", rows, size, words), {"WORDS": words, "ROWS": rows, "SIZE": size}
    operations = 16 * words * rows * size
    return Kernel(
        name, _ARGSORT, (rows, size), "int32", {"keys": "int32"}, constants, operations=operations, scratch=size
    )


def suppress(images: int, rows: int, boxes: int, most: int) -> Kernel:
    """Greedy non-maximum suppression, with one row of keys for each image and class. Unused places hold -1."""
    return Kernel(
        name_of("suppress", rows, boxes, most),
        _HEAP + _SUPPRESS,
        (rows, most),
        "int32",
        {"corners": "float32", "keys": "int32", "limit": "float32"},
        {"ROWS": rows, "CLASSES": rows // images, "HEAP": boxes, "MOST": most},
        operations=rows * boxes * most,
        scratch=2 * boxes,
    )


def positions(size: int) -> Kernel:
    """The positions of the flags that are set, padded with zeros to `size`, followed by their count."""
    name = name_of("positions", size)
    return Kernel(name, _POSITIONS, (size + 1,), "int32", {"chosen": "uint8"}, {"SIZE": size}, operations=size)


def last_points(points: int, cells: int) -> Kernel:
    """For each cell, the index of the last point that targets the cell, or -1."""
    name, constants = name_of("last", cells, points), {"CELLS": cells, "POINTS": points}
    return Kernel(name, _LAST, (cells,), "int32", {"targets": "int32"}, constants, operations=cells + points)


def scatter(points: int, width: int, cells: int, reduction: str, index_type: str) -> Kernel:
    """Combine the rows of updates that target each cell. With no reduction, an untargeted cell is left unwritten."""
    neutral, combined = _REDUCTIONS[reduction]
    return Kernel(
        name_of("scatter", reduction, cells, points, width),
        _SCATTER,
        (cells, width),
        "float32",
        {"targets": index_type, "updates": "float32"},
        {"CELLS": cells, "POINTS": points, "WIDTH": width, "FILLS": reduction != "none"},
        preamble=f"#define NEUTRAL {neutral}\n#define COMBINED {combined}",
        operations=points * width,
    )


def copy_rows(table: Shape, positions: Shape) -> Kernel:
    """The rows of a table at some positions. A position outside the table gives zeros."""
    count, width = math.prod(positions), math.prod(table[1:])
    inputs, sizes = {"table": "float32", "positions": "int32"}, {"COUNT": count, "ROWS": table[0], "WIDTH": width}
    shape = (*positions, *table[1:])
    return Kernel(name_of("copy_rows", count, width), _COPY_ROWS, shape, "float32", inputs, sizes, tasks=count)


def hash_table(grams: Sequence[Sequence[int]]) -> list[int]:
    """Each n-gram's number, in the first free slot from its hash on. A free slot holds -1."""
    table = [-1] * (16 << len(grams).bit_length())
    for number, gram in enumerate(grams):
        slot = functools.reduce(lambda mixed, token: (mixed + token) * _MIXER % 2**64, gram, 0) >> 32
        while table[slot % len(table)] >= 0:
            slot += 1
        table[slot % len(table)] = number
    return table


def count_matches(runs: Shape, grams: int, slots: int) -> Kernel:
    """`runs` has axes for the rows, their runs and the tokens."""
    sizes = dict(zip(("ROWS", "RUNS", "LENGTH"), runs, strict=True)) | {"GRAMS": grams, "SLOTS": slots, "MIXER": _MIXER}
    inputs = {"runs": "int64", "grams": "int64", "table": "int32"}
    return Kernel(name_of("count_matches", *runs), _COUNT_MATCHES, (runs[0], grams), "int32", inputs, sizes)
