"""Relates a compiled graph to the ONNX file: which nodes each kernel computes, and why some got none of our kernels."""

import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from modelkiln.compiler.ir import PADDED, Graph, Node, Value
from modelkiln.onnx.operators import properties_of

# Where several generated kernels share more nodes than this, a list of them all would tell nothing.
_MOST_SHARED_NODES = 16


class Launch(NamedTuple):
    """A kernel in a backend's schedule. A buffer is anything that the backend tells buffers apart by."""

    # For one of our kernels, its output's buffer and then its inputs'. Empty for a generated kernel.
    arguments: Sequence[Hashable]
    reads: frozenset[Hashable]
    writes: frozenset[Hashable]


def declined(graph: Graph, served: Collection[str] = ()) -> dict[str, list[str]]:
    """The heavy ONNX nodes that are left to tinygrad, by reason. The `served` ones got a kernel from their lowering."""
    reasons: dict[str, list[Node]] = {}
    for node in graph.walk():
        operator = properties_of(kind := node.kind.removeprefix(PADDED).removeprefix("modelkiln.Half"))
        is_heavy = (operator.is_layer or operator.contains_layer) and any(v and v.is_live for v in node.outputs)
        if is_heavy and (node.why_no_kernel or _titles([node])[0] not in served):
            is_padded = node.kind.startswith(PADDED)
            usual = "its size depends on values" if is_padded else f"no pass chooses a kernel for {kind}"
            reasons.setdefault(node.why_no_kernel or usual, []).append(node)
    return {reason: _titles(nodes) for reason, nodes in reasons.items()}


def nodes_of(graph: Graph, launches: Sequence[Launch], stored: Mapping[Hashable, Sequence[Value]]) -> list[list[str]]:
    """The ONNX nodes of each launch. `stored` gives the values that lie in each buffer, where that is known.

    tinygrad does not say which nodes a generated kernel computes. They lie between the buffers that it reads and
    writes. Where other kernels lie there too, it is named by the nodes whose weights it reads, if it reads any.
    """
    values = {buffer: list(each) for buffer, each in stored.items()}
    makers = {b: v.producer for b, each in stored.items() for v in each if v.producer and v.producer.kernel}
    for launch in launches:
        if launch.arguments and (node := makers.get(launch.arguments[0])):
            for buffer, value in zip(launch.arguments[1:], node.inputs, strict=False):
                values.setdefault(buffer, []).append(value)
    in_buffers = {value for each in values.values() for value in each}
    region = functools.cache(lambda buffer: _region(values[buffer], in_buffers))
    weights = _weights_behind(launches, values)
    # For a buffer with unknown contents, the nodes that lead to all its readers.
    feeds: dict[Hashable, frozenset[Node]] = {}
    positions, found = {node: position for position, node in enumerate(graph.nodes)}, []
    for launch in reversed(launches):
        if launch.arguments and (node := makers.get(launch.arguments[0])):
            found.append(_copy_for([node]) if _is_added_copy(node) else _titles([node]))
            continue
        nodes = frozenset[Node]().union(*(region(b) if b in values else feeds.get(b, ()) for b in launch.writes))
        for buffer in launch.reads - values.keys():
            feeds[buffer] = feeds.get(buffer, nodes) & nodes or nodes
        if (launch.reads | launch.writes) - values.keys() - weights.keys():
            read = {value for buffer in launch.reads for value in weights.get(buffer, ())}
            nodes = _live_readers(read) & nodes or (nodes if len(nodes) <= _MOST_SHARED_NODES else frozenset())
        if own := [node for node in nodes if not _is_added_copy(node)]:
            found.append(_titles(sorted(own, key=positions.__getitem__)))
        else:
            written = {value.producer for buffer in launch.writes for value in values.get(buffer, ()) if value.producer}
            found.append(_copy_for(sorted(nodes or written, key=positions.__getitem__)))
    return found[::-1]


def _is_added_copy(node: Node) -> bool:
    """Whether a pass added the node, only to change a layout or a type for one of our kernels."""
    if node.kernel:
        return node.kernel.name.startswith(("interleave", "transpose"))
    return node.kind in ("Convert", "Pad", "Reshape", "Slice", "Store", "Transpose") and node.kind != node.sources[0].op


def _copy_for(nodes: Sequence[Node]) -> list[str]:
    return [f"a copy for {title}" for title in _titles(nodes[-1:])[:1]]


def _region(results: Iterable[Value], in_buffers: set[Value]) -> frozenset[Node]:
    """The live nodes that compute these values from other values that have buffers."""
    nodes, waiting = set[Node](), list(results)
    while waiting:
        if (value := waiting.pop()).is_live and (node := value.producer) and not node.kernel and node not in nodes:
            nodes.add(node)
            waiting += (each for each in node.reads if each not in in_buffers)
    return frozenset(nodes)


def _weights_behind(launches: Sequence[Launch], values: Mapping[Hashable, list[Value]]) -> dict[Hashable, set[Value]]:
    """For each buffer that holds constants, the values that those were computed from."""
    weights = {buffer: set(each) for buffer, each in values.items() if not any(value.is_live for value in each)}
    for launch in launches:
        if launch.reads <= weights.keys():
            weights |= dict.fromkeys(launch.writes, set[Value]().union(*map(weights.__getitem__, launch.reads)))
    return weights


def _live_readers(constants: Iterable[Value]) -> frozenset[Node]:
    """The live nodes that read these constants, or constants that are computed from them."""
    seen, waiting = set[Node](), list(constants)
    while waiting:
        seen.update(fresh := set(waiting.pop().readers) - seen)
        waiting += (value for node in fresh for value in node.outputs if value and not value.is_live)
    return frozenset(node for node in seen if any(value and value.is_live for value in node.outputs))


def _titles(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(f"{source.title} ({source.op})" for node in nodes for source in node.sources))
