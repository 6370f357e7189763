"""Rewrites fused operators, Einsum and products with their weights first as the plain nodes that our kernels take."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.declining import kernel_types
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.machine import Machine

# With fewer multiplications than this, copying the operands costs more than our kernel saves.
_FEWEST_TERMS = 1 << 16
# For each activation that is expanded, the attributes that its parameters become.
_ACTIVATIONS = {
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh"), ()),
}


def expand_products(graph: Graph, machine: Machine) -> Graph:
    types = kernel_types(graph, machine)

    def rewrite(node: Node) -> list[Node] | None:
        if node.kind not in _EXPANSIONS or not node.output.is_live or node.output.dtype not in types:
            return None
        is_possible = all(value.size for value in node.inputs if value)
        result = _EXPANSIONS[node.kind](builder := Builder(node), node) if is_possible else None
        return builder.replacement(result) if result else None

    return graph.rewritten(rewrite)


def _activated(builder: Builder, x: Value, name: str, parameters: Sequence[float]) -> Value | None:
    if name not in _ACTIVATIONS:
        return None
    return builder.add(name, [x], x.shape, **dict(zip(_ACTIVATIONS[name], parameters, strict=False)))


def _fused_conv(builder: Builder, node: Node) -> Value | None:
    settings, shape = dict(node.attributes), node.output.shape
    activation = settings.pop("activation"), settings.pop("activation_params", ())
    result = builder.add("Conv", node.inputs[:3], shape, **settings)
    return _activated(
        builder, builder.add("Add", [result, skip], shape) if (skip := node.input(3)) else result, *activation
    )


def _fused_gemm(builder: Builder, node: Node) -> Value | None:
    settings = dict(node.attributes)
    parameters = [settings.pop(name) for name in ("activation_alpha", "activation_beta") if name in settings]
    name = settings.pop("activation")
    return _activated(builder, builder.add("Gemm", node.inputs, node.output.shape, **settings), name, parameters)


def _fused_matmul(builder: Builder, node: Node) -> Value | None:
    settings, shape = node.attributes, node.output.shape
    if settings.get("transBatchA") or settings.get("transBatchB") or min(each.rank for each in node.inputs) < 2:
        return None
    a, b = (
        _swapped(builder, x) if settings.get(f"trans{side}") else x for x, side in zip(node.inputs, "AB", strict=True)
    )
    result, alpha = builder.add("MatMul", [a, b], shape), settings.get("alpha", 1.0)
    return result if alpha == 1 else builder.add("Mul", [result, Value.of_array(np.array(alpha, a.dtype))], shape)


def _bias_gelu(builder: Builder, node: Node) -> Value | None:
    if not node.input(1):
        return None
    total = builder.add("Add", node.inputs, node.output.shape)
    return builder.add("Gelu", [total], total.shape, approximate="tanh" if "Fast" in node.kind else "none")


def _swapped(builder: Builder, x: Value) -> Value:
    if x.is_host_constant and x.load:
        return Value.constant((*x.shape[:-2], *x.shape[:-3:-1]), x.dtype, lambda: x.array.swapaxes(-1, -2))
    return builder.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _weights_first(builder: Builder, node: Node) -> Value | None:
    """`w @ x` is `(x.T @ w.T).T`."""
    (w, x), (*outer, rows, columns) = node.inputs, (1, 1, *node.output.shape)
    if not w.is_host_constant or w.rank != 2 or x.rank < 2 or w.uses > 1 or rows * x.size < _FEWEST_TERMS:
        return None
    product = builder.add("MatMul", [_swapped(builder, x), _swapped(builder, w)], (*outer[2:], columns, rows))
    return _swapped(builder, product)


def _einsum(builder: Builder, node: Node) -> Value | None:
    """For two operands, in which each letter stands once in two or all three of the terms."""
    operands, arrow, kept = node.attributes["equation"].replace(" ", "").partition("->")
    if not arrow or len(node.inputs) != 2:
        return None
    # Digits stand for the axes of an ellipsis, counted from its end.
    left, right, kept = terms = [
        term.replace("...", "0123456789"[: value.rank - len(term) + 3][::-1])
        for term, value in zip([*operands.split(","), kept], [*node.inputs, node.output], strict=True)
    ]
    pairs = {
        pair
        for term, x in zip(terms, [*node.inputs, node.output], strict=True)
        for pair in zip(term, x.shape, strict=True)
    }
    sizes, (a, b) = dict(pairs), node.inputs
    is_plain = len(sizes) == len(pairs) and all(len(set(term)) == len(term) for term in terms)
    if (
        not is_plain
        or any("".join(terms).count(letter) < 2 for letter in sizes)
        or math.prod(sizes.values()) < _FEWEST_TERMS
    ):
        return None
    if not a.is_live:
        a, b, left, right = b, a, right, left
    batch = [letter for letter in kept if letter in left and letter in right]
    rows, columns = ([letter for letter in kept if letter in own and letter not in batch] for own in (left, right))
    summed = [letter for letter in left if letter not in kept]
    if not summed:
        return None

    def merged(*groups: list[str]) -> list[int]:
        return [math.prod(map(sizes.__getitem__, group)) for group in groups[not batch :]]

    def as_matrices(x: Value, term: str, *groups: list[str]) -> Value:
        return builder.reshape(builder.transpose(x, [term.index(each) for g in groups for each in g]), merged(*groups))

    factors = [as_matrices(a, left, batch, rows, summed), as_matrices(b, right, batch, summed, columns)]
    order, product = [*batch, *rows, *columns], builder.add("MatMul", factors, merged(batch, rows, columns))
    return builder.transpose(builder.reshape(product, [sizes[each] for each in order]), [*map(order.index, kept)])


_EXPANSIONS: dict[str, Callable[[Builder, Node], Value | None]] = {
    "Einsum": _einsum,
    "MatMul": _weights_first,
    "com.microsoft.BiasGelu": _bias_gelu,
    "com.microsoft.FastGelu": _bias_gelu,
    "com.microsoft.FusedConv": _fused_conv,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _fused_matmul,
}
