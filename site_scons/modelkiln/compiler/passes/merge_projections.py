"""Computes an attention kernel's queries, keys and values in one matrix product, where all three project one input."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from modelkiln.compiler import epilogue_steps
from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.machine import Machine


def merge_projections(graph: Graph, machine: Machine) -> Graph:
    # The steps of an unrolled loop share their weights.
    side_by_side = functools.cache(_side_by_side)
    groups: dict[Node | None, list[Node]] = {}
    for node in graph.nodes:
        products = [_projection(value) for value in node.inputs] if node.implementation == "attention" else [None]
        if len(set(filter(None, products))) == 3 and len({(p.inputs[0], p.implementation) for p in products if p}) == 1:
            groups |= {each: [*filter(None, products)] for each in products}
    replacements: dict[Node, list[Node]] = {}

    def rewrite(node: Node) -> list[Node] | None:
        if node in groups and node not in replacements:
            merged, slices = _merged(groups[node], side_by_side)
            replacements.update(slices)
            return [merged, *slices[node]]
        return replacements.get(node)

    return graph.rewritten(rewrite)


def _projection(value: Value) -> Node | None:
    """The product with stored weights, and at most a bias, that is reshaped and transposed into this value."""
    while value.uses == 1 and (node := value.made_by("Reshape", "Transpose")):
        value = node.inputs[0]
    product = value.made_by("MatMul")
    if not product or value.uses != 1 or product.channel_axis != value.rank - 1:
        return None
    parts, weights = epilogue_steps.affine_parts(product.epilogue), product.inputs[1]
    return product if parts and parts[0] is None and weights.is_host_constant and weights.rank == 2 else None


def _merged(products: list[Node], side_by_side: Callable[..., Value]) -> tuple[Node, dict[Node, list[Node]]]:
    """One product, and for each original product the slice that writes its output."""
    first, widths = products[0], [each.output.shape[-1] for each in products]
    whole = Value((*first.output.shape[:-1], sum(widths)), first.output.dtype, is_live=True)
    biases = [getattr(each.epilogue, "bias", None) for each in products]
    filled = [np.zeros(width) if bias is None else bias for bias, width in zip(biases, widths, strict=True)]
    epilogue = epilogue_steps.affine(bias=np.concatenate(filled) if any(each is not None for each in biases) else None)
    inputs = [first.inputs[0], side_by_side(*(each.inputs[1] for each in products))]
    merged = first.absorbing(*products, inputs=inputs, outputs=[whole], epilogue=epilogue)
    slices = {}
    for product, start, width in zip(products, np.cumsum([0, *widths]).tolist(), widths, strict=False):
        builder = Builder(product)
        slices[product] = builder.replacement(builder.slice(whole, whole.rank - 1, range(start, start + width)))
    return replace(merged, attributes={**first.attributes, "channels": sum(widths)}), slices


def _side_by_side(*matrices: Value) -> Value:
    shape = (matrices[0].shape[0], sum(matrix.shape[1] for matrix in matrices))
    return Value.constant(shape, matrices[0].dtype, lambda: np.concatenate([each.array for each in matrices], axis=1))
