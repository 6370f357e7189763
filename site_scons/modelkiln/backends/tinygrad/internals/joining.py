"""Join a run of CPU kernels into one program, since tinygrad's Python takes longer to launch one than many take to run.

The program is plain machine code, which tinygrad loads as it is: a small driver, a table of steps, and the kernels'
code. A step is the place and the length of its code, the number of its arguments, and a parameter and an offset for
each. The program's source lists the steps' names.

Most of tinygrad is imported where it is used, so that `separated` works on a tree that has moved it.
"""

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tinygrad import dtypes
from tinygrad.uop.ops import Ops, UOp

from modelkiln.backends.tinygrad.constants import JOINED
from modelkiln.backends.tinygrad.internals import launch
from modelkiln.backends.tinygrad.internals.buffers import upload
from modelkiln.backends.tinygrad.internals.captures import captures_in

# tinygrad passes a program at most 63 buffers.
_PARAMETERS, _ARGUMENTS = 62, 24
_TABLE_AT, _LINE, _PAGE = 2048, 64, 4096
# Each buffer of a launch costs microseconds, so small constants share one.
_SMALL_BYTES, _POOL_BYTES = 32 << 10, 4 << 20


@dataclass(frozen=True)
class _Step:
    call: Any
    code: bytes
    # For each argument, a whole buffer and the offset into it.
    places: tuple[tuple[Any, int], ...]


def join_kernels(artifact: object) -> None:
    """Join the kernels of a model. Nothing else may hold its constants."""
    if launch.is_available():
        for capture in captures_in(artifact).values():
            _join(capture)


def _join(capture: Any) -> None:
    images: dict[Any, bytes | None] = {}
    steps = [_step(call, images) or call for call in capture._linear.src]
    written = {base for call in capture._linear.src for base in _written(call)}
    pooled = _pooled([base for step in steps if isinstance(step, _Step) for base, _ in step.places], written)
    calls: list[Any] = []
    for can_join, group in itertools.groupby(steps, lambda step: isinstance(step, _Step)):
        if not can_join:
            calls += group
            continue
        for run in _runs(list(group), pooled):
            calls.append(run[0].call if len(steps) == 1 else _joined(run, written))
    capture._linear = capture._linear.replace(src=tuple(calls))


def separated(call: Any) -> Iterator[Any]:
    """A call for each kernel of a joined program, with its name. Any other call is given as it is."""
    program = call.src[0]
    if getattr(program.arg, "name", None) != JOINED:
        yield call
        return
    binary, at = program.src[3].arg, _TABLE_AT
    for name in program.src[2].arg.split("\n"):
        start, length, count = struct.unpack_from("<3Q", binary, at)
        row = struct.unpack_from(f"<{2 * count}Q", binary, at + 24)
        at += 24 + 16 * count
        alone = UOp(Ops.BINARY, arg=_binary(binary[:_TABLE_AT], [(binary[start : start + length], row)], _PAGE))
        single = program.replace(src=(*program.src[:3], alone), arg=replace(program.arg, name=name))
        yield call.replace(src=(single, *call.src[1:]))


def _step(call: Any, images: dict[Any, bytes | None]) -> _Step | None:
    program = call.src[0]
    if program.op is not Ops.PROGRAM or program.arg.target.device != "CPU" or program.arg.target.renderer == "LVP":
        return None
    if program.arg.vars or program.arg.global_size[0] != 1 or len(program.arg.globals) > _ARGUMENTS:
        return None
    if program not in images:
        images[program] = _image(program.src[3].arg)
    places = tuple(_place(call.src[1 + slot]) for slot in program.arg.globals)
    if (code := images[program]) is None or any(base.op not in (Ops.BUFFER, Ops.PARAM) for base, _ in places):
        return None
    return _Step(call, code, places)


def _image(binary: bytes) -> bytes | None:
    """An object file as code that runs at any address, or None if it calls a library."""
    from tinygrad.runtime.support.elf import jit_loader

    try:
        return bytes(jit_loader(binary)) if binary.startswith(b"\x7fELF") else None
    except RuntimeError:
        return None


def _place(argument: Any) -> tuple[Any, int]:
    offset = 0
    while argument.op is Ops.BITCAST or (argument.op is Ops.SHRINK and len(argument.shape) == 1):
        if argument.op is Ops.SHRINK:
            offset += int(argument.marg[0][0]) * argument.dtype.itemsize
        argument = argument.src[0]
    return argument, offset


def _written(call: Any) -> Iterator[Any]:
    slots = call.src[0].arg.outs if call.src[0].op is Ops.PROGRAM else range(len(call.src) - 1)
    return (uop for slot in slots for uop in call.src[1 + slot].toposort() if uop.op in (Ops.BUFFER, Ops.PARAM))


