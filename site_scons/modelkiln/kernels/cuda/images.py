"""Kernels between the products, on channels-last images. A thread has a run of neighbouring channels."""

import math
from collections.abc import Mapping

from modelkiln.kernels.cuda import runs
from modelkiln.kernels.epilogue import SUM, Epilogue
from modelkiln.kernels.kernel import BYTES, Array, Grid, Kernel, Shape, Strided, name_of
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.window import Window

_THREADS = 128
# A processor needs about this many threads to hide the time that memory takes.
_BUSY = 512

# A strip of neighbouring pixels shares each load of a weight and of an input.
_WINDOWS = """
  const int STRIPS = (OUT_W + STRIP - 1) / STRIP, READ = RUN > COPIES ? RUN / COPIES : 1;
  const int LAST_COLUMN = (STRIP - 1) * STRIDE_W + (KERNEL_W - 1) * DILATION_W;
  const unsigned number = blockIdx.x * THREADS + threadIdx.x, channel = number % (CHANNELS / RUN) * RUN;
  const unsigned line = number / (CHANNELS / RUN) / STRIPS, first = number / (CHANNELS / RUN) % STRIPS * STRIP;
  if (line >= PIXELS / OUT_W) return;
  const int top = (int)(line % OUT_H) * STRIDE_H - PAD_H, left = (int)first * STRIDE_W - PAD_W;
  float sums[STRIP][RUN];
  UNROLLED for (int p = 0; p < STRIP; p++) UNROLLED for (int c = 0; c < RUN; c++) sums[p][c] = START;
  #pragma unroll ROWS_AT_ONCE
  for (int i = 0; i < KERNEL_H; i++) {
    const int row = top + i * DILATION_H;
    const int corner = (((int)(line / OUT_H) * IN_H + row) * IN_W + left) * IN_C + channel / COPIES;
    #pragma unroll (KERNEL_W <= 16 ? 64 : 4)
    for (int column = 0; column <= LAST_COLUMN; column += STRIP > 1 ? 1 : DILATION_W) {
      auto values = decltype(load<READ>(x))::all(PADDING);
      if ((unsigned)row < IN_H && (unsigned)(left + column) < IN_W) values = load<READ>(x + (corner + column * IN_C));
      UNROLLED for (int p = 0; p < STRIP; p++) {
        const int reach = column - p * STRIDE_W, tap = i * KERNEL_W + reach / DILATION_W;
        if (reach < 0 || reach % DILATION_W || reach / DILATION_W >= KERNEL_W) continue;
        UNROLLED for (int c = 0; c < RUN; c++) sums[p][c] = STEP(sums[p][c], values.less(c / COPIES, ZERO), c);
      }
    }
  }
  const ByChannel by_channel = BY_CHANNEL(channel);
  ByPlace by_place[STRIP];
  UNROLLED for (int p = 0; p < STRIP; p++)
    by_place[p] = BY_PLACE((line * OUT_W + min(first + p, OUT_W - 1)) * CHANNELS + channel);
  UNROLLED for (int p = 0; p < STRIP; p++) {
    const int pixel = line * OUT_W + first + p;
    if (OUT_W % STRIP && first + p >= OUT_W) break;
    FINISH(sums[p], by_channel, by_place[p])
    store(out + pixel * CHANNELS + channel, sums[p]);
  }
"""
# Each of these defines a reduction: its initial value, START, and how STEP adds one tap.
_REDUCTIONS = {
    "depthwise": """#define START 0
#define STEP(sum, value, c) sum + value * load<RUN>(weights + tap * CHANNELS + channel)[c]""",
    "average_pool": "#define START 0\n#define STEP(sum, value, c) sum + value",
    "max_pool": """#define START __int_as_float(0xff800000)
#define STEP(most, value, c) greater(most, value)
FUNCTION float greater(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }""",
}
# A block sums one part of an image's pixels, for LANES runs of channels.
_MEAN = """
  const int GROUPS = (CHANNELS / RUN + LANES - 1) / LANES, SLICES = THREADS / LANES;
  const int SPAN = (PIXELS + PARTS - 1) / PARTS;
  const int part = blockIdx.x / GROUPS, channel = (blockIdx.x % GROUPS * LANES + threadIdx.x % LANES) * RUN;
  float sums[RUN] = {};
  #pragma unroll 8
  for (int turn = 0; turn < (SPAN + SLICES - 1) / SLICES; turn++) {
    const int in_part = turn * SLICES + threadIdx.x / LANES, pixel = part % PARTS * SPAN + in_part;
    auto values = decltype(load<RUN>(x))::all(ZERO);
    if (in_part < SPAN && pixel < PIXELS && channel < CHANNELS)
      values = load<RUN>(x + (part / PARTS * PIXELS + pixel) * CHANNELS + channel);
    UNROLLED for (int c = 0; c < RUN; c++) sums[c] += values.less(c, ZERO);
  }
  __shared__ float by_warp[THREADS / 32][RUN][LANES];
  UNROLLED for (int c = 0; c < RUN; c++) {
    UNROLLED for (int apart = 16; apart >= LANES; apart /= 2) sums[c] += __shfl_xor_sync(~0u, sums[c], apart);
    if (threadIdx.x % 32 < LANES) by_warp[threadIdx.x / 32][c][threadIdx.x % 32] = sums[c];
  }
  __syncthreads();
  if (threadIdx.x >= LANES || channel >= CHANNELS) return;
  UNROLLED for (int c = 0; c < RUN; c++) {
    UNROLLED for (int warp = 1; warp < THREADS / 32; warp++) sums[c] += by_warp[warp][c][threadIdx.x];
    sums[c] *= 1.f / DIVISOR;
  }
  const ByChannel by_channel = BY_CHANNEL(channel);
  const ByPlace by_place = BY_PLACE(part * CHANNELS + channel);
  FINISH(sums, by_channel, by_place)
  store(out + part * CHANNELS + channel, sums);
"""
_FOLD = """
  const unsigned place = (blockIdx.x * THREADS + threadIdx.x) * RUN, pixel = place / CHANNELS;
  if (place >= SIZE) return;
  const unsigned image = OFFSET + pixel / (OUT_H * OUT_W) * BY_IMAGE;
  float values[RUN];
  UNROLLED for (int c = 0; c < RUN; c++) {
    const unsigned folded = place % CHANNELS + c, channel = folded / (STRIDE_H * STRIDE_W);
    const unsigned row = pixel / OUT_W % OUT_H * STRIDE_H + folded / STRIDE_W % STRIDE_H - PAD_H;
    const unsigned column = pixel % OUT_W * STRIDE_W + folded % STRIDE_W - PAD_W;
    const unsigned at = image + row * BY_ROW + column * BY_COLUMN + channel * BY_PLANE;
    values[c] = channel < IN_C && row < IN_H && column < IN_W ? (float)x[at] : ZERO;
  }
  const ByChannel by_channel = BY_CHANNEL(0);
  FINISH(values, by_channel, ByPlace())
  store(out + place, values);
"""


