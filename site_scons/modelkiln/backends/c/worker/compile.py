"""Compile a model as for a pickle, and write its schedule as a library."""

import math
from pathlib import Path
from typing import Any

from modelkiln.backends.c.header import header, paired_create
from modelkiln.backends.c.interface import Interface, Port, Role, identifiers
from modelkiln.backends.c.recipes import jobs
from modelkiln.backends.c.worker.archive import Archive
from modelkiln.backends.c.worker.cpu_needs import needs_of
from modelkiln.backends.c.worker.layout import Layout
from modelkiln.backends.tinygrad.internals import launch, unaligned
from modelkiln.backends.tinygrad.internals.buffers import numpy_dtype
from modelkiln.backends.tinygrad.internals.extract import extract, named_buffers
from modelkiln.backends.tinygrad.internals.linking import for_the_host
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.backends.tinygrad.recipes.jobs import Compiled
from modelkiln.backends.tinygrad.runtime.ports import refusals_of, state_pairs
from modelkiln.backends.tinygrad.worker.steps import compile_artifact
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.native.schedule import Schedule
from modelkiln.toolchain.cpu import NEEDED_CPU
from modelkiln.workers.process import context


def compile_library(task: jobs.CompileLibrary) -> Compiled:
    return compile_artifact(task.compile, lambda artifact, details: _write(task, artifact, details))


def _write(task: jobs.CompileLibrary, artifact: Json, details: Json) -> None:
    (capture,) = captures_in(artifact).values()
    found, interface = extract(capture), _interface(task.name, artifact, details)
    _require_standalone(found.schedule)
    by_name = {("input" if port.role in ("input", "state") else "output", port.name): port for port in interface.ports}
    by_name |= {("output", port.output): port for port in interface.having("state")}
    ports = {buffer: by_name[name] for buffer, name in named_buffers(found, artifact).items()}
    layout = Layout(found.schedule, interface, ports, unaligned.is_in_effect())
    frames = artifact["metadata"].get("preprocess", {})

    def write(schedule: Schedule, architecture: str, path: Path) -> None:
        needs = needs_of(architecture, "+vnni" in details.get(NEEDED_CPU, ""))
        archive = Archive(schedule, interface, layout, architecture.partition(",")[0])
        archive.write(path, paired_create(interface, frames), needs)

    host, cross_cpu = launch.cpu_architecture(), task.compile.cross_cpu
    write(found.schedule, cross_cpu or host, task.compile.artifact)
    if cross_cpu:
        write(for_the_host(found.schedule, capture), host, context.scratch / jobs.HOST_LIBRARY)
    task.header.write_text(header(interface, frames))
    details |= {
        "interface": interface.to_json(),
        "instance_bytes": layout.memory_size,
        "shared_bytes": layout.weight_size,
    }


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
