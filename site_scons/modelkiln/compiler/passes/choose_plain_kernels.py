"""On a CPU, chooses our kernels for large nodes that no other kernel has absorbed, and that tinygrad compiles badly."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.declining import kernel_types
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.resampling import samplings
from modelkiln.compiler.views import view_of
from modelkiln.kernels.cpu import functions, rows
from modelkiln.kernels.kernel import LARGE, SHORTEST_ROW
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.arrays import Array

_HALF_AND_SINGLE = {"float16", "float32"}


def choose_plain_kernels(graph: Graph, machine: Machine) -> Graph:
    types = kernel_types(graph, machine) if machine.runs_c else ()

    def rewrite(node: Node) -> list[Node] | None:
        if node.implementation or node.kind not in _CHOOSERS or not (x := node.inputs[0]).is_live:
            return None
        is_possible = x.dtype in types and node.output.dtype in types and x.size >= LARGE and node.output.size
        return _CHOOSERS[node.kind](node) if is_possible else None

    return graph.rewritten(rewrite)


def _chosen(node: Node, implementation: str, inputs: list[Value], axis: int = -1, **settings: Any) -> list[Node]:
    chosen = replace(node, inputs=inputs, attributes=settings, implementation=implementation, why_no_kernel="")
    return [replace(chosen, channel_axis=axis)]


def _elementwise(node: Node, implementation: str, **settings: Any) -> list[Node]:
    axis = 1 if (x := node.inputs[0]).is_channels_last else -1
    return _chosen(node, implementation, [x], axis, order=axis % x.rank, **settings)


def _function(node: Node) -> list[Node] | None:
    name, settings = _OTHER_NAMES.get(node.kind, node.kind), dict(node.attributes)
    if name == "Gelu":
        name = {"none": "Gelu", "tanh": "TanhGelu"}.get(settings.pop("approximate", "none"), "")
    alpha = settings.pop("alpha", 1.702 if node.kind != name else 1.0) if name == "Swish" else 1.0
    is_plain = name and not settings and not any(node.inputs[1:]) and math.isfinite(alpha)
    return _elementwise(node, "function", name=name, alpha=alpha) if is_plain else None


def _cast(node: Node) -> list[Node] | None:
    return _elementwise(node, "cast") if {node.inputs[0].dtype, node.output.dtype} == _HALF_AND_SINGLE else None


def _in_float32(node: Node) -> list[Node] | None:
    """Float16 arithmetic as float32 between our conversions, which are faster than tinygrad's. The bits are equal."""
    if node.output.dtype != "float16" or not all(_has_a_buffer(x) for x in node.inputs if x.is_live):
        return None
    builder = Builder(node)

    def widened(x: Value) -> Value:
        wide = builder.convert(x, "float32")
        if x.is_live and x.size >= LARGE:
            builder.nodes[-1:] = _elementwise(builder.nodes[-1], "cast")
        return wide

    result = builder.add(node.kind, [*map(widened, node.inputs)], node.output.shape)
    result.is_channels_last = node.output.is_channels_last
    return [*builder.nodes, *_elementwise(replace(node, kind="Cast", inputs=[result]), "cast")]


def _has_a_buffer(x: Value) -> bool:
    """Whether a value is stored anyway. Otherwise tinygrad would fuse a cheap reader with the value's producer."""
    source = view_of(x).base.producer
    return not source or bool(source.implementation)


def _is_in_rows(x: Value, width: int = SHORTEST_ROW) -> bool:
    is_reordered = x.is_channels_last and 1 not in (x.shape[1], math.prod(x.shape[2:]))
    return not is_reordered and width >= SHORTEST_ROW and view_of(x).is_dense


def _reduction(node: Node) -> list[Node] | None:
    x, kind = node.inputs[0], _OTHER_NAMES.get(node.kind, node.kind).removeprefix("Reduce")
    listed = range(2, x.rank) if node.kind.startswith("Global") else np.ravel(node.setting(1, "axes", ())).tolist()
    if not listed and node.attributes.get("noop_with_empty_axes"):
        return None
    first = min((axis % x.rank for axis in listed), default=0)
    is_trailing = (width := math.prod(x.shape[first:])) * node.output.size == x.size
    return _chosen(node, "reduce", [x], kind=kind, width=width) if is_trailing and _is_in_rows(x, width) else None


def _log_softmax(node: Node) -> list[Node] | None:
    x = node.inputs[0]
    is_last = node.attributes.get("axis", 1 if node.opset < 13 else -1) in (-1, x.rank - 1)
    return _chosen(node, "softmax", [x], is_log=True) if is_last and _is_in_rows(x, x.shape[-1]) else None


def _instance_norm(node: Node) -> list[Node] | None:
    if not _is_in_rows(x := node.inputs[0], math.prod(x.shape[2:])) or node.attributes.keys() - {"epsilon"}:
        return None
    return _chosen(node, "instance_norm", list(node.inputs), **node.attributes)


def _pad(node: Node) -> list[Node] | None:
    x, widths, fill, axes = map(node.input, range(4))
    if not widths or axes or x.rank < 2 or (fill and fill.size != 1):
        return None
    pairs, mode = widths.array.reshape(2, -1).T, node.attributes.get("mode", "constant")
    if pairs[:-2].any() or pairs.min() < 0:
        return None
    settings: dict[str, Any] = {"constant_values": -1} if mode == "constant" else {}
    tables = [np.pad(np.arange(x.shape[axis]), pairs[axis], mode, **settings) for axis in (-2, -1)]
    return _picking(node, tables, fill)


def _resize(node: Node) -> list[Node] | None:
    x, attributes = node.inputs[0], {k: v for k, v in node.attributes.items() if k != "extrapolation_value"}
    if x.rank < 2 or "scales" in attributes or attributes.get("mode", "nearest") != "nearest":
        return None
    numbers: list[Any] = [value and value.array.tolist() for value in node.inputs[1:]]
    tables = [np.arange(size) for size in x.shape[-2:]]
    for axis, indices, weights, outside in samplings(x.shape, *numbers, opset=node.opset, **attributes):
        if axis < x.rank - 2 or weights is not None or outside is not None:
            return None
        tables[axis - x.rank] = indices[0]
    return _picking(node, tables, None)


def _picking(node: Node, tables: list[Array], fill: Value | None) -> list[Node] | None:
    if not _is_in_rows(x := node.inputs[0], len(tables[1])) or not _has_a_buffer(x):
        return None
    indices = [Value.of_array(table.astype(np.int32)) for table in tables]
    return _chosen(node, "pick", [x, *indices, fill or Value.of_array(np.zeros(1, np.float32))])


_OTHER_NAMES = {
    "GlobalAveragePool": "Mean",
    "GlobalMaxPool": "Max",
    "com.microsoft.FastGelu": "TanhGelu",
    "com.microsoft.Gelu": "Gelu",
    "com.microsoft.QuickGelu": "Swish",
}
_CHOOSERS: dict[str, Callable[[Node], list[Node] | None]] = {
    **dict.fromkeys([*functions.FORMULAS, *(kind for kind in _OTHER_NAMES if "Gelu" in kind)], _function),
    **dict.fromkeys([*(f"Reduce{kind}" for kind in rows.REDUCTIONS), "GlobalAveragePool", "GlobalMaxPool"], _reduction),
    **dict.fromkeys(("Add", "Div", "Mul", "Sub"), _in_float32),
    "Cast": _cast,
    "InstanceNormalization": _instance_norm,
    "LogSoftmax": _log_softmax,
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _resize,
}
