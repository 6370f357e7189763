"""Converts a graph to fp16, for builders that take their precision from the ONNX types alone."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from modelkiln.base.errors import KilnError
from modelkiln.onnx.arrays import blocks
from modelkiln.onnx.graph import Model

# Shape inference copies the model through protobuf, which stops at 2 GB, and needs only the small tensors' values.
_SMALL = 1024
_INLINE_LIMIT = 1 << 30


def convert(model: Model, folder: Path, keep_fp32: Sequence[str], output: Path) -> None:
    """Write an fp16 copy with the same input and output types. `keep_fp32` names operators or nodes."""
    proto = onnx.ModelProto.FromString(model.data[0 : len(model.data)])
    nodes = list(_nodes(proto.graph))
    if unknown := set(keep_fp32) - {name for node in nodes for name in (_name(node), node.op_type)}:
        operators = ", ".join(sorted({node.op_type for node in nodes}))
        raise KilnError(
            f'keep_fp32 names "{min(unknown)}", which is no node or operator', f"The operators are: {operators}"
        )
    # The converter names its casts after the nodes, so each node needs a name of its own.
    names: set[str] = set()
    kept = []
    for index, node in enumerate(nodes):
        keep = _name(node) in keep_fp32 or node.op_type in (*keep_fp32, *DEFAULT_OP_BLOCK_LIST)
        node.name = f"{_name(node)}#{index}" if _name(node) in names else _name(node)
        names.add(node.name)
        kept += [node.name] * keep

    _load_external(proto, model, folder, largest=_SMALL)
    proto = onnx.shape_inference.infer_shapes(proto)
    _load_external(proto, model, folder, largest=model.weight_bytes)
    proto = convert_float_to_float16(proto, keep_io_types=True, disable_shape_infer=True, node_block_list=kept)
    _bypass_round_trips(proto.graph, names)
    if not _computes_in_half(proto.graph, names - set(kept)):
        raise KilnError("fp16 was asked for, but no node of the graph can use it", 'Drop precision="fp16" or keep_fp32')
    onnx.save(proto, output, save_as_external_data=model.weight_bytes > _INLINE_LIMIT, location=f"{output.name}.data")


def force_rounding(proto: Any) -> None:
    """Round each fp16 value. onnxruntime's CPU kernels would compute in fp32 and hide an overflow.

    It drops casts, so each value passes through a sequence, which it cannot widen.
    """
    graph, make_node = proto.graph, onnx.helper.make_node
    halves = _halves(graph)
    nodes = [make_node("Constant", [], ["#first"], value=onnx.helper.make_tensor("", onnx.TensorProto.INT64, [], [0]))]
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                node.output[index] = f"{name}#exact"
                nodes.append(make_node("SequenceConstruct", [f"{name}#exact"], [f"{name}#rounded"]))
                nodes.append(make_node("SequenceAt", [f"{name}#rounded", "#first"], [name]))
    graph.ClearField("node")
    graph.node.extend(nodes)


def first_overflow(converted: Path, inputs: Mapping[str, Any]) -> str | None:
    """The first node of a converted graph whose fp16 result is infinite although all that it reads is finite."""
    proto = onnx.load(converted, load_external_data=False)
    halves, nodes = _halves(proto.graph), [(x.name, x.op_type, list(x.input), list(x.output)) for x in proto.graph.node]
    made = sorted(halves & {name for *_, outputs in nodes for name in outputs})
    force_rounding(proto)
    declared = {value.name for value in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made if name not in declared)
    onnx.save(proto, exposed := converted.with_name("exposed.onnx"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    try:
        session = onnxruntime.InferenceSession(str(exposed), options, ["CPUExecutionProvider"])
        values = session.run(made, {port.name: inputs[port.name] for port in session.get_inputs()})
    except Exception:  # onnxruntime has types of its own. The failed check is reported either way.
        return None
    infinite = {name for name, value in zip(made, values, strict=True) if not np.isfinite(value).all()}
    for name, operator, reads, outputs in nodes:
        if (overflowed := infinite.intersection(outputs)) and infinite.isdisjoint(reads):
            # A cast that the converter added has no name that keep_fp32 knows. The node that it feeds has.
            readers = [node for node in nodes if operator == "Cast" and overflowed.intersection(node[2])]
            return 'the input of node "{}" ({})'.format(*readers[0]) if readers else f'node "{name}" ({operator})'
    return None


def _name(node: Any) -> str:
    """A node with no name goes by its first output, as it does in errors."""
    return str(node.name or next(iter(node.output), node.op_type))


def _halves(graph: Any) -> set[str]:
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _nodes(subgraph)


def _load_external(proto: Any, model: Model, folder: Path, largest: int) -> None:
    """Load external weights. onnx's loader refuses symlinks, which the Hub cache and Bazel use."""
    stored = {(t.external.location, t.external.offset): t for t in model.tensors if t.external and t.nbytes <= largest}
    for tensor in onnx.external_data_helper._get_all_tensors(proto):
        if onnx.external_data_helper.uses_external_data(tensor):
            place = onnx.external_data_helper.ExternalDataInfo(tensor)
            if source := stored.get((place.location, place.offset or 0)):
                tensor.raw_data = b"".join(blocks(source, folder))
                tensor.data_location = onnx.TensorProto.DEFAULT
                del tensor.external_data[:]


def _bypass_round_trips(graph: Any, original: set[str]) -> None:
    """Remove the casts to fp16 and back between two fp32 nodes, where the value could still overflow."""
    added = [node for node in graph.node if node.op_type == "Cast" and node.name not in original]
    down = {node.output[0]: node.input[0] for node in added if node.attribute[0].i == onnx.TensorProto.FLOAT16}
    for node in added:
        if node.attribute[0].i == onnx.TensorProto.FLOAT and node.input[0] in down:
            node.input[0] = down[node.input[0]]


def _computes_in_half(graph: Any, converted: set[str]) -> bool:
    halves = _halves(graph)
    return any(node.name in converted and halves & {*node.input, *node.output} for node in _nodes(graph))
