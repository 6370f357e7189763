"""Reads a CPU's capture back as a `Schedule`, and replaces its launches. There is a class for each form of capture."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tinygrad import dtypes

from modelkiln.backends.tinygrad.internals.buffers import bytes_in, upload
from modelkiln.backends.tinygrad.internals.launch import relocatable
from modelkiln.native.schedule import Argument, Buffer, Role, Schedule, Step

# One of the capture's own launches, by its index, or a new program with the buffers that it takes.
Launch = int | tuple[Any, Sequence[Buffer]]

_VIEWS = ("BUFFER_VIEW", "SLICE")


class Calls:
    """A capture that is a UOp of calls, as from late April 2026 on."""

    def __init__(self, capture: Any) -> None:
        self._capture, self._calls = capture, capture._linear.src
        self._written = {base for call in self._calls for base in _written_by(call)}
        self._code_of, self._buffers = functools.cache(_code_of), dict[Any, Buffer]()
        self.schedule = Schedule([*map(self._step, self._calls)])
        self._uops = {buffer: base for base, buffer in self._buffers.items()}

    def parameter(self, buffer: Buffer) -> tuple[int, Any]:
        """A buffer's length and type. One that the linker has made is uploaded now."""
        if buffer not in self._uops:
            self._uops[buffer] = _uploaded(buffer)
        return math.prod(self._uops[buffer].shape), self._uops[buffer].dtype

    def set_launches(self, launches: Sequence[Launch]) -> None:
        model = next(call for call, step in zip(self._calls, self.schedule.steps, strict=True) if step.code)
        calls = (
            self._calls[each] if isinstance(each, int) else model.replace(src=(each[0], *map(self._uops.get, each[1])))
            for each in launches
        )
        self._capture._linear = self._capture._linear.replace(src=tuple(calls))
        for derived in ("linear", "_written_uops"):
            vars(self._capture).pop(derived, None)

    def _step(self, call: Any) -> Step:
        program = call.src[0]
        code = self._code_of(program) if program.op.name == "PROGRAM" and call.device == "CPU" else None
        places = [_place(call.src[1 + slot]) for slot in program.arg.globals] if code else []
        if not code or any(base.op.name not in ("BUFFER", "PARAM") for base, _ in places):
            return Step(program.op.name, None, ())
        self._buffers |= {base: self._buffer(base) for base, _ in places if base not in self._buffers}
        return Step(program.arg.name, code, tuple(Argument(self._buffers[base], offset) for base, offset in places))

    def _buffer(self, base: Any) -> Buffer:
        size, storage = (
            math.prod(base.shape) * base.dtype.itemsize,
            (base.op.name == "BUFFER" and base.realized) or None,
        )
        return _buffer(size, base.op.name == "PARAM", base in self._written, storage)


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
            if not hasattr(item.prg, "p") or slot in item.prg.p.outs
        }
        buffers = {
            base: _buffer(
                length * dtype.itemsize, is_input := isinstance(base, int), base in written, not is_input and base
            )
            for base, (length, dtype) in self._parameters.items()
        }
        self._bases = {buffer: base for base, buffer in buffers.items()}
        self.schedule = Schedule(
            [
                self._step(item, [Argument(buffers[b], at) for b, at in own])
                for item, own in zip(self._items, places, strict=True)
            ]
        )

    def parameter(self, buffer: Buffer) -> tuple[int, Any]:
        if buffer not in self._bases:
            self._bases[buffer] = _uploaded(buffer).buffer
            self._parameters[self._bases[buffer]] = buffer.size, dtypes.uint8
        return self._parameters[self._bases[buffer]]

    def set_launches(self, launches: Sequence[Launch]) -> None:
        from tinygrad.engine.realize import CompiledRunner

        items, inputs = [], {}
        for number, each in enumerate(launches):
            if isinstance(each, int):
                items.append(self._items[each])
                slots = {at: slot for (old, at), slot in self._capture.input_replace.items() if old == each}
            else:
                program, bases = each[0], [self._bases[buffer] for buffer in each[1]]
                slots = {at: base for at, base in enumerate(bases) if isinstance(base, int)}
                buffers = [None if at in slots else base for at, base in enumerate(bases)]
                items.append(replace(self._items[0], ast=program.ast, bufs=buffers, prg=CompiledRunner(program)))
            inputs |= {(number, at): slot for at, slot in slots.items()}
        self._capture.jit_cache, self._capture.input_replace = items, inputs
        self._capture.__post_init__()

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
        is_plain = program and program.device == "CPU" and not program.vars and program.global_size[0] == 1
        if not program or not is_plain or _is_for_mesa() or not (code := relocatable(program.lib)):
            return Step(type(item.prg).__name__, None, ())
        return Step(program.name, code, tuple(arguments[slot] for slot in program.globals))


def extract(capture: Any) -> Calls | Items:
    return Items(capture) if hasattr(capture, "input_replace") else Calls(capture)


def _buffer(size: int, is_callers: bool, is_written: bool, storage: Any) -> Buffer:
    has_contents = bool(storage) and storage.is_allocated()
    if has_contents and not is_written:
        return Buffer("weight", size, lambda: bytes_in(storage))
    own: Role = "state" if has_contents else "scratch"
    return Buffer(("output" if is_written else "input") if is_callers else own, size)


def _uploaded(buffer: Buffer) -> Any:
    assert buffer.contents
    return upload((buffer.size,), dtypes.uint8, [buffer.contents()]).uop.base


def _is_for_mesa() -> bool:
    """Whether the CPU's kernels come from Mesa. Those take their arguments in a block."""
    from tinygrad import Device

    return type(Device["CPU"].renderer).__name__ == "LVPRenderer"


def _code_of(program: Any) -> bytes | None:
    is_plain = not program.arg.vars and program.arg.global_size[0] == 1 and not _is_for_mesa()
    return relocatable(program.src[-1].arg) if is_plain else None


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
    slots = call.src[0].arg.outs if call.src[0].op.name == "PROGRAM" else range(len(call.src) - 1)
    return [uop for slot in slots for uop in call.src[1 + slot].toposort() if uop.op.name in ("BUFFER", "PARAM")]
