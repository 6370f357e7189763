"""Chooses our kernel for each MatMulNBits, and packs its weights."""

import functools
from dataclasses import replace

import numpy as np

from modelkiln.compiler import epilogue_steps
from modelkiln.compiler.builder import Builder
from modelkiln.compiler.declining import choose_kernels, require
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.weights import WeightLimits
from modelkiln.kernels.cpu import low_bit
from modelkiln.kernels.epilogue import SUM
from modelkiln.kernels.machine import Machine
from modelkiln.onnx.arrays import Array

# From this `accuracy_level` on, the model asks only for float16 or less.
_ROUNDS_FROM = 2


def choose_low_bit_kernels(graph: Graph, machine: Machine) -> Graph:
    if not machine.runs_c:
        return graph
    limits, packed = WeightLimits(graph), functools.cache(_packed)

    def choose(node: Node) -> list[Node]:
        a, codes, scales, zeros, groups, bias = map(node.input, range(6))
        depth, channels, length = (node.attributes[name] for name in ("K", "N", "block_size"))
        bits, blocks, builder = node.attributes.get("bits", 4), -(-depth // length), Builder(node)
        require(all(each.is_host_constant for each in node.inputs[1:] if each), "its weights are computed in the graph")
        require(not groups and (not zeros or zeros.dtype == "uint8"), "it has g_idx, or zero points that are floats")
        require(bits in (2, 4, 8) and length % 16 == 0, "its blocks or codes have an unusual size")
        require(codes.size * 8 == channels * blocks * length * bits and a.shape[-1] == depth, "its sizes do not agree")
        limits.require_small_enough(codes)
        may_round = node.attributes.get("accuracy_level", 0) >= _ROUNDS_FROM and length <= low_bit.LONGEST_BLOCK
        form = low_bit.form_for(machine, a.size // depth, bits, length, may_round)
        padded = builder.pad(builder.reshape(a, (-1, depth)), [(0, 0), (0, blocks * length - depth)])
        chosen = replace(
            node,
            inputs=[padded, *packed(form, channels, codes, scales, zeros)],
            attributes={"form": form, "channels": channels},
            implementation="low_bit_product",
            epilogue=epilogue_steps.affine(bias=bias.array.astype(np.float64)) if bias else SUM,
            channel_axis=node.output.rank - 1,
        )
        return [*builder.nodes, chosen]

    return choose_kernels(graph, machine, {"com.microsoft.MatMulNBits": choose})


def _packed(form: low_bit.Form, channels: int, codes: Value, scales: Value, zeros: Value | None) -> list[Value]:
    panels, blocks = -(-channels // form.panel), scales.size // channels
    by_block = (panels, blocks, form.panel)

    def zero_bytes() -> Array:
        assert zeros
        split = zeros.array.reshape(channels, -1, 1) >> np.arange(0, 8, form.bits) & (1 << form.bits) - 1
        return np.asarray(form.in_panels(split.reshape(channels, -1)[:, :blocks]), np.uint8)

    shape = (panels, codes.size // channels // 4, form.panel)
    return [
        Value.constant(shape, "int32", lambda: form.packed(codes.array.reshape(channels, -1))),
        Value.constant(by_block, scales.dtype, lambda: form.in_panels(scales.array.reshape(channels, -1))),
        *([Value.constant(by_block, "uint8", zero_bytes)] if zeros else []),
    ]