def _pooled(bases: list[Any], written: set[Any]) -> dict[Any, tuple[Any, int]]:
    """Copy the small constants into one buffer, and give the place of each."""
    from tinygrad.uop.ops import buffers

    contents, offsets = bytearray(), {}
    for base in dict.fromkeys(bases):
        is_constant = base not in written and base in buffers and base.buffer.is_allocated()
        if is_constant and base.nbytes() <= _SMALL_BYTES and len(contents) < _POOL_BYTES:
            offsets[base] = len(contents)
            contents += base.buffer.as_memoryview()
            contents += bytes(-len(contents) % _LINE)
    if len(offsets) < 2:
        return {}
    pool = upload((len(contents),), dtypes.uint8, [memoryview(contents)]).uop.base
    return {base: (pool, offset) for base, offset in offsets.items()}


def _runs(steps: list[_Step], pooled: dict[Any, tuple[Any, int]]) -> Iterator[list[_Step]]:
    run: list[_Step] = []
    bases: set[Any] = set()
    for step in steps:
        moved = [(pooled.get(base, (base, 0)), offset) for base, offset in step.places]
        own = {base for (base, _), _ in moved}
        if len(bases | own) > _PARAMETERS:
            yield run
            run, bases = [], set()
        run.append(replace(step, places=tuple((base, start + offset) for (base, start), offset in moved)))
        bases |= own
    yield run


def _joined(run: list[_Step], written: set[Any]) -> Any:
    from tinygrad.renderer import Estimates
    from tinygrad.uop.ops import KernelInfo

    slots = {base: slot for slot, base in enumerate(dict.fromkeys(base for step in run for base, _ in step.places))}
    programs = [step.call.src[0] for step in run]
    first = programs[0]
    architecture = first.arg.target.arch
    rows = [(step.code, [n for base, offset in step.places for n in (slots[base], offset)]) for step in run]
    # Arm code finds its constants by page.
    binary = _binary(_driver(architecture), rows, _LINE if architecture.startswith("x86") else _PAGE)
    estimates = sum((program.src[0].arg.estimates or Estimates() for program in programs), Estimates())
    parts = (
        UOp(Ops.SINK, arg=KernelInfo(JOINED, estimates=estimates)),
        UOp(Ops.LINEAR, src=tuple(UOp.param(slot, base.dtype, base.shape) for base, slot in slots.items())),
        UOp(Ops.SOURCE, arg="\n".join(program.arg.name for program in programs)),
        UOp(Ops.BINARY, arg=binary),
    )
    outs, ins = (tuple(slot for base, slot in slots.items() if (base in written) == is_out) for is_out in (True, False))
    info = replace(first.arg, name=JOINED, globals=tuple(slots.values()), outs=outs, ins=ins)
    return run[0].call.replace(src=(UOp(Ops.PROGRAM, src=parts, arg=info), *slots))


@functools.cache
def _driver(architecture: str) -> bytes:
    """The code that walks the table. It reads only the parameters that a step names, and a kernel only its own."""
    from tinygrad.runtime.support.compiler_cpu import ClangCompiler

    parameters = [f"p{i}" for i in range(_PARAMETERS)]
    source = f"""
    typedef void (*Kernel)({", ".join(["char *"] * _ARGUMENTS)});
    __attribute__((visibility("hidden"))) void run({", ".join(f"char *{name}" for name in parameters)}) {{
      char *volatile given[] = {{{", ".join(parameters)}}}, *volatile a[{_ARGUMENTS}], *start = (char *)run;
      for (const unsigned long long *step = (void *)(start + {_TABLE_AT}); step[0]; step += 3 + 2 * step[2]) {{
        #pragma nounroll
        for (unsigned i = 0; i < step[2]; i++) a[i] = given[step[3 + 2 * i]] + step[4 + 2 * i];
        ((Kernel)(start + step[0]))({", ".join(f"a[{i}]" for i in range(_ARGUMENTS))});
      }}
    }}"""
    code = _image(ClangCompiler(architecture.split(",")).compile(source))
    assert code is not None and len(code) <= _TABLE_AT
    return code.ljust(_TABLE_AT, b"\0")


def _binary(driver: bytes, rows: Sequence[tuple[bytes, Sequence[int]]], alignment: int) -> bytes:
    binary = bytearray(driver) + bytes(8 * (1 + sum(3 + len(row) for _, row in rows)))
    starts: dict[bytes, int] = {}
    table: list[int] = []
    for code, row in rows:
        if code not in starts:
            binary += bytes(-len(binary) % alignment)
            starts[code] = len(binary)
            binary += code
        table += (starts[code], len(code), len(row) // 2, *row)
    struct.pack_into(f"<{len(table)}Q", binary, _TABLE_AT, *table)
    return bytes(binary)
