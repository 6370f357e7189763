"""Rearranges each product's second operand into the order and the type that its kernel reads.

A stored weight is packed with numpy as it is uploaded. Any other operand is packed by nodes in the graph.
"""

from dataclasses import replace

import numpy as np

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import Packing
from modelkiln.onnx.arrays import Array


def pack_weights(graph: Graph, machine: Machine) -> Graph:
    packed: dict[tuple[Value, Packing], Value] = {}

    def rewrite(node: Node) -> list[Node] | None:
        if not node.implementation or not (packing := node.attributes.get("packing")):
            return None
        (x, weights, *others), builder = node.inputs, Builder(node)
        if (weights, packing) not in packed:
            dtype = "float16" if graph.uses_float16 else weights.dtype
            if weights.is_host_constant:
                packed[weights, packing] = packed_constant(weights, packing, dtype)
            else:
                dtype = machine.working_type(dtype) if weights.is_live else dtype
                packed[weights, packing] = builder.convert(_packed_by_nodes(builder, weights, packing), dtype)
        attributes = {name: value for name, value in node.attributes.items() if name != "packing"}
        return [*builder.nodes, replace(node, inputs=[x, packed[weights, packing], *others], attributes=attributes)]

    return graph.rewritten(rewrite)


def packed_constant(weights: Value, packing: Packing, dtype: str) -> Value:
    def load() -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(packing.pack(weights.array), dtype)

    return replace(Value.constant(packing.packed_shape(weights.shape), dtype, load), name=weights.name)


def _packed_by_nodes(builder: Builder, weights: Value, packing: Packing) -> Value:
    matrix = builder.reshape(builder.transpose(weights, packing.order), packing.matrix_shape(weights.shape))
    if not (width := packing.panel_width):
        return matrix
    rank = matrix.rank
    padded = builder.pad(matrix, [*[(0, 0)] * (rank - 1), (0, -matrix.shape[-1] % width)])
    split = builder.reshape(padded, (*matrix.shape[:-1], -1, width))
    return builder.transpose(split, [*range(rank - 2), rank - 1, rank - 2, rank])
