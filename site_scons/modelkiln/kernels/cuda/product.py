"""Convolutions and matrix products on NVIDIA's tensor cores, which read their operands straight from memory.

A block computes one tile of output pixels by channels. Its warps split the sum, so that a batch of one still fills the
GPU, and add their parts in shared memory in a fixed order. Both operands have the summed axis last.
"""

import math
from typing import NamedTuple

from modelkiln.kernels.cuda import fragments
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import BYTES, Grid, Kernel, Shape, name_of
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.window import Window

# Tiles as (pixels, channels), each with the fewest blocks for which it pays. The first that has enough blocks is used.
_TILES = (((64, 32), 512), ((32, 32), 80), ((16, 32), 96), ((16, 16), 48), ((16, 8), 0))
# These limits and the tiles won a grid search on an H200, over the products of BERT, ConvNeXt and ResNet.
_MOST_WARPS, _FEWEST_WARPS, _SHARED_BYTES = 16, 4, 40 << 10

_PRODUCT = """
  const int DEPTH = REPEATS * KERNEL_H * KERNEL_W * TAP;
  const bool RAGGED = DEPTH % (SPLIT * STEP) != 0;
  const unsigned across = (CHANNELS + COLUMNS - 1) / COLUMNS, down = (PIXELS + ROWS - 1) / ROWS;
  const int batch = blockIdx.x / (across * down), first = blockIdx.x / across % down * ROWS;
  const int first_channel = blockIdx.x % across * COLUMNS;
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  __shared__ __align__(16) Sum parts[SPLIT][ROWS][COLUMNS + 8];
  if (warp < SPLIT) {
    Sums sums[ROWS / 16][COLUMNS / 8];
    int top[ROWS / 8], left[ROWS / 8], corner[ROWS / 8];
    #pragma unroll
    for (int r = 0; r < ROWS / 8; r++) {
      unsigned pixel = min(first + r * 8 + line, PIXELS - 1);
      top[r] = (int)(pixel / OUT_W % OUT_H) * STRIDE_H - PAD_H;
      left[r] = (int)(pixel % OUT_W) * STRIDE_W - PAD_W;
      int image = batch * (PIXELS / (OUT_H * OUT_W)) + pixel / (OUT_H * OUT_W);
      corner[r] = ((image * IN_H + top[r]) * IN_W + left[r]) * IN_C + first_channel / (CHANNELS / GROUPS) * TAP;
    }
    #pragma unroll UNROLL
    for (int step = 0; step < (DEPTH + SPLIT * STEP - 1) / (SPLIT * STEP); step++) {
      const int start = (step * SPLIT + warp) * STEP + quarter * RUN;
      uint4 a[ROWS / 8], b[COLUMNS / 8];
      #pragma unroll
      for (int r = 0; r < ROWS / 8; r++) a[r] = run_from<X_PIECE>(x, start, [&](unsigned k) {
        int i = (REPEATS > 1 ? k % (DEPTH / REPEATS) : k) / TAP / KERNEL_W * DILATION_H;
        int j = k / TAP % KERNEL_W * DILATION_W;
        bool outside = PADDED && ((unsigned)(top[r] + i) >= IN_H || (unsigned)(left[r] + j) >= IN_W);
        return (RAGGED && k >= DEPTH) || outside ? -1 : corner[r] + (i * IN_W + j) * IN_C + (int)(k % TAP);
      }, [](unsigned at) { MOVE_X return at; }, PADDED ? (ZERO & 255) * 0x01010101u : 0);
      #pragma unroll
      for (int c = 0; c < COLUMNS / 8; c++) b[c] = run_from<WEIGHTS_PIECE>(weights, start, [&](int k) {
        int channel = min(first_channel + c * 8 + line, CHANNELS - 1);
        return RAGGED && k >= DEPTH ? -1 : (batch * CHANNELS + channel) * DEPTH + k;
      }, [](unsigned at) { MOVE_WEIGHTS return at; });
      #pragma unroll
      for (int r = 0; r < ROWS / 16; r++)
        #pragma unroll
        for (int c = 0; c < COLUMNS / 8; c++) multiply_step(sums[r][c], a[2 * r], a[2 * r + 1], b[c]);
    }
    #pragma unroll
    for (int r = 0; r < ROWS / 8; r++)
      #pragma unroll
      for (int c = 0; c < COLUMNS / 8; c++) {
        const Sums &own = sums[r / 2][c];
        *(Run<Sum, 2> *)&parts[warp][r * 8 + line][c * 8 + quarter * 2] = {{own[r % 2 * 2], own[r % 2 * 2 + 1]}};
      }
  }
  __syncthreads();
  #pragma unroll 4
  for (int turn = 0; turn < (ROWS * COLUMNS + THREADS - 1) / THREADS; turn++) {
    const int r = (turn * THREADS + threadIdx.x) / COLUMNS, c = threadIdx.x % COLUMNS;
    if ((ROWS * COLUMNS % THREADS && r >= ROWS) || (PIXELS % ROWS && first + r >= PIXELS)) continue;
    if (CHANNELS % COLUMNS && first_channel + c >= CHANNELS) continue;
    Sum sum = START(first_channel + c);
    #pragma unroll
    for (int part = 0; part < SPLIT; part++) sum += parts[part][r][c];
    EPILOGUE(sum, first_channel + c, (batch * PIXELS + first + r) * CHANNELS + first_channel + c)
  }
"""


