"""A window that slides over channels-last images, and the kernels that keep channels apart."""

import functools
import math
from dataclasses import dataclass, replace

from tinygrad import Tensor, dtypes

from modelkiln.backends.tinygrad.internals.launch import cpu_level, has_tensor_cores, launch
from modelkiln.backends.tinygrad.worker.kernels.finish import SUM, Finish, Term

Pair = tuple[int, int]

# Put before a function, this stops clang from splitting 512-bit vectors in two.
FULL_WIDTH = "__attribute__((min_vector_width(512)))"

_BY_CHANNEL = """
  #pragma clang fp contract(fast)
  for (long pixel = 0; pixel < PIXELS; pixel++) {
    long image = pixel / (OUT_H * OUT_W), top = pixel / OUT_W % OUT_H * STRIDE_H - PAD_H;
    long left = pixel % OUT_W * STRIDE_W - PAD_W;
    for (long first = 0; first < CHANNELS; first += RUN) {
      float sums[RUN];
      for (long c = 0; c < RUN; c++) sums[c] = START;
      for (long i = 0; i < KERNEL_H; i++) {
        unsigned long row = top + i * DILATION_H;
        if (row >= IN_H) continue;
        for (long j = 0; j < KERNEL_W; j++) {
          unsigned long column = left + j * DILATION_W;
          if (column >= IN_W) continue;
          const float *from = x + ((image * IN_H + row) * IN_W + column) * IN_C + first / COPIES;
          for (long c = 0; c < RUN; c++)
            sums[c] = STEP(sums[c], from[c / COPIES], (i * KERNEL_W + j) * CHANNELS + first + c);
        }
      }
      for (long c = 0; c < RUN; c++) FINISH(sums[c], first + c, pixel * CHANNELS + first + c)
    }
  }
"""
# A strip of neighbouring pixels shares each load of a weight and of an input.
_IN_STRIPS = """
  typedef float lanes __attribute__((ext_vector_type(LANES), aligned(4)));
  typedef float inputs __attribute__((ext_vector_type(LANES / COPIES), aligned(4)));
  typedef WEIGHT stored __attribute__((ext_vector_type(LANES), aligned(2)));
  for (long line = 0; line < PIXELS / OUT_W; line++)
  for (long start = 0; start < OUT_W; start += STRIP) {
    const long first = start + STRIP <= OUT_W ? start : OUT_W - STRIP, left = first * STRIDE_W - PAD_W;
    const long top = line % OUT_H * STRIDE_H - PAD_H;
    #pragma nounroll
    for (long channel = 0; channel < CHANNELS; channel += LANES) {
      lanes sums[STRIP];
      #pragma unroll
      for (long p = 0; p < STRIP; p++) sums[p] = 0;
      #pragma nounroll
      for (long i = 0; i < KERNEL_H; i++) {
        unsigned long row = top + i * DILATION_H;
        if (row >= IN_H) continue;
        const float *from = x + ((line / OUT_H * IN_H + (long)row) * IN_W + left) * IN_C + channel / COPIES;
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
          lanes value = __builtin_shufflevector(read, read, COPIED);
          #pragma unroll
          for (long j = 0, at = column; j < KERNEL_W; j++, at -= DILATION_W)
            if (at >= 0 && at % STRIDE_W == 0 && at / STRIDE_W < STRIP) sums[at / STRIDE_W] += value * taps[j];
        }
      }
      float tile[STRIP][LANES];
      #pragma unroll
      for (long p = 0; p < STRIP; p++) *(lanes *)tile[p] = sums[p];
      #pragma nounroll
      for (long p = 0; p < STRIP; p++)
        #pragma clang loop vectorize(enable) vectorize_width(LANES) interleave_count(1) unroll(disable)
        for (long c = 0; c < LANES; c++)
          FINISH(tile[p][c], channel + c, (line * OUT_W + first + p) * CHANNELS + channel + c)
    }
  }
"""
_MEAN = """
  for (long image = 0; image < IMAGES; image++, out += CHANNELS) {
    double totals[CHANNELS];
    for (long c = 0; c < CHANNELS; c++) totals[c] = 0;
    for (long first = 0; first < PIXELS; first += 64) {
      float sums[CHANNELS];  // a sum in two stages loses fewer digits
      for (long c = 0; c < CHANNELS; c++) sums[c] = *x++;
      for (long pixel = first + 1; pixel < first + 64 && pixel < PIXELS; pixel++)
        for (long c = 0; c < CHANNELS; c++) sums[c] += *x++;
      for (long c = 0; c < CHANNELS; c++) totals[c] += sums[c];
    }
    for (long c = 0; c < CHANNELS; c++) out[c] = totals[c] / PIXELS;
  }
"""
# A thread makes RUN neighbouring channels of one pixel.
_BY_CHANNEL_ON_GPU = """
  const unsigned at = (blockIdx.x * THREADS + threadIdx.x) * RUN, pixel = at / CHANNELS, first = at % CHANNELS;
  if (pixel >= PIXELS) return;
  const int image = pixel / (OUT_H * OUT_W), top = (int)(pixel / OUT_W % OUT_H) * STRIDE_H - PAD_H;
  const int left = (int)(pixel % OUT_W) * STRIDE_W - PAD_W;
  struct __align__(sizeof(ELEMENT) * RUN) Taps { ELEMENT of[RUN]; };
  struct __align__(sizeof(ELEMENT) * RUN / COPIES_IN_RUN) Values { ELEMENT of[RUN / COPIES_IN_RUN]; };
  float sums[RUN];
  for (int c = 0; c < RUN; c++) sums[c] = START;
  #pragma unroll (KERNEL_H * KERNEL_W <= 9 ? 9 : KERNEL_W <= 9 ? KERNEL_W : 4)
  for (int tap = 0; tap < KERNEL_H * KERNEL_W; tap++) {
    unsigned row = top + tap / KERNEL_W * DILATION_H, column = left + tap % KERNEL_W * DILATION_W;
    bool inside = row < IN_H && column < IN_W;
    // Loading in any case lets all the taps wait for memory together.
    Values from = *(const Values *)(x + (inside ? (image * IN_H + row) * IN_W + column : 0) * IN_C + first / COPIES);
    LOAD_TAPS(tap * CHANNELS + first)
    for (int c = 0; c < RUN; c++) {
      float value = from.of[c / COPIES], next = STEP(sums[c], value, c);
      sums[c] = inside ? next : sums[c];
    }
  }
  for (int c = 0; c < RUN; c++) FINISH(sums[c], first + c, at + c)
"""
_THREADS, _MANY_OUTPUTS = 128, 1 << 17
_SUM = "#define START 0\n#define STEP(sum, value, at) sum + value * weights[at]"
_SUM_ON_GPU = """#define START 0
#define LOAD_TAPS(at) Taps taps = *(const Taps *)(weights + at);
#define STEP(sum, value, c) sum + value * taps.of[c]"""
_TOTAL = """#define START 0
#define LOAD_TAPS(at)
#define STEP(sum, value, at) sum + value"""
_LARGEST_ON_GPU = """#define START __int_as_float(0xff800000)
#define LOAD_TAPS(at)
#define STEP(most, value, c) value > most || value != value ? value : most"""
_LARGEST = """#define START -__builtin_inff()
#define STEP(most, value, at) (value > most) | (value != value) ? value : most"""


