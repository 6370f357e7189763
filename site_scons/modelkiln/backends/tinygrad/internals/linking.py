"""Joins the kernels of a CPU's capture into linked programs, and takes those apart again for a profile."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tinygrad import Device

from modelkiln.backends.tinygrad.constants import JOINED, JOINED_V1, JOINED_V1_TABLE_AT
from modelkiln.backends.tinygrad.internals import cross_cpu, generation, launch
from modelkiln.backends.tinygrad.internals.extract import Launch, extract
from modelkiln.backends.tinygrad.internals.inventory import cpu_kernels
from modelkiln.native import compilers, link
from modelkiln.native.driver import DRIVER, TABLE_AT
from modelkiln.native.schedule import Buffer, Schedule, Step

# In a cross build, the host's code and object file for each kernel's code, or for its object file.
Twins = Mapping[bytes | None, tuple[bytes | None, bytes]]


def link_kernels(captures: Sequence[Any]) -> None:
    """Replace each run of a model's CPU kernels by one linked program. Its variants get the same pool of weights.

    Nothing else may hold the model's weights.
    """
    if not launch.machine().runs_c:
        return
    readers, twins = [*map(extract, captures)], {code: twin for each in captures for code, twin in _twins(each).items()}
    # In a cross build, a step is linked only if its twin can be too.
    steps = [s if _on_the_host(s, twins).code else replace(s, code=None) for r in readers for s in r.schedule.steps]
    pooled = iter(link.pool_weights(Schedule(steps)).steps)
    for found in readers:
        schedule = Schedule([next(pooled) for _ in found.schedule.steps])
        if any(map(link.can_link, schedule.steps)):
            _link(found, link.pool_scratch(schedule), twins)


def _link(found: Any, schedule: Schedule, twins: Twins) -> None:
    architecture = launch.cpu_architecture()

    def program_of(run: Schedule, is_for_other_cpu: bool = False) -> Any:
        written = {slot for slot, buffer in enumerate(run.buffers) if buffer.is_written}
        names, parameters = "\n".join(step.name for step in run.steps), [*map(found.parameter, run.buffers)]
        if not is_for_other_cpu:
            run = Schedule([_on_the_host(step, twins) for step in run.steps])
        cpu = str(cross_cpu.architecture) if is_for_other_cpu else architecture
        program = launch.linked_program(JOINED, parameters, written, names, program_code(run, cpu))
        return generation.generator()(program, Device["CPU"].renderer) if cross_cpu.architecture else program

    launches, done = list[Launch](), 0
    for run in link.runs(schedule):
        if not link.can_link(run.steps[0]):
            launches.append(done)
        elif cross_cpu.architecture:
            launches.append((cross_cpu.with_twin(functools.partial(program_of, run)), run.buffers))
        else:
            launches.append((program_of(run), run.buffers))
        done += len(run.steps)
    found.set_launches(launches)


def program_code(schedule: Schedule, architecture: str, parameters: Sequence[Buffer] = ()) -> bytes:
    return link.link(schedule, machine_code(DRIVER, architecture), architecture, parameters)


@functools.cache
def machine_code(text: str, architecture: str) -> bytes:
    code = launch.relocatable(compilers.compiled(text, architecture))
    assert code
    return code


def for_the_host(schedule: Schedule, capture: Any) -> Schedule:
    """A cross build's schedule with the host's kernels."""
    twins = _twins(capture)
    return Schedule([_on_the_host(step, twins) for step in schedule.steps])


def _twins(capture: Any) -> Twins:
    programs = dict.fromkeys(cpu_kernels(capture._linear)) if cross_cpu.architecture else ()
    pairs = ((program.src[-1].arg, cross_cpu.twin_of(program).src[-1].arg) for program in programs)
    return {launch.relocatable(own) or own: (launch.relocatable(twin), twin) for own, twin in pairs}


def _on_the_host(step: Step, twins: Twins) -> Step:
    code, object_file = twins.get(step.code or step.object_file, (step.code, step.object_file))
    return replace(step, code=code, object_file=None if code else object_file)


def unlinked(call: Any) -> Iterator[Any]:
    """A call for each kernel of a linked program, under that kernel's name. Any other call is given as it is."""
    program = call.src[0]
    if not (table_at := {JOINED: TABLE_AT, JOINED_V1: JOINED_V1_TABLE_AT}.get(getattr(program.arg, "name", ""))):
        yield call
        return
    *parts, binary = program.src
    for name, alone in zip(parts[-1].arg.split("\n"), link.unlink(binary.arg, table_at), strict=True):
        single = program.replace(src=(*parts, binary.replace(arg=alone)), arg=replace(program.arg, name=name))
        yield call.replace(src=(single, *call.src[1:]))
