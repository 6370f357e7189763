"""Softmax and layer normalization along the last axis. Up to a warp handles each row, and holds it in registers."""

import math

from modelkiln.kernels.cuda.runs import RUNS, longest_run
from modelkiln.kernels.epilogue import math_functions
from modelkiln.kernels.kernel import Array, Grid, Kernel, name_of
from modelkiln.kernels.machine import Machine

# Past this length, one warp is too slow.
LONGEST_ROW = 4096
_THREADS = 128

_ROWS = """
const int TURNS = (WIDTH / RUN + LANES - 1) / LANES;
#define EACH_RUN UNROLLED for (int n = 0, at = threadIdx.x % LANES * RUN; n < TURNS; n++, at += LANES * RUN) \\
  if (WIDTH % (LANES * RUN) == 0 || at < WIDTH)
#define EACH_LANE UNROLLED for (int i = 0; i < RUN; i++)
#define OVER_ROW(own, combined) UNROLLED for (int apart = LANES / 2; apart; apart /= 2) { \\
  const float other = __shfl_xor_sync(~0u, own, apart); own = combined; }
"""
_READ_ROW = """
  const int row = (blockIdx.x * THREADS + threadIdx.x) / LANES;
  float values[TURNS][RUN];
  EACH_RUN {
    const auto run = load<RUN>(x + min(row, ROWS - 1) * WIDTH + at);
    EACH_LANE values[n][i] = run[i];
  }"""
_SOFTMAX = f"""{_READ_ROW}
  float most = __int_as_float(0xff800000), sum = 0;
  EACH_RUN EACH_LANE most = fmaxf(most, values[n][i]);
  OVER_ROW(most, fmaxf(most, other))
  EACH_RUN EACH_LANE sum += values[n][i] = exponential(values[n][i] - most);
  OVER_ROW(sum, sum + other)
  const float share = 1 / sum;
  EACH_RUN {{
    EACH_LANE values[n][i] *= share;
    if (row < ROWS) store(out + row * WIDTH + at, values[n]);
  }}
"""
_LAYER_NORM = f"""{_READ_ROW}
  decltype(load<RUN>(x)) scales[TURNS], biases[TURNS];
  const bool FITS = TURNS * RUN <= 32;
  if (FITS) EACH_RUN scales[n] = load<RUN>(scale + at), biases[n] = load<RUN>(bias + at);
  float sum = 0, squares = 0;
  EACH_RUN EACH_LANE sum += values[n][i];
  OVER_ROW(sum, sum + other)
  const float mean = sum / WIDTH;
  EACH_RUN EACH_LANE values[n][i] -= mean, squares += values[n][i] * values[n][i];
  OVER_ROW(squares, squares + other)
  const float inverse = rsqrtf(squares * (1.f / WIDTH) + EPSILON);
  EACH_RUN {{
    if (!FITS) scales[n] = load<RUN>(scale + at), biases[n] = load<RUN>(bias + at);
    EACH_LANE values[n][i] = values[n][i] * inverse * scales[n][i] + biases[n][i];
    if (row < ROWS) store(out + row * WIDTH + at, values[n]);
  }}
"""


def softmax(machine: Machine, x: Array) -> Kernel:
    return _by_row(machine, "softmax", _SOFTMAX, x, ("x",), "")


def layer_norm(machine: Machine, x: Array, epsilon: float) -> Kernel:
    preamble = f"#define EPSILON {float(epsilon)!r}f"
    return _by_row(machine, "layer_norm", _LAYER_NORM, x, ("x", "scale", "bias"), preamble)


def _by_row(machine: Machine, kind: str, body: str, x: Array, inputs: tuple[str, ...], preamble: str) -> Kernel:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    run = longest_run(x.dtype, width)
    # With many rows, a lane takes several runs, and fewer lanes stand idle.
    turns = 3 if rows >= 16 * machine.processors else 1
    lanes = min(1 << (-(-width // (run * turns)) - 1).bit_length(), 32)
    return Kernel(
        name_of(kind, rows, width),
        body,
        x.shape,
        x.dtype,
        dict.fromkeys(inputs, x.dtype),
        {"ROWS": rows, "WIDTH": width, "RUN": run, "LANES": lanes, "THREADS": _THREADS},
        preamble=math_functions(machine) + RUNS + _ROWS + preamble,
        operations=8 * rows * width,
        grid=Grid(-(-rows * lanes // _THREADS), _THREADS),
    )
