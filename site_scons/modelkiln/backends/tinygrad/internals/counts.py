"""Count the work of one call, by the measures that openpilot's compile script gates on."""

import re
from collections.abc import Iterator
from typing import Any

from modelkiln.backends.tinygrad.loader import captures_in, host_info

_READ_INTO = re.compile(r"(val\d+)\s*=\s*read_imagef\(")


class _Hidden(Exception):
    """After 0.14, a GPU's kernels lie as bytes in the commands of a host program."""


def count(artifact: object) -> dict[str, int]:
    """Kernel launches, the bytes that they read and write, and image reads, summed over the artifact's captures.

    Empty for a tree whose captures have neither of the two forms known here.
    """
    try:
        kernels = [kernel for capture in captures_in(artifact).values() for kernel in _kernels(capture)]
    except (AttributeError, IndexError, _Hidden):
        return {}
    if not kernels and not captures_in(artifact):
        return {}
    sources, estimates = [source for source, _ in kernels], [each for _, each in kernels]
    return {
        "kernels": len(kernels),
        "memory_traffic": sum(int(getattr(each.mem, "vmax", each.mem)) for each in estimates if each),
        "read_image": sum(source.count("read_image") for source in sources),
        "gated_read_image": sum(map(gated_reads, sources)),
    }


def gated_reads(source: str) -> int:
    """Image reads that lie behind a condition, or whose value is chosen by one."""
    chosen = sum(bool(re.search(rf"[?:]{name}\.[xyzw]", source)) for name in _READ_INTO.findall(source))
    return source.count("?read_image") + chosen


def _kernels(capture: Any) -> Iterator[tuple[str, Any]]:
    """The source and the estimates of each launch."""
    if hasattr(capture, "jit_cache"):  # until April 2026, when a GPU's graph holds items too
        for runner in (item.prg for item in capture.jit_cache):
            yield from [(runner.p.src, runner.estimates)] if hasattr(runner, "p") else ()
            yield from _kernels(runner) if hasattr(runner, "jit_cache") else ()
        return
    for program in _programs(capture._linear if hasattr(capture, "_linear") else capture.linear):
        yield "".join(part.arg for part in program.src if part.op.name == "SOURCE"), program.src[0].arg.estimates


def _programs(linear: Any) -> Iterator[Any]:
    for call in linear.src:
        body = call.src[0]
        if call.op.name == "AFTER" or (host_info(call) and body.op.name == "PROGRAM"):
            raise _Hidden
        if body.op.name == "PROGRAM":
            yield body
        elif body.arg == "graph":
            yield from _programs(body.src[0])
