"""Moves a quantizer in front of the nodes that only choose or rearrange dequantized values, so that those move bytes.

quantize(move(dequantize(x))) = move(quantize(dequantize(x))), which is move(x) if the two encodings are equal.
"""

from dataclasses import replace

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.quantization import Encoding, encoding_of, steps_behind
from modelkiln.kernels.machine import Machine

_MOVES = ("Concat", "Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def hoist_quantizers(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        wanted = encoding_of(node) if node.kind == "QuantizeLinear" else None
        if not wanted or not wanted.is_constant or not _is_moved_bytes(node.inputs[0]):
            return None
        builder = Builder(node)
        return builder.replacement(_as_bytes(builder, node.inputs[0], wanted))

    return graph.rewritten(rewrite) if machine.language else graph


def _moved_operands(node: Node) -> list[Value]:
    return list(node.inputs if node.kind == "Concat" else node.inputs[:1])


def _is_moved_bytes(real: Value, depth: int = 4) -> bool:
    if steps_behind(real):
        return True
    node = real.made_by(*_MOVES)
    if not node or not depth or real.uses > 1 or any(node.outputs[1:]):
        return False
    return all(_is_moved_bytes(each, depth - 1) for each in _moved_operands(node))


def _as_bytes(builder: Builder, real: Value, wanted: Encoding) -> Value:
    if found := steps_behind(real):
        is_equal = found[1].equals(wanted)
        return found[0] if is_equal else builder.add("QuantizeLinear", [real, *wanted], real.shape, wanted.zero.dtype)
    assert real.producer
    move, result = real.producer, Value(real.shape, wanted.zero.dtype, is_live=True)
    operands = [_as_bytes(builder, each, wanted) for each in _moved_operands(move)]
    builder.nodes.append(replace(move, inputs=[*operands, *move.inputs[len(operands) :]], outputs=[result]))
    return result
