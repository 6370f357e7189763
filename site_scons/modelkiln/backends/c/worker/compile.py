"""Compile a model as for a pickle, and write its schedule as a library."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.backends.c.header import header, paired_create
from modelkiln.backends.c.interface import Interface, Port, Role, identifiers
from modelkiln.backends.c.recipes import jobs
from modelkiln.backends.c.worker.archive import Archive, Variant
from modelkiln.backends.c.worker.cpu_needs import needs_of
from modelkiln.backends.c.worker.layout import Layout, Shared
from modelkiln.backends.tinygrad.internals import launch, unaligned
from modelkiln.backends.tinygrad.internals.buffers import numpy_dtype
from modelkiln.backends.tinygrad.internals.extract import extract, named_buffers
from modelkiln.backends.tinygrad.internals.linking import for_the_host
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.backends.tinygrad.recipes.jobs import Compiled
from modelkiln.backends.tinygrad.runtime.ports import details_of_variant, refusals_of, state_pairs
from modelkiln.backends.tinygrad.worker.steps import compile_artifact
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.native.schedule import Schedule
from modelkiln.toolchain.cpu import NEEDED_CPU
from modelkiln.workers.process import context


def compile_library(task: jobs.CompileLibrary) -> Compiled:
    return compile_artifact(task.compile, lambda artifact, details: _write(task, artifact, details))


def _write(task: jobs.CompileLibrary, artifact: Json, details: Json) -> None:
    models = artifact.get("variants", {"": artifact})
    captures = [capture for model in models.values() for capture in captures_in(model).values()]
    readers, interfaces = [*map(extract, captures)], _interfaces(task.name, models, details)
    shared, variants = Shared([found.schedule for found in readers], interfaces), list[Variant]()
    for found, interface, model in zip(readers, interfaces, models.values(), strict=True):
        _require_standalone(found.schedule)
        by_name = {("input" if p.role in ("input", "state") else "output", p.name): p for p in interface.ports}
        by_name |= {("output", port.output): port for port in interface.having("state")}
        ports = {buffer: by_name[name] for buffer, name in named_buffers(found, model).items()}
        layout = Layout(found.schedule, interface, ports, shared, unaligned.is_in_effect())
        variants.append(Variant(found.schedule, interface, layout))
    frames = artifact["metadata"].get("preprocess", {})

    def write(variants: Sequence[Variant], architecture: str, path: Path) -> None:
        needs = needs_of(architecture, "+vnni" in details.get(NEEDED_CPU, ""))
        Archive(variants, shared, architecture.partition(",")[0]).write(path, paired_create(interfaces, frames), needs)

    host, cross_cpu = launch.cpu_architecture(), task.compile.cross_cpu
    write(variants, cross_cpu or host, task.compile.artifact)
    if cross_cpu:
        pairs = zip(variants, captures, strict=True)
        twins = [each._replace(schedule=for_the_host(each.schedule, capture)) for each, capture in pairs]
        write(twins, host, context.scratch / jobs.HOST_LIBRARY)
    task.header.write_text(header(interfaces, frames))
    for interface in filter(lambda each: each.variant, interfaces):
        details["variants"][interface.variant]["interface"] = interface.to_json()
    details |= {
        "interface": interfaces[0].to_json(),
        "instance_bytes": max(each.layout.memory_size for each in variants),
        "shared_bytes": shared.weights.size,
    }


def _interfaces(name: str, models: Mapping[str, Json], details: Json) -> list[Interface]:
    """Each variant's interface. All have the same functions, and one list of refusals."""
    own = [_interface(name, model, details_of_variant(details, variant)) for variant, model in models.items()]
    if len({tuple((port.name, port.role) for port in each.ports) for each in own}) > 1:
        raise KilnError("its variants differ in their state or their counts", "Build one library for each shape.")
    lists = list(dict.fromkeys(tuple(each.refusals) for each in own))
    starts = dict(zip(lists, itertools.accumulate(map(len, lists), initial=0), strict=False))
    return [
        Interface(name, each.ports, [*itertools.chain(*lists)], variant, number, starts[tuple(each.refusals)])
        for number, (variant, each) in enumerate(zip(models, own, strict=True))
    ]


def _interface(name: str, artifact: Json, details: Json) -> Interface:
    state, counts_of = state_pairs(artifact, details), artifact.get("counts_of", {})
    counts = {padding["count"]: {"output": output, "axis": padding["axis"]} for output, padding in counts_of.items()}
    rows: list[tuple[str, Role, Any, Json]] = [
        (port, "state", spec, {"output": state[port]}) if port in state else (port, "input", spec, {})
        for port, spec in artifact["input_specs"].items()
    ]
    rows += [
        (port, "count" if port in counts else "output", spec, counts.get(port, {}))
        for port, spec in artifact["output_specs"].items()
        if port not in state.values()
    ]
    ports = [
        Port(port, identifier, role, list(shape), dtype, math.prod(shape) * numpy_dtype(dtype).itemsize, **more)
        for (port, role, (shape, dtype, _), more), identifier in zip(
            rows, identifiers((row[:2] for row in rows), name), strict=True
        )
    ]
    return Interface(name, ports, list(refusals_of(artifact)))


def _require_standalone(schedule: Schedule) -> None:
    for step in schedule.steps:
        keeps_state = any(argument.buffer.role == "state" for argument in step.arguments)
        if keeps_state or not (step.code or step.object_file or step.copied):
            raise KilnError(
                f"its step {step.name} can run only inside tinygrad",
                "Build the library with no tinygrad settings of your own (MODELKILN_FLAGS), or with another tree.",
            )
