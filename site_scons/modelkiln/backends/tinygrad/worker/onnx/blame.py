"""Finds the node behind an internal error. tinygrad compiles the whole graph at once, so its errors name none."""

import bisect
import contextlib
from collections.abc import Iterator

from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals.portable import capture
from modelkiln.backends.tinygrad.worker.onnx.program import OnnxProgram, placeholders
from modelkiln.backends.tinygrad.worker.onnx.scope import Item
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.base.errors import KilnError
from modelkiln.onnx.graph import Node
from modelkiln.onnx.order import needed_nodes
from modelkiln.workers.process import context


@contextlib.contextmanager
def naming_the_node(program: OnnxProgram) -> Iterator[None]:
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


def _fails(program: OnnxProgram, nodes: list[Node]) -> bool:
    """Whether the graph fails to compile when it ends after these nodes."""
    ends = {name for node in nodes for name in node.outputs} - {name for node in nodes for name in node.reads()}
    inputs, results = placeholders(program.input_specs), list[Tensor]()

    def keep(node: Node, name: str, item: Item) -> None:
        if name in ends and isinstance(item, Value) and item.sources and item.size:
            results.append(item.tensor.clone())

    try:
        program(inputs, keep)
        capture(lambda **_: results, **inputs)
    except Exception:
        return True
    return False
