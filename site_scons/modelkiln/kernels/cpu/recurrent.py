"""All the steps of an RNN, a GRU or an LSTM in one direction, as one kernel."""

import math

from modelkiln.kernels.epilogue import math_functions
from modelkiln.kernels.kernel import Kernel, Shape, name_of
from modelkiln.kernels.machine import Machine

# The sums for this many columns stay in registers. The recurrence matrix comes in panels of this width.
COLUMNS = 64

_RECURRENT = """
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
  }
"""


def recur(machine: Machine, projected: Shape, hidden: int, backwards: bool, resets_first: bool) -> Kernel:
    """The output is each step's hidden state, followed by an LSTM's last cell. Activations are the default ones.

    `projected` is (steps, batch, gates * hidden). `resets_first` applies a GRU's reset gate before its product.
    """
    steps, batch, width = projected
    sizes = {"STEPS": steps, "BATCH": batch, "H": hidden, "GATES": width // hidden, "PADDED": width + -width % COLUMNS}
    return Kernel(
        name_of("recur", *projected, f"k{hidden}"),
        _RECURRENT,
        (steps + 1, batch, hidden),
        "float32",
        dict.fromkeys(("projected", "panels", "bias", "first"), "float32"),
        {**sizes, "BACK": backwards, "RESETS_FIRST": resets_first},
        preamble=math_functions(machine),
        operations=2 * math.prod(projected) * hidden,
    )
