"""Store CPU programs as source, and compile them again after loading: upstream's `--retargetable`."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from modelkiln.backends.tinygrad.internals.captures import captures_in
from modelkiln.base.errors import KilnError


def drop_cpu_binaries(artifact: object) -> None:
    """Leave each CPU program with its source alone. A GPU's programs keep their binaries."""
    if _lower_and_compile() is None:
        raise KilnError(
            "this tinygrad tree has no lower_and_compile, with which a loader compiles a retargetable file",
            "Build without retargetable.",
        )

    def without_binary(program: Any) -> Any:
        return program.replace(src=program.src[:-1]) if _is_for_cpu(program) and _is_compiled(program) else None

    for capture in captures_in(artifact).values():
        capture._linear = _with_programs(capture._linear, without_binary)


def compile_missing_binaries(artifact: object) -> None:
    """Compile the programs that were stored as source, for this machine."""
    for capture in captures_in(artifact).values():
        if missing := uncompiled_programs(capture):
            capture._linear = _compiled(capture._linear, missing, _lower_and_compile())


def uncompiled_programs(capture: Any) -> list[Any]:
    if not hasattr(getattr(capture, "_linear", None), "src") or not _lower_and_compile():
        return []
    nodes = capture._linear.toposort(lambda node: node.op.name != "PROGRAM")
    programs = {part for node in nodes for part in node.src if part.op.name == "PROGRAM"}
    return [program for program in programs if _is_for_cpu(program) and not _is_compiled(program)]


def _compiled(linear: Any, programs: list[Any], lower: Any) -> Any:
    from tinygrad import Context, Device
    from tinygrad.helpers import DEV

    # The source is C or LLVM's IR, so it needs the compiler that it was written for, whatever DEV says.
    with Context(DEV=dataclasses.replace(DEV.target("CPU"), renderer=programs[0].arg.target.renderer)):
        here = Device["CPU"].renderer.target
        moved = {program: program.replace(arg=dataclasses.replace(program.arg, target=here)) for program in programs}
        return lower(_with_programs(linear, moved.get))


def _with_programs(linear: Any, replacement: Callable[[Any], Any]) -> Any:
    from tinygrad.uop.ops import Ops, PatternMatcher, UPat, graph_rewrite

    rule = PatternMatcher([(UPat(Ops.PROGRAM, name="program"), lambda ctx, program: ctx(program))])
    return graph_rewrite(linear, rule, ctx=replacement, walk=True, enter_calls=True)


def _is_for_cpu(program: Any) -> bool:
    return getattr(getattr(program.arg, "target", None), "device", None) == "CPU"


def _is_compiled(program: Any) -> bool:
    return bool(program.src[-1].op.name == "BINARY")


def _lower_and_compile() -> Any:
    """The function lies in one of two modules, by the tree's age."""
    for name in ("tinygrad.engine.realize", "tinygrad.codegen.compile"):
        module = importlib.util.find_spec(name) and importlib.import_module(name)
        if found := getattr(module, "lower_and_compile", None):
            return found
    return None
