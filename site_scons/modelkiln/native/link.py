"""Links a run of CPU kernels into one program, because Python takes longer to launch a kernel than many take to run.

A program is plain machine code: the driver, a table of steps, and the kernels' code. A row of the table has the place
and the length of a step's code, its numbers of arguments and of parts in one word, and a parameter and an offset for
each argument. The program's parameters are its schedule's buffers.
"""

import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from modelkiln.native.driver import MOST_ARGUMENTS, MOST_PARAMETERS, MOST_THREADS, TABLE_AT
from modelkiln.native.schedule import ALIGNMENT, Argument, Buffer, Schedule, Step

_PAGE = 4096
_SMALL_BYTES, _POOL_BYTES = 32 << 10, 4 << 20
# Waking a thread pays only if the thread then gets this much work, in the units of `Load.length`.
_LENGTH_FOR_A_THREAD = 24

# A step's code, its number of parts, and a parameter and an offset for each argument.
_Row = tuple[bytes, int, Sequence[int]]


def can_link(step: Step) -> bool:
    return step.code is not None and len(step.arguments) <= MOST_ARGUMENTS


def pool_weights(schedule: Schedule) -> Schedule:
    """Copy the small weights of linkable steps into one buffer. Each buffer of a launch costs microseconds."""
    contents, offsets = bytearray(), dict[Buffer, int]()
    for buffer in Schedule([*filter(can_link, schedule.steps)]).buffers:
        if buffer.contents and buffer.size <= _SMALL_BYTES and len(contents) < _POOL_BYTES:
            offsets[buffer] = len(contents)
            contents += buffer.contents()
            contents += bytes(-len(contents) % ALIGNMENT)
    if len(offsets) < 2:
        return schedule
    return _moved_into(Buffer("weight", len(contents), lambda: memoryview(contents)), offsets, schedule)


def pool_scratch(schedule: Schedule) -> Schedule:
    """Lay the scratch buffers that only linkable steps use into one, where those that are not live together overlap.

    Not every tinygrad does so for our kernels' outputs. Memory that is used again is still in the processor's cache.
    """
    offsets = scratch_offsets(schedule, set(Schedule([step for step in schedule.steps if not can_link(step)]).buffers))
    if len(offsets) < 2:
        return schedule
    return _moved_into(Buffer("scratch", max(at + each.size for each, at in offsets.items())), offsets, schedule)


def scratch_offsets(schedule: Schedule, fixed: Collection[Buffer] = ()) -> dict[Buffer, int]:
    """A place in one block of memory for each scratch buffer that is not `fixed`."""
    last_use = {argument.buffer: index for index, step in enumerate(schedule.steps) for argument in step.arguments}
    offsets, live = dict[Buffer, int](), list[Buffer]()
    for index, step in enumerate(schedule.steps):
        live = [buffer for buffer in live if last_use[buffer] >= index]
        for buffer in Schedule([step]).buffers:
            if buffer.role == "scratch" and buffer not in fixed and buffer not in offsets:
                offsets[buffer] = _first_gap(sorted((offsets[each], each.size) for each in live), buffer.size)
                live.append(buffer)
    return offsets


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    """The lowest aligned offset at which `size` bytes fit between ranges, each a start and a length, in order."""
    offset = 0
    for start, length in taken:
        if offset + size <= start:
            break
        offset = start + length + -length % ALIGNMENT
    return offset


def _moved_into(pool: Buffer, offsets: Mapping[Buffer, int], schedule: Schedule) -> Schedule:
    def moved(step: Step) -> Step:
        places = (Argument(pool, offsets[a.buffer] + a.offset) if a.buffer in offsets else a for a in step.arguments)
        return replace(step, arguments=tuple(places))

    return Schedule([moved(step) if can_link(step) else step for step in schedule.steps])


def runs(schedule: Schedule) -> Iterator[Schedule]:
    """The schedule in parts. Each part either fits one program, or is a single step that cannot be linked."""
    run, buffers = list[Step](), set[Buffer]()
    for step in schedule.steps:
        own = {argument.buffer for argument in step.arguments}
        if run and not (can_link(run[0]) and can_link(step) and len(buffers | own) <= MOST_PARAMETERS):
            yield Schedule(run)
            run, buffers = [], set()
        run.append(step)
        buffers |= own
    if run:
        yield Schedule(run)


def link(run: Schedule, driver: bytes, architecture: str) -> bytes:
    """The program for one of `runs`. `driver` is the machine code of `DRIVER`."""
    slots = {buffer: slot for slot, buffer in enumerate(run.buffers)}
    rows = [
        (step.code or b"", step.load.parts, [n for a in step.arguments for n in (slots[a.buffer], a.offset)])
        for step in run.steps
    ]
    assert len(driver) <= TABLE_AT - 8
    head = driver.ljust(TABLE_AT - 8, b"\0") + struct.pack("<Q", most_threads(run))
    return _program(head, rows, code_alignment(architecture))


def most_threads(schedule: Schedule) -> int:
    """How many threads a call can keep busy."""
    shared = [step.load for step in schedule.steps if step.load.parts > 1]
    most_parts, length = max((load.parts for load in shared), default=1), sum(load.length for load in shared)
    return max(min(most_parts, length // _LENGTH_FOR_A_THREAD, MOST_THREADS), 1)


def code_alignment(architecture: str) -> int:
    """Arm code finds its constants by page."""
    return ALIGNMENT if architecture.startswith("x86") else _PAGE


def unlink(program: bytes, table_at: int = TABLE_AT) -> Iterator[bytes]:
    """For each step of a program, a program with the same parameters that runs only that step."""
    at = table_at
    while struct.unpack_from("<Q", program, at)[0]:
        start, length, count, parts = struct.unpack_from("<QQII", program, at)
        row = struct.unpack_from(f"<{2 * count}Q", program, at + 24)
        at += 24 + 16 * count
        yield _program(program[:table_at], [(program[start : start + length], parts, row)], _PAGE)


def _program(head: bytes, rows: Sequence[_Row], alignment: int) -> bytes:
    program = bytearray(head) + bytes(8 * (1 + sum(3 + len(row) for *_, row in rows)))
    starts, table = dict[bytes, int](), list[int]()
    for code, parts, row in rows:
        if code not in starts:
            program += bytes(-len(program) % alignment)
            starts[code] = len(program)
            program += code
        table += (starts[code], len(code), parts << 32 | len(row) // 2, *row)
    struct.pack_into(f"<{len(table)}Q", program, len(head), *table)
    return bytes(program)
