"""The order in which a graph's nodes run. Files are meant to list them sorted, but runtimes accept any order."""

from modelkiln.base.errors import KilnError
from modelkiln.onnx.graph import Graph, Node


def needed_nodes(graph: Graph) -> list[Node]:
    """The nodes that the outputs depend on, each after its producers, otherwise in the file's order."""
    producers = {name: node for node in graph.nodes for name in node.outputs if name}
    before = {node: [producers[name] for name in node.reads() if name in producers] for node in graph.nodes}
    needed: set[Node] = set()
    stack = [producers[port.name] for port in graph.outputs if port.name in producers]
    while stack:
        if (node := stack.pop()) not in needed:
            needed.add(node)
            stack += before[node]
    placed: dict[Node, None] = {}
    entered: set[Node] = set()
    stack = [node for node in reversed(graph.nodes) if node in needed]
    while stack:
        node = stack[-1]
        # A subgraph may reuse the name of its own node's output.
        waiting = [other for other in before[node] if other not in placed and not (other is node and node.subgraphs)]
        if not waiting:
            placed[stack.pop()] = None
        elif node in entered:
            raise KilnError(f"{node.label} depends on its own output", "Export the model again")
        else:
            entered.add(node)
            stack += waiting
    return list(placed)


def check_connected(graph: Graph, outer: set[str]) -> None:
    known = outer | {"", *graph.weights, *(port.name for port in graph.inputs)}
    known.update(name for node in graph.nodes for name in node.outputs)
    for node in needed_nodes(graph):
        for name in node.inputs:
            if name not in known:
                raise KilnError(f'{node.label} reads "{name}", which nothing produces', "Export the model again")
        for subgraph in node.subgraphs:
            check_connected(subgraph, known)
    for port in graph.outputs:
        if port.name not in known:
            raise KilnError(f'nothing produces the output "{port.name}"', "Export the model again")
