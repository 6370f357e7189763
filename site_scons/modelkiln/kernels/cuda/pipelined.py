"""Products with stored float16 or int8 weights, whose operands pass through shared memory in stages.

A tile is ROWS pixels by COLUMNS channels, and a stage holds STEP terms of its sums. The weights are packed as a stage
holds them (`packing.Staged`). Each lane ends with runs of eight neighbouring channels, which it stores from registers.
"""

import math

from modelkiln.kernels.cuda import fragments, runs, tiles
from modelkiln.kernels.cuda.product import Operand
from modelkiln.kernels.cuda.staging import STAGING
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import BYTE_SIZES, C_TYPES, WAIT_FOR_INPUTS, Kernel, Shape
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import STAGED_CHANNELS, staged_line
from modelkiln.kernels.window import Window

# Each row and each column of a window has a bit in a word.
LARGEST_WINDOW = 16
RUN = 8

_TILES = """
const int DEPTH = REPEATS * KERNEL_H * KERNEL_W * IN_C, STEP = LINE / sizeof(Term);
const int ALL_STEPS = (DEPTH + STEP - 1) / STEP;
// An instruction takes 32 bytes of a line.
const int INSTRUCTIONS = ALL_STEPS > 1 ? LINE / 32 : (DEPTH * sizeof(Term) + 31) / 32;
const int STAGE = (ROWS + COLUMNS) * LINE, ACROSS = (CHANNELS + COLUMNS - 1) / COLUMNS;
// A warp has SLABS of 16 rows, each WIDTH channels wide.
const int WARPS_DOWN = WARPS / WARPS_ACROSS, SLABS = ROWS / 16 / WARPS_DOWN, WIDTH = COLUMNS / WARPS_ACROSS;
// Where a run of a line lies. Eight lines' runs never share a bank.
FUNCTION unsigned swizzled(unsigned line, unsigned run) {
  return line * LINE + (run ^ line / (128 / LINE) % (LINE / 16)) * 16;
}
FUNCTION int moved(unsigned at) { MOVE_X return at; }
// The pixels that one of COUNT threads copies, at each step of a tile.
template <int COUNT> struct Gatherer {
  static const int LINES = COUNT / (LINE / 16);
  int corners[ROWS / LINES];
  unsigned taps[ROWS / LINES];
  __device__ Gatherer(int first) {
    UNROLLED for (int r = 0; r < ROWS / LINES; r++) {
      const unsigned pixel = first + r * LINES + threadIdx.x / (LINE / 16);
      const int top = (int)(pixel / OUT_W % OUT_H) * STRIDE_H - PAD_H, left = (int)(pixel % OUT_W) * STRIDE_W - PAD_W;
      corners[r] = (((int)(pixel / (OUT_H * OUT_W)) * IN_H + top) * IN_W + left) * IN_C;
      unsigned inside = 0;
      UNROLLED for (int i = 0; i < KERNEL_H; i++) inside |= (!PADDED || (unsigned)(top + i * DILATION_H) < IN_H) << i;
      UNROLLED for (int j = 0; j < KERNEL_W; j++)
        inside |= (!PADDED || (unsigned)(left + j * DILATION_W) < IN_W) << 16 + j;
      taps[r] = PIXELS % ROWS == 0 || pixel < PIXELS ? inside : 0;
    }
  }
  // With FILLS, `padding` has the zero point. Every block reads it, so it must come from the block's own cache.
  __device__ void fetch(const Term *x, const Term *padding, unsigned stage, int step) const {
    const unsigned own = stage + swizzled(threadIdx.x / (LINE / 16), threadIdx.x % (LINE / 16));
    UNROLLED for (int byte = 0; byte < 16; byte += COPIED) {
      const unsigned term = step * STEP + (threadIdx.x % (LINE / 16) * 16 + byte) / sizeof(Term);
      const unsigned k = REPEATS > 1 ? term % (DEPTH / REPEATS) : term;
      const unsigned i = KERNEL_H > 1 ? k / IN_C / KERNEL_W : 0, j = k / IN_C % KERNEL_W;
      const unsigned tap = 1 << i % 16 | 1 << 16 + j;
      const int offset = KERNEL_H * KERNEL_W > 1 ? (i * DILATION_H * IN_W + j * DILATION_W) * IN_C + k % IN_C : k;
      UNROLLED for (int r = 0; r < ROWS / LINES; r++) {
        const bool is_inside = (DEPTH % STEP == 0 || term < DEPTH) && (taps[r] & tap) == tap;
        const unsigned to = own + r * LINES * LINE + byte;
        if (FILLS && !is_inside) copy_cached<COPIED>(to, padding, true);
        else if (COPIED < 16) copy_cached<COPIED>(to, x + moved(corners[r] + offset), is_inside);
        else copy(to, x + moved(corners[r] + offset), is_inside);
      }
    }
  }
};
// A lane's results are PIECES runs. They go down its rows first.
const int PIECES = SLABS * 2 * (WIDTH / 32);
struct Piece {
  int channel, place;
  bool exists;
  __device__ Piece(int piece, int tile, int warp) {
    const int row = piece % (SLABS * 2), lane = threadIdx.x % 32;
    const int pixel = tile / ACROSS * ROWS + (row / 2 * WARPS_DOWN + warp % WARPS_DOWN) * 16 + row % 2 * 8 + lane / 4;
    channel = tile % ACROSS * COLUMNS + warp / WARPS_DOWN * WIDTH + piece / (SLABS * 2) * 32 + lane % 4 * 8;
    exists = (PIXELS % ROWS == 0 || pixel < PIXELS) && (CHANNELS % COLUMNS == 0 || channel < CHANNELS);
    if (CHANNELS % COLUMNS) channel = min(channel, CHANNELS - 8);
    place = (PIXELS % ROWS ? min(pixel, PIXELS - 1) : pixel) * CHANNELS + channel;
  }
};
#define SUM_OF(piece, i) \\
  sums[(piece) % (SLABS * 2) / 2][(piece) / (SLABS * 2) * 16 + (i) / 2 * 4 + (piece) % 2 * 2 + (i) % 2]
#define START_SUMS(is_first) Sum sums[SLABS][WIDTH / 2] = {}; \\
  if (is_first) UNROLLED for (int piece = 0; piece < PIECES; piece++) { \\
    UNROLLED for (int i = 0; i < 8; i++) SUM_OF(piece, i) = START(Piece(piece, tile, warp).channel + i); }
// The operands of the first LEAD pieces are asked for before the sums, and each later one's LEAD pieces ahead.
#define ASK_FOR_OPERANDS ByPlace by_place[PIECES]; ByChannel by_channel; \\
  if (HAS_ROOM) by_channel = BY_CHANNEL(Piece(0, tile, warp).channel); \\
  UNROLLED for (int piece = 0; piece < LEAD && piece < PIECES; piece++) \\
    by_place[piece] = BY_PLACE(Piece(piece, tile, warp).place);
#define STORE_TILE { UNROLLED for (int piece = 0; piece < PIECES; piece++) { \\
  const Piece own(piece, tile, warp); \\
  if (piece + LEAD < PIECES) by_place[piece + LEAD] = BY_PLACE(Piece(piece + LEAD, tile, warp).place); \\
  if (piece % (SLABS * 2) == 0 && (piece || !HAS_ROOM)) by_channel = BY_CHANNEL(own.channel); \\
  float results[8]; \\
  UNROLLED for (int i = 0; i < 8; i++) results[i] = AS_RESULT(SUM_OF(piece, i)); \\
  FINISH(results, by_channel, by_place[piece]) \\
  UNROLLED for (int i = 0; i < 8; i++) asm("" : "+f"(results[i]) :); \\
  if (own.exists) store((Stored *)out + own.place, results); } }
"""
# Every warp copies and multiplies.
_ON_AMPERE = f"""
  __shared__ __align__(128) char memory[STAGES * STAGE];
  const unsigned base = __cvta_generic_to_shared(memory), tile = blockIdx.x;
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  COPY_TABLES(threadIdx.x)
  const Gatherer<WARPS * 32> pixels(tile / ACROSS * ROWS);
  auto fetch = [&](int step) {{
    const unsigned stage = base + step % STAGES * STAGE, first_channel = tile % ACROSS * COLUMNS;
    if (step < ALL_STEPS) {{
      pixels.fetch(x, PADDING, stage, step);
      UNROLLED for (int n = 0; n < COLUMNS * LINE / 16 / (WARPS * 32); n++) {{
        const unsigned at = (n * WARPS * 32 + threadIdx.x) * (16 / sizeof(Term));
        const bool exists = PACKED % COLUMNS == 0 || first_channel + at / STEP < PACKED;
        copy(stage + ROWS * LINE + at * sizeof(Term), weights + (step * PACKED + first_channel) * STEP + at, exists);
      }}
    }}
    end_group_of_copies();
  }};
  {WAIT_FOR_INPUTS}
  UNROLLED for (int step = 0; step < STAGES - 1; step++) fetch(step);
  START_SUMS(true)
  _Pragma("unroll 1") for (int step = 0; step < ALL_STEPS; step++) {{
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1);
    const unsigned a = base + step % STAGES * STAGE, b = a + (ROWS + warp / WARPS_DOWN * WIDTH) * LINE;
    UNROLLED for (int k = 0; k < INSTRUCTIONS; k++) {{
      unsigned rows[SLABS][4], columns[4];
      UNROLLED for (int s = 0, line = warp % WARPS_DOWN * 16 + lane % 16; s < SLABS; s++, line += WARPS_DOWN * 16)
        LOAD_MATRICES("", rows[s], a + swizzled(line, k * 2 + lane / 16));
      UNROLLED for (int c = 0; c < WIDTH / 16; c++) {{
        LOAD_MATRICES("", columns, b + swizzled(c * 16 + lane / 16 * 8 + lane % 8, k * 2 + lane / 8 % 2));
        UNROLLED for (int s = 0; s < SLABS; s++) {{
          multiply_add(sums[s] + c * 8, rows[s], columns[0], columns[1]);
          multiply_add(sums[s] + c * 8 + 4, rows[s], columns[2], columns[3]);
        }}
      }}
    }}
  }}
  ASK_FOR_OPERANDS
  STORE_TILE
"""
_TABLE = "__shared__ float {0}_table[256]; for (unsigned i = thread; i < 256; i += WARPS * 32) {0}_table[i] = {0}[i]; "
_BARRIERS = """
FUNCTION void await(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
    :: "r"(barrier), "r"(parity) : "memory");
}
#define ON_BARRIER(text, barrier) asm volatile(text :: "r"(barrier) : "memory")
FUNCTION unsigned bits_of(float sum) { return __float_as_uint(sum); }
FUNCTION unsigned bits_of(int sum) { return sum; }
// A matrix in shared memory, with lines of 128 swizzled bytes, as the matrix instruction takes it.
FUNCTION unsigned long long described(unsigned at) {
  return (at & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}
"""
# Four warps only copy. TEAMS of WARPS take the block's tiles in turns, so one's epilogue overlaps another's products.
# With a SPLIT, each block of a cluster sums a part of one tile's terms, and finishes a part of its pieces.
_ON_HOPPER = f"""
  const int TILES = ACROSS * ((PIXELS + ROWS - 1) / ROWS), OWN_PIECES = (PIECES + SPLIT - 1) / SPLIT;
  const int part = blockIdx.x % SPLIT, first_step = part * ALL_STEPS / SPLIT;
  const int steps = ALL_STEPS % SPLIT ? (part + 1) * ALL_STEPS / SPLIT - first_step : ALL_STEPS / SPLIT;
  __shared__ __align__(1024) char memory[STAGES * (STAGE + 16)];
  const unsigned base = __cvta_generic_to_shared(memory), filled = base + STAGES * STAGE, emptied = filled + STAGES * 8;
  auto fetch_weights = [&](unsigned stage, int tile, int step) {{
    const int first_channel = tile % ACROSS * COLUMNS;
    const int bytes = (PACKED % COLUMNS ? min(COLUMNS, PACKED - first_channel) : COLUMNS) * LINE;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :: "r"(base + stage * STAGE + ROWS * LINE), "l"(weights + ((first_step + step) * PACKED + first_channel) * STEP),
      "r"(bytes), "r"(filled + stage * 8) : "memory");
  }};
  if (threadIdx.x < STAGES) {{
    ON_BARRIER("mbarrier.init.shared::cta.b64 [%0], 129;", filled + threadIdx.x * 8);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(emptied + threadIdx.x * 8), "n"(WARPS) : "memory");
    INSTRUCTION("fence.proxy.async.shared::cta;");
    if (threadIdx.x < steps) fetch_weights(threadIdx.x, blockIdx.x / SPLIT, threadIdx.x);
  }}
  COPY_TABLES(threadIdx.x - 128)
  if (SPLIT > 1) INSTRUCTION("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;");
  else __syncthreads();
  if (threadIdx.x < 128) {{
    if (SPARES_REGISTERS) INSTRUCTION("setmaxnreg.dec.sync.aligned.u32 56;");
    Gatherer<128> pixels(blockIdx.x / SPLIT / ACROSS * ROWS);
    {WAIT_FOR_INPUTS}
    for (unsigned tile = blockIdx.x / SPLIT, stage = 0, parity = 1, prefetched = min(steps, STAGES);;) {{
      _Pragma("unroll 1") for (int step = 0; step < steps; step++) {{
        await(emptied + stage * 8, parity);
        if (threadIdx.x == 0 && step >= prefetched) fetch_weights(stage, tile, step);
        pixels.fetch(x, PADDING, base + stage * STAGE, first_step + step);
        ON_BARRIER("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", filled + stage * 8);
        if (++stage == STAGES) stage = 0, parity ^= 1;
      }}
      if ((tile += BLOCKS / SPLIT) >= TILES || BLOCKS == TILES * SPLIT) break;
      pixels = Gatherer<128>(tile / ACROSS * ROWS), prefetched = 0;
    }}
    INSTRUCTION("cp.async.wait_all;");
  }} else {{
    if (SPARES_REGISTERS) INSTRUCTION("setmaxnreg.inc.sync.aligned.u32 224;");
    // The shuffle tells the compiler that all lanes agree.
    const unsigned number = __shfl_sync(~0u, threadIdx.x / 32 - 4, 0), team = number / WARPS, warp = number % WARPS;
    {WAIT_FOR_INPUTS}
    const unsigned first_tile = blockIdx.x / SPLIT + team * BLOCKS;
    for (unsigned turn = team, tile = first_tile; tile < TILES; turn += TEAMS, tile += TEAMS * BLOCKS) {{
#if SPLIT > 1
      ByPlace by_place[OWN_PIECES];
      ByChannel by_channel[OWN_PIECES];
      UNROLLED for (int n = 0; n < OWN_PIECES; n++) {{
        const Piece own(min(n * SPLIT + part, PIECES - 1), tile, warp);
        by_place[n] = BY_PLACE(own.place), by_channel[n] = BY_CHANNEL(own.channel);
      }}
#else
      ASK_FOR_OPERANDS
#endif
      START_SUMS(part == 0)
      unsigned stage = turn * steps % STAGES, parity = turn * steps / STAGES % 2, previous;
      auto release = [&] {{
        if (threadIdx.x % 32 == 0) ON_BARRIER("mbarrier.arrive.shared::cta.b64 _, [%0];", emptied + previous * 8);
      }};
      // A barrier's parity tells only one round from the next, so a team waits until the team before has its stages.
      if (TEAMS > 1 && turn) asm volatile("bar.sync %0, %1;" :: "r"(1 + team), "n"(WARPS * 64) : "memory");
      _Pragma("unroll 1") for (int step = 0; step < steps; step++) {{
        await(filled + stage * 8, parity);
        const unsigned a = base + stage * STAGE + warp % WARPS_DOWN / 4 * 64 * LINE;
        const unsigned b = base + stage * STAGE + (ROWS + warp / WARPS_DOWN * WIDTH) * LINE;
        INSTRUCTION("fence.proxy.async.shared::cta; wgmma.fence.sync.aligned;");
        UNROLLED for (int k = 0; k < INSTRUCTIONS; k++) UNROLLED for (int s = 0; s < SLABS; s++)
          multiply_add(sums[s], described(a + s * WARPS_DOWN * 16 * LINE) + k * 2, described(b) + k * 2);
        INSTRUCTION("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;");
        if (step) release();
        previous = stage;
        if (++stage == STAGES) stage = 0, parity ^= 1;
      }}
      if (TEAMS > 1 && tile + BLOCKS < TILES)
        asm volatile("bar.arrive %0, %1;" :: "r"(1 + (team + 1) % TEAMS), "n"(WARPS * 64) : "memory");
      INSTRUCTION("wgmma.wait_group.sync.aligned 0;");
      UNROLLED for (int s = 0; s < SLABS; s++) UNROLLED for (int i = 0; i < WIDTH / 2; i++) KEEP_IN_ORDER(sums[s][i]);
      release();
#if SPLIT > 1
      __shared__ Run<Sum, 4> parts[OWN_PIECES][SPLIT][2][WARPS * 32];
      UNROLLED for (int piece = 0; piece < PIECES; piece++) UNROLLED for (int i = 0; i < 8; i += 4) {{
        const unsigned at = __cvta_generic_to_shared(&parts[piece / SPLIT][part][i / 4][threadIdx.x - 128]);
        asm volatile("{{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, %1;"
          "st.shared::cluster.v4.b32 [to], {{%2,%3,%4,%5}}; }}"
          :: "r"(at), "r"(piece % SPLIT), "r"(bits_of(SUM_OF(piece, i))), "r"(bits_of(SUM_OF(piece, i + 1))),
          "r"(bits_of(SUM_OF(piece, i + 2))), "r"(bits_of(SUM_OF(piece, i + 3))) : "memory");
      }}
      INSTRUCTION("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;");
      UNROLLED for (int n = 0; n < OWN_PIECES; n++) {{
        if (n * SPLIT + part >= PIECES) break;
        const Piece own(n * SPLIT + part, tile, warp);
        Sum totals[8] = {{}};
        UNROLLED for (int from = 0; from < SPLIT; from++) UNROLLED for (int i = 0; i < 8; i += 4) {{
          const Run<Sum, 4> four = parts[n][from][i / 4][threadIdx.x - 128];
          UNROLLED for (int j = 0; j < 4; j++) totals[i + j] += four.of[j];
        }}
        float results[8];
        UNROLLED for (int i = 0; i < 8; i++) results[i] = AS_RESULT(totals[i]);
        FINISH(results, by_channel[n], by_place[n])
        if (own.exists) store((Stored *)out + own.place, results);
      }}
#else
      STORE_TILE
#endif
      if (BLOCKS == TILES * SPLIT) break;
    }}
  }}
"""


