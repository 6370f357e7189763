"""Depthwise convolutions and pools on channels-last images. They never mix channels."""

import math
from dataclasses import replace

from modelkiln.kernels.epilogue import SUM, Epilogue
from modelkiln.kernels.kernel import BYTES, C_TYPES, FULL_WIDTH, Array, Kernel, name_of
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.window import Window

_BY_CHANNEL = """
  #pragma clang fp contract(fast)
  EACH_TASK(pixel, PIXELS) {
    long image = pixel / (OUT_H * OUT_W), top = pixel / OUT_W % OUT_H * STRIDE_H - PAD_H;
    long left = pixel % OUT_W * STRIDE_W - PAD_W;
    for (long first = 0; first < CHANNELS; first += RUN) {
      TOTAL sums[RUN];
      for (long c = 0; c < RUN; c++) sums[c] = START;
      for (long i = 0; i < KERNEL_H; i++) {
        unsigned long row = top + i * DILATION_H;
        if (row >= IN_H) continue;
        for (long j = 0; j < KERNEL_W; j++) {
          unsigned long column = left + j * DILATION_W;
          if (column >= IN_W) continue;
          const INPUT *from = x + ((image * IN_H + row) * IN_W + column) * IN_C + first / COPIES;
          for (long c = 0; c < RUN; c++)
            sums[c] = STEP(sums[c], CENTRED(from[c / COPIES]), (i * KERNEL_W + j) * CHANNELS + first + c);
        }
      }
      for (long c = 0; c < RUN; c++) EPILOGUE(sums[c], first + c, pixel * CHANNELS + first + c)
    }
  }
"""
# A strip of neighbouring pixels shares each load of a weight and of an input.
_IN_STRIPS = """
  typedef float lanes __attribute__((ext_vector_type(LANES), aligned(4)));
  typedef INPUT inputs __attribute__((ext_vector_type(LANES / COPIES), aligned(1)));
  typedef WIDE_INPUT wide __attribute__((ext_vector_type(LANES)));
  typedef WEIGHT stored __attribute__((ext_vector_type(LANES), aligned(2)));
  EACH_TASK(line, PIXELS / OUT_W)
  for (long start = 0; start < OUT_W; start += STRIP) {
    const long first = start + STRIP <= OUT_W ? start : OUT_W - STRIP, left = first * STRIDE_W - PAD_W;
    const long top = line % OUT_H * STRIDE_H - PAD_H;
    #pragma nounroll
    for (long channel = 0; channel < CHANNELS; channel += LANES) {
      lanes sums[STRIP];
      #pragma unroll
      for (long p = 0; p < STRIP; p++) sums[p] = 0;
      #pragma clang loop unroll_count(KERNEL_H == 3 ? 3 : 1)
      for (long i = 0; i < KERNEL_H; i++) {
        unsigned long row = top + i * DILATION_H;
        if (row >= IN_H) continue;
        const INPUT *from = x + ((line / OUT_H * IN_H + (long)row) * IN_W + left) * IN_C + channel / COPIES;
        lanes taps[KERNEL_W];
        #pragma unroll
        for (long j = 0; j < KERNEL_W; j++)
          taps[j] = __builtin_convertvector(*(stored *)(weights + (i * KERNEL_W + j) * CHANNELS + channel), lanes);
        #pragma unroll
        for (long column = 0; column <= (STRIP - 1) * STRIDE_W + (KERNEL_W - 1) * DILATION_W; column++) {
          // Only the first and the last few columns can be padding.
          int may_be_outside = column < PAD_W || (OUT_W - STRIP) * STRIDE_W - PAD_W + column >= IN_W;
          if (may_be_outside && (unsigned long)(left + column) >= IN_W) continue;
          inputs read = *(const inputs *)(from + column * IN_C);
          wide copied = __builtin_convertvector(__builtin_shufflevector(read, read, COPIED), wide);
          lanes value = __builtin_convertvector(CENTRED(copied), lanes);
          #pragma unroll
          for (long j = 0, at = column; j < KERNEL_W; j++, at -= DILATION_W)
            if (at >= 0 && at % STRIDE_W == 0 && at / STRIDE_W < STRIP) sums[at / STRIDE_W] += value * taps[j];
        }
      }
      float tile[STRIP][LANES];
      #pragma unroll
      for (long p = 0; p < STRIP; p++) *(lanes *)tile[p] = sums[p];
      #pragma nounroll
      for (long p = start - first; p < STRIP; p++)
        #pragma clang loop vectorize(enable) vectorize_width(LANES) interleave_count(1) unroll(disable)
        for (long c = 0; c < LANES; c++)
          EPILOGUE(tile[p][c], channel + c, (line * OUT_W + first + p) * CHANNELS + channel + c)
    }
  }
"""
# Each of these defines a reduction: its initial value, START, and how STEP adds one tap of the window.
_WEIGHTED_SUM = "#define START 0\n#define STEP(sum, value, at) sum + value * weights[at]"
_PLAIN_SUM = "#define START 0\n#define STEP(sum, value, at) sum + value"
_MAXIMUM = """#define START -__builtin_inff()
#define STEP(most, value, at) (value > most) | (value != value) ? value : most"""
_MAXIMUM_OF_BYTES = """#define START ((INPUT)-1 < 0 ? -128 : 0)
#define STEP(most, value, at) value > most ? value : most"""
# Sums of up to this many products of centred bytes are whole numbers that a float32 holds exactly.
MOST_EXACT_TAPS = 256