def _zero_point(dtype: str) -> dict[str, str]:
    """The input that follows a kernel's own, if the kernel does arithmetic on bytes."""
    return {"zero": dtype} if dtype in BYTES else {}


def _zero_macro(inputs: Mapping[str, str]) -> str:
    return f"#define ZERO {'(float)zero[0]' if 'zero' in inputs else 0}\n"


def depthwise(machine: Machine, x: Array, weights: Array, window: Window, epilogue: Epilogue) -> Kernel:
    """A convolution with one input channel in each group. `weights` are (height, width, 1, channels)."""
    inputs = {"x": x.dtype, "weights": weights.dtype, **_zero_point(x.dtype)}
    return _windows(machine, "depthwise", x, weights.shape[-1], window, inputs, epilogue)


def max_pool(machine: Machine, x: Array, window: Window) -> Kernel:
    return _windows(machine, "max_pool", x, x.shape[-1], window, {"x": x.dtype}, Epilogue(SUM, x.dtype))


def average_pool(machine: Machine, x: Array, window: Window, epilogue: Epilogue) -> Kernel:
    """A pool that sums each window. Its epilogue must start with `averaged`."""
    return _windows(machine, "average_pool", x, x.shape[-1], window, {"x": x.dtype, **_zero_point(x.dtype)}, epilogue)


