"""Puts our kernels into tinygrad's graph, as finished machine code. In the pickle each is a program like any other.

This needs `Tensor.custom_kernel`, which trees have had since January 2026. tinygrad's internals are imported where they
are used, so that this module loads on a tree that has moved them.
"""

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tinygrad import Device, Tensor, helpers

from modelkiln.backends.tinygrad.constants import uses_hcq2
from modelkiln.backends.tinygrad.internals import generation, patches
from modelkiln.backends.tinygrad.internals.buffers import tinygrad_dtype
from modelkiln.backends.tinygrad.internals.contract import CAPTURE, KERNELS, uses
from modelkiln.backends.tinygrad.internals.graphs import under_reshapes
from modelkiln.kernels.kernel import Grid, Kernel, Load
from modelkiln.kernels.machine import Machine
from modelkiln.native import compilers, cuda_driver
from modelkiln.toolchain.cpu import CPU_VARIABLE, X86_LEVELS, choose_cpu
from modelkiln.workers.process import forks

# Set where kernels can be tuned. A program then holds its `Kernel` until the kernel cache sees the whole schedule.
compile_later = False
# Otherwise: the binaries by their text, and how many of them were not in the cache.
binaries: dict[str, bytes] = {}
newly_compiled = 0
# For the linker: each kernel's load, by its code.
loads: dict[bytes, Load] = {}
# The optional instructions that the launched kernels use.
_extensions: set[str] = set()
# The buffers that launched kernels write.
_memories = weakref.WeakSet[Any]()


def machine() -> Machine:
    """tinygrad's default device, under the present settings."""
    device = Device.DEFAULT
    if device not in ("CPU", "CUDA") or uses_hcq2():
        return Machine(device, None, "our kernels run only on the cpu and cuda targets")
    if os.environ.get("NATIVE") == "0":
        return Machine(device, None, "NATIVE=0 or retargetable=True turns our kernels off")
    if not uses(KERNELS):
        return Machine(device, None, "our kernels are off on this tinygrad tree; `modelkiln doctor` says why")
    renderer = Device[device].renderer
    if device == "CPU":
        return _cpu(architecture_of(renderer))
    capability = int("".join(filter(str.isdigit, architecture_of(renderer))))
    if type(renderer).__name__ != "CUDARenderer" or capability < 80:
        return Machine(device, None, "our CUDA kernels need NVRTC, and an Ampere or later GPU")
    processors = cuda_driver.attribute(cuda_driver.PROCESSORS, 0)
    # Before CUDA 13, a kernel can declare only 48 KiB, and tinygrad launches none with more.
    has_warpgroups = capability == 90 and compilers.nvrtc_version() >= (13, 0)
    return Machine.cuda(processors, has_warpgroups, bool(getattr(helpers, "ALLOW_TF32", False)))


def _cpu_name(architecture: str) -> str:
    """The CPU that our kernels are chosen for. In a cross build, that is not the one that tinygrad's device has."""
    if name := os.environ.get(CPU_VARIABLE):
        return name
    family, name, *extensions = architecture.split(",")
    if name == "native":
        return choose_cpu(name).name
    return "+".join([name, *extensions]) if family != "x86_64" else name if name in X86_LEVELS else "x86-64-v3"


def needed_cpu() -> str | None:
    """The CPU's name with the optional instructions that the launched kernels use, if they use any."""
    if not _extensions:
        return None
    return "+".join([_cpu_name(cpu_architecture()).partition("+")[0], *sorted(_extensions)])


def _cpu(architecture: str) -> Machine:
    wanted, level = Machine.cpu(_cpu_name(architecture)), architecture.split(",")[1]
    # The host compiles a cross build's kernels too.
    lacks_float16 = level in X86_LEVELS and not Machine.cpu(level).has_float16
    return dataclasses.replace(wanted, has_float16=False, multiplies_float16=False) if lacks_float16 else wanted


def architecture_of(renderer: Any) -> str:
    """Such as "sm_90" or "x86_64,x86-64-v3". If the tree names no CPU, modelkiln's default one is used."""
    named = getattr(getattr(renderer, "target", renderer), "arch", None)
    architecture = str(named or choose_cpu(None).architecture)
    # A clang that does not know this Arm CPU would refuse instructions that the CPU has.
    extensions = choose_cpu("native").name.split("+")[1:] if architecture == "arm64,native" else []
    return ",".join([architecture, *extensions])


