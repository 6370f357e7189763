"""Small graphs for the passes. onnx finds their shapes, so these tests need neither tinygrad nor a C compiler."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.passes.order import PASSES
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.preflight import parse
from tests.onnx_models import floats, model, save

CPU, AVX512, GPU = Machine.cpu("x86-64-v3"), Machine.cpu("x86-64-v4"), Machine.cuda(132, has_warpgroups=True)
OTHER = Machine("QCOM", why_no_kernels="it has none")


def graph_of(inputs, body, outputs="y", uses_float16=False, **weights):
    """`inputs` and `body` are in onnx's text syntax. A weight is an array, or a shape to fill with random numbers."""
    arrays = {name: floats(*each) if isinstance(each, tuple) else np.asarray(each) for name, each in weights.items()}
    proto = model(f"({inputs}) => () {{ {body} }}", **arrays)
    inferred = onnx.shape_inference.infer_shapes(proto, strict_mode=True).graph
    values = {}
    for port in (*inferred.input, *inferred.value_info):
        kind = port.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        values[port.name] = Value(tuple(size.dim_value for size in kind.shape.dim), dtype, port.name, is_live=True)
    for weight in proto.graph.initializer:
        values[weight.name] = Value.of_array(numpy_helper.to_array(weight))
        values[weight.name].name = weight.name
    proto.graph.output.extend(port for port in inferred.value_info if port.name in outputs.split())
    with tempfile.TemporaryDirectory() as folder:
        sources = parse(save(Path(folder, "m.onnx"), proto)).graph.nodes
    nodes = [
        Node(
            source.kind,
            [*map(values.get, source.inputs)],
            [*map(values.get, source.outputs)],
            source.attributes,
            (source,),
            17,
        )
        for source in sources
    ]
    live = [values[port.name] for port in inferred.input]
    return Graph(live, nodes, {name: values[name] for name in outputs.split()}, uses_float16=uses_float16)


def through(last, graph, machine=CPU):
    """The graph after all the passes up to `last`."""
    for each in PASSES[: PASSES.index(last) + 1]:
        graph = each(graph, machine)
    return graph


def kinds(graph):
    """For each node its kernel's name, or else the kind of kernel that was chosen, or else its operator."""
    return [node.kernel.name if node.kernel else node.implementation or node.kind for node in graph.nodes]


def sources(node):
    return [source.op for source in node.sources]
