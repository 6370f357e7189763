"""Fuses biases, batch norms, activations and residual sums into the epilogue of the kernel that makes their input."""

import functools
from collections.abc import Mapping

from modelkiln.compiler import epilogue_steps
from modelkiln.compiler.builder import Builder
from modelkiln.compiler.epilogue_steps import Dequantized
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.passes.fold_batch_norms import scale_and_shift
from modelkiln.compiler.passes.fuse_attention import scores_of
from modelkiln.compiler.quantization import encoding_of, quantized
from modelkiln.kernels.epilogue import SUM, Expression
from modelkiln.kernels.machine import Machine

# The most nodes in an activation that is written out.
_LONGEST_ACTIVATION = 12


def fuse_epilogues(graph: Graph, machine: Machine) -> Graph:
    positions = {node: position for position, node in enumerate(graph.nodes)}
    needs_no_buffer = functools.cache(lambda value: value.uses == 1 or _feeds_one_activation(value, positions))

    def rewrite(node: Node) -> list[Node] | None:
        # Any kernel can read a dequantized value's bytes, so another operand's kernel is the better choice.
        for value in () if node.implementation else sorted(filter(None, node.inputs[:2]), key=_is_dequantized):
            kernel, is_free = value.producer, _is_dequantized(value) or needs_no_buffer(value)
            # The attention kernel, which will replace its last product, has no epilogue of its own.
            if kernel and kernel.epilogue and is_free and not scores_of(kernel, machine):
                fused = _transposed(kernel, node) if node.kind == "Transpose" else _fused(kernel, node, machine)
                if fused:
                    node.output.is_channels_last = fused[-1].channel_axis != node.output.rank - 1
                    return fused
        return None

    return graph.rewritten(rewrite)


def _is_dequantized(value: Value) -> bool:
    return bool(value.producer and isinstance(value.producer.epilogue, Dequantized))


def _fused(kernel: Node, node: Node, machine: Machine) -> list[Node] | None:
    """A copy of the kernel that also does `node`. The original is dropped once all its readers are fused."""
    assert kernel.epilogue
    builder, given, epilogue = Builder(node), [value for value in node.inputs if value], None
    if "int" in kernel.output.dtype:
        is_widened = node.kind == "Cast" and node.output.dtype == "float32" and kernel.epilogue is SUM
        epilogue = SUM if is_widened else None
    elif node.kind == "QuantizeLinear":
        wanted = encoding_of(node) if machine.runs_c and node.inputs[0] is kernel.output else None
        epilogue = wanted and quantized(kernel.epilogue, wanted)
    elif node.inputs[0] is kernel.output and kernel.channel_axis == 1 and (folded := scale_and_shift(node)):
        epilogue = epilogue_steps.scaled_and_shifted(kernel.epilogue, *folded)
    elif (text := epilogue_steps.formula(node)) and all(value.dtype == kernel.output.dtype for value in given):
        operands = [_step_of(kernel, value) or value for value in given]
        others = [operand for operand in operands if isinstance(operand, Value)]
        if node.kind == "Add" and kernel.output.uses == 1 and others:
            epilogue = epilogue_steps.with_addend(builder, machine, kernel, others[0])
        else:
            epilogue = epilogue_steps.with_step(builder, machine, kernel, text, operands)
    if not epilogue:
        return None
    steps = [value.producer for value in given if value.producer and _step_of(kernel, value)]
    return [*builder.nodes, kernel.absorbing(*steps, node, outputs=node.outputs[:1], epilogue=epilogue)]


def _step_of(kernel: Node, value: Value) -> Expression | None:
    """The value as a step of the kernel's epilogue, if another copy of the same kernel makes it."""
    other = value.producer
    # Copies of a node share one list of inputs.
    is_copy = other and other.inputs is kernel.inputs and other.channel_axis == kernel.channel_axis
    return other.epilogue if other and is_copy and value.shape == kernel.output.shape else None


def _transposed(kernel: Node, node: Node) -> list[Node] | None:
    """Absorb a Transpose that moves only the channels, to the second or the last axis. The memory stays as it is."""
    order, rank = list(node.attributes.get("perm", ())), kernel.output.rank
    others = [axis for axis in order if axis != kernel.channel_axis]
    if sorted(order) != list(range(rank)) or others != sorted(others):
        return None
    axis = order.index(kernel.channel_axis)
    return [kernel.absorbing(node, outputs=node.outputs, channel_axis=axis)] if axis in (1, rank - 1) else None


def _feeds_one_activation(value: Value, positions: Mapping[Node, int]) -> bool:
    """Whether a value's readers are all elementwise and lead to one later value, as in a written-out SiLU or GELU."""
    inside: set[Value] = set()
    waiting: set[Node] = set()
    while len(inside) < _LONGEST_ACTIVATION and value.readers and not value.is_output:
        inside.add(value)
        waiting.update(value.readers)
        waiting.remove(node := min(waiting, key=positions.__getitem__))
        if not epilogue_steps.formula(node) or any(each.is_live and each not in inside for each in node.reads):
            return False
        if not waiting:
            return True
        value = node.output
    return False
