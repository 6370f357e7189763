"""Folds the four parameters of each remaining float32 batch normalization into one scale and one shift."""

from dataclasses import replace

import numpy as np

from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.arrays import Array


def fold_batch_norms(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if not (folded := scale_and_shift(node)) or node.inputs[0].dtype != "float32":
            return None
        inputs = [node.inputs[0], *(Value.of_array(vector.astype(np.float32)) for vector in folded)]
        return [replace(node, kind="modelkiln.ScaleAndShift", inputs=inputs, attributes={})]

    return graph.rewritten(rewrite)


def scale_and_shift(node: Node) -> tuple[Array, Array] | None:
    """One scale and one shift for each channel, if the node is a batch normalization with constant parameters."""
    attributes = node.attributes
    if node.kind != "BatchNormalization" or attributes.get("training_mode") or not attributes.get("spatial", 1):
        return None
    x, *parameters = node.inputs
    if not (
        x.is_live and x.size and all(value.is_host_constant and value.shape == x.shape[1:2] for value in parameters)
    ):
        return None
    gamma, beta, mean, variance = (value.array.astype(np.float64) for value in parameters)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attributes.get("epsilon", 1e-5))
        return scale, beta - mean * scale
