"""The linker, on schedules that no compiler made."""

import collections
import ctypes
import itertools
import mmap
import platform
import random

import pytest

from modelkiln.native import compilers, driver, link
from modelkiln.native.schedule import Argument, Buffer, Schedule, Step


def step(*buffers, code=b"\xc3"):
    return Step("kernel", code, tuple(map(Argument, buffers)))


def weight(data):
    return Buffer("weight", len(data), lambda: data)


def test_small_weights_share_one_aligned_buffer():
    out, large = Buffer("output", 4), weight(bytes(1 << 20))
    (pooled,) = link.pool_weights(Schedule([step(out, weight(b"abc"), large, weight(b"de"))])).steps
    first, a, second, b = pooled.arguments
    assert (first.buffer, second.buffer, a.buffer, b.offset) == (out, large, b.buffer, 64)
    assert b"".join(a.buffer.pieces()) == b"abc".ljust(64, b"\0") + b"de".ljust(64, b"\0")


@pytest.mark.parametrize("seed", range(20))
def test_scratch_buffers_overlap_only_if_they_are_never_live_together(seed):
    draw = random.Random(seed)
    scratch, kept = [Buffer("scratch", draw.randint(1, 500)) for _ in range(30)], Buffer("state", 8)
    steps = [step(new, kept, *draw.sample(scratch[max(at - 4, 0) : at], min(at, 2))) for at, new in enumerate(scratch)]
    steps.insert(10, step(foreign := scratch[9], code=None))
    places, uses = {}, collections.defaultdict(list)
    for index, (old, new) in enumerate(zip(steps, link.pool_scratch(Schedule(steps)).steps, strict=True)):
        for before, after in zip(old.arguments, new.arguments, strict=True):
            assert places.setdefault(before.buffer, after) == after
            uses[before.buffer].append(index)
    assert [places.pop(each) for each in (kept, foreign)] == [Argument(kept), Argument(foreign)]
    (pool,) = {place.buffer for place in places.values()}
    assert max(at + each.size for each, (_, at) in places.items()) == pool.size < sum(each.size for each in places) / 2
    for first, second in itertools.combinations(places, 2):
        (_, a), (_, b) = places[first], places[second]
        assert a % 64 == 0 and (uses[first][-1] < uses[second][0] or a + first.size <= b or b + second.size <= a)


def test_a_run_ends_at_a_foreign_step_and_at_the_limit_on_parameters():
    def new():
        return step(Buffer("scratch", 4), Buffer("scratch", 4))

    steps = [new(), new(), step(code=None), *(new() for _ in range(40))]
    assert [len(run.steps) for run in link.runs(Schedule(steps))] == [2, 1, 31, 9]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its kernels are x86 instructions")
def test_a_linked_program_runs_its_steps_in_order_and_each_alone():
    from modelkiln.backends.tinygrad.internals.launch import relocatable

    def code(text):
        return relocatable(compilers.compiled(text, "x86_64,x86-64"))

    def run(program):
        memory = mmap.mmap(-1, len(program), prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        memory.write(program)
        numbers, start = (ctypes.c_int * 3)(5, 0, 0), ctypes.addressof(ctypes.c_char.from_buffer(memory))
        ctypes.CFUNCTYPE(None)(start)(numbers, *[None] * (driver.MOST_PARAMETERS - 1))
        return list(numbers)

    kernel, buffer = code("void k(int *out, int *in) { *out = 2 * *in + 1; }"), Buffer("state", 12)
    steps = [Step("k", kernel, (Argument(buffer, at + 4), Argument(buffer, at))) for at in (0, 4)]
    program = link.link(Schedule(steps), code(driver.DRIVER), "x86_64")
    assert run(program) == [5, 11, 23] and program.count(kernel) == 1
    assert [run(alone) for alone in link.unlink(program)] == [[5, 11, 0], [5, 0, 1]]


@pytest.mark.parametrize("cpu", ["x86_64,znver3", "x86_64,skylake-avx512", "arm64,cortex-a53", "arm64,apple-m1"])
def test_the_driver_leaves_room_before_the_table_for_any_compiler(cpu):
    from modelkiln.backends.tinygrad.internals.launch import relocatable

    assert len(relocatable(compilers.compiled(driver.DRIVER, cpu))) < driver.TABLE_AT / 2
