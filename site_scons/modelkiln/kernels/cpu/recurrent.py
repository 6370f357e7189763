"""All the steps of an RNN, a GRU or an LSTM in one direction, as one kernel."""

import math
from dataclasses import replace

from modelkiln.kernels.cpu.dots import Dot
from modelkiln.kernels.epilogue import math_functions
from modelkiln.kernels.kernel import FULL_WIDTH, Kernel, Shape, name_of
from modelkiln.kernels.machine import Machine

# The sums for this many columns stay in registers. The recurrence matrix comes in panels of this width.
COLUMNS = 64
_WIDEST_GROUP = 4096

_FLOAT_PRODUCT = """
#define PREPARE(states)
#define PRODUCTS(rows, vectors, from, to) for (long p = (from) / 64; p * 64 < (to); p++) { \\
  const lanes *w = (const lanes *)panels + p * H * 4, *b = (const lanes *)bias + p * 4; lanes sums[rows][4] = {0}; \\
  for (long k = 0; k < H; k++, w += 4) EACH_SUM(rows) sums[r][v] += vectors[r * H + k] * w[v]; \\
  EACH_SUM(rows) ((lanes *)(s + r * PADDED))[p * 4 + v] = sums[r][v] + b[v]; }
#define EACH_SUM(rows) _Pragma("unroll") for (long r = 0; r < rows; r++) _Pragma("unroll") for (long v = 0; v < 4; v++)
#define PRODUCT(vector, from, to) PRODUCTS(1, vector, from, to)
"""
# As in onnxruntime, each step rounds the hidden states of the whole batch to uint8, with one scale.
_INTEGER_PRODUCT = """
#define DEPTH ((H + RUN * STEPS - 1) / (RUN * STEPS) * RUN * STEPS)
#define PREPARE(states) float low = 0, high = 0; \\
  for (long i = 0; i < BATCH * H; i++) { \\
    union { float value; int bits; } state = {states[i]}, least = {low}, most = {high}; \\
    least.bits = GREATER((unsigned)state.bits, (unsigned)least.bits), most.bits = GREATER(state.bits, most.bits); \\
    low = least.value, high = most.value; } \\
  low = LESSER(low, 0); \\
  const float scale = byte_scale(low, high); const int zero = quantized(-low / scale, 0, 0, 255);
#define EACH_COLUMN _Pragma("unroll") for (int v = 0; v < 64 / LANES; v++, w += LANES * RUN)
#ifdef WIDENED_DOT
#define STEP(step) if (__builtin_expect(large_weights[p * (DEPTH / RUN) + k / RUN], 0)) EACH_COLUMN { \\
  WIDENED_DOT(sums[v], numbers, COLUMN(w), 0) WIDENED_DOT(sums[v], numbers, COLUMN(w), 1) \\
  } else EACH_COLUMN DOT(sums[v], numbers, COLUMN(w), step);
#else
#define STEP(step) if (k + step * RUN < H) EACH_COLUMN DOT(sums[v], numbers, COLUMN(w), step);
#endif
#define PRODUCT(vector, from, to) { \\
  operand rounded[DEPTH]; int total = 0, dots[PADDED]; const int shift = SHIFT; \\
  for (long k = 0; k < H; k++) total += rounded[k] = quantized(vector[k] / scale, zero, 0, 255) - shift; \\
  for (long k = H; k < DEPTH; k++) rounded[k] = 0; \\
  for (long turn = 0; turn < PADDED / 64; turn++) { \\
    /* Every other step goes backwards, and so starts with the panels that are still cached. */ \\
    const long p = time % 2 ? PADDED / 64 - 1 - turn : turn; \\
    const signed char *w = panels + p * 64 * ((H + RUN - 1) / RUN * RUN); sums_type sums[64 / LANES] = {0}; \\
    for (long k = 0; k < H; k += RUN * STEPS) { row_type numbers = ROW(rounded + k); EACH_STEP(STEP) } \\
    _Pragma("unroll") for (int v = 0; v < 64 / LANES; v++) *(ints *)(dots + p * 64 + v * LANES) = sums[v]; } \\
  for (long j = 0; j < to; j++) \\
    s[j] = (dots[j] - weight_zeros[j] * total - (zero - shift) * column_sums[j]) * (scale * scales[j]); }
"""
_RECURRENT = """
#define EACH _Pragma("clang loop vectorize(assume_safety)") for (long j = 0; j < H; j++)
  typedef float lanes __attribute__((ext_vector_type(16), aligned(4), may_alias));
  float products[GROUP][PADDED], gated[H], z[H], *cells = out + LENGTH * BATCH * H;
  for (long i = 0; i < BATCH * H; i++) cells[i] = first[(GATES == 4) * BATCH * H + i];
  for (long time = 0; time < LENGTH; time++) {
  const long now = (BACK ? LENGTH - 1 - time : time) * BATCH;
  const float *states = time ? out + (now + (BACK ? BATCH : -BATCH)) * H : first;
  PREPARE(states)
  for (long row = 0; row < BATCH; row++) {
    const float *in = projected + (now + row) * GATES * H, *old = states + row * H;
    float *new = out + (now + row) * H, *cell = cells + row * H, *s = products[row % GROUP];
    #if GROUP > 1
    // These rows share one pass over the weights.
    if (row % GROUP == 0) PRODUCTS(GROUP, old, 0, (RESETS_FIRST ? 2 : GATES) * H)
    #endif
    #if HAS_LENGTHS
    if (now / BATCH >= lengths[row]) {
      EACH new[j] = old[j];
      continue;
    }
    #endif
    if (GROUP == 1) PRODUCT(old, 0, (RESETS_FIRST ? 2 : GATES) * H)
    if (GATES == 1) EACH new[j] = hyperbolic_tangent(in[j] + s[j]);
    if (GATES == 4) EACH {
      cell[j] = sigmoid(in[2 * H + j] + s[2 * H + j]) * cell[j]
        + sigmoid(in[j] + s[j]) * hyperbolic_tangent(in[3 * H + j] + s[3 * H + j]);
      new[j] = sigmoid(in[H + j] + s[H + j]) * hyperbolic_tangent(cell[j]);
    }
    if (GATES == 3) {
      EACH {
        z[j] = sigmoid(in[j] + s[j]);
        gated[j] = sigmoid(in[H + j] + s[H + j]) * (RESETS_FIRST ? old[j] : s[2 * H + j]);
      }
      if (RESETS_FIRST) PRODUCT(gated, 2 * H, 3 * H)
      EACH new[j] = (1 - z[j]) * hyperbolic_tangent(in[2 * H + j] + (RESETS_FIRST ? s[2 * H + j] : gated[j]))
        + z[j] * old[j];
    }
  }}
"""


