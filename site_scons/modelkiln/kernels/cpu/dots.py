"""The multiply-add instructions for narrow numbers, as C macros that all kernels of such numbers share.

    row = ROW(pointer)                  loads STEPS runs of RUN activations, of type `operand`
    column = COLUMN(pointer)            loads one run of weights for each of LANES channels
    DOT(sums, row, column, step)        adds, for each channel, the products of those weights and that run

Arm's have a plain C form too, with the same results. A cross build's check runs that form on the host.
"""

from typing import NamedTuple

from modelkiln.kernels.machine import Machine

_TYPES = """
#ifndef STORED
#define STORED signed char
#endif
#define VECTOR(type, length) type __attribute__((ext_vector_type(length), aligned(1), may_alias))
typedef VECTOR(int, LANES) ints;
typedef VECTOR(STORED, LANES * RUN) stored_type;
typedef int __attribute__((aligned(1), may_alias)) word;
"""
_X86 = """
typedef ints sums_type, row_type;
#define ROW(pointer) (ints)(*(const word *)(pointer))
#define COLUMN(pointer) __builtin_convertvector(*(const stored_type *)(pointer), column_type)
"""
# The empty statement stops clang from adding the products to each other first, for which there are no registers.
_PMADDWD = """
typedef short operand;
typedef VECTOR(short, LANES * 2) column_type;
typedef short words __attribute__((vector_size(LANES * 4)));
#define DOT(sums, row, column, step) { \\
  sums_type sum = sums + (ints)__builtin_ia32_pmaddwdBITS((words)(row), (words)(column)); \\
  __asm__("" : "+v"(sum)); sums = sum; }
"""
_PMADDUBSW = """
typedef unsigned char operand;
typedef stored_type column_type;
typedef char bytes __attribute__((vector_size(LANES * 4)));
typedef short words __attribute__((vector_size(LANES * 4)));
// The exact form, for the even bytes or the odd ones.
#define WIDENED_DOT(sums, row, column, odd) { \\
  words inputs = (words)(row) >> (short)(8 * odd) & (short)255; \\
  words weights = (words)(column) << (short)(8 * !odd) >> (short)8; \\
  sums_type sum = sums + (ints)__builtin_ia32_pmaddwdBITS(inputs, weights); \\
  __asm__("" : "+v"(sum)); sums = sum; }
#define DOT(sums, row, column, step) { \\
  words pairs = __builtin_ia32_pmaddubswBITS((bytes)(row), (bytes)(column)); \\
  sums_type sum = sums + (ints)__builtin_ia32_pmaddwdBITS(pairs, (words)(ints)0x10001); \\
  __asm__("" : "+v"(sum)); sums = sum; }
"""
_VNNI = """
typedef OPERAND operand;
typedef VECTOR(WEIGHT, LANES * RUN) column_type;
#define DOT(sums, row, column, step) __asm__("INSTRUCTION %2, %1, %0" : "+v"(sums) : "v"(row), "v"(column))
"""
_SDOT = """
typedef signed char operand;
typedef ints sums_type;
typedef stored_type row_type, column_type;
#define ROW(pointer) *(const row_type *)(pointer)
#define COLUMN(pointer) *(const column_type *)(pointer)
#ifdef __aarch64__
#define DOT(sums, row, column, step) \\
  __asm__("sdot %0.4s, %1.16b, %2.4b[" #step "]" : "+w"(sums) : "w"(column), "w"(row))
#else
#define DOT(sums, row, column, step) \\
  _Pragma("unroll") for (int i = 0; i < 4; i++) sums += ((ints)(column) << (24 - 8 * i) >> 24) * (int)row[4 * step + i]
#endif
"""
_SMLAL = """
typedef short operand;
typedef ints sums_type;
typedef VECTOR(short, 8) row_type;
typedef VECTOR(short, 4) column_type;
#define ROW(pointer) *(const row_type *)(pointer)
#define COLUMN(pointer) __builtin_convertvector(*(const stored_type *)(pointer), column_type)
#ifdef __aarch64__
// One widening serves two vectors of sums.
typedef VECTOR(STORED, 8) two_stored;
#define TWO_COLUMNS(pointer) __builtin_convertvector(*(const two_stored *)(pointer), row_type)
#define TWO_DOTS(low, high, row, columns, step) \\
  __asm__("smlal %0.4s, %1.4h, %2.h[" #step "]" : "+w"(low) : "w"(columns), "x"(row)); \\
  __asm__("smlal2 %0.4s, %1.8h, %2.h[" #step "]" : "+w"(high) : "w"(columns), "x"(row))
#endif
#define DOT(sums, row, column, step) sums += __builtin_convertvector(column, ints) * (int)row[step]
"""
_FLOAT16 = """
typedef __fp16 operand;
typedef VECTOR(__fp16, 8) sums_type, row_type, column_type;
typedef VECTOR(float, 8) wide_type;
#define ROW(pointer) *(const row_type *)(pointer)
#define COLUMN(pointer) *(const column_type *)(pointer)
#ifdef __aarch64__
#define DOT(sums, row, column, step) __asm__("fmla %0.8h, %1.8h, %2.h[" #step "]" : "+w"(sums) : "w"(column), "x"(row))
#else
#define WIDENED(vector) __builtin_convertvector(vector, wide_type)
#define DOT(sums, row, column, step) \\
  sums = __builtin_convertvector(WIDENED(sums) + WIDENED(column) * WIDENED(row)[step], sums_type)
#endif
"""


