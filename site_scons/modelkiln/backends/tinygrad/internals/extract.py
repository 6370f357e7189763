"""Reads a model's capture on a CPU back as a `Schedule`, and replaces its launches. Each form of it has a class."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tinygrad import Device, Tensor, dtypes
from tinygrad.nn.state import get_parameters

from modelkiln.backends.tinygrad.internals import generation
from modelkiln.backends.tinygrad.internals.buffers import allocate, bytes_in, upload
from modelkiln.backends.tinygrad.internals.contract import CAPTURE, uses
from modelkiln.backends.tinygrad.internals.launch import loads, relocatable
from modelkiln.backends.tinygrad.internals.portable import Reduced
from modelkiln.kernels.kernel import Load
from modelkiln.native.schedule import Argument, Buffer, Schedule, Step

# One of the capture's own launches, by its index, or a new program with the buffers that it takes.
Launch = int | tuple[Any, Sequence[Buffer]]

_VIEWS = ("BUFFER_VIEW", "SLICE")


class Calls:
    """A capture that is a UOp of calls, as from mid April 2026 on."""

    def __init__(self, capture: Any) -> None:
        self._capture, self._field = capture, "_linear" if "_linear" in vars(capture) else "linear"
        self._calls = getattr(capture, self._field).src
        self._written = {base for call in self._calls for base in _written_by(call)}
        self._results = {tensor.uop.base for tensor in get_parameters(capture.ret)}
        self._kernels, self._buffers = dict[Any, Step](), dict[Any, Buffer]()
        self.schedule = Schedule([*map(self._step, self._calls)])
        self._uops = {buffer: base for base, buffer in self._buffers.items()}

    def parameter(self, buffer: Buffer) -> tuple[int, Any]:
        """A buffer's length and type. One that the linker has made becomes tinygrad's now."""
        if buffer not in self._uops:
            self._uops[buffer] = _new_uop(buffer)
        return math.prod(self._uops[buffer].shape), self._uops[buffer].dtype

    def set_launches(self, launches: Sequence[Launch]) -> None:
        like = next(call for call, step in zip(self._calls, self.schedule.steps, strict=True) if step.code)

        def call_of(program: Any, buffers: Sequence[Buffer]) -> Any:
            body = program if generation.has_records() else _generated(program)
            return like.replace(src=(body, *map(self._uops.get, buffers)))

        calls = (self._calls[each] if isinstance(each, int) else call_of(*each) for each in launches)
        linear = getattr(self._capture, self._field).replace(src=tuple(calls))
        for derived in ("linear", "_written_uops"):
            vars(self._capture).pop(derived, None)
        setattr(self._capture, self._field, linear)

    def slot_of(self, buffer: Buffer) -> int | None:
        """Which of the caller's tensors a buffer is, if it is one."""
        base = self._uops[buffer]
        return int(getattr(base.arg, "slot", base.arg)) if base.op.name == "PARAM" else None

    def _step(self, call: Any) -> Step:
        body, record = call.src[0], _record_of(call)
        is_copy = body.op.name == "COPY" and all(argument.device == "CPU" for argument in call.src[1:3])
        slots = (0, 1) if is_copy else record.globals if record and _takes_only_pointers(record) else ()
        places = [_place(call.src[1 + slot]) for slot in slots]
        if not places or not all(_is_storage(base) for base, _ in places):
            used = [uop for argument in call.src[1:] for uop in argument.toposort() if _is_storage(uop)]
            return Step(body.op.name, None, tuple(Argument(self._buffer(base)) for base in used))
        arguments = tuple(Argument(self._buffer(base), offset) for base, offset in places)
        if is_copy:
            return Step("COPY", None, arguments, copied=math.prod(call.src[1].shape) * call.src[1].dtype.itemsize)
        if body not in self._kernels:
            self._kernels[body] = _kernel(record.name, _binary_of(body, record))
        return replace(self._kernels[body], arguments=arguments)

    def _buffer(self, base: Any) -> Buffer:
        if base not in self._buffers:
            size, is_callers = math.prod(base.shape) * base.dtype.itemsize, base.op.name == "PARAM"
            storage = None if is_callers else base.realized
            self._buffers[base] = _buffer(size, is_callers or base in self._results, base in self._written, storage)
        return self._buffers[base]


