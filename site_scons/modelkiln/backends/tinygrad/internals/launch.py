"""Put a C function into a tinygrad graph. In the pickle it is a program like any other."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tinygrad import Device, Tensor, dtypes

from modelkiln.backends.tinygrad.constants import uses_hcq2
from modelkiln.backends.tinygrad.internals.contract import C_KERNELS, uses
from modelkiln.backends.tinygrad.internals.views import dense

_C_TYPES = {dtypes.float32: "float", dtypes.float16: "__fp16", dtypes.uint8: "unsigned char", dtypes.int32: "int"}
_TUNABLE = re.compile(r"^#define (\w+) (\d+) // or ([\d ]+)$", re.MULTILINE)
_GRID = re.compile(r"^// (\d+) blocks of (\d+) threads$", re.MULTILINE)
# With this, CUDA C needs no header.
_CUDA_TYPES = """#define restrict __restrict__
#define __fp16 Half
struct Half {
  unsigned short bits;
  __device__ operator float() const { float wide; asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits)); return wide; }
  __device__ void operator=(float v) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(v)); bits = h; }
};"""

# Set by the kernel cache, which then compiles all of a schedule's programs at once.
compile_later = False


def is_available() -> bool:
    return bool(Device.DEFAULT == "CPU") and not uses_hcq2() and os.environ.get("NATIVE") != "0" and uses(C_KERNELS)


def has_tensor_cores() -> bool:
    """Whether our CUDA kernels can be used. They need the matrix instructions of Ampere and later."""
    if Device.DEFAULT != "CUDA" or uses_hcq2() or os.environ.get("NATIVE") == "0" or not uses(C_KERNELS):
        return False
    renderer = Device["CUDA"].renderer
    return type(renderer).__name__ == "CUDARenderer" and int(re.sub(r"\D", "", renderer.target.arch)) >= 80


def allows_tf32() -> bool:
    from tinygrad.helpers import ALLOW_TF32

    return bool(ALLOW_TF32)


def cpu_level() -> str:
    """The CPU that kernels are compiled for, such as "x86-64-v3", "cortex-a75" or "native"."""
    return str(Device["CPU"].renderer.target.arch.split(",")[1])


def launch(
    name: str,
    body: str,
    output: Tensor,
    inputs: Mapping[str, Tensor],
    constants: Mapping[str, int],
    tunables: Mapping[str, Sequence[int]] | None = None,
    operations: int = 0,
    preamble: str = "",
    grid: tuple[int, int] | None = None,
) -> Tensor:
    """Add a C kernel whose `body` fills `out` from `inputs`. A tunable's first value is its default.

    With a `grid` of (blocks, threads), it is CUDA C.
    """
    # Here, so that this module loads on a tree that has moved them.
    from tinygrad.renderer import Estimates
    from tinygrad.uop.ops import KernelInfo, Ops, UOp

    lines = [f"#define {macro} {int(value)}{'' if grid else 'L'}" for macro, value in constants.items()]
    for macro, values in (tunables or {}).items():
        lines.append(f"#define {macro} {values[0]} // or {' '.join(map(str, sorted(set(values))))}")
    arrays = [f"const {_C_TYPES[tensor.dtype]} *restrict {array}" for array, tensor in inputs.items()]
    if grid:
        lines += [f"// {grid[0]} blocks of {grid[1]} threads", _CUDA_TYPES]
    kind = f'extern "C" __global__ void __launch_bounds__({grid[1]}, 1)' if grid else "void"
    lines += [*filter(None, [preamble])]
    lines += [f"{kind} {name}({_C_TYPES[output.dtype]} *restrict out, {', '.join(arrays)}) {{{body}}}", ""]
    estimates = Estimates(ops=operations, mem=sum(tensor.nbytes() for tensor in (output, *inputs.values())))

    # A constant such as a large ConstantOfShape has no device, and `contiguous` gives it no buffer.
    inputs = {array: tensor.clone() if tensor.device is None else tensor for array, tensor in inputs.items()}

    def program(*parameters: Any) -> Any:
        flat = tuple(parameter.base for parameter in parameters)
        sink = UOp.sink(*flat, arg=KernelInfo(name, estimates=estimates))
        parts = (sink, UOp(Ops.LINEAR, src=flat), UOp(Ops.SOURCE, arg="\n".join(lines)))
        bare = UOp(Ops.PROGRAM, src=parts)
        return bare if compile_later else compiled(bare, Device[Device.DEFAULT].renderer, {})

    return output.custom_kernel(*(dense(tensor) for tensor in inputs.values()), fxn=program)[0]


def is_native(ast: Any) -> bool:
    return ast.op.name == "PROGRAM" and len(ast.src) == 3 and ast.arg is None and "*restrict out" in ast.src[2].arg


def tunables_of(ast: Any) -> dict[str, list[int]]:
    """The values that each of a C kernel's tunables may take, the default first."""
    found = _TUNABLE.findall(ast.src[2].arg)
    return {macro: [*dict.fromkeys(map(int, [default, *others.split()]))] for macro, default, others in found}


def compiled(ast: Any, renderer: Any, chosen: Mapping[str, int]) -> Any:
    from tinygrad.runtime.support.compiler_cpu import ClangCompiler
    from tinygrad.uop.ops import Ops, ProgramInfo, UOp

    sink, parameters, source = ast.src
    text = _TUNABLE.sub(lambda found: f"#define {found[1]} {chosen.get(found[1], found[2])}", source.arg)
    blocks, threads = map(int, grid.groups()) if (grid := _GRID.search(text)) else (1, 1)
    binary = (renderer.compiler if grid else ClangCompiler(renderer.target.arch.split(","))).compile(text)
    slots = tuple(range(len(parameters.src)))
    info = ProgramInfo(sink.arg.name, (blocks, 1, 1), (threads, 1, 1), (), slots, slots[:1], slots[1:], renderer.target)
    return UOp(Ops.PROGRAM, src=(sink, parameters, source.replace(arg=text), UOp(Ops.BINARY, arg=binary)), arg=info)