def _windows(
    machine: Machine, kind: str, x: Array, channels: int, window: Window, inputs: Mapping[str, str], epilogue: Epilogue
) -> Kernel:
    shape, copies = window.output_shape(x.shape, channels), channels // x.shape[-1]
    taps, width, enough = math.prod(window.kernel), shape[2], _BUSY * machine.processors
    longest = min(runs.longest_run(x.dtype, channels), 8 if taps <= 9 else 4) if copies in (1, 2, 4, 8) else 1
    is_narrow = window.kernel[1] <= 9 and max(window.dilations[1], window.strides[1]) <= 2
    strips = sorted(range(1, 32 // max(longest, 4) + 1 if is_narrow else 2), key=lambda n: -(-width // n) * (n + 2))
    forms = [*((longest, strip) for strip in strips), *((run, 1) for run in (4, 2) if run < longest)]
    threads = {(run, strip): math.prod(shape[:2]) * -(-width // strip) * channels // run for run, strip in forms}
    run, strip = next((form for form in forms if 2 * threads[form] >= enough), forms[-1])
    constants = {**window.constants(*x.shape[:3]), "IN_C": x.shape[-1], "CHANNELS": channels, "COPIES": copies}
    least = {"uint8": "0", "int8": "-128"}.get(x.dtype, "START")
    padding = f"{_zero_macro(inputs)}#define PADDING {least if kind == 'max_pool' else 'ZERO'}\n"
    rows_at_once = window.kernel[0] if taps <= 9 or (strip == 1 and taps <= 49) else 1
    return Kernel(
        name_of(kind, *shape[1:], window.suffix()),
        _WINDOWS.replace("ROWS_AT_ONCE", str(rows_at_once)),
        shape,
        epilogue.dtype,
        {**inputs, **epilogue.inputs},
        {**constants, "RUN": run, "STRIP": strip, "THREADS": _THREADS},
        preamble=runs.source(machine, epilogue, run) + padding + _REDUCTIONS[kind],
        operations=2 * math.prod(shape) * taps,
        grid=Grid(-(-threads[run, strip] // _THREADS), _THREADS),
    )


def parts_of_mean(machine: Machine, x: Array) -> int:
    """Into how many parts `mean` should cut each image. If there are several, a second launch adds them up."""
    lanes, pixels = _lanes_of_mean(x), math.prod(x.shape[1:-1])
    blocks = x.shape[0] * -(-x.shape[-1] // (lanes * runs.longest_run(x.dtype, x.shape[-1])))
    parts = min(pixels * lanes // (256 * 4), 4 * machine.processors // blocks)
    return parts if parts > 4 else 1


def mean(machine: Machine, x: Array, parts: int, divisor: int, epilogue: Epilogue) -> Kernel:
    """For each part of each image's pixels, their sum over `divisor`."""
    images, pixels, channels = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]
    run, lanes = runs.longest_run(x.dtype, channels), _lanes_of_mean(x)
    constants = {"PIXELS": pixels, "CHANNELS": channels, "PARTS": parts, "DIVISOR": divisor}
    inputs = {"x": x.dtype, **_zero_point(x.dtype)}
    return Kernel(
        name_of("mean", pixels, channels),
        _MEAN,
        (images, parts, 1, channels),
        epilogue.dtype,
        {**inputs, **epilogue.inputs},
        {**constants, "RUN": run, "LANES": lanes, "THREADS": 256},
        preamble=runs.source(machine, epilogue, run) + _zero_macro(inputs),
        operations=math.prod(x.shape),
        grid=Grid(images * parts * -(-channels // (run * lanes)), 256),
    )


def _lanes_of_mean(x: Array) -> int:
    """Few pixels leave more of a block's threads for the channels."""
    return 2 if math.prod(x.shape[1:-1]) > 256 else 8


def folded_shape(x: Shape, window: Window) -> Shape:
    """The shape of `fold`'s result."""
    spans = zip(window.output_size(x[1:3]), window.kernel, window.strides, strict=True)
    channels = x[-1] * math.prod(window.strides)
    return x[0], *(size + (kernel - 1) // stride for size, kernel, stride in spans), channels + -channels % 8


def fold(machine: Machine, x: Strided, dtype: str, window: Window, has_zero_point: bool, epilogue: Epilogue) -> Kernel:
    """Pad images, and fold the pixels of each stride into channels, as (channel, row, column).

    A convolution of few channels then becomes one with a stride of 1 and whole runs of channels. The epilogue
    may only quantize.
    """
    shape, inputs = folded_shape(x.shape, window), {"x": dtype} | ({"zero": dtype} if has_zero_point else {})
    constants = window.constants(*x.shape[:3]) | {"OUT_H": shape[1], "OUT_W": shape[2], "OFFSET": x.offset}
    constants |= zip(("BY_IMAGE", "BY_ROW", "BY_COLUMN", "BY_PLANE"), x.strides, strict=True)
    return Kernel(
        name_of("fold", *shape[1:]),
        _FOLD,
        shape,
        epilogue.dtype,
        {**inputs, **epilogue.inputs},
        {
            **constants,
            "IN_C": x.shape[-1],
            "CHANNELS": shape[-1],
            "SIZE": math.prod(shape),
            "RUN": 8,
            "THREADS": _THREADS,
        },
        preamble=runs.source(machine, epilogue, 8) + _zero_macro(inputs),
        grid=Grid(-(-math.prod(shape) // (8 * _THREADS)), _THREADS),
    )
