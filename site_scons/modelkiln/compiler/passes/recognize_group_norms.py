"""Replaces a group normalization as PyTorch exports it.

result = reshape(instance_norm(reshape(x, (images, groups, -1)), scale, bias), x.shape)
"""

from modelkiln.compiler.declining import kernel_types
from modelkiln.compiler.ir import Graph, Node
from modelkiln.kernels.machine import Machine

# In this operator set, GroupNormalization has one scale and one bias for each group.
_OPSET = 18


def recognize_group_norms(graph: Graph, machine: Machine) -> Graph:
    def rewrite(last: Node) -> list[Node] | None:
        if last.kind != "Reshape" or not (norm := last.inputs[0].made_by("InstanceNormalization")):
            return None
        grouped, scale, bias = norm.inputs
        if not (first := grouped.made_by("Reshape")) or grouped.dtype not in kernel_types(graph, machine):
            return None
        x, groups = first.inputs[0], grouped.shape[1]
        if x.shape != last.output.shape or not x.size or min(x.rank, grouped.rank) < 3:
            return None
        if grouped.shape[0] != x.shape[0] or x.shape[1] % groups or not x.is_live:
            return None
        changes = {"inputs": [x, scale, bias], "attributes": {**norm.attributes, "num_groups": groups}}
        return [norm.absorbing(first, last, kind="GroupNormalization", outputs=last.outputs, opset=_OPSET, **changes)]

    return graph.rewritten(rewrite) if machine.runs_c else graph
