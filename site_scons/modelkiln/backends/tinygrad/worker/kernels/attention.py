"""Attention as one CUDA kernel. A block takes 16 queries of one head, and their scores never leave shared memory."""

import math

from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals.launch import launch
from modelkiln.backends.tinygrad.internals.views import Strided, strided
from modelkiln.backends.tinygrad.worker.kernels import fragments
from modelkiln.backends.tinygrad.worker.kernels.finish import Finish

# The scores of more would not fit in 48 KiB.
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
        return run_from<Q_IN_RUNS>(q, step * STEP + quarter * RUN, [&](int d) {
          return d < DEPTH ? Q_AT(head, min(first + row, QUERIES - 1), d) : -1;
        }, unmoved);
      };
      multiply_step(sums, query(line), query(line + 8), run_from<K_IN_RUNS>(k, step * STEP + quarter * RUN, [&](int d) {
        return d < DEPTH ? K_AT(head, min(keys + line, KEYS - 1), d) : -1;
      }, unmoved));
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = line + i / 2 * 8, key = keys + quarter * 2 + i % 2;
      if (key < KEYS) FINISH(sums[i], key, (head * QUERIES + min(first + row, QUERIES - 1)) * KEYS + key)
    }
  }
  __syncthreads();
  float *own = scores[threadIdx.x / 16], most = __int_as_float(0xff800000), total = 0;
  for (int key = threadIdx.x % 16; key < KEYS; key += 16) most = fmaxf(most, own[key]);
  for (int lanes = 8; lanes; lanes /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, lanes));
  for (int key = threadIdx.x % 16; key < PADDED; key += 16)
    total += own[key] = key < KEYS ? exponential(own[key] - most) : 0;
  for (int lanes = 8; lanes; lanes /= 2) total += __shfl_xor_sync(~0u, total, lanes);
  if (threadIdx.x % 16 == 0) totals[threadIdx.x / 16] = total;
  __syncthreads();
  for (int columns = warp * 8; columns < WIDTH; columns += 64) {
    Sums sums;
    #pragma unroll 8
    for (int step = 0; step < PADDED / STEP; step++) {
      const int start = step * STEP + quarter * RUN;
      auto shares = [&](int row) { return packed([&](int i) { return rounded(scores[row][start + i]); }); };
      multiply_step(sums, shares(line), shares(line + 8), run_from<V_IN_RUNS>(v, start, [&](int key) {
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


def attend(queries: Tensor, keys: Tensor, values: Tensor, finish: Finish) -> Tensor:
    """`softmax(finish(queries @ keys)) @ values`. All three have the same type and the same leading axes."""
    *leading, rows, depth = queries.shape
    count, width = values.shape[-2:]
    heads, run = leading[-1] if len(leading) > 1 else 1, fragments.run_length(queries.dtype)
    operands = {"q": strided(queries), "k": strided(keys.transpose(-1, -2)), "v": strided(values.transpose(-1, -2))}
    constants = {"QUERIES": rows, "KEYS": count, "DEPTH": depth, "WIDTH": width, "HEADS": heads}
    constants |= {f"{name.upper()}_IN_RUNS": view.is_in_runs(run) for name, view in operands.items()}
    places = [f"#define {name.upper()}_AT(head, row, at) ({_index(view)})\n" for name, view in operands.items()]
    # Heads lie side by side, as the product that merges them reads them.
    result = launch(
        f"attention_{math.prod(leading)}_{rows}_{count}_k{depth}",
        _ATTENTION,
        Tensor.empty(math.prod(leading) // heads, rows, heads, width, dtype=finish.dtype),
        {**{name: view.memory for name, view in operands.items()}, **finish.inputs},
        constants,
        operations=2 * math.prod(leading) * rows * count * (depth + width),
        preamble=finish.storing("scores[row][key]") + "".join(places) + fragments.source(queries.dtype),
        grid=(math.prod(leading) * -(-rows // _QUERIES), _THREADS),
    )
    return result.permute(0, 2, 1, 3).reshape(*leading, rows, width)


def _index(view: Strided) -> str:
    *leading, _, _ = view.shape
    terms = [f"(head) / {math.prod(leading[i + 1 :])} % {size} * {view.strides[i]}" for i, size in enumerate(leading)]
    return " + ".join([str(view.offset), *terms, f"(row) * {view.strides[-2]}", f"(at) * {view.strides[-1]}"])
