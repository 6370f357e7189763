"""In a GPU's pipelined product, replaces the steps that depend on one quantizer's byte alone by a table of results.

A quantized SiLU has three quantizers and a sigmoid. Our own kernel fills the table, once, so the bits stay the same.
"""

from dataclasses import replace

import numpy as np

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.quantization import quantized_type
from modelkiln.kernels.epilogue import SUM, Expression, looked_up
from modelkiln.kernels.machine import Machine

# Fewer steps are quicker to compute than to look up.
_FEWEST_STEPS = 7


def tabulate_activations(graph: Graph, machine: Machine) -> Graph:
    def rewrite(node: Node) -> list[Node] | None:
        if not node.epilogue or not str(node.implementation).startswith("pipelined"):
            return None
        for byte in (part for part in node.epilogue.parts if quantized_type(part)):
            if len(steps := _steps_from(byte, node.epilogue)) >= _FEWEST_STEPS:
                builder, every_byte = Builder(node), np.arange(256, dtype=np.uint8).view(quantized_type(byte))
                table = builder.add("Identity", [Value.of_array(every_byte)], (256,), "float32", axis=0)
                builder.nodes[-1].implementation = "elementwise"
                builder.nodes[-1].epilogue = steps[-1].replacing(byte, SUM)
                return [
                    *builder.nodes,
                    replace(node, epilogue=node.epilogue.replacing(steps[-1], looked_up(table, byte))),
                ]
        return None

    return graph.rewritten(rewrite)


def _steps_from(byte: Expression, epilogue: Expression) -> list[Expression]:
    """The parts that need the byte, and beside it only stored numbers that are the same for all elements."""
    steps, constants = [byte], set[Expression]()
    for part in epilogue.parts:
        if part is SUM or (part.array is not None and (part.text != "{array}[0]" or part.array.is_live)):
            continue
        if constants.issuperset(part.arguments):
            constants.add(part)
        elif all(each in constants or each in steps for each in part.arguments):
            steps.append(part)
    return steps
