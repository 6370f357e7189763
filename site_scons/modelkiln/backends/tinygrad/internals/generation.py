"""tinygrad's code generator, in the two forms that it has had since January 2026.

Until April a schedule is a list of items, and `get_program` makes a record for each. Later it is a UOp of calls,
and `do_to_program` makes a UOp. This module imports tinygrad only when called, as a script may yet set its variables.
"""

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

from modelkiln.backends.tinygrad.constants import HOST_DEVICES
from modelkiln.backends.tinygrad.loader import open_devices
from modelkiln.workers.process import context

# A kernel before it is compiled: its AST, and the renderer for its device.
Pending = tuple[Any, Any]

# These settings reach a kernel only through its AST, if at all. A TinyJit changes some between its calls.
_NOT_FOR_KERNELS = {
    *("ALLOW_DEVICE_USAGE", "CACHELEVEL", "CAPTURING", "CCACHE", "DEBUG", "JIT", "JIT_BATCH_SIZE"),
    *("NO_MEMORY_PLANNER", "PARALLEL", "PROFILE", "SPEC", "SPLIT_REDUCEOP", "TRACEMETA", "TRACK_MATCH_STATS"),
}


def generator() -> Any:
    """The tree's own function from an AST and a renderer to a program, or None on a tree from before 2026."""
    codegen = sys.modules.get("tinygrad.codegen")
    found = getattr(codegen, "do_to_program", None) or getattr(codegen, "get_program", None)
    return getattr(found, "plain", found)


def has_records() -> bool:
    """Whether the tree's generator returns `ProgramSpec` records, as until April 2026, and not UOps."""
    codegen = sys.modules.get("tinygrad.codegen")
    return hasattr(codegen, "get_program") and not hasattr(codegen, "do_to_program")


def generate(ast: Any, renderer: Any) -> Any:
    """A program whose name does not depend on the kernels that were generated before it."""
    scheduler: Any = getattr(sys.modules.get("tinygrad.codegen.opt.postrange"), "Scheduler", None)
    if (counts := getattr(scheduler, "kernel_cnt", None)) is None:
        return generator()(ast, renderer)
    # Before 0.14, kernels with the same name get a running count as a suffix. We use part of the AST's hash instead.
    scheduler.kernel_cnt = collections.defaultdict(lambda: int.from_bytes(ast.key[:3]) + 1)
    try:
        return generator()(ast, renderer)
    finally:
        scheduler.kernel_cnt = counts


def with_binary(program: Any) -> Any:
    """The program, compiled if it is a CPU's. Until March 2026 tinygrad leaves that to the first launch."""
    from tinygrad import Device

    if getattr(program, "lib", b"") is not None or program.device != "CPU":
        return program
    return dataclasses.replace(program, lib=Device["CPU"].compiler.compile(program.src))


def kernels_in(schedule: Any) -> Iterator[Pending]:
    """The kernel of each launch in a schedule, but for those that are compiled already."""
    from tinygrad import Device

    if isinstance(schedule, list):
        launches = [(item.ast, item.bufs[0].device) for item in schedule if item.prg is None and item.bufs]
    else:
        launches = [(call.src[0], call.device) for call in schedule.src if call.op.name == "CALL"]
    for ast, device in launches:
        is_pending = ast.op.name == "SINK" or (ast.op.name == "PROGRAM" and ast.src[-1].op.name != "BINARY")
        if is_pending and device:
            yield ast, Device[device if isinstance(device, str) else device[0]].renderer


def is_searched(ast: Any) -> bool:
    """Whether tinygrad will search for this kernel's optimizations, which it does by timing the device."""
    from tinygrad import helpers

    return ast.op.name == "SINK" and bool(getattr(ast.arg, "beam", 0) or helpers.BEAM or helpers.getenv("JITBEAM"))


def settings() -> dict[str, Any]:
    """The present value of each of tinygrad's settings that may change a kernel."""
    from tinygrad.helpers import ContextVar

    return {name: each.value for name, each in sorted(ContextVar._cache.items()) if name not in _NOT_FOR_KERNELS}


def describe(renderer: Any) -> str:
    """A renderer's class and arguments."""
    kind, arguments = renderer.__reduce__()[:2]
    return f"{kind.__module__}.{kind.__qualname__}{arguments!r}"


def name_of(program: Any) -> str:
    from tinygrad.helpers import ansistrip

    return str(ansistrip(program.name if has_records() else program.arg.name))


def progress(total: int) -> Callable[[int], None]:
    return lambda done: context.progress(f"kernel {done} of {total}")


def gpu_is_open() -> bool:
    """Whether a real GPU is open. The Adreno stand-in does not count."""
    from tinygrad import Device

    names = [name for name in open_devices() if name.partition(":")[0] not in HOST_DEVICES]
    return any(not type(Device[name]).__module__.startswith("modelkiln.") for name in names)