def depthwise(machine: Machine, x: Array, weights: Array, window: Window, epilogue: Epilogue) -> Kernel:
    """A convolution with one input channel in each group. `weights` are (height, width, 1, channels).

    If `x` holds bytes, the next input is their zero point, as it is for an average pool.
    """
    kernel = _by_channel(machine, "depthwise", _WEIGHTED_SUM, x, weights, window, epilogue)
    _, _, width, channels = kernel.shape
    copies = channels // x.shape[-1]
    is_narrow = window.kernel[1] <= 9 and max(window.dilations[1], window.strides[1]) <= 4
    if copies not in (1, 2, 4) or channels % 8 or not is_narrow:
        return kernel
    # The last strip overlaps the one before it, so prefer the lengths that repeat the least work.
    strips = sorted(range(1, min(width, 8) + 1), key=lambda length: -(-width // length) * (length + 3))
    lanes = 16 if channels % 16 == 0 and machine.vector_floats == 16 else 8
    copied = ", ".join(str(lane // copies) for lane in range(lanes))
    macros = f"#define WEIGHT {C_TYPES[weights.dtype]}\n#define COPIED {copied}\n"
    return replace(
        kernel,
        body=_IN_STRIPS,
        constants={**kernel.constants, "LANES": lanes},
        tunables={"STRIP": strips[:4]},
        preamble=f"{kernel.preamble}\n{macros}{FULL_WIDTH}",
    )


def max_pool(machine: Machine, x: Array, window: Window) -> Kernel:
    reduction = _MAXIMUM_OF_BYTES if x.dtype in BYTES else _MAXIMUM
    return _by_channel(machine, "max_pool", reduction, x, None, window, Epilogue(SUM, machine.working_type(x.dtype)))


def average_pool(machine: Machine, x: Array, window: Window, epilogue: Epilogue) -> Kernel:
    """A pool that sums each window. Its epilogue must start with `averaged`."""
    return _by_channel(machine, "average_pool", _PLAIN_SUM, x, None, window, epilogue)


def _by_channel(
    machine: Machine, kind: str, reduction: str, x: Array, weights: Array | None, window: Window, epilogue: Epilogue
) -> Kernel:
    depth, channels, element = x.shape[-1], (weights or x).shape[-1], (weights or x).dtype
    shape, copies = window.output_shape(x.shape, channels), channels // depth
    constants = {**window.constants(*x.shape[:3]), "IN_C": depth, "CHANNELS": channels, "COPIES": copies}
    given = x.dtype if x.dtype in BYTES else machine.working_type(element)
    has_zero = given in BYTES and kind != "max_pool"
    inputs = {"x": given} | ({"weights": element} if weights else {}) | ({"zero": given} if has_zero else {})
    macros = {
        "ELEMENT": C_TYPES[element],
        "INPUT": C_TYPES[given],
        "WIDE_INPUT": "int" if has_zero else "float",
        "TOTAL": "INPUT" if kind == "max_pool" else "float",
        "CENTRED(value)": "(value - (int)zero[0])" if has_zero else "(value)",
    }
    kernel = Kernel(
        name_of(kind, *shape[1:], window.suffix()),
        _BY_CHANNEL,
        shape,
        epilogue.dtype,
        inputs | epilogue.inputs,
        constants,
        preamble=epilogue.source(machine) + "".join(f"#define {k} {v}\n" for k, v in macros.items()) + reduction,
        operations=2 * math.prod(shape) * math.prod(window.kernel),
        tasks=math.prod(shape[:2]),
    )
    # A run of channels stays in registers for the whole window.
    runs = [run for run in range(min(channels, 64), 0, -1) if channels % run == 0 and (run % copies == 0 or run == 1)]
    return replace(kernel, tunables={"RUN": [run for run in runs if run % 8 == 0] or runs[:1]})
