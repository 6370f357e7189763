"""Chooses our kernel for each softmax and layer normalization along the last axis."""

import sys
from dataclasses import replace

from modelkiln.compiler.declining import choose_kernels, require, require_attributes
from modelkiln.compiler.ir import Graph, Node
from modelkiln.kernels.cuda import rows as cuda_rows
from modelkiln.kernels.machine import Machine


def longest_row(machine: Machine) -> int:
    return cuda_rows.LONGEST_ROW if machine.runs_cuda else sys.maxsize


def is_along_last_axis(node: Node) -> bool:
    rank, default = node.inputs[0].rank, 1 if node.kind == "Softmax" and node.opset < 13 else -1
    return rank > 0 and node.attributes.get("axis", default) in (-1, rank - 1)


def choose_row_kernels(graph: Graph, machine: Machine) -> Graph:
    def require_rows(node: Node) -> None:
        x, longest = node.inputs[0], longest_row(machine)
        require(is_along_last_axis(node), "its axis is not the last one")
        require(x.shape[-1] <= longest, f"its rows are longer than {longest} elements")

    def softmax(node: Node) -> list[Node]:
        require_attributes(node, ["axis"])
        require_rows(node)
        return [replace(node, implementation="softmax")]

    def layer_norm(node: Node) -> list[Node]:
        x, scale, bias = map(node.input, range(3))
        require_attributes(node, ["axis", "epsilon", "stash_type"])
        require_rows(node)
        require(bias, "it has no bias")
        are_vectors = all((each.shape, each.dtype) == (x.shape[-1:], x.dtype) for each in (scale, bias))
        require(are_vectors, "its scale or bias is not one vector of the input's type")
        return [replace(node, implementation="layer_norm", outputs=node.outputs[:1])]

    return choose_kernels(graph, machine, {"Softmax": softmax, "LayerNormalization": layer_norm})
