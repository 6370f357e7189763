"""A perspective warp of NV12 frames, as one kernel.

One loop computes the source indices of a line while it gathers the pixels of the line before. The first half keeps
the vector units busy and the second the load units. Each source pixel is prefetched one line before it is needed.
"""

from collections.abc import Mapping

from modelkiln.kernels.kernel import Kernel, Shape

# With up to this many source columns for each output column, sixteen samples usually lie within 32 columns.
_CLOSE = 1.6

_PREAMBLE = """
typedef float reals __attribute__((ext_vector_type(16)));
typedef int ints __attribute__((ext_vector_type(16)));
typedef unsigned words __attribute__((ext_vector_type(16), aligned(4)));
typedef unsigned char bytes __attribute__((ext_vector_type(16), aligned(1)));
/* Two little-endian indices in one load, as loads limit the gather. Read as volatile, so that it stays one load. */
typedef unsigned long long pair __attribute__((aligned(4), may_alias));
#if CLOSE && defined __AVX512F__
/* Take sixteen samples with one shuffle, if they lie within 32 columns of two rows. With AVX2 it does not pay. */
static inline __attribute__((always_inline)) int shuffled(bytes *samples, const unsigned char *from, unsigned *at) {
  typedef int half __attribute__((ext_vector_type(8), aligned(1)));
  unsigned corner = at[15] < at[0] ? at[0] - (unsigned)STRIDE : at[0];
  ints offsets = (ints)(*(words *)at - corner), is_below = offsets >= (int)STRIDE;
  ints columns = offsets - (is_below & (int)STRIDE), place = columns | (is_below & 32);
  enum { ABOVE = 6 };
  if (corner + STRIDE + 32 > SIZE || __builtin_ia32_ucmpd512_mask(columns, (ints)31, ABOVE, -1)) return 0;
  half upper = *(const half *)(from + corner), lower = *(const half *)(from + corner + STRIDE);
  ints rows = __builtin_shufflevector(upper, lower, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  *samples = __builtin_convertvector((ints)__builtin_ia32_permvarsi512(rows, place >> 2) >> (place << 3 & 24), bytes);
  return 1;
}
__attribute__((min_vector_width(512)))
#else
#define shuffled(...) 0
#endif
"""
_WARP = """
  #pragma clang fp contract(fast)
  #define CHOOSE(condition, a, b) (reals)((words)(condition) & (words)(a) | ~(words)(condition) & (words)(reals)(b))
  /* In this order a NaN, from a degenerate matrix, becomes 0. Adding 1.5 * 2^23 rounds half to even; what was not in
     the picture, NaN too, is then past its size. */
  #define NEAREST(value, size) ({ \\
    reals v = value; \\
    if (!FILLED) v = CHOOSE(v > 0.0f, v, 0.0f), v = CHOOSE(v < size - 1.0f, v, size - 1.0f); \\
    (words)(v + 12582912.0f) - 0x4B400000; })
  #define PLANE (LINES * COLUMNS)
  #define PADDED ((COLUMNS + 15) / 16 * 16)
  unsigned indices[2][PADDED];
  unsigned char inside[2][PADDED];
  #pragma nounroll
  for (long frame = 0; frame < FRAMES; frame++, pixels += SIZE, matrices += 9, out += PLANE * (YUV ? 6 : 1))
  #pragma unroll
  for (int chroma = 0; chroma <= YUV; chroma++) {
    /* The four luma planes are (even row, even column), (odd, even), (even, odd), (odd, odd). */
    const unsigned parts = YUV && !chroma ? 4 : 1, spacing = parts == 4 ? 2 : 1, step = 1 + chroma;
    const unsigned width = WIDTH / step, height = HEIGHT / step;
    const unsigned char *from = pixels + chroma * CHROMA;
    const float *m = matrices;
    int crossing = 0;
    #pragma nounroll
    for (long job = 0; job <= LINES * parts; job++) {
      float y = job / parts * spacing + job % parts % 2;
      float across = m[1] * y + m[2] / step, down = m[4] * y + m[5] / step, depth = m[7] * step * y + m[8];
      reals x = (reals){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * spacing + (float)(job % parts / 2);
      unsigned *found = indices[job % 2], *earlier = indices[1 - job % 2];
      long line = (4 * chroma + (job - 1) % parts) * PLANE + (job - 1) / parts * COLUMNS;
      /* A line whose ends are both in the picture, on one side of the horizon, needs no fill. */
      int was_crossing = crossing;
      crossing = 0;
      for (int end = 0; FILLED && end < 2; end++) {
        float at = x[0] + end * (COLUMNS - 1) * spacing, w = m[6] * step * at + depth;
        float u = (m[0] * at + across) / w, v = (m[3] * at + down) / w;
        crossing |= !(w > 0 && u >= 0 && u <= width - 1 && v >= 0 && v <= height - 1);
      }
      for (long first = 0; first < COLUMNS; first += 16, x += 16.0f * spacing) {
        reals w = m[6] * step * x + depth;
        words column = NEAREST((m[0] * x + across) / w, width), row = NEAREST((m[3] * x + down) / w, height);
        words index = row * (unsigned)STRIDE + column * step;
        words last = (height - 1) * (unsigned)STRIDE + (width - 1) * step;
        if (crossing) {
          /* By sign bits, as AVX2 has no unsigned comparison. */
          words kept = (words)((ints)((column - width) & (row - height) & ~(column | row)) >> 31);
          *(bytes *)(inside[job % 2] + first) = __builtin_convertvector(kept, bytes);
          index &= kept;
        } else if (FILLED) index = (words)CHOOSE(index < last, index, (reals)last); /* for lanes past the line's end */
        *(words *)(found + first) = index;
        __builtin_prefetch(from + found[first]);
        if (YUV) __builtin_prefetch(from + found[first + 8]);
        #pragma unroll
        for (long plane = 0; job && plane < step; plane++) {
          bytes samples;
          if (!shuffled(&samples, from, earlier + first))
            #pragma unroll
            for (int i = 0; i < 16; i += 2) {
              pair two = *(volatile pair *)(earlier + first + i);
              samples[i] = from[(unsigned)two + plane], samples[i + 1] = from[(two >> 32) + plane];
            }
          unsigned char *to = out + line + plane * PLANE + first;
          if (COLUMNS % 16 == 0 || first + 16 <= COLUMNS) *(bytes *)to = samples;
          else for (int i = 0; i < COLUMNS % 16; i++) to[i] = samples[i];
        }
      }
      for (long plane = 0; was_crossing && plane < step; plane++) {
        unsigned char *to = out + line + plane * PLANE, *mask = inside[1 - job % 2];
        for (long i = 0; i < COLUMNS; i++) to[i] = (to[i] & mask[i]) | (FILL & ~mask[i]);
      }
    }
  }
"""


def warp(frame: Mapping[str, int], frames: int, size: Shape, layout: str, fill: int | None, shape: Shape) -> Kernel:
    """`frame` has a frame's WIDTH, HEIGHT, STRIDE and SIZE in bytes, and the offset of its CHROMA plane."""
    yuv = layout == "yuv420"
    constants = {
        **frame,
        "FRAMES": frames,
        "YUV": yuv,
        "COLUMNS": size[0] // (1 + yuv),
        "LINES": size[1] // (1 + yuv),
        "FILLED": fill is not None,
        "FILL": fill or 0,
        "CLOSE": not yuv and frame["WIDTH"] <= _CLOSE * size[0],
    }
    inputs = {"pixels": "uint8", "matrices": "float32"}
    return Kernel(f"warp_{layout}", _WARP, shape, "uint8", inputs, constants, preamble=_PREAMBLE)
