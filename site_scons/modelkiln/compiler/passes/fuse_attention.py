"""On a GPU, replaces attention by one kernel.

result = softmax(epilogue(queries @ keys)) @ values

Exporters may cast the softmax's result, and may replace its NaN by zero, for a query whose keys are all masked.
"""

from typing import NamedTuple

from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.passes.choose_row_kernels import is_along_last_axis
from modelkiln.kernels.cuda import attention, streamed_attention
from modelkiln.kernels.machine import Machine

_FLOATS = ("float16", "float32")


class Attention(NamedTuple):
    """The nodes before an attention's last product."""

    scores: Node
    softmax: Node
    after_softmax: list[Node]


def fuse_attention(graph: Graph, machine: Machine) -> Graph:
    def rewrite(last: Node) -> list[Node] | None:
        if not (found := attention_before(last, graph, machine)):
            return None
        scores, softmax, others = found
        settings = {"operands": _operand_type(last, graph), "zeroes_nan": any(n.kind == "Where" for n in others)}
        changes = {"inputs": [*scores.inputs, last.inputs[1]], "outputs": last.outputs, "attributes": settings}
        return [scores.absorbing(softmax, *others, last, kind="Attention", implementation="attention", **changes)]

    return graph.rewritten(rewrite)


def _operand_type(last: Node, graph: Graph) -> str:
    return "float16" if graph.uses_float16 else last.output.dtype


def attention_before(last: Node, graph: Graph, machine: Machine) -> Attention | None:
    """None unless `last` is the product that ends an attention which our kernel can do."""
    if not machine.runs_cuda or last.kind != "MatMul" or not last.implementation:
        return None
    probabilities, others = _before_casts_and_guard(last.inputs[0])
    softmax = probabilities.made_by("Softmax")
    if not softmax or not is_along_last_axis(softmax) or softmax.inputs[0].uses > 1:
        return None
    if _is_read_elsewhere([softmax, *others]):
        return None
    scores = softmax.inputs[0].made_by("MatMul")
    if not scores or not scores.implementation or scores.inputs[0].dtype != last.output.dtype:
        return None
    if scores.channel_axis != probabilities.rank - 1 or last.inputs[0].shape != probabilities.shape:
        return None
    have_same_heads = all(value.shape[:-2] == probabilities.shape[:-2] for value in (*scores.inputs, last.inputs[1]))
    is_streamed = streamed_attention.takes(
        _operand_type(last, graph), scores.inputs[0].shape[-1], last.output.shape[-1]
    )
    fits = have_same_heads and (is_streamed or probabilities.shape[-1] <= attention.MOST_KEYS)
    return Attention(scores, softmax, others) if fits else None


def _is_read_elsewhere(nodes: list[Node]) -> bool:
    """Whether the nodes' results have more uses than those among the nodes and the one by the last product."""
    results = {node.output for node in nodes}
    among_nodes = sum(value in results for node in nodes for value in node.inputs)
    return sum(value.uses for value in results) > among_nodes + 1


def _before_casts_and_guard(value: Value) -> tuple[Value, list[Node]]:
    """The value before any casts between floats and any `Where(IsNaN(x), 0, x)`, and those nodes in their order."""
    nodes: list[Node] = []
    while node := value.made_by("Cast", "Where"):
        if node.kind == "Cast" and node.inputs[0].dtype in _FLOATS:
            nodes.insert(0, node)
        elif node.kind == "Where" and (test := _nan_test(*node.inputs)):
            nodes[:0] = [test, node]
        else:
            break
        value = node.inputs[-1]
    return value, nodes


def _nan_test(condition: Value, chosen: Value, x: Value) -> Node | None:
    test = condition.made_by("IsNaN")
    return test if test and test.inputs[0] is x and chosen.is_host_constant and not chosen.array.any() else None