class Dot(NamedTuple):
    """One instruction's macros, and the sizes that its operands must be laid out in."""

    text: str
    lanes: int
    run: int
    steps: int
    # The numpy name of `operand`.
    operand: str
    may_saturate: bool = False

    @property
    def constants(self) -> dict[str, int]:
        return {"LANES": self.lanes, "RUN": self.run, "STEPS": self.steps}

    @property
    def operand_bytes(self) -> int:
        return 2 if self.operand.endswith("16") else 1

    @property
    def each_step(self) -> str:
        """`EACH_STEP(STEP)` calls the macro STEP with each step's number, as an instruction needs it spelled out."""
        return f"#define EACH_STEP(STEP) {' '.join(f'STEP({step})' for step in range(self.steps))}\n"


def of_bytes(machine: Machine, channels: int = 16) -> Dot:
    """For 8-bit activations and signed 8-bit weights, in vectors of at most `channels` sums. Those are exact."""
    lanes = min(machine.vector_floats, channels)
    if machine.integer_product == "vpdpbusd":
        return Dot(_vnni(machine, "vpdpbusd", "unsigned char", "signed char"), lanes, 4, 1, "uint8")
    if machine.integer_product == "sdot":
        return Dot(_TYPES + _SDOT, 4, 4, 4, "int8")
    return Dot(_TYPES + _SMLAL, 4, 1, 8, "int16") if machine.integer_product == "smlal" else of_pairs(machine, lanes)


def of_pairs(machine: Machine, lanes: int) -> Dot:
    """For 16-bit activations on x86."""
    if machine.integer_product == "vpdpbusd":
        return Dot(_vnni(machine, "vpdpwssd", "short", "short"), lanes, 2, 1, "int16")
    return Dot(_TYPES + _PMADDWD.replace("BITS", str(32 * lanes)) + _X86, lanes, 2, 1, "int16")


def of_saturating_bytes(machine: Machine, channels: int) -> Dot | None:
    """A faster form for AVX2, which is exact only while the weights or the activations are small."""
    if machine.integer_product != "pmaddwd" or machine.vector_floats < 8:
        return None
    lanes = min(machine.vector_floats, channels)
    return Dot(_TYPES + _PMADDUBSW.replace("BITS", str(32 * lanes)) + _X86, lanes, 4, 1, "uint8", True)


def of_float16() -> Dot:
    return Dot(_TYPES + _FLOAT16, 8, 1, 8, "float16")


def _vnni(machine: Machine, instruction: str, operand: str, weight: str) -> str:
    # With no AVX-512, the same instructions have another encoding.
    spelled = instruction if machine.vector_floats == 16 else f"%{{vex%}} {instruction}"
    return _TYPES + _VNNI.replace("INSTRUCTION", spelled).replace("OPERAND", operand).replace("WEIGHT", weight) + _X86
