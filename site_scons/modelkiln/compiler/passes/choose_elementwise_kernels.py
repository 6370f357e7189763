"""Gives our elementwise kernel to quantizers and dequantizers. `fuse_epilogues` then adds the nodes between them."""

from dataclasses import replace

from modelkiln.compiler import quantization
from modelkiln.compiler.ir import Graph, Node
from modelkiln.compiler.staged_weights import is_folded
from modelkiln.kernels.epilogue import SUM, Epilogue
from modelkiln.kernels.machine import Machine


def choose_dequantizers(graph: Graph, machine: Machine) -> Graph:
    return _choose(graph, machine, "DequantizeLinear")


def choose_quantizers(graph: Graph, machine: Machine) -> Graph:
    """For the quantizers that no kernel has absorbed."""
    return _choose(graph, machine, "QuantizeLinear")


def fuse_picture_quantizers(graph: Graph, machine: Machine) -> Graph:
    """A GPU's first convolution copies its picture anyway, and can quantize it on the way."""

    def rewrite(node: Node) -> list[Node] | None:
        if node.implementation != "pipelined_convolution" or not is_folded((steps := node.inputs[0]).shape[1]):
            return None
        source = steps.made_by("QuantizeLinear")
        if not source or not source.epilogue or steps.uses > 1:
            return None
        if not all(each.is_host_constant for each in (*source.epilogue.arrays, *node.inputs[1:])):
            return None
        # The copy pads with the quantizer's zero point.
        if source.epilogue.arrays[-1].array.item() != (zero.array.flat[0] if (zero := node.input(2)) else 0):
            return None
        settings = {**node.attributes, "quantizer": Epilogue(source.epilogue, steps.dtype)}
        return [node.absorbing(source, inputs=[source.inputs[0], *node.inputs[1:]], attributes=settings)]

    return graph if graph.stores_all_bytes else graph.rewritten(rewrite)


def _choose(graph: Graph, machine: Machine, kind: str) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if node.kind != kind or not (x := node.inputs[0]).is_live or not (found := quantization.encoding_of(node)):
            return None
        epilogue = quantization.quantized(SUM, found) if kind == "QuantizeLinear" else quantization.dequantized(found)
        axis = 1 if x.is_channels_last else x.rank - 1
        chosen = replace(node, inputs=[x], attributes={"axis": axis}, implementation="elementwise")
        return [replace(chosen, epilogue=epilogue, channel_axis=axis)] if x.rank else None

    return graph.rewritten(rewrite) if machine.language else graph
