"""Attention in float16 as one kernel, for any number of keys. Keys and values stream through shared memory.

A warp has 16 queries. Their scores stay in its registers, and the softmax is kept up to date from tile to tile.
"""

import math

from modelkiln.kernels.cuda import attention, fragments, runs
from modelkiln.kernels.cuda.staging import STAGING
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import Grid, Kernel, Strided, name_of
from modelkiln.kernels.machine import Machine

# The most elements in a query or a value.
WIDEST = 128
_AMPERE_BYTES, _HOPPER_BYTES = 48 << 10, 100 << 10

_SIZE = "template <int N> struct Size { static const int VALUE = N; };\n"
_ATTENTION = """
  const int BLOCKS = (QUERIES + WARPS * 16 - 1) / (WARPS * 16), TILES = (KEYS + TILE - 1) / TILE;
  const int DEPTHS = (DEPTH + 15) / 16, WIDTHS = (WIDTH + 15) / 16;
  // Sixteen more bytes in each line keep eight lines in different banks.
  const int K_LINE = DEPTHS * 32 + 16, V_LINE = WIDTHS * 32 + 16, STAGE = TILE * (K_LINE + V_LINE);
  const int head = blockIdx.x / BLOCKS, lane = threadIdx.x % 32;
  const int first = (blockIdx.x % BLOCKS * WARPS + threadIdx.x / 32) * 16;
  __shared__ __align__(16) char memory[STAGES * STAGE];
  const unsigned base = __cvta_generic_to_shared(memory);
  auto fetch = [&](int tile) {
    const unsigned stage = base + tile % STAGES * STAGE;
    if (tile < TILES) {
      UNROLLED for (int n = 0; n < (TILE * DEPTHS * 2 + WARPS * 32 - 1) / (WARPS * 32); n++) {
        const unsigned run = n * WARPS * 32 + threadIdx.x, key = run / (DEPTHS * 2), at = run % (DEPTHS * 2) * 8;
        const unsigned to = stage + key * K_LINE + at * 2;
        if (TILE * DEPTHS * 2 % (WARPS * 32) == 0 || key < TILE)
          copy(to, k + K_AT(head, tile * TILE + key, at), tile * TILE + key < KEYS && at < DEPTH);
      }
      UNROLLED for (int n = 0; n < (TILE * WIDTHS * 2 + WARPS * 32 - 1) / (WARPS * 32); n++) {
        const unsigned run = n * WARPS * 32 + threadIdx.x, key = run / (WIDTHS * 2), at = run % (WIDTHS * 2) * 8;
        const unsigned to = stage + TILE * K_LINE + key * V_LINE + at * 2;
        if (TILE * WIDTHS * 2 % (WARPS * 32) == 0 || key < TILE)
          copy(to, v + V_AT(head, tile * TILE + key, at), tile * TILE + key < KEYS && at < WIDTH);
      }
    }
    end_group_of_copies();
  };
  const int AHEAD = STAGES == TILES ? STAGES : STAGES - 1;
  UNROLLED for (int tile = 0; tile < AHEAD; tile++) fetch(tile);
  // A lane has two queries, eight apart.
  auto query_of = [&](int half) { return min(first + half * 8 + lane / 4, QUERIES - 1); };
  unsigned queries[DEPTHS][4];
  UNROLLED for (int d = 0; d < DEPTHS; d++) UNROLLED for (int i = 0; i < 4; i++) {
    const int at = d * 16 + i / 2 * 8;
    queries[d][i] = at < DEPTH ? *(const unsigned *)(q + Q_AT(head, query_of(i % 2), at + lane % 4 * 2)) : 0;
  }
  const float LEAST = __int_as_float(0xff800000), LOG2_E = 1.44269504f;
  float sums[WIDTHS * 8] = {}, most[2] = {LEAST, LEAST}, totals[2] = {};
  auto attend = [&](int tile, auto size) {
    const int COUNT = size.VALUE, GROUPS = (COUNT + 15) / 16;
    wait_for_copies<AHEAD - 1>();
    __syncthreads();
    fetch(tile + AHEAD);
    if (first >= QUERIES) return;
    const unsigned keys = base + tile % STAGES * STAGE, values = keys + TILE * K_LINE;
    float scores[GROUPS * 8] = {}, highest[2] = {most[0], most[1]}, shift[2];
    unsigned loaded[4];
    UNROLLED for (int d = 0; d < DEPTHS; d++) UNROLLED for (int g = 0; g < GROUPS; g++) {
      LOAD_MATRICES("", loaded, keys + (g * 16 + lane / 16 * 8 + lane % 8) * K_LINE + d * 32 + lane / 8 % 2 * 16);
      multiply_add(scores + g * 8, queries[d], loaded[0], loaded[1]);
      multiply_add(scores + g * 8 + 4, queries[d], loaded[2], loaded[3]);
    }
    UNROLLED for (int i = 0; i < GROUPS * 8; i++) {
      const int half = i / 2 % 2, in_tile = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const int key = tile * TILE + (COUNT % 16 ? min(in_tile, COUNT - 1) : in_tile);
      EPILOGUE(scores[i], key, (head * QUERIES + query_of(half)) * KEYS + key)
      if (COUNT % 16 && in_tile >= COUNT) scores[i] = LEAST;
      highest[half] = fmaxf(highest[half], scores[i]);
    }
    UNROLLED for (int half = 0; half < 2; half++) {
      for (int lanes = 2; lanes; lanes /= 2)
        highest[half] = fmaxf(highest[half], __shfl_xor_sync(~0u, highest[half], lanes));
      // A mask may hide all of a query's first keys.
      shift[half] = highest[half] == LEAST ? 0 : highest[half];
      const float factor = power_of_two((most[half] - shift[half]) * LOG2_E);
      most[half] = highest[half], totals[half] *= factor;
      UNROLLED for (int i = 0; i < WIDTHS * 4; i++) sums[i / 2 * 4 + half * 2 + i % 2] *= factor;
    }
    UNROLLED for (int g = 0; g < GROUPS; g++) {
      unsigned shares[4];
      UNROLLED for (int i = 0; i < 4; i++) {
        const float low = power_of_two((scores[g * 8 + i * 2] - shift[i % 2]) * LOG2_E);
        const float high = power_of_two((scores[g * 8 + i * 2 + 1] - shift[i % 2]) * LOG2_E);
        totals[i % 2] += low + high, shares[i] = pair(low, high);
      }
      UNROLLED for (int w = 0; w < WIDTHS; w++) {
        LOAD_MATRICES(".trans", loaded, values + (g * 16 + lane % 16) * V_LINE + w * 32 + lane / 16 * 16);
        multiply_add(sums + w * 8, shares, loaded[0], loaded[1]);
        multiply_add(sums + w * 8 + 4, shares, loaded[2], loaded[3]);
      }
    }
  };
  _Pragma("unroll 1") for (int tile = 0; tile < TILES - 1; tile++) attend(tile, Size<TILE>());
  attend(TILES - 1, Size<KEYS - (TILES - 1) * TILE>());
  UNROLLED for (int half = 0; half < 2; half++) {
    for (int lanes = 2; lanes; lanes /= 2) totals[half] += __shfl_xor_sync(~0u, totals[half], lanes);
    const int query = first + half * 8 + lane / 4;
    const int place = ((head / HEADS * QUERIES + query) * HEADS + head % HEADS) * WIDTH;
    const float share = ZEROES_NAN && totals[half] == 0 ? 0 : reciprocal(totals[half]);
    UNROLLED for (int w = 0; w < WIDTH / 8; w++) {
      float results[2] = {sums[w * 4 + half * 2] * share, sums[w * 4 + half * 2 + 1] * share};
      if (ZEROES_NAN && share != share) results[0] = results[1] = 0;
      if (query < QUERIES) store(out + place + w * 8 + lane % 4 * 2, results);
    }
  }
"""