def convolve(machine: Machine, x: Operand, channels: int, window: Window, epilogue: Epilogue) -> Kernel:
    """Convolve channels-last images. The channels of both sides come in multiples of eight.

    A zero point is given sixteen times.
    """
    shape = window.output_shape(x.shape, channels)
    return _product(machine, x.name("conv", *shape[1:], window.suffix(x.shape[-1])), x, shape, window, epilogue)


def multiply(machine: Machine, a: Operand, channels: int, epilogue: Epilogue) -> Kernel:
    rows, depth = math.prod(a.shape[:-1]), a.shape[-1]
    name, pixels = a.name("matmul", 1, rows, channels, f"k{depth}"), a._replace(shape=(rows, 1, 1, depth))
    return _product(machine, name, pixels, (*a.shape[:-1], channels), Window(), epilogue)


def _product(machine: Machine, name: str, x: Operand, shape: Shape, window: Window, epilogue: Epilogue) -> Kernel:
    pixels, channels, depth = math.prod(shape[:-1]), shape[-1], math.prod(window.kernel) * x.shape[-1]
    problem = tiles.Problem(pixels, channels, x.repeats * depth * BYTE_SIZES[x.dtype])
    tile, fills = tiles.choose(machine, problem, 1024 * len(epilogue.tables)), window.is_padded and x.has_zero_point
    grid = tile.grid(machine, problem)
    constants = {
        **window.constants(*x.shape[:3]),
        **{name.upper(): value for name, value in tile._asdict().items()},
        "PADDED": window.is_padded,
        "FILLS": fills,
        "IN_C": x.shape[-1],
        "REPEATS": x.repeats,
        "CHANNELS": channels,
        "PACKED": channels + -channels % STAGED_CHANNELS,
        "LINE": staged_line(machine),
        "COPIED": math.gcd(x.shape[-1] * BYTE_SIZES[x.dtype], 16),
        "BLOCKS": grid.blocks,
        "LEAD": max((32 if tile.sums <= 128 else 16) // max(runs.registers_by_place(epilogue, RUN), 1), 1),
        "HAS_ROOM": tile.sums <= 48 or (machine.has_warpgroups and tile.resident == 1 and tile.sums <= 96),
        "SPARES_REGISTERS": tile.spares_registers,
    }
    if machine.has_warpgroups:
        instructions = _BARRIERS + fragments.warpgroup_instruction(x.dtype, tile.columns // tile.warps_across)
    else:
        instructions = fragments.warp_instruction(x.dtype)
    # Integer results pass through the epilogue's floats as bits.
    is_bits = epilogue.dtype == "int32"
    definitions = f"""typedef {C_TYPES[x.dtype]} Term;
typedef {"float" if is_bits else C_TYPES[epilogue.dtype]} Stored;
#define COPY_TABLES(thread) {"".join(_TABLE.format(name) for name in epilogue.tables)}
#define PADDING {"zero" if fills else "x"}
#define AS_RESULT {"__int_as_float" if is_bits else "(float)"}
"""
    return Kernel(
        name,
        _ON_HOPPER if machine.has_warpgroups else _ON_AMPERE,
        shape,
        epilogue.dtype,
        {**x.inputs, **epilogue.inputs},
        constants,
        preamble=definitions + x.macros + runs.source(machine, epilogue, RUN) + STAGING + _TILES + instructions,
        operations=2 * math.prod(shape) * depth,
        grid=grid,
    )
