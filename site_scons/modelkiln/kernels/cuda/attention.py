"""Attention as one kernel. A block handles 16 queries of one head, and their scores never leave shared memory."""

import math

from modelkiln.kernels.cuda import fragments
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import Grid, Kernel, Strided, name_of
from modelkiln.kernels.machine import Machine

# The scores for more keys would not fit in 48 KiB of shared memory.
MOST_KEYS = 736
_QUERIES, _THREADS = 16, 256

_ATTENTION = """
  const int TILES = (QUERIES + 15) / 16, PADDED = (KEYS + STEP - 1) / STEP * STEP;
  const int head = blockIdx.x / TILES, first = blockIdx.x % TILES * 16;
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  __shared__ __align__(16) float scores[16][PADDED + 4];
  __shared__ float totals[16];
  auto unmoved = [](unsigned at) { return at; };
  #pragma unroll 2
  for (int turn = 0; turn < (KEYS + 63) / 64; turn++) {
    const int keys = turn * 64 + warp * 8;
    if (KEYS % 64 && keys >= KEYS) break;
    Sums sums;
    #pragma unroll 4
    for (int step = 0; step < (DEPTH + STEP - 1) / STEP; step++) {
      auto query = [&](int row) {
        return run_from<Q_PIECE>(q, step * STEP + quarter * RUN, [&](int d) {
          return d < DEPTH ? Q_AT(head, min(first + row, QUERIES - 1), d) : -1;
        }, unmoved);
      };
      multiply_step(sums, query(line), query(line + 8), run_from<K_PIECE>(k, step * STEP + quarter * RUN, [&](int d) {
        return d < DEPTH ? K_AT(head, min(keys + line, KEYS - 1), d) : -1;
      }, unmoved));
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = line + i / 2 * 8, key = keys + quarter * 2 + i % 2;
      if (key < KEYS) EPILOGUE(sums[i], key, (head * QUERIES + min(first + row, QUERIES - 1)) * KEYS + key)
    }
  }
  __syncthreads();
  float *own = scores[threadIdx.x / 16], most = __int_as_float(0xff800000), total = 0;
  for (int key = threadIdx.x % 16; key < KEYS; key += 16) most = fmaxf(most, own[key]);
  for (int lanes = 8; lanes; lanes /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, lanes));
  for (int key = threadIdx.x % 16; key < PADDED; key += 16)
    total += own[key] = key < KEYS ? exponential(own[key] - most) : 0;
  for (int lanes = 8; lanes; lanes /= 2) total += __shfl_xor_sync(~0u, total, lanes);
  if (ZEROES_NAN && total != total) {
    for (int key = threadIdx.x % 16; key < KEYS; key += 16) own[key] = 0;
    total = 1;
  }
  if (threadIdx.x % 16 == 0) totals[threadIdx.x / 16] = total;
  __syncthreads();
  for (int columns = warp * 8; columns < WIDTH; columns += 64) {
    Sums sums;
    #pragma unroll 8
    for (int step = 0; step < PADDED / STEP; step++) {
      const int start = step * STEP + quarter * RUN;
      auto shares = [&](int row) { return packed([&](int i) { return rounded(scores[row][start + i]); }); };
      multiply_step(sums, shares(line), shares(line + 8), run_from<V_PIECE>(v, start, [&](int key) {
        return KEYS == PADDED || key < KEYS ? V_AT(head, min(columns + line, WIDTH - 1), key) : -1;
      }, unmoved));
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = line + i / 2 * 8, column = columns + quarter * 2 + i % 2;
      if (first + row < QUERIES && column < WIDTH)
        out[((head / HEADS * QUERIES + first + row) * HEADS + head % HEADS) * WIDTH + column] = sums[i] / totals[row];
    }
  }
"""


def attend(
    machine: Machine, q: Strided, k: Strided, v: Strided, dtype: str, epilogue: Epilogue, zeroes_nan: bool
) -> Kernel:
    """`softmax(epilogue(queries @ keys)) @ values`, for three operands of type `dtype` with the same leading axes.

    `q` is (..., queries, depth), `k` is (..., keys, depth) and `v` is (..., width, keys). The output is
    (batch, queries, heads, width), which is the order that the next product reads. With `zeroes_nan`, a query
    whose softmax is NaN attends to nothing.
    """
    *leading, queries, depth = q.shape
    width, keys = v.shape[-2:]
    all_heads, heads = math.prod(leading), leading[-1] if len(leading) > 1 else 1
    operands, run = {"Q": q, "K": k, "V": v}, fragments.run_length(dtype)
    constants = {"QUERIES": queries, "KEYS": keys, "DEPTH": depth, "WIDTH": width, "HEADS": heads}
    constants["ZEROES_NAN"] = int(zeroes_nan)
    constants |= {f"{name}_PIECE": run if operand.is_in_runs(run) else 1 for name, operand in operands.items()}
    return Kernel(
        name_of("attention", all_heads, queries, keys, f"k{depth}"),
        _ATTENTION,
        (all_heads // heads, queries, heads, width),
        epilogue.dtype,
        {**dict.fromkeys("qkv", dtype), **epilogue.inputs},
        constants,
        preamble=epilogue.source(machine, "scores[row][key]")
        + index_macros(q, k, v)
        + fragments.source(machine, dtype),
        operations=2 * all_heads * queries * keys * (depth + width),
        grid=Grid(all_heads * -(-queries // _QUERIES), _THREADS),
    )


def index_macros(*operands: Strided) -> str:
    """`Q_AT`, `K_AT` and `V_AT`, which find an element by its head and its last two indices."""
    pairs = zip("QKV", operands, strict=True)
    return "".join(f"#define {name}_AT(head, row, at) ({_index(operand)})\n" for name, operand in pairs)


def _index(operand: Strided) -> str:
    leading, strides = operand.shape[:-2], operand.strides
    terms = [f"(head) / {math.prod(leading[i + 1 :])} % {size} * {strides[i]}" for i, size in enumerate(leading)]
    return " + ".join([str(operand.offset), *terms, f"(row) * {strides[-2]}", f"(at) * {strides[-1]}"])
