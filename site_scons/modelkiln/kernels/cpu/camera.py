"""From a camera's frame to a model's input, as one kernel.

Two tables give the position in the frame of each pixel. For eight pixels at a time, the kernel loads eight bytes from
the row above each position and from the row below, blends the two rows, blends left with right, and converts the
colours. All of that is done in integers, so every machine gets the same pixels.
"""

from collections.abc import Sequence

from modelkiln.cameras.inputs import COEFFICIENT_BITS, FRACTION_BITS, CameraInput
from modelkiln.kernels.kernel import C_TYPES, Kernel, name_of
from modelkiln.kernels.window import Pads

# The tables' lines are padded to a multiple of this.
LANES = 8

_PREAMBLE = """
typedef int ints __attribute__((ext_vector_type(8), aligned(4)));
typedef unsigned words __attribute__((ext_vector_type(8)));
typedef unsigned short shorts __attribute__((ext_vector_type(16)));
typedef short signed_shorts __attribute__((ext_vector_type(16)));
typedef unsigned long long longs __attribute__((ext_vector_type(4)));
typedef float reals __attribute__((ext_vector_type(8)));
typedef unsigned long long unaligned __attribute__((aligned(1), may_alias));
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(name, count) _Pragma("unroll") for (int name = 0; name < count; name++)
#define CHOOSE(condition, a, b) ((condition) & (a) | ~(condition) & (b))
#define ONE (1 << (int)FRACTION)
#define WHITE (255 << (int)(FRACTION + COEFFICIENT))

/* Near the frame's end, a load starts earlier and is shifted. The bytes that are then missing have no weight. */
INLINE unsigned long long load(const unsigned char *frame, long row, long at, int is_near_end) {
  long excess = is_near_end && row + at > SIZE - 8 ? row + at - (SIZE - 8) : 0;
  return *(const unaligned *)(frame + row + (at - excess)) >> (excess * 8 & 63);
}

/* The first four bytes at each of eight offsets, and the next four. */
INLINE void gather(words *halves, const unsigned char *frame, long row, const unsigned *at, int is_near_end) {
  #define AT(lane) load(frame, row, at[lane], is_near_end)
  words a = (words)(longs){AT(0), AT(1), AT(4), AT(5)}, b = (words)(longs){AT(2), AT(3), AT(6), AT(7)};
  halves[0] = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14);
  halves[1] = __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

/* A lane of `blends[2 * half + odd]` has two 16-bit numbers, for that half's even bytes or its odd ones. */
INLINE void blend_rows(words *blends, const words *above, const words *below, ints share) {
  shorts lower = (shorts)(share | share << 16), upper = (unsigned short)ONE - lower;
  UNROLLED(half, 2) {
    shorts a = (shorts)above[half], b = (shorts)below[half];
    blends[2 * half] = (words)((a & 255) * upper + (b & 255) * lower);
    blends[2 * half + 1] = (words)((a >> 8) * upper + (b >> 8) * lower);
  }
}

/* The blends of two of the eight bytes, side by side. */
INLINE ints pair(const words *blends, int left, int right) {
  words a = blends[left / 4 * 2 + left % 2], b = blends[right / 4 * 2 + right % 2];
  shorts low = (shorts)(left & 2 ? a >> 16 : a), high = (shorts)(right & 2 ? b : b << 16);
  return (ints)__builtin_shufflevector(low, high, 0, 17, 2, 19, 4, 21, 6, 23, 8, 25, 10, 27, 12, 29, 14, 31);
}

INLINE ints blend_pair(ints pairs, ints share) {
#ifdef __AVX2__
  ints shares = share << 16 | (ONE - share);
  return (ints)__builtin_ia32_pmaddwd256((signed_shorts)pairs, (signed_shorts)shares) >> (int)FRACTION;
#else
  ints left = pairs & 0xFFFF;
  return left + (((pairs >> 16) - left) * share >> (int)FRACTION);
#endif
}

/* A pixel shares its chroma with the next one, unless its position is odd. */
INLINE ints share_of(ints position, int is_halved) {
  return position & (ONE - 1) & (is_halved ? position << (31 - (int)FRACTION) >> 31 : (ints)-1);
}

/* Store the first `count` of eight pixels. */
INLINE void store(OUT *to, const reals *values, long count) {
  typedef OUT outs __attribute__((ext_vector_type(8), aligned(1)));
  if (count < 8) {
    for (long i = 0; i < count; i++) UNROLLED(c, DEPTH) to[i * PIXEL_STEP + c * CHANNEL_STEP] = values[c][i];
  } else if (PIXEL_STEP == 1) {
    UNROLLED(c, DEPTH) *(outs *)(to + c * CHANNEL_STEP) = __builtin_convertvector(values[c], outs);
  } else {
    /* No two values of a channel go to the same lane. So each channel is permuted once, and the three are blended. */
    reals moved[3], mixed;
    UNROLLED(c, DEPTH) {
      UNROLLED(i, 8) mixed[(3 * i + c) % 8] = values[c][i];
#ifdef __AVX2__
      __asm__("" : "+x"(mixed)); /* or clang would merge the two steps into many small ones */
#endif
      moved[c] = mixed;
    }
    UNROLLED(third, 3) {
      ints channel = ((ints){0, 1, 2, 3, 4, 5, 6, 7} + 8 * third) % 3;
      mixed = (reals)CHOOSE(channel == 0, (ints)moved[0], CHOOSE(channel == 1, (ints)moved[1], (ints)moved[2]));
      *(outs *)(to + 8 * third) = __builtin_convertvector(mixed, outs);
    }
  }
}

INLINE reals normalized(ints pixels, int c) {
  return (__builtin_convertvector(pixels, reals) - MEANS[c]) * SCALES[c];
}

INLINE void fill(OUT *to, long count, int is_padding) {
  reals values[3];
  UNROLLED(c, DEPTH) values[c] = is_padding ? (reals)0 : normalized(PADS[c], c);
  for (long i = 0; i + 8 <= count; i += 8) store(to + i * PIXEL_STEP, values, 8);
  store(to + count / 8 * 8 * PIXEL_STEP, values, count % 8);
}

/* The offsets of one line's loads in each plane, less `starts`. Returns the last byte that any could read. */
INLINE long locate(unsigned at[][PADDED], const int *columns, const int *rows) {
  long reach = 0;
  UNROLLED(p, PLANE_COUNT) {
    ints most = 0;
    for (long i = 0; i < PADDED; i += 8) {
      ints x = *(const ints *)(columns + i), y = UNDISTORTS ? *(const ints *)(rows + i) : 0;
      ints found = (x >> (int)FRACTION + PLANES[p].x_shift) * PLANES[p].step;
      found += (y >> (int)FRACTION + PLANES[p].y_shift) * PLANES[p].stride;
      *(ints *)(at[p] + i) = found &= x >= 0;
      most = CHOOSE(found > most, found, most);
    }
    UNROLLED(i, 8) if (most[i] > reach) reach = most[i];
  }
  return reach;
}

INLINE void convert_line(OUT *to, const unsigned char *frame, const long *starts, const unsigned at[][PADDED],
                         const int *columns, const int *rows, int is_near_end) {
  const ints row = *rows;
  /* As one loop, the chain from a load to a store would be too long for a core to overlap with the next. */
  ints sampled[PADDED / 8][COMPONENT_COUNT];
  for (long i = 0; i < COLUMNS; i += 8) {
    ints x = *(const ints *)(columns + i), y = UNDISTORTS ? *(const ints *)(rows + i) : row;
    words blends[PLANE_COUNT][4];
    UNROLLED(p, PLANE_COUNT) {
      words above[2], below[2];
      UNROLLED(ahead, 2) __builtin_prefetch(frame + starts[p] + (2 + ahead) * PLANES[p].stride + at[p][i]);
      gather(above, frame, starts[p], at[p] + i, is_near_end);
      gather(below, frame, starts[p] + PLANES[p].stride, at[p] + i, is_near_end);
      blend_rows(blends[p], above, below, share_of(y, PLANES[p].y_shift));
    }
    UNROLLED(k, COMPONENT_COUNT) {
      const int p = COMPONENTS[k].plane, first = COMPONENTS[k].first, step = COMPONENTS[k].step;
      ints pairs = pair(blends[p], first, first + step);
      /* Luma that lies between chroma is loaded from the even pixel before it. */
      if (PLANES[p].x_shift && !COMPONENTS[k].x_shift)
        pairs = CHOOSE(x << (31 - (int)FRACTION) >> 31, pair(blends[p], first + step, first + 2 * step), pairs);
      sampled[i / 8][k] = blend_pair(pairs, share_of(x, COMPONENTS[k].x_shift));
    }
  }
  for (long i = 0; i < COLUMNS; i += 8) {
    ints x = *(const ints *)(columns + i);
    reals values[3];
    UNROLLED(c, DEPTH) {
      ints pixels = COLOURS[c][3];
      UNROLLED(k, COMPONENT_COUNT) pixels += sampled[i / 8][k] * COLOURS[c][k];
      if (IS_YUV) pixels = CHOOSE(pixels > WHITE, WHITE, pixels), pixels = CHOOSE(pixels < 1, 0, pixels);
      pixels >>= (int)(FRACTION + COEFFICIENT);
      values[c] = normalized(UNDISTORTS ? CHOOSE(x < 0, PADS[c], pixels) : pixels, c);
    }
    if (COLUMNS % 8 == 0 || i + 8 <= COLUMNS) store(to + i * PIXEL_STEP, values, 8);
    else store(to + i * PIXEL_STEP, values, COLUMNS % 8);
  }
}
"""
_CONVERT = """
  unsigned at[PLANE_COUNT][PADDED];
  long reach = UNDISTORTS ? 0 : locate(at, columns, rows);
  EACH_TASK(line, OUT_H) {
    OUT *to = out + line * OUT_W * PIXEL_STEP;
    const unsigned long y = line - PAD_TOP, covered = y - TOP;
    if (y >= HEIGHT) {
      fill(to, OUT_W, 1);
      continue;
    }
    fill(to, PAD_LEFT, 1);
    fill(to + (PAD_LEFT + WIDTH) * PIXEL_STEP, OUT_W - PAD_LEFT - WIDTH, 1);
    to += PAD_LEFT * PIXEL_STEP;
    if (covered >= LINES) {
      fill(to, WIDTH, 0);
      continue;
    }
    fill(to, LEFT, 0);
    fill(to + (LEFT + COLUMNS) * PIXEL_STEP, WIDTH - LEFT - COLUMNS, 0);
    const int *xs = columns + UNDISTORTS * covered * PADDED, *ys = rows + covered * (UNDISTORTS ? PADDED : 1);
    if (UNDISTORTS) reach = locate(at, xs, ys);
    long starts[PLANE_COUNT], is_near_end = 0;
    UNROLLED(p, PLANE_COUNT) {
      starts[p] = PLANES[p].start + (UNDISTORTS ? 0 : (*ys >> FRACTION + PLANES[p].y_shift) * PLANES[p].stride);
      is_near_end |= starts[p] + PLANES[p].stride + reach > SIZE - 8;
    }
    if (is_near_end) convert_line(to + LEFT * PIXEL_STEP, frame, starts, at, xs, ys, 1);
    else convert_line(to + LEFT * PIXEL_STEP, frame, starts, at, xs, ys, 0);
  }
"""


