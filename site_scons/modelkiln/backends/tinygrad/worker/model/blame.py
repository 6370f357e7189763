"""Finds the node behind an internal error. tinygrad compiles the whole graph at once, so its errors name none."""

import bisect
import contextlib
from collections.abc import Iterator

from modelkiln.backends.tinygrad.internals.portable import capture
from modelkiln.backends.tinygrad.worker.model.program import Program, placeholders
from modelkiln.base.errors import KilnError
from modelkiln.onnx.graph import Node
from modelkiln.onnx.order import needed_nodes
from modelkiln.workers.process import context


@contextlib.contextmanager
def naming_the_node(program: Program) -> Iterator[None]:
    try:
        yield
    except (KilnError, MemoryError, OSError):
        raise
    except Exception as error:
        context.progress("looking for the node that failed")
        nodes = needed_nodes(program.model.graph)
        at = bisect.bisect_left(range(len(nodes)), True, key=lambda last: _fails(program, nodes[: last + 1]))
        where = nodes[at].label if at < len(nodes) else "the graph's outputs"
        raise RuntimeError(f"while compiling {where}: {type(error).__name__}: {error}") from error


def _fails(program: Program, nodes: list[Node]) -> bool:
    """Whether the graph fails to compile when it ends after these nodes."""
    read = {name for node in nodes for name in node.reads()}
    ends = [name for node in nodes for name in node.outputs if name and name not in read]

    def run(**inputs: object) -> object:
        return [tensor.clone() for tensor in program.frontend.intermediates(inputs, ends).values()]

    try:
        capture(run, **placeholders(program.input_specs))
    except Exception:
        return True
    return False
