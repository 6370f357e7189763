"""Chooses our kernels for the nodes between convolutions: pools, norms, resizes, pads and concatenations.

These kernels pay only when the input is already channels-last.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.compiler import epilogue_steps
from modelkiln.compiler.declining import choose_kernels, require, require_attributes
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.quantization import number, steps_behind
from modelkiln.compiler.resampling import samplings
from modelkiln.compiler.shapes import window_over
from modelkiln.kernels.cpu import images
from modelkiln.kernels.cuda import copies
from modelkiln.kernels.epilogue import SUM, Expression
from modelkiln.kernels.kernel import BYTES
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.window import Window
from modelkiln.onnx.arrays import Array

# The average pool keeps one running sum, which would lose accuracy over more cells than this.
_LARGEST_AVERAGE = 2048
_ONLY_ON_CPU = ("GroupNormalization", "InstanceNormalization")


def choose_image_kernels(graph: Graph, machine: Machine) -> Graph:
    def choose(node: Node) -> list[Node] | None:
        require(machine.runs_c or node.kind not in _ONLY_ON_CPU, "our kernel for it runs only on a CPU")
        candidates = node.inputs if node.kind == "Concat" else node.inputs[:1]
        require(any(value.is_channels_last for value in candidates), "its input is not channels-last")
        chosen = _concat(node, machine) if node.kind == "Concat" else _CHOOSERS[node.kind](node)
        return [_reading_bytes(replace(chosen, outputs=node.outputs[:1], channel_axis=1))]

    return choose_kernels(
        graph, machine, dict.fromkeys(("Concat", *_CHOOSERS), choose), takes_bytes=("Concat", "MaxPool")
    )


def _reading_bytes(node: Node) -> Node:
    """An average of dequantized values as the average of their bytes, which the epilogue then scales."""
    if node.implementation not in ("average_pool", "mean") or not (found := steps_behind(node.inputs[0])):
        return node
    steps, (scale, zero) = found
    return replace(node, inputs=[steps, *node.inputs[1:], zero], epilogue=Expression("{0} * {1}", (SUM, number(scale))))


def _require_two_dimensions(node: Node) -> None:
    require(node.inputs[0].rank == 4, "our kernel takes only two spatial axes")


def _pool_window(node: Node, placement: tuple[str, ...], *others: str) -> Window:
    _require_two_dimensions(node)
    require_attributes(node, (*placement, "kernel_shape", *others))
    given = {name: node.attributes[name] for name in placement if name in node.attributes}
    window = window_over(node.inputs[0].shape[2:], node.attributes["kernel_shape"], slack=None, **given)
    require(min(map(min, window.pads)) >= 0, "its padding is negative")
    return window


def _max_pool(node: Node) -> Node:
    window = _pool_window(node, ("auto_pad", "ceil_mode", "dilations", "pads", "strides"), "storage_order")
    return replace(node, attributes={"window": window}, implementation="max_pool")


def _average_pool(node: Node) -> Node:
    x, window = node.inputs[0], _pool_window(node, ("auto_pad", "ceil_mode", "pads", "strides"), "count_include_pad")
    require(math.prod(window.kernel) <= _LARGEST_AVERAGE, f"its window has more than {_LARGEST_AVERAGE} cells")
    counts = []
    for axis, (before, after) in enumerate(window.pads):
        starts, length = np.arange(node.output.shape[2 + axis]) * window.strides[axis] - before, x.shape[2 + axis]
        bounds = (-before, length + after) if node.attributes.get("count_include_pad") else (0, length)
        counts.append((starts + window.kernel[axis]).clip(*bounds) - starts.clip(*bounds))
    require((cells := np.outer(*counts)).all(), "one of its windows covers only padding")
    inputs = [x, Value.of_array(cells.astype(np.float32))]
    return replace(node, inputs=inputs, attributes={"window": window}, implementation="average_pool", epilogue=SUM)


def _mean(node: Node) -> Node:
    x = node.inputs[0]
    _require_two_dimensions(node)
    if node.kind == "ReduceMean":
        axes = sorted(axis % 4 for axis in np.ravel(node.setting(1, "axes", ())))
        require(axes == [2, 3] and node.output.rank == 4, "it is not a mean over each image's pixels")
    require(x.shape[1] <= images.MOST_CHANNELS, f"it has more than {images.MOST_CHANNELS} channels")
    return replace(node, inputs=[x], attributes={}, implementation="mean", epilogue=SUM)


def _norm(node: Node) -> Node:
    x, *parameters = node.inputs
    channels, groups = x.shape[1], node.attributes.get("num_groups", x.shape[1])
    require_attributes(node, ("epsilon", "num_groups", "stash_type"))
    require(channels <= images.MOST_CHANNELS, f"it has more than {images.MOST_CHANNELS} channels")
    require(channels % groups == 0, "its groups do not divide its channels")
    are_vectors = all(each.is_host_constant and each.shape in ((groups,), (channels,)) for each in parameters)
    require(are_vectors, "its scale or bias is computed in the graph")
    epilogue = epilogue_steps.affine(*(np.repeat(v.array.astype(np.float64), channels // v.size) for v in parameters))
    settings = {"groups": groups, "epsilon": node.attributes.get("epsilon", 1e-5)}
    return replace(node, inputs=[x], attributes=settings, implementation="group_norm", epilogue=epilogue)


def _resize(node: Node) -> Node:
    _require_two_dimensions(node)
    attributes = {name: value for name, value in node.attributes.items() if name != "extrapolation_value"}
    require("scales" not in attributes, "its scales are an attribute, as before opset 9")
    require(attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    numbers: list[Any] = [value and value.array.tolist() for value in node.inputs[1:]]
    found = list(samplings(node.inputs[0].shape, *numbers, opset=node.opset, **attributes))
    require(found and all(each.axis >= 2 for each in found), "it does not resize only the spatial axes")
    require(all(len(each.indices) <= images.MOST_TAPS for each in found), "each output blends too many inputs")
    return _resampling(node, {each.axis: (each.indices, each.weights) for each in found})


def _pad(node: Node) -> Node:
    """A Pad that repeats the image's own pixels is a resampling with no weights."""
    x, widths, _, axes = map(node.input, range(4))
    _require_two_dimensions(node)
    require(node.attributes.get("mode") in ("reflect", "edge", "wrap"), "it pads with a constant")
    pads = widths.array.tolist() if widths and not axes else []
    is_border = len(pads) == 8 and min(pads) >= 0 and not any(pads[:2] + pads[4:6]) and max(pads) < min(x.shape[2:])
    require(is_border, "it does not just add a border to the spatial axes")
    padded = functools.partial(np.pad, mode=node.attributes["mode"])
    return _resampling(node, {axis: (padded(np.arange(x.shape[axis]), pads[axis::4])[None], None) for axis in (2, 3)})