def takes(dtype: str, depth: int, width: int) -> bool:
    return dtype == "float16" and depth % 8 == width % 8 == 0 and max(depth, width) <= WIDEST


def attend(machine: Machine, q: Strided, k: Strided, v: Strided, epilogue: Epilogue, zeroes_nan: bool) -> Kernel:
    """As `attention.attend`, but `v` is (..., keys, width), and every operand's last axis must be in runs of eight."""
    *leading, queries, depth = q.shape
    keys, width = v.shape[-2:]
    all_heads, heads = math.prod(leading), leading[-1] if len(leading) > 1 else 1
    warps = _warps(machine, all_heads, -(-queries // 16))
    blocks = all_heads * -(-queries // (16 * warps))
    line = sum(2 * (size + -size % 16) + 16 for size in (depth, width))
    tile = 64 if 2 * 64 * line <= _AMPERE_BYTES else 32
    # With few blocks, each waits for its first keys, and so asks for all that fit.
    room = _HOPPER_BYTES if machine.has_warpgroups and blocks <= 2 * machine.processors else _AMPERE_BYTES
    constants = {"QUERIES": queries, "KEYS": keys, "DEPTH": depth, "WIDTH": width, "HEADS": heads, "WARPS": warps}
    constants["ZEROES_NAN"] = int(zeroes_nan)
    helpers = runs.RUNS + STAGING + fragments.warp_instruction("float16") + _SIZE
    return Kernel(
        name_of("attention", all_heads, queries, keys, f"k{depth}"),
        _ATTENTION,
        (all_heads // heads, queries, heads, width),
        epilogue.dtype,
        {**dict.fromkeys("qkv", "float16"), **epilogue.inputs},
        {**constants, "TILE": tile, "STAGES": min(room // (tile * line), -(-keys // tile))},
        preamble=epilogue.source(machine, "scores[i]") + attention.index_macros(q, k, v) + helpers,
        operations=2 * all_heads * queries * keys * (depth + width),
        grid=Grid(blocks, 32 * warps, 2 if max(depth, width) <= 64 else 1),
    )


def _warps(machine: Machine, heads: int, slabs: int) -> int:
    """More warps in a block share more of the copying, but leave more processors and more warps idle."""
    if heads * -(-slabs // 4) < 2 * machine.processors:
        return 4
    return min((8, 7, 6, 5, 4), key=lambda warps: -(-slabs // warps) * (warps + 1))
