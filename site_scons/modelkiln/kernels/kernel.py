"""A kernel as data: its text, its arguments and how it is launched."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from modelkiln.kernels.machine import Language

Shape = tuple[int, ...]

C_TYPES = {
    "float32": "float",
    "float16": "__fp16",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "float64": "double",
    "bool": "_Bool",
}
BYTE_SIZES = {"float32": 4, "float16": 2, "uint8": 1, "int8": 1, "int16": 2, "int32": 4}
BYTES = ("uint8", "int8")
# With fewer elements, fusing a step with its neighbours gains more than a kernel of its own.
LARGE = 4096
# A shorter row hardly fills a vector.
SHORTEST_ROW = 32
# Put before a function, this stops clang from splitting 512-bit vectors in two.
FULL_WIDTH = "__attribute__((min_vector_width(512)))"
# A kernel with tasks also takes `(NULL, &part)` in place of its arguments, and then does only that part of its tasks.
PART = "typedef struct { char *const *arguments; unsigned part, parts; } Part;"
_TASKS = """#define FIRST_TASK(count) (long)((count) * part / parts)
#define END_TASK(count) (long)((count) * (part + 1) / parts)
#define EACH_TASK(name, count) for (long name = FIRST_TASK(count), end = END_TASK(count); name < end; name++)"""
# A part should last some 4 microseconds, in which a core does this many operations or moves this many bytes.
_PART_OPERATIONS, _PART_BYTES = 400_000, 96 << 10
_EXTENSIONS = {"vnni": "vpdp", "dotprod": "sdot ", "fp16": "fmla "}
# From Hopper on, a kernel may start while the one before it still runs. Until this statement, a thread may read only
# stored inputs, and must write nothing. A body that lacks the statement gets it at its start.
WAIT_FOR_INPUTS = "wait_for_inputs();"
# A kernel that keeps to that rule has this symbol, which has a bit for each argument that it reads early.
READ_EARLY = "modelkiln_read_early"
_EARLY_START = """#if __CUDA_ARCH__ >= 900
extern "C" {{ __device__ unsigned long long {symbol} = {bits}ull; }}
#define wait_for_inputs() asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#else
#define wait_for_inputs()
#endif
"""
# Of each stored input, a kernel asks the cache for up to this much while it waits.
_PREFETCHED_BYTES = 8 << 20
_CUDA_DEFINITIONS = """template <int bytes, int threads> __device__ __forceinline__ void prefetch(const void *start) {
  #pragma unroll 1
  for (unsigned at = (threadIdx.x * gridDim.x + blockIdx.x) * 128; at < bytes; at += threads * 128)
    asm volatile("prefetch.global.L2 [%0];" :: "l"((const char *)start + at));
}
#define __fp16 Half
struct Half {
  unsigned short bits;
  __device__ operator float() const { float wide; asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits)); return wide; }
  __device__ void operator=(float v) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(v)); bits = h; }
};"""


