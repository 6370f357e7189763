"""Gives our elementwise kernel to quantizers and dequantizers. `fuse_epilogues` then adds the nodes between them.

No kernel runs past a quantizer. So each quantizer's bytes are stored, and the check can compare them.
"""

from dataclasses import replace

from modelkiln.compiler import quantization
from modelkiln.compiler.ir import Graph, Node
from modelkiln.kernels.epilogue import SUM
from modelkiln.kernels.machine import Machine


def choose_dequantizers(graph: Graph, machine: Machine) -> Graph:
    return _choose(graph, machine, "DequantizeLinear")


def choose_quantizers(graph: Graph, machine: Machine) -> Graph:
    """For the quantizers that no kernel has absorbed."""
    return _choose(graph, machine, "QuantizeLinear")


def _choose(graph: Graph, machine: Machine, kind: str) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if node.kind != kind or not (x := node.inputs[0]).is_live or not (found := quantization.encoding_of(node)):
            return None
        epilogue = quantization.quantized(SUM, found) if kind == "QuantizeLinear" else quantization.dequantized(found)
        axis = 1 if x.is_channels_last else x.rank - 1
        chosen = replace(node, inputs=[x], attributes={"axis": axis}, implementation="elementwise")
        return [replace(chosen, epilogue=epilogue, channel_axis=axis)] if x.rank else None

    return graph.rewritten(rewrite) if machine.runs_c else graph
