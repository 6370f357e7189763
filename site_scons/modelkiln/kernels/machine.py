"""The facts about a processor that decide which kernels are chosen, and their tile sizes."""

from dataclasses import dataclass
from typing import Literal

Language = Literal["c", "cuda"]

# By CPU level: floats in a vector, and whether float16 converts in one instruction.
_CPU_LEVELS = {"x86-64": (4, False), "x86-64-v2": (4, False), "x86-64-v4": (16, True)}
# AVX2. Arm has twice as many registers of half the width, so the same tiles fit.
_OTHER_CPUS = (8, True)


@dataclass(frozen=True)
class Machine:
    """The processor that a model is compiled for."""

    # Such as "CPU", "CUDA" or "QCOM".
    device: str
    # The language of our kernels for this machine. If there are none, `why_no_kernels` gives the reason.
    language: Language | None = None
    why_no_kernels: str = ""
    vector_floats: int = 8
    has_float16: bool = True
    # How much of the second-level cache a kernel may plan to fill.
    cache_bytes: int = 192 << 10
    # A GPU's streaming multiprocessors. The tiles were tuned on an H200, which has this many.
    processors: int = 132
    # Whether float32 products may round their operands to TensorFloat-32.
    allows_tf32: bool = False

    @staticmethod
    def cpu(level: str) -> "Machine":
        """`level` is a name such as "x86-64-v3" or "cortex-a75"."""
        vector_floats, has_float16 = _CPU_LEVELS.get(level, _OTHER_CPUS)
        return Machine("CPU", "c", vector_floats=vector_floats, has_float16=has_float16)

    @staticmethod
    def cuda(allows_tf32: bool = False) -> "Machine":
        return Machine("CUDA", "cuda", allows_tf32=allows_tf32)

    @property
    def runs_c(self) -> bool:
        return self.language == "c"

    @property
    def runs_cuda(self) -> bool:
        return self.language == "cuda"

    def working_type(self, dtype: str) -> str:
        """The type in which our kernels read and write activations of type `dtype`."""
        return dtype if self.runs_cuda else "float32"