class Operand(NamedTuple):
    """An operand that may be read through a permutation, so that splitting attention heads costs no kernel."""

    shape: Shape
    dtype: str
    # C statements that turn `at`, an index into `shape`, into an index into the buffer.
    index_code: str = ""
    # Whether the values that a lane loads at once are still adjacent in the buffer.
    is_in_runs: bool = True
    # For bytes. Weights that do not fit int8 are the sum of several that do, and the input is read once for each.
    repeats: int = 1
    # For bytes, whether the zero point may be other than 0.
    has_zero_point: bool = False

    @property
    def inputs(self) -> dict[str, str]:
        """A product's first arguments, if this is its activations. `column_sums` are those of the weights."""
        if self.dtype not in BYTES:
            return {"x": self.dtype, "weights": self.dtype}
        corrections = {"zero": self.dtype, "column_sums": "int32"} if self.has_zero_point else {}
        return {"x": self.dtype, "weights": "int8", **corrections}

    @property
    def macros(self) -> str:
        """How to find an element, the zero point, and what each channel's sum starts from."""
        zero, start = ("zero[0]", "-ZERO * column_sums[channel]") if self.has_zero_point else ("0", "0")
        return f"#define MOVE_X {self.index_code}\n#define ZERO {zero}\n#define START(channel) {start}\n"

    def name(self, kind: str, *sizes: int | str) -> str:
        return name_of(f"int8_{kind}" if self.dtype in BYTES else kind, *sizes)


def convolve(
    machine: Machine, x: Operand, weights: Operand, channels: int, window: Window, epilogue: Epilogue, groups: int = 1
) -> Kernel:
    """Convolve channels-last images with weights that are (channels, window rows, window columns, input channels).

    With `groups`, each group must have a multiple of eight output channels.
    """
    shape = window.output_shape(x.shape, channels)
    constants = {**window.constants(*x.shape[:3]), "PADDED": window.is_padded, "GROUPS": groups}
    name = x.name("conv", *shape[1:], window.suffix(x.shape[-1]))
    return _product(machine, name, x, weights, shape, constants, epilogue)


def multiply(machine: Machine, a: Operand, weights: Operand, channels: int, epilogue: Epilogue) -> Kernel:
    """Multiply (..., rows, depth) by (..., channels, depth). The weights have the same leading axes, or none."""
    batches = math.prod(weights.shape[:-2])
    rows = math.prod(a.shape[:-1]) // batches
    name = a.name("matmul", batches, rows, channels, f"k{a.shape[-1]}")
    constants = {**Window().constants(rows, 1, 1), "PADDED": 0, "GROUPS": 1}
    return _product(machine, name, a, weights, (*a.shape[:-1], channels), constants, epilogue)


def _product(
    machine: Machine,
    name: str,
    x: Operand,
    weights: Operand,
    shape: Shape,
    constants: dict[str, int],
    epilogue: Epilogue,
) -> Kernel:
    pixels, channels, groups = constants["PIXELS"], shape[-1], constants["GROUPS"]
    tap, run = x.shape[-1] // groups, fragments.run_length(weights.dtype)
    depth = x.repeats * constants["KERNEL_H"] * constants["KERNEL_W"] * tap
    for (rows, columns), enough in _TILES:
        blocks = math.prod(shape[:-1]) // pixels * -(-pixels // rows) * -(-channels // columns)
        if groups > 1 and channels // groups % columns:
            continue
        if blocks >= enough and rows < 2 * max(pixels, 16) and columns < 2 * max(channels, 8):
            break
    steps, warps = -(-depth // (4 * run)), _FEWEST_WARPS if blocks > machine.processors else _MOST_WARPS
    most = min(steps, _SHARED_BYTES // (4 * rows * (columns + 8)), warps)
    split = min(range(1, most + 1), key=lambda count: -(-steps // count))
    threads = 32 * max(split + split % 2, _FEWEST_WARPS)
    tile = {"ROWS": rows, "COLUMNS": columns, "SPLIT": split, "THREADS": threads}
    for side, operand, adjacent in (("X", x, tap), ("WEIGHTS", weights, depth)):
        tile[f"{side}_PIECE"] = fragments.piece_length(x.dtype, adjacent if operand.is_in_runs else 1)
    unroll = 1 if blocks > 2 * machine.processors or tap % run else 3
    moves = f"{x.macros}#define MOVE_WEIGHTS {weights.index_code}\n"
    return Kernel(
        name,
        _PRODUCT.replace("UNROLL", str(unroll)),
        shape,
        epilogue.dtype,
        {**x.inputs, **epilogue.inputs},
        {**constants, **tile, "IN_C": x.shape[-1], "TAP": tap, "CHANNELS": channels, "REPEATS": x.repeats},
        preamble=epilogue.source(machine) + moves + fragments.source(machine, x.dtype),
        operations=2 * math.prod(shape) * depth,
        grid=Grid(blocks, threads),
    )
