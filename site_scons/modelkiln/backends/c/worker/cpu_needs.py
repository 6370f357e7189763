"""The instructions that a library's kernels may use, as the bits by which a CPU reports them."""

import collections

from modelkiln.native import compilers
from modelkiln.toolchain.cpu import VNNI_FLAGS, X86_LEVELS, cpu_flags

# By cpuid's leaf, subleaf and register (eax to edx): the bits that compilers use, named as in /proc/cpuinfo.
_X86 = {
    (1, 0, 2): {"pni": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4_1": 19, "sse4_2": 20, "movbe": 22, "popcnt": 23}
    | {"xsave": 26, "avx": 28, "f16c": 29},
    (7, 0, 1): {"bmi1": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "adx": 19, "avx512ifma": 21}
    | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, 2): {"avx512vbmi": 1, "avx512_vbmi2": 6, "gfni": 8, "avx512_vnni": 11, "avx512_bitalg": 12}
    | {"avx512_vpopcntdq": 14},
    (7, 0, 3): {"avx512_fp16": 23},
    (7, 1, 0): {"avx_vnni": 4, "avx512_bf16": 5},
    (0x80000001, 0, 2): {"lahf_lm": 0, "abm": 5, "sse4a": 6, "xop": 11, "fma4": 16},
}
# The registers that the operating system must save, which runtime.c reads as a fifth word of leaf 1.
_SAVED_REGISTERS, _SAVED_FOR = (1, 0, 4), {"avx": 0x06, "avx512f": 0xE0}
# By the name in /proc/cpuinfo: the end of clang's macro, the entry of the auxiliary vector, and the bit.
_ARM = {
    "asimdhp": ("FP16_VECTOR_ARITHMETIC", 16, 10),
    "asimdrdm": ("QRDMX", 16, 12),
    "fcma": ("COMPLEX", 16, 14),
    "sha3": ("SHA3", 16, 17),
    "asimddp": ("DOTPROD", 16, 20),
    "sve": ("SVE", 16, 22),
    "asimdfhm": ("FP16_FML", 16, 23),
    "sve2": ("SVE2", 26, 1),
    "frint": ("FRINT", 26, 8),
    "i8mm": ("MATMUL_INT8", 26, 13),
    "bf16": ("BF16_VECTOR_ARITHMETIC", 26, 14),
}

# A row of model.h's `Need`.
Need = tuple[int, int, int, int]


def needs_of(architecture: str, uses_vnni: bool) -> list[Need]:
    """`architecture` is one such as "arm64,cortex-a75". A native build needs whatever this very CPU has."""
    machine, name, *extensions = architecture.split(",")
    bits = collections.defaultdict[tuple[int, int, int], int](int)
    if machine == "arm64":
        macros, own = compilers.macros(architecture), cpu_flags() if name == "native" else ()
        for flag, (macro, entry, bit) in _ARM.items():
            bits[entry, 0, 0] |= (flag in own or f"__ARM_FEATURE_{macro}" in macros) << bit
    else:
        flags = _flags_of_level(name, uses_vnni) if name in X86_LEVELS and not extensions else cpu_flags()
        bits.update({word: sum(1 << bit for flag, bit in own.items() if flag in flags) for word, own in _X86.items()})
        bits[_SAVED_REGISTERS] = sum(mask for flag, mask in _SAVED_FOR.items() if flag in flags)
    return [(*word, mask) for word, mask in bits.items() if mask]


def _flags_of_level(level: str, uses_vnni: bool) -> set[str]:
    levels = list(X86_LEVELS)
    flags = {flag for each in levels[: levels.index(level) + 1] for flag in X86_LEVELS[each]}
    return flags | ({VNNI_FLAGS[level]} if uses_vnni else set())
