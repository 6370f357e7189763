"""Joins the kernels of a CPU's capture into linked programs, and takes those apart again for a profile."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tinygrad import Device

from modelkiln.backends.tinygrad.constants import JOINED, JOINED_V1, JOINED_V1_TABLE_AT
from modelkiln.backends.tinygrad.internals import launch
from modelkiln.backends.tinygrad.internals.extract import Launch, extract
from modelkiln.native import compilers, link
from modelkiln.native.driver import DRIVER, TABLE_AT


def link_kernels(capture: Any) -> None:
    """Replace each run of a model's CPU kernels by one linked program. Nothing else may hold the model's weights."""
    if not launch.machine().runs_c:
        return
    if sum(step.parts for step in (found := extract(capture)).schedule.steps if link.can_link(step)) < 2:
        return
    architecture = launch.architecture_of(Device["CPU"].renderer)
    driver = launch.relocatable(compilers.compiled(DRIVER, architecture))
    assert driver
    launches, done = list[Launch](), 0
    for run in link.runs(link.pool_scratch(link.pool_weights(found.schedule))):
        if link.can_link(run.steps[0]):
            written = {slot for slot, buffer in enumerate(run.buffers) if buffer.is_written}
            names, code = "\n".join(step.name for step in run.steps), link.link(run, driver, architecture)
            parameters = [*map(found.parameter, run.buffers)]
            launches.append((launch.linked_program(JOINED, parameters, written, names, code), run.buffers))
        else:
            launches.append(done)
        done += len(run.steps)
    found.set_launches(launches)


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
