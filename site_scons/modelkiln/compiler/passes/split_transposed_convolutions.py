"""Rewrites a transposed convolution as ordinary convolutions, followed by a shuffle from channels to pixels.

An output pixel's *phase* is its position within a stride. The pixels of one phase form an ordinary convolution of the
input with a subset of the taps.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from modelkiln.compiler.builder import Builder, integers
from modelkiln.compiler.declining import choose_kernels, require, require_attributes
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.quantization import stored_floats
from modelkiln.compiler.shapes import split_padding
from modelkiln.compiler.weights import WeightLimits
from modelkiln.kernels.kernel import Shape
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.arrays import Array, numpy_dtype

_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "output_padding", "pads", "strides")


def split_transposed_convolutions(graph: Graph, machine: Machine) -> Graph:
    # The steps of an unrolled loop share their filters.
    filters, floats = functools.cache(_filters), functools.cache(stored_floats)
    split = functools.partial(_split, limits=WeightLimits(graph), filters=filters, floats=floats)
    return choose_kernels(graph, machine, {"ConvTranspose": split})


def _split(node: Node, limits: WeightLimits, filters: Callable[..., Value], floats: Callable[..., Value]) -> list[Node]:
    x, w, bias = node.inputs[0], floats(node.inputs[1]), node.input(2) and floats(node.inputs[2])
    rank, attributes, builder = x.rank - 2, node.attributes, Builder(node)
    require_attributes(node, _ATTRIBUTES)
    require(rank in (1, 2), "our kernels do not take a transposed convolution in three dimensions")
    is_plain = attributes.get("group", 1) == 1 and set(attributes.get("dilations", ())) <= {1}
    require(is_plain, "our kernels do not take a transposed convolution with groups or dilations")
    require(w.is_host_constant and (not bias or bias.is_host_constant), "its weights are computed in the graph")
    limits.require_rearrangeable(w)
    strides = tuple(attributes.get("strides") or [1] * rank)
    crops = _crops(node, strides)
    sizes = [max(-(-crop.stop // stride), size) for crop, stride, size in zip(crops, strides, x.shape[2:], strict=True)]
    images, channels, phases = x.shape[0], w.shape[1], list(itertools.product(*map(range, strides)))
    # Phases with equally many taps share a convolution. Zeros in place of missing taps would turn an infinity into NaN.
    groups: dict[Shape, list[Shape]] = {}
    for phase in phases:
        taps = tuple(len(range(*span)) for span in zip(phase, w.shape[2:], strides, strict=True))
        groups.setdefault(taps, []).append(phase)
    by_phase: dict[Shape, Value] = {}
    for taps, members in groups.items():
        if 0 in taps:  # the stride is longer than the window, so these pixels hold only the bias
            shape, blank = (images, *sizes, channels), bias or Value.of_array(np.zeros(1, numpy_dtype(x.dtype)))
            by_phase |= dict.fromkeys(members, builder.add("Expand", [blank, integers(shape)], shape))
            continue
        inputs = [
            x,
            filters(w, tuple(members), taps, strides),
            bias and Value.of_array(np.tile(bias.array, len(members))),
        ]
        pads = [*(count - 1 for count in taps), *(size - old for size, old in zip(sizes, x.shape[2:], strict=True))]
        joined = builder.channels_last(
            builder.add("Conv", inputs, (images, len(members) * channels, *sizes), pads=pads)
        )
        for i, phase in enumerate(members):
            by_phase[phase] = builder.slice(joined, rank + 1, range(i * channels, (i + 1) * channels))
    if len(groups) > 1:
        joined = builder.concat([by_phase[phase] for phase in phases], rank + 1)
    interleaved = [0, *(axis for i in range(rank) for axis in (1 + i, 1 + rank + i)), 2 * rank + 1]
    pixels = builder.transpose(builder.reshape(joined, (images, *sizes, *strides, channels)), interleaved)
    pixels = builder.reshape(pixels, (images, *np.multiply(sizes, strides).tolist(), channels))
    for axis, crop in enumerate(crops, 1):
        pixels = builder.slice(pixels, axis, crop)
    return builder.replacement(builder.channels_at(builder.store(pixels)))


def _crops(node: Node, strides: Shape) -> list[range]:
    """For each spatial axis, the part of the full result that the node's padding leaves."""
    rank, attributes = len(strides), node.attributes
    starts = (attributes.get("pads") or [0] * rank)[:rank]
    if (auto_pad := attributes.get("auto_pad", "NOTSET")).startswith("SAME"):
        spans = zip(node.inputs[1].shape[2:], attributes.get("output_padding") or [0] * rank, strides, strict=True)
        totals = [taps + extra - stride for taps, extra, stride in spans]
        require(min(totals) >= 0, "its padding is negative")
        starts = [split_padding(total, auto_pad)[0] for total in totals]
    require(min(attributes.get("pads") or [0]) >= 0, "its padding is negative")
    return [range(start, start + size) for start, size in zip(starts, node.output.shape[2:], strict=True)]


def _filters(w: Value, phases: Sequence[Shape], taps: Shape, strides: Shape) -> Value:
    """Weights of shape (inputs, outputs, *window) as those of a convolution: (phases x outputs, inputs, *taps)."""
    shape = (len(phases) * w.shape[1], w.shape[0], *taps)

    def load() -> Array:
        whole = w.array
        parts = [whole[(slice(None), slice(None), *map(slice, phase, [None] * 2, strides))] for phase in phases]
        return np.flip(np.concatenate(parts, 1).swapaxes(0, 1), tuple(range(2, len(shape))))

    return Value.constant(shape, w.dtype, load)