def cpu_architecture() -> str:
    """That of tinygrad's CPU device, which in a cross build is the host's."""
    return architecture_of(Device["CPU"].renderer)


def prepare(kernels: Sequence[Kernel]) -> None:
    """Compile kernels that will be launched, on all idle cores."""
    global newly_compiled
    if compile_later or not (texts := {kernel.source() for kernel in kernels} - binaries.keys()):
        return
    architecture = architecture_of(Device[Device.DEFAULT].renderer)
    binaries.update({text: binary for text in texts if (binary := compilers.cached(text, architecture))})
    missing = sorted(texts - binaries.keys())
    forks.gpu_is_open = generation.gpu_is_open
    compile_one = functools.partial(compilers.compiled, architecture=architecture)
    made = forks.map_in_forks(compile_one, missing, generation.progress(len(missing)))
    binaries.update(zip(missing, made, strict=True))
    newly_compiled += len(missing)


def launch(kernel: Kernel, inputs: Sequence[Tensor]) -> Tensor:
    """The kernel's output, as a lazy tensor."""
    _extensions.update(kernel.extensions)
    memory = Tensor.empty(kernel.buffer_size, dtype=tinygrad_dtype(kernel.dtype))
    _memories.add(memory.uop)
    prepare([kernel])
    kernel = dataclasses.replace(kernel, traffic=sum(tensor.nbytes() for tensor in (memory, *inputs)))

    def program(*parameters: Any) -> Any:
        flat = [parameter.base for parameter in parameters]
        pending = _program(_sink(kernel.name, kernel.operations, kernel.traffic), flat, kernel)
        return pending if compile_later else _with_code(pending, kernel.source(), binaries[kernel.source()])

    operands = [*map(_in_a_buffer, inputs)]
    with _mending_early_trees():
        written = memory.custom_kernel(*operands, fxn=program)[0]
    return (written[kernel.scratch :] if kernel.scratch else written).reshape(kernel.shape)


def write_in_place(results: Mapping[str, Tensor], outputs: Mapping[str, Tensor], others: Iterable[Tensor]) -> set[str]:
    """Have each of our kernels whose whole buffer is a result write to that output, which spares a copy.

    `others` are all other tensors that may be computed from these results. Returns the names of those outputs.
    """
    from tinygrad.uop.ops import UOp

    moved = {}
    for name, result in results.items():
        source = under_reshapes(result.uop)
        if source.op.name == "AFTER" and source.src[0] in _memories:
            moved[source.src[0]] = name
    if moved:
        tensors, places = [*results.values(), *others], {old: outputs[name].uop.base for old, name in moved.items()}
        together = UOp.sink(*(tensor.uop for tensor in tensors)).substitute(places)
        for tensor, uop in zip(tensors, together.src, strict=True):
            tensor.uop = uop
    return set(moved.values())


def _in_a_buffer(x: Tensor) -> Tensor:
    source = under_reshapes(x.uop)
    # Until March 2026 `contiguous` would copy a kernel's output, and a reshape that others read too would fail.
    if source.op.name in ("AFTER", "BUFFER"):
        return Tensor(source, device=x.device)
    while source.op.name in ("RESHAPE", "PERMUTE"):
        source = source.src[0]
    # A constant such as a large ConstantOfShape has no device. A slice may start anywhere, and a GPU's loads may not.
    if x.device is None or (x.device == "CUDA" and source.op.name == "SHRINK"):
        return x.clone()
    return x.contiguous()


def _mending_early_trees() -> contextlib.AbstractContextManager[None]:
    """In January 2026 `custom_kernel` has two faults. It copies each operand that another kernel has written.

    And all kernels have one name in the cache of schedules, so that one would run in place of another.
    """
    from tinygrad.uop import ops

    if hasattr(ops, "CustomKernel"):
        patches.install("tinygrad.uop.ops:CustomKernel.__repr__", lambda kernel: f"CustomKernel({id(kernel.fxn)})")
    if not (plain := getattr(ops.UOp, "is_contiguous", None)):
        return contextlib.nullcontext()
    return patches.temporary("tinygrad.uop.ops:UOp.is_contiguous", lambda uop: uop.op.name == "AFTER" or plain(uop))


def kernel_in(program: Any) -> Kernel | None:
    """Our kernel, if the program is one that is not compiled yet."""
    source = program.src[-1].arg if program.op.name == "PROGRAM" else None
    return source if isinstance(source, Kernel) else None


