"""Gives a buffer to the values that tinygrad would store in a poor layout, or fuse at a loss."""

from dataclasses import replace

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.machine import Machine

# Below this many elements, another kernel costs more than it saves.
_LARGE = 4096


def insert_stores(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if node.implementation or node.kind in ("MaxPool", "Reshape", "Split", "Transpose") or not node.output:
            return None
        source = node.inputs[0].producer if node.kind == "Slice" and machine.runs_cuda else None
        if source and source.implementation:  # Our kernels read such a slice in place.
            return None
        builder, output = Builder(node), node.output
        if output.is_channels_last and output.uses > 1:
            # tinygrad stores a value with several readers in the order of its axes, which each reader must then undo.
            unstored = Value(output.shape, output.dtype, is_live=True)
            stored = builder.channels_at(builder.store(builder.channels_last(unstored)))
            return [replace(node, outputs=[unstored, *node.outputs[1:]]), *builder.replacement(stored)]
        if node.kind == "GlobalAveragePool" and machine.device == "CUDA" and not machine.language:
            # If the convolution before the pool were fused with it, only one thread would run for each channel.
            (x,) = node.inputs
            if x.is_live and x.dtype == "float32" and x.size >= _LARGE:
                stored = builder.store(x)
                return [*builder.nodes, replace(node, inputs=[stored])]
        return None

    return graph.rewritten(rewrite)
