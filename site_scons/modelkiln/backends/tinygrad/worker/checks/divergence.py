"""After a failed check, find the first node whose output differs from the oracle's."""

import numpy as np
from tinygrad import Tensor

from modelkiln.backends.tinygrad.internals import contract
from modelkiln.backends.tinygrad.internals.buffers import to_array
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.compile import device_settings, program_for
from modelkiln.backends.tinygrad.worker.onnx.scope import Item
from modelkiln.backends.tinygrad.worker.onnx.values import Value
from modelkiln.onnx.graph import Node
from modelkiln.oracles.calls import Call
from modelkiln.oracles.judge import judge_arrays
from modelkiln.oracles.probes import intermediates
from modelkiln.oracles.runtimes import Runtime
from modelkiln.oracles.tolerance import Tolerance
from modelkiln.workers.process import context

# The oracle returns this much at a time, and a search ends with the batch that holds a difference.
_BATCH_BYTES = 512 << 20


def first_divergence(spec: ModelSpec, runtime: type[Runtime], call: Call, tolerance: Tolerance) -> str:
    """A sentence that names the first node to differ from the oracle."""
    contract.assume_nothing_unless_probed()
    try:
        with device_settings():
            return _search(spec, runtime, call, tolerance)
    except Exception as error:  # The mismatch is the news; a failure to explain it must not hide it.
        return f"The nodes could not be compared one by one ({' '.join(str(error).split())[:200].rstrip('.')})"


def _search(spec: ModelSpec, runtime: type[Runtime], call: Call, tolerance: Tolerance) -> str:
    program = program_for(spec)
    traced: list[tuple[Node, str, Value]] = []

    def note(node: Node, name: str, item: Item) -> None:
        if isinstance(item, Value) and item.size and not item.is_on_host:
            traced.append((node, name, item))

    program({name: tensors.buffer(array) for name, array in call.inputs.items()}, note)
    feeds, done = {**call.inputs, **program.constants}, 0
    while done < len(traced):
        sizes = np.cumsum([value.size * value.tensor.dtype.itemsize for *_, value in traced[done:]])
        batch = traced[done : done + max(int(np.searchsorted(sizes, _BATCH_BYTES)), 1)]
        wanted = intermediates(runtime, program.model, spec.source, feeds, [name for _, name, _ in batch])
        for node, name, value in batch:
            context.progress(f"comparing node {(done := done + 1)} of {len(traced)}")
            verdict = judge_arrays([{name: _computed(value.tensor)}], [{name: np.asarray(wanted[name])}], tolerance)
            if verdict.failure:
                return f"The first to diverge is {node.label}, where {verdict.failure.detail}"
    return "Run one at a time, every node agrees, so the fault lies in the fused kernels or in the stored file"


def _computed(tensor: Tensor) -> np.ndarray:
    """Realize a tensor in place, so that later nodes start from its buffer."""
    return to_array(tensor if tensor.device is None else tensor.realize())