def compiled(pending: Any, renderer: Any, tuned: Mapping[str, int]) -> Any:
    text = pending.src[-1].arg.source(tuned)
    return lowered(pending, renderer, text, compilers.compiled(text, architecture_of(renderer)))


def lowered(pending: Any, renderer: Any, text: str, binary: bytes) -> Any:
    """The program for one of our kernels, as tinygrad's generator returns it."""
    return generation.generator()(_with_code(pending, text, binary), renderer)


def _with_code(pending: Any, text: str, binary: bytes) -> Any:
    sink, parameters, kernel = pending.src[0], pending.src[-2].src, pending.src[-1].arg
    code = binary if kernel.grid or uses(CAPTURE) else relocatable(binary)  # 0.14 loads object files itself
    assert code, f"{kernel.name} calls a library"
    loads[code] = kernel.load
    return _machine_program(sink, parameters, {0}, text, code, kernel.grid)


def linked_program(name: str, parameters: Sequence[Any], written: Collection[int], text: str, code: bytes) -> Any:
    """A CPU's program. `parameters` has the length and the type of each buffer."""
    from tinygrad.uop.ops import UOp

    placeholders = [UOp.placeholder((length,), dtype, slot) for slot, (length, dtype) in enumerate(parameters)]
    return _machine_program(_sink(name, 0, 0), placeholders, written, text, code, None)


def _machine_program(
    sink: Any, parameters: Sequence[Any], written: Collection[int], text: str, code: bytes, grid: Grid | None
) -> Any:
    """A program of finished code. tinygrad reads its grid, and what it reads and writes, from UOps that never run.

    Without the stores, a TinyJit of early 2026 would prune the program, and a GPU's graph would start readers too soon.
    """
    from tinygrad.uop.ops import Ops, UOp

    accesses = [each[0].store(0) if slot in written else each[0].load() for slot, each in enumerate(parameters)]
    extents = [UOp.special(grid.blocks, "gidx0"), UOp.special(grid.threads, "lidx0")] if grid else []
    declared = sink.replace(src=(*accesses, *extents))
    return _program(declared, [*dict.fromkeys([*parameters, *declared.toposort()])], text, UOp(Ops.BINARY, arg=code))


def _sink(name: str, operations: int, traffic: int) -> Any:
    from tinygrad.renderer import Estimates
    from tinygrad.uop.ops import KernelInfo, Ops, UOp

    has_estimates = any(field.name == "estimates" for field in dataclasses.fields(KernelInfo))
    estimates = {"estimates": Estimates(ops=operations, mem=traffic)} if has_estimates else {}
    return UOp(Ops.SINK, arg=KernelInfo(name, **estimates))


def _program(sink: Any, lines: Sequence[Any], source: str | Kernel, *binary: Any) -> Any:
    from tinygrad.uop import ops
    from tinygrad.uop.ops import Ops, UOp

    holder = UOp(Ops.LINEAR)
    # February 2026's scheduler mistakes a LINEAR's UOps for tensors, but does not look inside a SINK.
    # tinygrad's validation of UOps (SPEC) rejects a SINK in that place, so it is turned off.
    if generation.has_records() and hasattr(ops, "pm_gate_kernel_sink"):
        holder, helpers.SPEC.value = sink, 0
    device = [UOp(Ops.DEVICE, arg=Device.DEFAULT)] if _programs_name_their_device() else []
    parts = (sink, *device, holder.replace(src=tuple(lines)), UOp(Ops.SOURCE, arg=source), *binary)
    # Until April 2026 the argument is a list of more arguments for the loader, and None would be replaced.
    return UOp(Ops.PROGRAM, src=parts, arg=() if generation.has_records() else None)


@functools.cache
def _programs_name_their_device() -> bool:
    """Whether a program's second part is its device, as until June 2026. The rules that finish a program show it."""
    from tinygrad import codegen
    from tinygrad.uop.ops import Ops

    if not hasattr(Ops, "DEVICE"):
        return False
    return any(part.op == (Ops.DEVICE,) for rule, _ in codegen.pm_to_program.patterns for part in rule.src[0])


def relocatable(binary: bytes) -> bytes | None:
    """Code that runs at any address, from an object file or from such code. None if it calls a library."""
    from tinygrad.runtime.support.elf import jit_loader

    try:
        return bytes(jit_loader(binary)) if binary.startswith(b"\x7fELF") else binary
    except RuntimeError:
        return None
