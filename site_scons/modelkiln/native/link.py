"""Links a run of CPU kernels into one program, because Python takes longer to launch a kernel than many take to run.

A program is plain machine code: the driver, a table of steps, and the kernels' code. A row of the table has the place
and the length of a step's code, its numbers of arguments and of parts in one word, and a parameter and an offset for
each argument. A jump has no parts, and in place of a length the distance in words from the next row to its target.
"""

import hashlib
import itertools
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from modelkiln.kernels.kernel import Load
from modelkiln.native.driver import MOST_ARGUMENTS, MOST_PARAMETERS, MOST_THREADS, TABLE_AT, WHOLE_POOL
from modelkiln.native.schedule import ALIGNMENT, Argument, Buffer, Schedule, Step

_PAGE = 4096
_SMALL_BYTES, _POOL_BYTES = 32 << 10, 4 << 20
# Waking a thread pays only if the thread then gets this much work, in the units of `Load.length`.
_LENGTH_FOR_A_THREAD = 24

# A step's code or its jump, its number of parts, and a parameter and an offset for each argument.
_Row = tuple[bytes | int, int, Sequence[int]]


def can_link(step: Step) -> bool:
    return step.code is not None and len(step.arguments) <= MOST_ARGUMENTS


def pool_weights(schedule: Schedule, of_any_size: bool = False) -> Schedule:
    """Put the small weights of linkable steps into one buffer. Each buffer of a launch costs microseconds.

    With `of_any_size`, it takes all the weights that are in no pool yet.
    """
    weights = [each for each in Schedule([*filter(can_link, schedule.steps)]).buffers if each.contents]
    if of_any_size:
        chosen = weights
    else:
        small = [each for each in weights if each.size <= _SMALL_BYTES]
        offsets = pooled(small)[1]
        chosen = [each for each in small if offsets[each] < _POOL_BYTES]
    return _moved_into(*pooled(chosen), schedule) if chosen[1:] else schedule


def pooled(weights: Sequence[Buffer]) -> tuple[Buffer, dict[Buffer, int]]:
    """One buffer that holds these weights, and the offset of each. Equal weights share their place."""
    members, offsets, size = dict[bytes, Buffer](), dict[Buffer, int](), 0
    for buffer in weights:
        digest = hashlib.sha256()
        for piece in buffer.pieces():
            digest.update(piece)
        offsets[buffer] = offsets.get(members.setdefault(digest.digest(), buffer), size)
        size += (buffer.size + -buffer.size % ALIGNMENT) * (offsets[buffer] == size)
    return Buffer("weight", size, members=[*members.values()]), offsets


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
    pairs = zip(
        schedule.steps, moved(schedule.steps, {b: Argument(pool, at) for b, at in offsets.items()}), strict=True
    )
    return Schedule([new if can_link(old) else old for old, new in pairs])


def moved(steps: Sequence[Step], places: Mapping[Buffer, Argument]) -> list[Step]:
    """The steps, with each of these buffers replaced by its place in another."""

    def new(argument: Argument) -> Argument:
        place = places.get(argument.buffer)
        return Argument(place.buffer, place.offset + argument.offset) if place else argument

    return [replace(step, arguments=tuple(map(new, step.arguments))) for step in steps]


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


def link(run: Schedule, driver: bytes, architecture: str, parameters: Sequence[Buffer] = ()) -> bytes:
    """The program for one of `runs`, or for a loop. `driver` is the machine code of `DRIVER`."""
    slots = {buffer: slot for slot, buffer in enumerate(parameters or run.buffers)}
    rows = [
        (
            step.jump or step.code or b"",
            parts_of(step),
            [n for a in step.arguments for n in (slots[a.buffer], a.offset)],
        )
        for step in run.steps
    ]
    assert len(driver) <= TABLE_AT - 8
    head = driver.ljust(TABLE_AT - 8, b"\0") + struct.pack("<Q", most_threads(run))
    return _program(head, rows, code_alignment(architecture))


def parts_of(step: Step) -> int:
    """A step's number of parts in a driver's table: 0 for a jump, and 1 if the pool cannot hold its arguments."""
    if step.jump or len(step.arguments) > MOST_ARGUMENTS:
        return int(not step.jump)
    return WHOLE_POOL if step.load.is_program else step.load.parts


def total_load(schedule: Schedule) -> Load:
    shared = [step.load for step in schedule.steps if step.load.parts > 1]
    return Load(max((load.parts for load in shared), default=1), sum(load.length for load in shared))


def most_threads(schedule: Schedule) -> int:
    """How many threads a call can keep busy."""
    load = total_load(schedule)
    return max(min(load.tasks, load.length // _LENGTH_FOR_A_THREAD, MOST_THREADS), 1)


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
    positions = list(itertools.accumulate((3 + len(row) for *_, row in rows), initial=0))
    program = bytearray(head) + bytes(8 * (1 + positions[-1]))
    starts, table = dict[bytes, int](), list[int]()
    for index, (code, parts, row) in enumerate(rows):
        if isinstance(code, int):
            table += (1, (positions[index + code] - positions[index + 1]) % 2**64, 1, *row)
            continue
        if code not in starts:
            program += bytes(-len(program) % alignment)
            starts[code] = len(program)
            program += code
        table += (starts[code], len(code), parts << 32 | len(row) // 2, *row)
    struct.pack_into(f"<{len(table)}Q", program, len(head), *table)
    return bytes(program)
