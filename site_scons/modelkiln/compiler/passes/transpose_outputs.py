"""On a CPU, copies each large channels-last output into the model's own layout with our transposing kernel."""

from dataclasses import replace

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph
from modelkiln.kernels.machine import Machine


def transpose_outputs(graph: Graph, machine: Machine) -> Graph:
    nodes, outputs = list(graph.nodes), dict(graph.outputs)
    for name, value in graph.outputs.items():
        if value.producer and value.is_live:
            builder = Builder(value.producer)
            outputs[name] = builder.contiguous(value, machine)
            nodes += builder.nodes
    return replace(graph, nodes=nodes, outputs=outputs)