class Items:
    """A capture that is a list of items, as until April 2026. An input goes by its slot, and has no buffer."""

    def __init__(self, capture: Any) -> None:
        self._capture, self._items = capture, list(capture.jit_cache)
        self._parameters: dict[Any, tuple[int, Any]] = {}
        places = [self._places(number, item) for number, item in enumerate(self._items)]
        written = {
            base
            for item, own in zip(self._items, places, strict=True)
            for slot, (base, _) in enumerate(own)
            if (slot in item.prg.p.outs if hasattr(item.prg, "p") else not (slot and _is_copy(item)))
        }
        results, buffers = {tensor.uop.base.buffer.base for tensor in get_parameters(capture.ret)}, {}
        for base, (length, dtype) in self._parameters.items():
            is_callers = isinstance(base, int) or base in results
            buffers[base] = _buffer(length * dtype.itemsize, is_callers, base in written, base)
        self._bases = {buffer: base for base, buffer in buffers.items()}
        arguments = [[Argument(buffers[base], offset) for base, offset in own] for own in places]
        self.schedule = Schedule([*map(self._step, self._items, arguments)])

    def parameter(self, buffer: Buffer) -> tuple[int, Any]:
        if buffer not in self._bases:
            self._bases[buffer] = _new_uop(buffer).buffer
            self._parameters[self._bases[buffer]] = buffer.size, dtypes.uint8
        return self._parameters[self._bases[buffer]]

    def set_launches(self, launches: Sequence[Launch]) -> None:
        from tinygrad.engine.realize import CompiledRunner

        items, inputs = [], dict[tuple[int, int], int]()
        for number, each in enumerate(launches):
            if isinstance(each, int):
                items.append(self._items[each])
                slots = {at: slot for (old, at), slot in self._capture.input_replace.items() if old == each}
            else:
                program, bases = _generated(each[0]), [self._bases[buffer] for buffer in each[1]]
                slots = {at: base for at, base in enumerate(bases) if isinstance(base, int)}
                buffers = [None if at in slots else base for at, base in enumerate(bases)]
                items.append(replace(self._items[0], ast=program.ast, bufs=buffers, prg=CompiledRunner(program)))
            inputs |= {(number, at): slot for at, slot in slots.items()}
        self._capture.jit_cache, self._capture.input_replace = items, inputs
        self._capture.__post_init__()

    def slot_of(self, buffer: Buffer) -> int | None:
        return base if isinstance(base := self._bases[buffer], int) else None

    def _places(self, number: int, item: Any) -> list[tuple[Any, int]]:
        """For each argument of an item, the whole buffer or the input's slot, and the offset in bytes."""
        places = []
        for at, buffer in enumerate(item.bufs):
            if (slot := self._capture.input_replace.get((number, at))) is None:
                self._parameters[buffer.base] = buffer.base.size, buffer.base.dtype
                places.append((buffer.base, buffer.offset))
            else:
                nodes = item.prg.p.ast.toposort() if hasattr(item.prg, "p") else ()
                for node in (n for n in nodes if n.op.name in ("PARAM", "DEFINE_GLOBAL") and n.arg == at):
                    self._parameters[slot] = node.dtype.size, node.dtype.base
                self._parameters.setdefault(slot, (1, dtypes.uint8))
                places.append((slot, 0))
        return places

    @staticmethod
    def _step(item: Any, arguments: list[Argument]) -> Step:
        program = getattr(item.prg, "p", None)
        if _is_copy(item):
            return Step("COPY", None, tuple(arguments), copied=item.prg.estimates.mem)
        if not program or program.device != "CPU" or not _takes_only_pointers(program):
            return Step(type(item.prg).__name__, None, tuple(arguments))
        return replace(_kernel(program.name, program.lib), arguments=tuple(arguments[slot] for slot in program.globals))


def extract(capture: Any) -> Calls | Items:
    return Items(capture) if hasattr(capture, "input_replace") else Calls(capture)


