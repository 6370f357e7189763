"""On a GPU, replaces attention by one kernel.

result = softmax(epilogue(queries @ keys)) @ values
"""

from modelkiln.compiler.ir import Graph, Node
from modelkiln.kernels.cuda import attention, streamed_attention
from modelkiln.kernels.kernel import BYTES
from modelkiln.kernels.machine import Machine


def fuse_attention(graph: Graph, machine: Machine) -> Graph:
    def rewrite(last: Node) -> list[Node] | None:
        if not (scores := scores_of(last, graph, machine)):
            return None
        operands = {"operands": _operand_type(last, graph)}
        changes = {"inputs": [*scores.inputs, last.inputs[1]], "outputs": last.outputs, "attributes": operands}
        return [
            scores.absorbing(last.inputs[0].producer, last, kind="Attention", implementation="attention", **changes)
        ]

    return graph.rewritten(rewrite)


def _operand_type(last: Node, graph: Graph) -> str:
    return "float16" if graph.uses_float16 else last.output.dtype


def scores_of(last: Node, graph: Graph, machine: Machine) -> Node | None:
    """The product of queries and keys, if `last` is the product that ends an attention which our kernel can do."""
    if not machine.runs_cuda or last.kind != "MatMul" or not last.implementation:
        return None
    probabilities = last.inputs[0]
    softmax = probabilities.made_by("Softmax")
    if not softmax or not softmax.implementation or not probabilities.uses == softmax.inputs[0].uses == 1:
        return None
    scores = softmax.inputs[0].made_by("MatMul")
    if not scores or not scores.implementation or scores.inputs[0].dtype in BYTES:
        return None
    if scores.channel_axis != probabilities.rank - 1:
        return None
    have_same_heads = all(value.shape[:-2] == probabilities.shape[:-2] for value in (*scores.inputs, last.inputs[1]))
    is_streamed = streamed_attention.takes(
        _operand_type(last, graph), scores.inputs[0].shape[-1], last.output.shape[-1]
    )
    return scores if have_same_heads and (is_streamed or probabilities.shape[-1] <= attention.MOST_KEYS) else None