@dataclass(frozen=True)
class Window2d:
    """A convolution's or a pool's window. Pairs are (down, across), and `pads` are (before, after)."""

    kernel: Pair = (1, 1)
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    pads: tuple[Pair, Pair] = ((0, 0), (0, 0))

    def output_size(self, height: int, width: int) -> Pair:
        spans = zip((height, width), self.kernel, self.strides, self.dilations, self.pads, strict=True)
        down, across = ((size + sum(pads) - (k - 1) * d - 1) // s + 1 for size, k, s, d, pads in spans)
        return down, across

    def constants(self, images: int, height: int, width: int) -> dict[str, int]:
        size = self.output_size(height, width)
        pairs = {
            "IN": (height, width),
            "OUT": size,
            "KERNEL": self.kernel,
            "STRIDE": self.strides,
            "DILATION": self.dilations,
            "PAD": (self.pads[0][0], self.pads[1][0]),
        }
        by_axis = {f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("HW")}
        return {**by_axis, "PIXELS": images * math.prod(size)}


def depthwise(x: Tensor, weights: Tensor, window2d: Window2d, finish: Finish) -> Tensor:
    """A convolution with one input channel in each group. `weights` are (kernel height, kernel width, 1, channels)."""
    step = _SUM_ON_GPU if has_tensor_cores() else _SUM
    return _by_channel("depthwise", step, x, {"weights": weights}, window2d, finish)


def max_pool(x: Tensor, window2d: Window2d) -> Tensor:
    if has_tensor_cores():
        return _by_channel("max_pool", _LARGEST_ON_GPU, x, {}, window2d, Finish(dtype=x.dtype))
    return _by_channel("max_pool", _LARGEST, x, {}, window2d, Finish())


def average_pool(x: Tensor, counts: Tensor, window2d: Window2d, finish: Finish) -> Tensor:
    """`counts` are the divisors, one for each pixel of an output image."""
    average = Term("{0} / {array}[pixel % (OUT_H * OUT_W)]", (SUM,), counts)
    return _by_channel("average_pool", _TOTAL, x, {}, window2d, replace(finish, term=finish.term.applied_to(average)))


def mean(x: Tensor) -> Tensor:
    """The mean of each channel of each image."""
    images, height, width, channels = x.shape
    constants = {"IMAGES": images, "PIXELS": height * width, "CHANNELS": channels}
    output = Tensor.empty(images, channels, dtype=dtypes.float32)
    return launch(f"mean_{height}_{width}_{channels}", _MEAN, output, {"x": x}, constants, operations=x.numel())


def _by_channel(kind: str, step: str, x: Tensor, more: dict[str, Tensor], window2d: Window2d, finish: Finish) -> Tensor:
    images, height, width, depth = x.shape
    channels = more["weights"].shape[-1] if more else depth
    shape, copies = (images, *window2d.output_size(height, width), channels), channels // depth
    constants = {**window2d.constants(images, height, width), "IN_C": depth, "CHANNELS": channels, "COPIES": copies}
    on_gpu, stored = has_tensor_cores(), more.get("weights", x).dtype
    element = "__fp16" if stored == dtypes.float16 else "float"
    kernel = functools.partial(
        launch,
        f"{kind}_{'_'.join(map(str, shape[1:]))}_k{window2d.kernel[0]}x{window2d.kernel[1]}",
        output=Tensor.empty(*shape, dtype=finish.dtype),
        inputs={"x": x.cast(stored) if on_gpu else x.float(), **more, **finish.inputs},
        operations=2 * math.prod(shape) * math.prod(window2d.kernel),
        preamble=f"{finish.source}#define ELEMENT {element}\n{step}",
    )
    if on_gpu:
        run = math.gcd(channels, 1 if copies > 2 else 4 if math.prod(shape) >= _MANY_OUTPUTS else 2)
        constants |= {"RUN": run, "COPIES_IN_RUN": min(copies, run), "THREADS": _THREADS}
        blocks = -(-math.prod(shape) // (run * _THREADS))
        return kernel(_BY_CHANNEL_ON_GPU, constants=constants, grid=(blocks, _THREADS))
    is_narrow = window2d.kernel[1] <= 9 and max(window2d.dilations[1], window2d.strides[1]) <= 4
    if more and copies in (1, 2, 4) and channels % 8 == 0 and is_narrow:
        # The last strip overlaps the one before it, so the lengths that repeat the least come first.
        strips = sorted(range(1, min(shape[2], 8) + 1), key=lambda length: -(-shape[2] // length) * (length + 3))
        constants["LANES"] = lanes = 16 if channels % 16 == 0 and cpu_level() == "x86-64-v4" else 8
        copied = ", ".join(str(lane // copies) for lane in range(lanes))
        preamble = f"{finish.source}#define WEIGHT {element}\n#define COPIED {copied}\n{FULL_WIDTH}"
        return kernel(_IN_STRIPS, constants=constants, tunables={"STRIP": strips[:4]}, preamble=preamble)
    # A run of channels stays in registers for the whole window.
    runs = [run for run in range(min(channels, 64), 0, -1) if channels % run == 0 and (run % copies == 0 or run == 1)]
    runs = [run for run in runs if run % 8 == 0] or runs[:1]
    return kernel(_BY_CHANNEL, constants=constants, tunables={"RUN": runs})
