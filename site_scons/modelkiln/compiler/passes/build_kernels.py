"""Replaces each node that has an implementation by `Kernel` nodes, and by explicit changes of layout around them.

A `Kernel` node reads and writes whole row-major buffers. Where the transposes between two kernels cancel, the second
kernel reads the first one's output directly, and the transposes are dropped.
"""

from collections.abc import Callable

from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.kernel_builders.cpu import CpuBuilder
from modelkiln.compiler.kernel_builders.cuda import CudaBuilder
from modelkiln.kernels.machine import Machine


def build_kernels(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if not node.implementation:
            return None
        builder = (CudaBuilder if machine.runs_cuda else CpuBuilder)(node, machine)
        build: Callable[..., Value] = getattr(builder, node.implementation)
        output, result = node.output, build(*node.inputs, **node.attributes)
        if not output.rank:
            return builder.replacement(builder.convert(builder.reshape(result, ()), output.dtype))
        axis = node.channel_axis % output.rank
        stored = builder.reshape(result, (*output.shape[:axis], *output.shape[axis + 1 :], output.shape[axis]))
        return builder.replacement(builder.convert(builder.channels_at(stored, axis), output.dtype))

    return graph.rewritten(rewrite)
