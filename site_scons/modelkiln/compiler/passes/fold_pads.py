"""Folds a Pad with zeros into the padding of the convolution that reads it. Our kernels pad at no cost."""

from modelkiln.compiler.declining import kernel_types
from modelkiln.compiler.ir import Graph, Node
from modelkiln.kernels.machine import Machine


def fold_pads(graph: Graph, machine: Machine) -> Graph:
    def rewrite(conv: Node) -> list[Node] | None:
        if conv.kind != "Conv" or conv.attributes.get("auto_pad", "NOTSET") != "NOTSET":
            return None
        pad = conv.inputs[0].made_by("Pad")
        if not pad or conv.output.dtype not in kernel_types(graph, machine) or not (added := _spatial_zeros(pad)):
            return None
        own = conv.attributes.get("pads") or [0] * len(added)
        if len(own) != len(added) or min(own) < 0:
            return None
        attributes = {**conv.attributes, "pads": [a + b for a, b in zip(own, added, strict=True)]}
        return [conv.absorbing(pad, inputs=[pad.inputs[0], *conv.inputs[1:]], attributes=attributes)]

    return graph.rewritten(rewrite)


def _spatial_zeros(pad: Node) -> list[int] | None:
    """A Pad's widths in the form of a Conv's `pads`, if the Pad adds only zeros, and only to the spatial axes."""
    x, widths, fill, axes = map(pad.input, range(4))
    if not x.size or not widths or axes or pad.attributes not in ({}, {"mode": "constant"}):
        return None
    if fill and (not fill.is_host_constant or fill.is_weight or fill.array.any()):
        return None
    pads, rank = widths.array.tolist(), x.rank
    if len(pads) != 2 * rank or min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        return None
    return [*pads[2:rank], *pads[rank + 2 :]]