def _resampling(node: Node, by_axis: Mapping[int, tuple[Array, Array | None]]) -> Node:
    x, tables = node.inputs[0], list[Array]()
    for axis in (2, 3):
        indices, weights = by_axis.get(axis, (np.arange(x.shape[axis])[None], None))
        tables += [
            indices.astype(np.int32),
            (np.ones(indices.shape) if weights is None else weights).astype(np.float32),
        ]
    return replace(
        node, inputs=[x, *map(Value.of_array, tables)], attributes={}, implementation="resample", epilogue=SUM
    )


def _concat(node: Node, machine: Machine) -> Node:
    parts, (fewest, most) = node.inputs, (1, copies.MOST_PARTS) if machine.runs_cuda else (2, images.MOST_PARTS)
    require(node.attributes["axis"] % node.output.rank == 1, "it does not join channels")
    require(fewest <= len(parts) <= most, f"it does not have {fewest} to {most} parts")
    require(all(part.is_live and part.dtype == node.output.dtype for part in parts), "one of its parts is a constant")
    # A Reshape begins a shuffle of the channels, and tinygrad does the Concat and the shuffle in one kernel.
    require("Reshape" not in node.read_by, "a Reshape follows it")
    takes_epilogue = machine.runs_cuda and node.output.dtype not in BYTES
    return replace(node, implementation="concatenate", epilogue=SUM if takes_epilogue else None)


_CHOOSERS: dict[str, Callable[[Node], Node]] = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": _mean,
    "GroupNormalization": _norm,
    "InstanceNormalization": _norm,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "ReduceMean": _mean,
    "Resize": _resize,
    "Upsample": _resize,
}