def named_buffers(found: Calls | Items, model: Mapping[str, Any]) -> dict[Buffer, tuple[str, str]]:
    """For each buffer of a model's caller: "input" or "output", and its name. The order of slots varies by tree."""
    from tinygrad.engine.jit import _prepare_jit_inputs

    sides = {side: model[f"{side}_specs"] for side in ("input", "output")}
    tensors = {side: {name: allocate(*spec) for name, spec in specs.items()} for side, specs in sides.items()}
    function, keywords = model["run"], {"output_buffers": tensors["output"], **tensors["input"]}
    while isinstance(function, Reduced):  # a lambda that renames the keywords
        renaming, function = function.arguments
        keywords = renaming.function(*renaming.arguments)(lambda **renamed: renamed, **keywords)
    names = {
        id(storage): (side, name)
        for side, own in tensors.items()
        for name, tensor in own.items()
        for storage in (tensor.uop.base, tensor.uop.base.realized)
    }
    by_slot = [names[id(storage)] for storage in _prepare_jit_inputs((), keywords)[0]]
    return {each: by_slot[slot] for each in found.schedule.buffers if (slot := found.slot_of(each)) is not None}


def _buffer(size: int, is_callers: bool, is_written: bool, storage: Any) -> Buffer:
    if is_callers:
        return Buffer("output" if is_written else "input", size)
    has_contents = storage is not None and storage.is_allocated()
    if has_contents and not is_written:
        return Buffer("weight", size, lambda: bytes_in(storage))
    # A capture that was made by running has filled all its buffers.
    return Buffer("state" if has_contents and uses(CAPTURE) else "scratch", size)


def _new_uop(buffer: Buffer) -> Any:
    if buffer.role != "weight":
        return Tensor.empty(buffer.size, dtype=dtypes.uint8).uop.base
    return upload((buffer.size,), dtypes.uint8, buffer.pieces()).uop.base


def _generated(program: Any) -> Any:
    """The finished program. A cross build's is finished already."""
    return program if hasattr(program.arg, "outs") else generation.generator()(program, Device["CPU"].renderer)


def _record_of(call: Any) -> Any:
    """What the tree knows of a CPU kernel: its name, its arguments and its size. None for any other call."""
    if (body := call.src[0]).op.name not in ("SINK", "PROGRAM") or call.device != "CPU":
        return None
    # Until late April 2026 a call's body does not hold that.
    return body.arg if hasattr(body.arg, "outs") else sys.modules["tinygrad.engine.realize"].get_runner("CPU", body).p


def _binary_of(body: Any, record: Any) -> Any:
    return getattr(record, "lib", None) or body.src[-1].arg


def _takes_only_pointers(record: Any) -> bool:
    """Mesa's kernels take theirs in a block."""
    return type(Device["CPU"].renderer).__name__ != "LVPRenderer" and not record.vars and record.global_size[0] == 1


def _kernel(name: str, binary: bytes) -> Step:
    """A kernel's step, with no arguments yet."""
    code = relocatable(binary)
    return Step(name, code, (), loads.get(binary, Load()), None if code else binary)


def _is_copy(item: Any) -> bool:
    return type(item.prg).__name__ == "BufferCopy" and all(not each or each.device == "CPU" for each in item.bufs)


def _is_storage(uop: Any) -> bool:
    return uop.op.name in ("BUFFER", "PARAM")


def _place(argument: Any) -> tuple[Any, int]:
    """The whole buffer of which an argument is a part, and the part's offset in bytes."""
    offset = 0
    while (op := argument.op.name) in ("BITCAST", *_VIEWS) or (op == "SHRINK" and len(argument.shape) == 1):
        if op == "SHRINK":
            offset += int(argument.marg[0][0]) * argument.dtype.itemsize
        elif op in _VIEWS:
            offset += _offset_of_view(argument)
        argument = argument.src[0]
    return argument, offset


def _offset_of_view(view: Any) -> int:
    if view.op.name == "SLICE":
        return int(view.src[1].arg * view.src[0].dtype.itemsize)
    return int(view.arg[1] * view.dtype.itemsize)


def _written_by(call: Any) -> list[Any]:
    count = 1 if call.src[0].op.name == "COPY" else len(call.src) - 1
    slots = record.outs if (record := _record_of(call)) else range(count)
    return [uop for slot in slots for uop in call.src[1 + slot].toposort() if _is_storage(uop)]