def preprocess(camera: CameraInput, dtype: str, is_channels_last: bool, pads: Pads = ((0, 0), (0, 0))) -> Kernel:
    """The kernel for one input. `pads` adds the zeros that a convolution wants around the picture."""
    frame, (across, down) = camera.steps.frame, camera.spans()
    height, width = (side + sum(ends) for side, ends in zip((camera.height, camera.width), pads, strict=True))
    constants = {
        **{"SIZE": frame.size, "IS_YUV": frame.is_yuv, "UNDISTORTS": camera.calibration is not None},
        **{"FRACTION": FRACTION_BITS, "COEFFICIENT": COEFFICIENT_BITS},
        **{"DEPTH": camera.depth, "HEIGHT": camera.height, "WIDTH": camera.width},
        **{"OUT_H": height, "OUT_W": width, "PAD_TOP": pads[0][0], "PAD_LEFT": pads[1][0]},
        **{"TOP": down.covered.start, "LINES": len(down.covered)},
        **{"LEFT": across.covered.start, "COLUMNS": len(across.covered)},
        "PADDED": -(-len(across.covered) // LANES) * LANES,
        "PIXEL_STEP": camera.depth if is_channels_last else 1,
        "CHANNEL_STEP": 1 if is_channels_last else height * width,
    }
    return Kernel(
        name_of("preprocess", frame.format, f"{frame.width}x{frame.height}", height, width, camera.depth),
        _CONVERT,
        (1, height, width, camera.depth) if is_channels_last else (1, camera.depth, height, width),
        dtype,
        {"frame": "uint8", "columns": "int32", "rows": "int32"},
        constants,
        preamble=f"#define OUT {C_TYPES[dtype]}\n{_tables(camera)}{_PREAMBLE}",
        operations=32 * len(across.covered) * len(down.covered) * camera.depth,
        tasks=height,
    )


def _tables(camera: CameraInput) -> str:
    """The frame's layout and the channels' numbers, as C arrays that the compiler folds away."""
    steps, components = camera.steps, camera.steps.frame.components
    # A plane is addressed as its last component is, which in a packed format is chroma.
    planes = {each.plane: (each.plane, each.stride, each.step, each.x_shift, each.y_shift) for each in components}
    placed = [([*planes].index(each.plane), each.first, each.step, each.x_shift) for each in components]
    arrays: dict[str, Sequence[object]] = {
        "struct { int start, stride, step, x_shift, y_shift; } PLANES[]": [*planes.values()],
        "struct { int plane, first, step, x_shift; } COMPONENTS[]": placed,
        "int COLOURS[][4]": camera.colour_rows(),
        "int PADS[]": camera.by_channel(steps.pad),
        "float MEANS[]": camera.by_channel(steps.mean),
        "float SCALES[]": [1 / std for std in camera.by_channel(steps.std)],
    }
    braces = str.maketrans("([])", "{{}}")
    lines = [f"static const {name} = {str([*values]).translate(braces)};" for name, values in arrays.items()]
    return "\n".join([*lines, f"#define PLANE_COUNT {len(planes)}", f"#define COMPONENT_COUNT {len(placed)}"])
