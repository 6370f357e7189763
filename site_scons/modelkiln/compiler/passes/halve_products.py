"""With `precision="fp16"`, gives float16 operands to the float32 products that tinygrad generates."""

import functools
from dataclasses import replace

from modelkiln.compiler.builder import Builder
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.compiler.passes.pack_weights import packed_constant
from modelkiln.compiler.weights import WeightLimits
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import Packing


def halve_products(graph: Graph, machine: Machine) -> Graph:
    if not graph.uses_float16:
        return graph
    limits = WeightLimits(graph)
    halved_constant = functools.cache(
        lambda value: packed_constant(value, Packing(tuple(range(value.rank))), "float16")
    )

    def halved(builder: Builder, value: Value) -> Value:
        if value.is_host_constant and not limits.obstacle(value):
            return halved_constant(value)
        converted = builder.convert(value, "float16")
        return builder.store(converted) if value.is_live else converted

    def rewrite(node: Node) -> list[Node] | None:
        if node.kind not in ("Conv", "Gemm", "MatMul") or node.implementation or not node.output.is_live:
            return None
        if node.inputs[0].dtype != "float32" or not all(value.size for value in node.reads):
            return None
        builder = Builder(node)
        inputs = [*(halved(builder, value) for value in node.inputs[:2]), *node.inputs[2:]]
        return [*builder.nodes, replace(node, kind=f"modelkiln.Half{node.kind}", inputs=inputs)]

    return graph.rewritten(rewrite)
