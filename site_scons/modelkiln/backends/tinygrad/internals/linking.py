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


def link_kernels(capture: Any) -> None:
    """Replace each run of a model's CPU kernels by one linked program. Nothing else may hold the model's weights."""
    if not launch.machine().runs_c:
        return
    found, twins = extract(capture), _twins(capture)
    # In a cross build, a step is linked only if its twin can be too.
    steps = [step if _on_the_host(step, twins).code else replace(step, code=None) for step in found.schedule.steps]
    if sum(step.load.parts for step in steps if link.can_link(step)) < 2:
        return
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
    for run in link.runs(link.pool_scratch(link.pool_weights(Schedule(steps)))):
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


def _twins(capture: Any) -> dict[bytes | None, tuple[bytes | None, bytes]]:
    """In a cross build, the host's code and object file for each kernel's code, or for its object file."""
    programs = dict.fromkeys(cpu_kernels(capture._linear)) if cross_cpu.architecture else ()
    pairs = ((program.src[-1].arg, cross_cpu.twin_of(program).src[-1].arg) for program in programs)
    return {launch.relocatable(own) or own: (launch.relocatable(twin), twin) for own, twin in pairs}


def _on_the_host(step: Step, twins: Mapping[bytes | None, tuple[bytes | None, bytes]]) -> Step:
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
