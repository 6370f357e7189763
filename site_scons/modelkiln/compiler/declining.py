"""How a pass says that none of our kernels fits a node. tinygrad then generates that node's code."""

from collections.abc import Callable, Collection, Mapping, Sequence

from modelkiln.compiler.ir import Graph, Node
from modelkiln.kernels.kernel import BYTES
from modelkiln.kernels.machine import Machine

# Our CUDA kernels count elements in 32 bits.
_TOO_LARGE_ON_GPU = 1 << 30


class Declined(Exception):
    """Its argument is the reason, which `inspect` and `bench` show."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def require_attributes(node: Node, known: Collection[str]) -> None:
    unknown = sorted(node.attributes.keys() - set(known))
    require(not unknown, f"our kernel does not take the attribute {', '.join(unknown)}")


def kernel_types(graph: Graph, machine: Machine) -> tuple[str, ...]:
    """The element types that our kernels take in this graph."""
    if not machine.language or (graph.uses_float16 and not machine.has_float16):
        return ()
    return ("float32", "float16") if machine.has_float16 else ("float32",)


def choose_kernels(
    graph: Graph,
    machine: Machine,
    choosers: Mapping[str, Callable[[Node], Sequence[Node] | None]],
    takes_bytes: Collection[str] = (),
    has_more_outputs: bool = False,
) -> Graph:
    """Rewrite each live node with the chooser for its kind. If the chooser declines, note the reason on the node.

    `takes_bytes` names the kinds whose first operand may hold 8-bit integers.
    """

    def choose(node: Node) -> Sequence[Node] | None:
        outputs = node.outputs if has_more_outputs else node.outputs[:1]
        if node.kind not in choosers or node.implementation or not any(each and each.is_live for each in outputs):
            return None
        try:
            _require_supported(node, graph, machine, BYTES if node.kind in takes_bytes else ())
            is_used = any(value and value.uses for value in node.outputs[len(outputs) :])
            require(not is_used, "more than its first output is used")
            return choosers[node.kind](node)
        except Declined as reason:
            node.why_no_kernel = str(reason)
            return None

    return graph.rewritten(choose)


def _require_supported(node: Node, graph: Graph, machine: Machine, more_types: Collection[str]) -> None:
    x = node.inputs[0]
    require(machine.language, machine.why_no_kernels)
    is_half = x.dtype == "float16" or graph.uses_float16
    cause = "this CPU level has no float16 instructions" if is_half else f"our kernels do not take {x.dtype}"
    require(x.dtype in (*kernel_types(graph, machine), *more_types), cause)
    require(x.is_live, "its first operand is a constant")
    # Before opset 13, a Resize has an empty tensor for each input that it leaves out.
    operands = [*filter(None, (node.output, *node.inputs[: 1 if node.kind == "Resize" else None]))]
    require(all(value.size for value in operands), "one of its tensors is empty")
    is_too_large = machine.runs_cuda and any(value.size >= _TOO_LARGE_ON_GPU for value in operands)
    require(not is_too_large, "one of its tensors has 2^30 elements or more")
