"""The receipt's account of a model's kernels, which `inspect` and `bench` show."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals.launch import kernel_in
from modelkiln.backends.tinygrad.worker.model.program import Program
from modelkiln.compiler import report
from modelkiln.compiler.ir import Value
from modelkiln.core.job import Json

# This keeps a receipt small, whatever the model's size.
_MOST_NODES = 20_000


class KernelReport:
    def __init__(self, program: Program) -> None:
        self._program = program
        # The tensors into which the capture writes its outputs.
        self.outputs: Mapping[str, Tensor] = {}
        # The AST and the ONNX nodes of each launch in a call.
        self._launches: list[tuple[Any, list[str]]] = []

    def observe(self, constant: Sequence[Any], live: Sequence[Any]) -> None:
        """Take note of a trace's calls, before any of them runs."""
        from modelkiln.backends.tinygrad.internals.constant_folding import buffer_under

        if not (emitted := self._program.last_call.emitted):
            return
        tensors = [(value, traced.tensor) for value, traced in emitted.values.items() if traced.has_tensor]
        stored: dict[Hashable, list[Value]] = {}
        for value, tensor in (
            *tensors,
            *((value, self.outputs[name]) for name, value in emitted.graph.outputs.items()),
        ):
            if (buffer := buffer_under(tensor)) is not None:
                stored.setdefault(buffer, []).append(value)
        calls = (*constant, *live)
        launches = [report.Launch(c.arguments if kernel_in(c.ast) else (), c.reads, c.writes) for c in calls]
        nodes = report.nodes_of(emitted.graph, launches, stored)[len(constant) :]
        self._launches = [(call.ast, each) for call, each in zip(live, nodes, strict=True)]
        emitted.values.clear()  # they would keep the originals of rearranged weights in memory

    def details(self) -> Json:
        if not (emitted := self._program.last_call.emitted):
            return {}
        kernels: dict[str, Json] = {}
        if self._launches:
            from modelkiln.backends.tinygrad.internals.kernel_cache import installed
            from modelkiln.backends.tinygrad.internals.tuned_kernels import TunedKernels

            for ast, nodes in self._launches:
                if isinstance(installed, TunedKernels) and (name := installed.name_of(ast)):
                    entry = kernels.setdefault(name, {"name": name, "launches": 0, "nodes": {}})
                    entry["launches"] += 1
                    entry["nodes"] |= dict.fromkeys(nodes)
        declined = report.declined(
            emitted.graph, {node for ast, nodes in self._launches if kernel_in(ast) for node in nodes}
        )
        most = max(_MOST_NODES // max(len(kernels) + len(declined), 1), 1)
        return {
            "kernels": [{**entry, "nodes": [*entry["nodes"]][:most]} for entry in kernels.values()],
            "declined": [{"reason": reason, "nodes": nodes[:most]} for reason, nodes in declined.items()],
        }
