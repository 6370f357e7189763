"""Puts our kernels and our linked programs into tinygrad's graph. In the pickle each is a program like any other.

tinygrad's internals are imported where they are used, so that this module loads on a tree that has moved them.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tinygrad import Device, Tensor, dtypes, helpers

from modelkiln.backends.tinygrad.constants import JOINED, uses_hcq2
from modelkiln.backends.tinygrad.internals.buffers import tinygrad_dtype, upload
from modelkiln.backends.tinygrad.internals.contract import KERNELS, uses
from modelkiln.kernels.kernel import Kernel
from modelkiln.kernels.machine import Machine
from modelkiln.native import link

# Set by the kernel cache, which then compiles all of a schedule's programs at once.
compile_later = False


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
        return Machine.cpu(renderer.target.arch.split(",")[1])
    if type(renderer).__name__ != "CUDARenderer" or int("".join(filter(str.isdigit, renderer.target.arch))) < 80:
        return Machine(device, None, "our CUDA kernels need NVRTC, and an Ampere or later GPU")
    return Machine.cuda(bool(helpers.ALLOW_TF32))


def launch(kernel: Kernel, inputs: Sequence[Tensor]) -> Tensor:
    """The kernel's output, as a lazy tensor."""
    from tinygrad.renderer import Estimates
    from tinygrad.uop.ops import KernelInfo, Ops, UOp

    memory = Tensor.empty(
        *([kernel.buffer_size] if kernel.scratch else kernel.shape), dtype=tinygrad_dtype(kernel.dtype)
    )
    estimates = Estimates(ops=kernel.operations, mem=sum(tensor.nbytes() for tensor in (memory, *inputs)))

    def program(*parameters: Any) -> Any:
        flat = tuple(parameter.base for parameter in parameters)
        sink = UOp.sink(*flat, arg=KernelInfo(kernel.name, estimates=estimates))
        pending = UOp(Ops.PROGRAM, src=(sink, UOp(Ops.LINEAR, src=flat), UOp(Ops.SOURCE, arg=kernel)))
        return pending if compile_later else compiled(pending, Device[Device.DEFAULT].renderer, {})

    written = memory.custom_kernel(*map(_in_a_buffer, inputs), fxn=program)[0]
    return written[kernel.scratch :].reshape(kernel.shape) if kernel.scratch else written


def _in_a_buffer(x: Tensor) -> Tensor:
    source = x.uop
    while source.op.name in ("RESHAPE", "PERMUTE"):
        source = source.src[0]
    # A constant such as a large ConstantOfShape has no device. A slice may start anywhere, and a GPU's loads may not.
    if x.device is None or (x.device == "CUDA" and source.op.name == "SHRINK"):
        return x.clone()
    return x.contiguous()


def kernel_in(program: Any) -> Kernel | None:
    """Our kernel, if the program is one that is not compiled yet."""
    source = program.src[2].arg if program.op.name == "PROGRAM" and len(program.src) == 3 else None
    return source if isinstance(source, Kernel) else None


def compiled(pending: Any, renderer: Any, tuned: Mapping[str, int]) -> Any:
    from tinygrad.uop.ops import Ops, ProgramInfo, UOp

    sink, parameters, source = pending.src
    kernel: Kernel = source.arg
    text, (blocks, threads) = kernel.source(tuned), kernel.grid or (1, 1)
    binary = renderer.compiler.compile(text) if kernel.language == "cuda" else _clang(text, renderer.target.arch)
    slots = tuple(range(len(parameters.src)))
    info = ProgramInfo(kernel.name, (blocks, 1, 1), (threads, 1, 1), (), slots, slots[:1], slots[1:], renderer.target)
    return UOp(Ops.PROGRAM, src=(sink, parameters, source.replace(arg=text), UOp(Ops.BINARY, arg=binary)), arg=info)


def _clang(text: str, architecture: str) -> bytes:
    from tinygrad.runtime.support.compiler_cpu import ClangCompiler

    return bytes(ClangCompiler(architecture.split(",")).compile(text))


def link_kernels(capture: Any) -> None:
    """Replace each run of a model's CPU kernels by one linked program. Nothing else may hold the model's weights."""
    from tinygrad.renderer import Estimates
    from tinygrad.uop.ops import KernelInfo, Ops, UOp

    from modelkiln.backends.tinygrad.internals.extract import extract, relocatable

    if not machine().runs_c or len(capture._linear.src) < 2:
        return
    schedule, uops = extract(capture)
    for pool in (schedule := link.pool_weights(schedule)).buffers:
        if pool not in uops and pool.contents:
            uops[pool] = upload((pool.size,), dtypes.uint8, [pool.contents()]).uop.base
    architecture = Device["CPU"].renderer.target.arch
    driver, originals, calls = relocatable(_clang(link.DRIVER, architecture)), iter(capture._linear.src), []
    assert driver
    for run in link.runs(schedule):
        first, *others = [next(originals) for _ in run.steps]
        if not link.can_link(run.steps[0]):
            calls.append(first)
            continue
        estimates = sum((call.src[0].src[0].arg.estimates or Estimates() for call in (first, *others)), Estimates())
        slots = dict(enumerate(run.buffers))
        parts = (
            UOp(Ops.SINK, arg=KernelInfo(JOINED, estimates=estimates)),
            UOp(Ops.LINEAR, src=tuple(UOp.param(slot, uops[b].dtype, uops[b].shape) for slot, b in slots.items())),
            UOp(Ops.SOURCE, arg="\n".join(step.name for step in run.steps)),
            UOp(Ops.BINARY, arg=link.link(run, driver, architecture)),
        )
        outs, ins = (tuple(slot for slot, b in slots.items() if b.is_written == wanted) for wanted in (True, False))
        info = replace(first.src[0].arg, name=JOINED, globals=tuple(slots), outs=outs, ins=ins)
        calls.append(first.replace(src=(UOp(Ops.PROGRAM, src=parts, arg=info), *map(uops.get, slots.values()))))
    capture._linear = capture._linear.replace(src=tuple(calls))


def unlinked(call: Any) -> Iterator[Any]:
    """A call for each kernel of a linked program, under that kernel's name. Any other call is given as it is."""
    program = call.src[0]
    if getattr(program.arg, "name", None) != JOINED:
        yield call
        return
    *parts, binary = program.src
    for name, alone in zip(parts[2].arg.split("\n"), link.unlink(binary.arg), strict=True):
        single = program.replace(src=(*parts, binary.replace(arg=alone)), arg=replace(program.arg, name=name))
        yield call.replace(src=(single, *call.src[1:]))