class Array(Protocol):
    """Anything with a shape and a numpy type name. A kernel's text depends on nothing else about its operands."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...


class Strided(NamedTuple):
    """Where an operand lies in its buffer: the index of its first element, and a stride for each axis."""

    shape: Shape
    offset: int
    strides: Shape

    def is_in_runs(self, run: int) -> bool:
        """Whether the last axis consists of aligned runs of `run` adjacent elements."""
        steps = [stride for stride, size in zip(self.strides[:-1], self.shape, strict=False) if size > 1]
        return self.strides[-1] == 1 and all(n % run == 0 for n in (self.offset, self.shape[-1], *steps))


class Grid(NamedTuple):
    blocks: int
    threads: int
    # How many blocks must fit a processor at once, which limits their registers.
    resident: int = 1
    # How many neighbouring blocks can reach each other's shared memory.
    cluster: int = 1


class Load(NamedTuple):
    """How much a CPU kernel offers to threads."""

    tasks: int = 1
    # Its estimated time, in units of the shortest part that is worth handing to a thread.
    length: int = 0
    # Whether it is a linked program, which takes the pool and shares out its own steps.
    is_program: bool = False

    @property
    def parts(self) -> int:
        return max(min(self.tasks, self.length, 1 << 20), 1)


@dataclass(frozen=True)
class Kernel:
    """A C or CUDA function that reads its inputs and writes one output, `out`. All its sizes are constants."""

    name: str
    body: str
    # The output's shape and type.
    shape: Shape
    dtype: str
    # Each input's name and type, in the order of the arguments.
    inputs: Mapping[str, str]
    # Macros that the body uses.
    constants: Mapping[str, int]
    # Macros for which `tune=` may try other values. The first value of each is the default.
    tunables: Mapping[str, Sequence[int]] | None = None
    # Text that precedes the function: helpers, and macros that are not numbers.
    preamble: str = ""
    # Arithmetic operations in one launch, for profiles.
    operations: int = 0
    # The bytes of all its arguments. The launch fills this in.
    traffic: int = 0
    # On a CPU, the pieces of its work that threads may share. Two tasks never write one element or split one sum.
    tasks: int = 1
    # Elements of working memory, which precede the output in its buffer.
    scratch: int = 0
    # None for a CPU kernel.
    grid: Grid | None = None
    # On a GPU, the inputs that are the same in every call, each with its size in bytes.
    stored: Mapping[str, int] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.name, self.body, self.preamble))

    @property
    def language(self) -> Language:
        return "cuda" if self.grid else "c"

    @property
    def extensions(self) -> set[str]:
        """The optional instructions that it uses, named as in a CPU's name."""
        return {name for name, instruction in _EXTENSIONS.items() if instruction in self.preamble}

    @property
    def buffer_size(self) -> int:
        """The number of elements that `out` must hold."""
        return self.scratch + math.prod(self.shape)

    @property
    def load(self) -> Load:
        return Load(self.tasks, self.operations // _PART_OPERATIONS + self.traffic // _PART_BYTES)

    @property
    def options(self) -> dict[str, list[int]]:
        """The distinct values of each tunable, the default first."""
        return {name: [*dict.fromkeys([values[0], *sorted(values)])] for name, values in (self.tunables or {}).items()}

    def source(self, tuned: Mapping[str, int] | None = None) -> str:
        """The whole text to compile. `tuned` overrides the defaults of tunables."""
        lines = [f"#define {name} {int(value)}{'' if self.grid else 'L'}" for name, value in self.constants.items()]
        lines += [f"#define {name} {(tuned or {}).get(name, values[0])}" for name, values in self.options.items()]
        types = {"out": C_TYPES.get(self.dtype, "void")}  # a kernel that only moves bytes takes any type
        types |= {name: f"const {C_TYPES.get(dtype, 'void')}" for name, dtype in self.inputs.items()}
        arguments = ", ".join(f"{kind} *restrict {name}" for name, kind in types.items())
        if self.grid:
            definitions = early_start([i for i, name in enumerate(types) if name in self.stored]) + _CUDA_DEFINITIONS
            function = self._on_gpu(self.grid, types)
        elif self.tasks == 1:
            definitions = f"{_TASKS}\nstatic const unsigned long part = 0, parts = 1;"
            function = f"void {self.name}({arguments}) {{{self.body}}}"
        else:
            definitions, function = f"{_TASKS}\n{PART}", self._in_parts(arguments)
        return "\n".join([*lines, definitions, self.preamble, function, ""])

    def _on_gpu(self, grid: Grid, types: Mapping[str, str]) -> str:
        # The compiler may move a read through a constant, restricted pointer to before the wait.
        restricted = dict.fromkeys(("out", *self.stored), "__restrict__ ")
        arguments = ", ".join(f"{kind} *{restricted.get(name, '')}{name}" for name, kind in types.items())
        cluster = f" __cluster_dims__({grid.cluster})" if grid.cluster > 1 else ""
        start = "".join(
            f"\n  prefetch<{min(size, _PREFETCHED_BYTES)}, {grid.blocks * grid.threads}>({name});"
            for name, size in self.stored.items()
        )
        start += "" if WAIT_FOR_INPUTS in self.body else f"\n  {WAIT_FOR_INPUTS}"
        result = f'extern "C" __global__ void{cluster} __launch_bounds__({grid.threads}, {grid.resident})'
        return f"{result} {self.name}({arguments}) {{{start}{self.body}}}"

    def _in_parts(self, arguments: str) -> str:
        names = [f"p{i}" for i in range(1 + len(self.inputs))]
        unpacked = ", ".join(f"{name} = given->arguments[{i}]" for i, name in enumerate(names))
        return f"""static inline __attribute__((always_inline))
void do_part({arguments}, unsigned long part, unsigned long parts) {{{self.body}}}
void {self.name}({", ".join(f"void *{name}" for name in names)}) {{
  const Part *given = p0 ? 0 : p1;
  if (given) {unpacked};
  do_part({", ".join(names)}, given ? given->part : 0, given ? given->parts : 1);
}}"""


def early_start(positions: Sequence[int]) -> str:
    """The definitions that WAIT_FOR_INPUTS needs, in a kernel that reads these arguments before it."""
    return _EARLY_START.format(symbol=READ_EARLY, bits=sum(1 << position for position in positions))


def name_of(kind: str, *sizes: int | str) -> str:
    """A kernel's name, such as "matmul_1_128_384_k384". Tuning files refer to kernels by these names."""
    return "_".join([kind, *map(str, sizes)])
