"""What onnx itself contributes to a trace: operators defined as functions, and the evaluation of rare constants.

Importing onnx takes most of a second, and a device may not have it, so only a model that needs it imports it.
"""

import importlib.util
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from modelkiln.compiler.interpreter.scope import NodeError
from modelkiln.compiler.traced import Traced
from modelkiln.onnx.arrays import Array, numpy_dtype
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Graph, Node
from modelkiln.onnx.parse import Parser

if TYPE_CHECKING:
    import onnx


def function_body(node: Node, inputs: Sequence[Traced | None], opsets: Mapping[str, int]) -> Graph | None:
    """The graph by which the standard defines this node, or None."""
    _require_onnx(node, "is compiled from its definition in")
    import onnx
    from onnx import helper

    version = opsets.get(node.domain, 1)
    if not onnx.defs.has(node.op, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op, version, node.domain)
    if versions := schema.context_dependent_function_opset_versions:
        types = [
            helper.make_tensor_type_proto(ELEMENT_NUMBERS[value.dtype], value.shape) if value else onnx.TypeProto()
            for value in inputs
        ]
        encoded = schema.get_context_dependent_function_with_opset_version(
            _nearest(versions, version), _proto(node).SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    elif versions := schema.function_opset_versions:
        encoded = schema.get_function_with_opset_version(_nearest(versions, version))
    else:
        return None
    function = onnx.FunctionProto.FromString(encoded)
    if not function.node:
        return None
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    encoded = function.SerializeToString()
    return Parser(encoded).function((0, len(encoded)))[1]


def evaluate(node: Node, arrays: Sequence[Array | None], opsets: Mapping[str, int]) -> list[Array]:
    _require_onnx(node, "gives a constant that is computed by")
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    proto = _proto(node)
    proto.input[:] = ["" if array is None else f"in{i}" for i, array in enumerate(arrays)]
    proto.output[:] = [f"out{i}" for i in range(len(node.outputs))]
    feeds = {name: array for name, array in zip(proto.input, arrays, strict=True) if array is not None}
    graph = helper.make_graph(
        [proto],
        "constant",
        [helper.make_tensor_value_info(name, ELEMENT_NUMBERS[a.dtype.name], a.shape) for name, a in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in proto.output],
    )
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds)
    return [np.asarray(result, numpy_dtype(np.asarray(result).dtype.name)) for result in results]


def _require_onnx(node: Node, need: str) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise NodeError(
            f"{node.label} {need} the onnx package, which is not installed for {sys.executable}",
            "Install it there, or export the model with this node folded or written out in simpler operators",
        )


def _nearest(versions: Sequence[int], wanted: int) -> int:
    return max((version for version in versions if version <= wanted), default=min(versions))


def _proto(node: Node) -> "onnx.NodeProto":
    """The node as it was stored, with the attributes that a calling function supplied filled in."""
    import onnx
    from onnx import helper

    proto: onnx.NodeProto = onnx.NodeProto.FromString(node.data[node.span[0] : node.span[1]])
    proto.domain = node.domain
    if proto.op_type == "CastLike":
        return helper.make_node("Cast", node.inputs, node.outputs, **node.attributes)
    for attribute in list(proto.attribute):
        if attribute.ref_attr_name:
            proto.attribute.remove(attribute)
            if attribute.name in node.attributes:
                value = node.attributes[attribute.name]
                proto.attribute.append(helper.make_attribute(attribute.name, value, attr_type=attribute.type))
    return proto
