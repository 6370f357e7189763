"""CUDA C that reads, finishes and writes a run of neighbouring channels, so that each access to memory is wide."""

import math
import re

from modelkiln.kernels.epilogue import SUM, Epilogue, math_functions
from modelkiln.kernels.kernel import BYTE_SIZES, C_TYPES
from modelkiln.kernels.machine import Machine

RUNS = """
#define UNROLLED _Pragma("unroll")
#define INSTRUCTION(text) asm volatile(text ::: "memory")
template <typename T, int N> struct __align__(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run { T of[N]; };
FUNCTION unsigned pair(float low, float high) {
  unsigned both;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  return both;
}
// The word that holds up to four values as type T. A byte's value must be a whole number in its range.
template <typename T> FUNCTION unsigned word_of(float a, float b, float c, float d) {
  if (sizeof(T) > 1) return sizeof(T) == 4 ? __float_as_uint(a) : pair(a, b);
  auto two = [](float low, float high) {
    return __byte_perm(__float_as_uint(low + 12582912.f), __float_as_uint(high + 12582912.f), 0x40);
  };
  return __byte_perm(two(a, b), two(c, d), 0x5410);
}
template <> __device__ unsigned word_of<int>(float a, float, float, float) { return (int)a; }
template <int BYTES> struct Bits { typedef unsigned Word; };
template <> struct Bits<2> { typedef unsigned short Word; };
template <> struct Bits<1> { typedef unsigned char Word; };
template <typename T> struct Signs { static const unsigned BITS = 0; };
template <> struct Signs<signed char> { static const unsigned BITS = 0x80808080; };
// Memory is read as whole words. Copied field by field, narrower values would each take an instruction.
template <typename T, int N> struct Loaded {
  typedef typename Bits<sizeof(T) * N>::Word Word;
  static const int COUNT = (sizeof(T) * N + 3) / 4;
  Run<Word, COUNT> words;
  static __device__ Loaded all(float value) {
    Loaded run;
    UNROLLED for (int i = 0; i < COUNT; i++) run.words.of[i] = word_of<T>(value, value, value, value);
    return run;
  }
  __device__ float less(int i, float zero) const {
    const unsigned word = words.of[i * sizeof(T) / 4];
    if (sizeof(T) == 4) return __uint_as_float(word) - zero;
    if (sizeof(T) == 2) return Half{(unsigned short)(word >> i % 2 * 16)} - zero;
    // The byte becomes the last bits of 2^23, which is quicker than a conversion.
    const float raised = __uint_as_float(__byte_perm(word ^ Signs<T>::BITS, 0x4b000000, 0x7540 + i % 4));
    return raised - (8388608.f + Signs<T>::BITS % 256 + zero);
  }
  __device__ float operator[](int i) const { return less(i, 0); }
};
template <int N, typename T> FUNCTION Loaded<T, N> load(const T *from) { return *(const Loaded<T, N> *)from; }
template <int N, typename T> FUNCTION void store(T *to, const float (&values)[N]) {
  Loaded<T, N> run;
  UNROLLED for (int i = 0, at = 0; i < run.COUNT; i++, at += 4 / sizeof(T))
    run.words.of[i] = word_of<T>(values[at], values[(at + 1) % N], values[(at + 2) % N], values[(at + 3) % N]);
  *(Loaded<T, N> *)to = run;
}
"""
_INDEX = re.compile(r"\{array\}\[(CHANNEL|.*PLACE.*)\]")


def longest_run(dtype: str, channels: int) -> int:
    """How many neighbouring channels a thread can read at once."""
    return math.gcd(channels, 4 if dtype == "float32" else 8)


def source(machine: Machine, epilogue: Epilogue, length: int) -> str:
    """The definitions with which a kernel applies its epilogue to runs of `length` sums.

    `BY_CHANNEL(channel)` and `BY_PLACE(place)` load a run's other operands, so that a kernel can ask for them early.
    `FINISH(sums, by_channel, by_place)` then turns an array of sums into the results, in place.
    """
    names = {part: f"term{i}" for i, part in enumerate(epilogue.expression.parts)}
    fields: dict[str, list[tuple[str, str]]] = {"channel": [], "place": []}
    steps = []
    for i, (part, name) in enumerate(names.items()):
        text = part.text
        if part is SUM:
            text = "(sums)[lane]"
        elif text == "{array}[0]":
            fields["channel"].append((f"float operand{i};", f"(float)operand{i}[0]"))
            text = f"(by_channel).operand{i}"
        elif index := _INDEX.fullmatch(text):
            side, text = "channel" if index[1] == "CHANNEL" else "place", f"operand{i}"
            fields[side].append(
                (f"Loaded<{C_TYPES[part.array.dtype]}, {length}> {text};", f"load<{length}>({text} + ({index[1]}))")
            )
            text = f"(by_{side}).{text}[lane]"
        elif text == "{0} / {1}" and epilogue.dtype == "float16":
            text = "__fdividef({0}, {1})"
        steps.append(f"float {name} = {text.format(*map(names.get, part.arguments), array=f'operand{i}')};")
    loaders = "".join(
        f"struct By{side.title()} {{ {' '.join(field for field, _ in own)} }};\n"
        f"#define BY_{side.upper()}({side.upper()}) "
        f"By{side.title()}{{{', '.join(value for _, value in own)}}}\n"
        for side, own in fields.items()
    )
    body = f"{' '.join(steps)} (sums)[lane] = {names[epilogue.expression]};"
    finish = f"#define FINISH(sums, by_channel, by_place) UNROLLED for (int lane = 0; lane < {length}; lane++)"
    return f"{math_functions(machine)}{RUNS}{loaders}{finish} {{ {body} }}\n"


def registers_by_place(epilogue: Epilogue, length: int) -> int:
    """How many registers the result of one `BY_PLACE` takes."""
    arrays = [part.array for part in epilogue.expression.parts if part.array is not None and "PLACE" in part.text]
    return sum(length * BYTE_SIZES[array.dtype] // 4 for array in arrays)
