"""Chooses our kernel for each product of floats and quantized weights, and packs those weights.

That is a MatMulNBits, or the same written as a MatMul whose weights alone are dequantized.
"""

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
from modelkiln.onnx.graph import BITS

# From this `accuracy_level` on, the model asks only for float16 or less.
_ROUNDS_FROM = 2
_CODES = ("int4", "uint4", "int8", "uint8")
# Weights with one scale for a whole channel are cut into blocks of this length.
_LENGTH = 64


def choose_low_bit_kernels(graph: Graph, machine: Machine) -> Graph:
    if not machine.runs_c:
        return graph
    limits, packed, in_blocks = WeightLimits(graph), functools.cache(_packed), functools.cache(_in_blocks)

    def choose(node: Node) -> list[Node]:
        a, codes, scales, zeros, groups, bias = map(node.input, range(6))
        depth, channels, length = (node.attributes[name] for name in ("K", "N", "block_size"))
        bits, blocks, builder = node.attributes.get("bits", 4), -(-depth // length), Builder(node)
        require(all(each.is_host_constant for each in node.inputs[1:] if each), "its weights are computed in the graph")
        require(not groups and (not zeros or zeros.dtype == "uint8"), "it has g_idx, or zero points that are floats")
        require(bits in (2, 4, 8) and length % 16 == 0, "its blocks or codes have an unusual size")
        require(
            codes.size * 8 == channels * blocks * length * bits and a.shape[-1:] == (depth,), "its sizes do not agree"
        )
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

    def choose_dequantized(node: Node) -> list[Node] | None:
        if not (source := node.inputs[1].made_by("DequantizeLinear")) or not (found := in_blocks(source)):
            return None
        return choose(replace(node, inputs=[node.inputs[0], *found[0]], attributes=found[1]))

    return choose_kernels(graph, machine, {"com.microsoft.MatMulNBits": choose, "MatMul": choose_dequantized})


def _in_blocks(node: Node) -> tuple[list[Value], dict[str, int]] | None:
    """A dequantized matrix as MatMulNBits has it: the codes, scales and zero points, and the attributes."""
    steps, scale, zero = map(node.input, range(3))
    if steps.rank != 2 or steps.dtype not in _CODES or not all(each.is_host_constant for each in node.inputs if each):
        return None
    length, axis = node.attributes.get("block_size", 0), node.attributes.get("axis", 1) % 2
    if scale.dtype != node.output.dtype or (scale.size > 1 and axis != (0 if length else 1)):
        return None
    (depth, channels), bits, length = steps.shape, BITS[steps.dtype], length or _LENGTH
    blocks, offset = -(-depth // length), 0 if steps.dtype.startswith("u") else 1 << bits - 1

    def by_block(array: Array) -> Array:
        return np.broadcast_to(array, (blocks, channels)).T

    def as_bytes(numbers: Array, count: int) -> Array:
        """`count` bytes for each channel."""
        codes = np.zeros((channels, count * 8 // bits), np.uint8)
        codes[:, : numbers.shape[1]] = numbers.astype(np.int16) + offset
        return np.asarray(codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4)

    zeros, sizes = zero.array if zero else np.zeros(()), (blocks * length * bits // 8, -(-blocks * bits // 8))
    inputs = [
        Value.constant((channels, sizes[0]), "uint8", lambda: as_bytes(steps.array.T, sizes[0])),
        Value.constant((channels, blocks), scale.dtype, lambda: by_block(scale.array)),
        Value.constant((channels, sizes[1]), "uint8", lambda: as_bytes(by_block(zeros), sizes[1])),
    ]
    is_centred = offset and not zeros.astype(np.int16).any()
    return inputs[: 2 if is_centred else 3], {"K": depth, "N": channels, "bits": bits, "block_size": length}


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
