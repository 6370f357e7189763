"""Compiles a loop on a CPU. Its step is captured and linked on its own, and the loop becomes one kernel."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tinygrad import Tensor, dtypes
from tinygrad.engine import realize

from modelkiln.backends.tinygrad.internals import buffers, cross_cpu, launch, linking, portable
from modelkiln.backends.tinygrad.internals.extract import extract, named_buffers
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.base.errors import KilnError
from modelkiln.compiler.backend import Body
from modelkiln.kernels.cpu import programs
from modelkiln.kernels.kernel import Load
from modelkiln.native import link
from modelkiln.native.driver import MOST_ARGUMENTS, MOST_PARAMETERS
from modelkiln.native.loops import COPY, LoopLayout
from modelkiln.native.schedule import Buffer, Schedule


def repeat(
    body: Body, state: Sequence[Tensor], fixed: Sequence[Tensor], most: int
) -> tuple[list[Tensor], list[Tensor]]:
    """`Backend.repeat` says what this returns."""
    inputs = [Buffer("input", each.nbytes()) for each in (*state, *fixed)]
    with _outside_any_capture():
        capture, found, ports, rows = _captured(body, state, fixed)
    _require_linkable(found.schedule, ports, len(inputs))
    layout = LoopLayout(inputs[: len(state)], inputs[len(state) :], [row.nbytes() for row in rows], most)
    steps = {launch.cpu_architecture(): linking.for_the_host(found.schedule, capture)}
    steps |= {cross_cpu.architecture: found.schedule} if cross_cpu.architecture else {}
    code = {}
    for architecture, step in steps.items():
        _require_linkable(step, ports, len(inputs))
        schedule, memory = layout.schedule(step, ports, linking.machine_code(COPY, architecture))
        # Large weights stay apart from small ones, which differ between a model's variants.
        schedule = link.pool_weights(link.pool_weights(schedule), of_any_size=True)
        weights = [each for each in schedule.buffers if each.role == "weight"]
        used = [each for each in inputs if each in schedule.buffers]
        code[architecture] = linking.program_code(schedule, architecture, [memory, *used, *weights])
    tensors = dict(zip(inputs, (*state, *fixed), strict=True))
    operands = [tensors[each] for each in used]
    operands += [buffers.upload((each.size,), dtypes.uint8, each.pieces()) for each in weights]
    load = link.total_load(schedule)
    # A caller that shares its threads passes two more arguments.
    load = Load(load.tasks, load.length * most, is_program=True) if len(operands) + 3 <= MOST_ARGUMENTS else Load()
    block = launch.launch(programs.loop(code, memory.size, most, load), operands)

    def part(offset: int, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if not math.prod(shape):
            return Tensor.empty(*shape, dtype=like.dtype)
        kernel = programs.part(offset, math.prod(shape) * like.dtype.itemsize, shape, buffers.dtype_name(like.dtype))
        return launch.launch(kernel, [block])

    last = [part(offset, tuple(like.shape), like) for offset, like in zip(layout.state, state, strict=True)]
    return last, [part(offset, (most, *like.shape), like) for offset, like in zip(layout.stacks, rows, strict=True)]


def _captured(
    body: Body, state: Sequence[Tensor], fixed: Sequence[Tensor]
) -> tuple[Any, Any, dict[Buffer, int], Sequence[Tensor]]:
    """One step's capture and its reader, the number of each of its inputs and outputs, and its rows."""

    def specs(tensors: Sequence[Tensor], start: int) -> dict[str, Any]:
        return {f"p{n}": (tuple(t.shape), buffers.dtype_name(t.dtype), "CPU") for n, t in enumerate(tensors, start)}

    input_specs = specs([*state, *fixed], 0)
    inputs = {name: buffers.allocate(*spec) for name, spec in input_specs.items()}
    following, rows = body([*inputs.values()][: len(state)], [*inputs.values()][len(state) :])
    output_specs = specs(results := [*following, *rows], len(inputs))

    def run(output_buffers: Mapping[str, Tensor], **_: Tensor) -> None:
        pairs = zip(output_specs, results, strict=True)
        Tensor.realize(*(output_buffers[name].assign(result) for name, result in pairs if result.numel()))

    outputs = {name: buffers.allocate(*spec) for name, spec in output_specs.items()}
    with portable.known_settings(EMULATED_DTYPES="bfloat16"):
        jit = portable.capture(run, output_buffers=outputs, **inputs)
    (capture,) = captures_in(jit).values()
    found = extract(capture)
    names = named_buffers(found, {"run": jit, "input_specs": input_specs, "output_specs": output_specs})
    return capture, found, {buffer: int(name[1:]) for buffer, (_, name) in names.items()}, rows


@contextlib.contextmanager
def _outside_any_capture() -> Iterator[None]:
    """A script may call a model while its own function is being captured."""
    outer, realize.capturing[:] = list(realize.capturing), []
    try:
        yield
    finally:
        realize.capturing[:] = outer


def _require_linkable(step: Schedule, ports: Mapping[Buffer, int], inputs: int) -> None:
    """Refuse a step that cannot be linked. The user sees this error only if unrolling the loop fails too."""
    is_plain = all(each in ports or each.role in ("weight", "scratch") for each in step.buffers)
    if not is_plain or not all(link.can_link(each) or each.copied for each in step.steps):
        raise KilnError("a loop's step has a kernel that cannot be linked, and the loop cannot be unrolled either")
    if inputs + 4 > MOST_PARAMETERS:
        raise KilnError(f"a loop carries or reads {inputs} live tensors, and cannot be unrolled", "Join some of them")
