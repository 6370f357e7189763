"""The facts about a processor that decide which kernels are chosen, and their tile sizes."""

from dataclasses import dataclass, replace
from typing import Literal

Language = Literal["c", "cuda"]
# The instruction that multiplies 8-bit integers: x86's for pairs of 16 bits, or for four bytes, and Arm's for one
# 16-bit number, or for four bytes. Each is exact for all weights.
IntegerProduct = Literal["pmaddwd", "vpdpbusd", "smlal", "sdot"]


@dataclass(frozen=True)
class Machine:
    """The processor that a model is compiled for."""

    # Such as "CPU", "CUDA" or "QCOM".
    device: str
    # The language of our kernels for this machine. If there are none, `why_no_kernels` gives the reason.
    language: Language | None = None
    why_no_kernels: str = ""
    vector_floats: int = 8
    vector_registers: int = 16
    # Whether float16 converts in one instruction, and whether vectors of it can be multiplied as they are.
    has_float16: bool = True
    multiplies_float16: bool = False
    integer_product: IntegerProduct = "pmaddwd"
    # How much of the second-level cache a kernel may plan to fill.
    cache_bytes: int = 192 << 10
    # A GPU's streaming multiprocessors.
    processors: int = 0
    # Whether kernels may use Hopper's matrix instructions for four warps, and more than 48 KiB of shared memory.
    has_warpgroups: bool = False
    # Whether float32 products may round their operands to TensorFloat-32.
    allows_tf32: bool = False

    @staticmethod
    def cpu(name: str) -> "Machine":
        """`name` is an x86-64 level or an Arm CPU, with any extensions, such as "x86-64-v4+vnni" or "cortex-a76"."""
        base, *extensions = name.split("+")
        machine = _CPUS.get(base, _ARM_V8_2 if base.startswith(_NEWER_ARM_CPUS) else _ARM_V8)
        if "vnni" in extensions or "dotprod" in extensions:
            machine = replace(machine, integer_product="vpdpbusd" if "vnni" in extensions else "sdot")
        return replace(machine, multiplies_float16=True) if "fp16" in extensions else machine

    @staticmethod
    def cuda(processors: int, has_warpgroups: bool, allows_tf32: bool = False) -> "Machine":
        return Machine("CUDA", "cuda", processors=processors, has_warpgroups=has_warpgroups, allows_tf32=allows_tf32)

    @property
    def runs_c(self) -> bool:
        return self.language == "c"

    @property
    def runs_cuda(self) -> bool:
        return self.language == "cuda"

    def working_type(self, dtype: str) -> str:
        """The type in which our kernels read and write activations of type `dtype`."""
        return "float32" if dtype == "float16" and not self.runs_cuda else dtype


_SSE = Machine("CPU", "c", vector_floats=4, has_float16=False)
# The first 64-bit cores, such as the Cortex-A53 and A72, and any that this table does not know.
_ARM_V8 = Machine("CPU", "c", vector_floats=4, vector_registers=32, integer_product="smlal")
_ARM_FLOAT16 = replace(_ARM_V8, multiplies_float16=True)
_ARM_V8_2 = replace(_ARM_FLOAT16, integer_product="sdot")
_CPUS = {
    "x86-64": _SSE,
    "x86-64-v2": _SSE,
    "x86-64-v3": Machine("CPU", "c"),
    "x86-64-v4": Machine("CPU", "c", vector_floats=16, vector_registers=32),
    # Early revisions of these two have no dot product, so it must be asked for, as in "cortex-a55+dotprod".
    "cortex-a55": _ARM_FLOAT16,
    "cortex-a75": _ARM_FLOAT16,
    "carmel": _ARM_FLOAT16,
}
_NEWER_ARM_CPUS = (
    "apple-m", "cortex-a510", "cortex-a52", "cortex-a65", "cortex-a71", "cortex-a720", "cortex-a725", "cortex-a76",
    "cortex-a77", "cortex-a78", "cortex-x", "neoverse-",
)  # fmt: skip