def recur(
    machine: Machine, projected: Shape, hidden: int, backwards: bool, resets_first: bool, has_lengths: bool = False
) -> Kernel:
    """The output is each step's hidden state, followed by an LSTM's last cell. Activations are the default ones.

    `projected` is (steps, batch, gates * hidden). `resets_first` applies a GRU's reset gate before its product.
    Past its length, a row's state stays as it is.
    """
    steps, batch, width = projected
    sizes = {"LENGTH": steps, "BATCH": batch, "H": hidden, "GATES": width // hidden, "PADDED": width + -width % COLUMNS}
    # A row's sums take 64 floats of the registers, and a row of the stack.
    most = machine.vector_floats * machine.vector_registers // 128 if width <= _WIDEST_GROUP else 1
    sizes["GROUP"] = max(rows for rows in range(1, max(most, 1) + 1) if batch % rows == 0)
    return Kernel(
        name_of("recur", *projected, f"k{hidden}"),
        _RECURRENT,
        (steps + 1, batch, hidden),
        "float32",
        dict.fromkeys(("projected", "panels", "bias", "first"), "float32")
        | ({"lengths": "int32"} if has_lengths else {}),
        {**sizes, "BACK": backwards, "RESETS_FIRST": resets_first, "HAS_LENGTHS": has_lengths},
        preamble=math_functions(machine) + _FLOAT_PRODUCT,
        operations=2 * math.prod(projected) * hidden,
    )


def quantized_lstm(machine: Machine, dot: Dot, projected: Shape, backwards: bool) -> Kernel:
    """`recur` for an LSTM with int8 panels, which have a scale, a zero point and a centred sum for each column.

    An instruction that may saturate also needs `saturation.large_weights` for each run.
    """
    kernel = recur(machine, projected, projected[-1] // 4, backwards, False)
    shift = {"int16": "zero", "uint8": "0", "int8": "128"}[dot.operand]
    vectors = {"scales": "float32", "weight_zeros": "int32", "column_sums": "int32"}
    vectors |= {"large_weights": "uint8"} if dot.may_saturate else {}
    macros = f"{dot.text}{dot.each_step}#define SHIFT {shift}{_INTEGER_PRODUCT}{FULL_WIDTH}"
    return replace(
        kernel,
        name=f"int8_{kernel.name}",
        inputs={"projected": "float32", "panels": "int8", **vectors, "first": "float32"},
        constants={**kernel.constants, **dot.constants, "GROUP": 1},
        preamble=math_functions(machine) + macros,
    )
