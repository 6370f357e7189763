"""After a failed check, finds the first node whose output differs from the oracle's."""

import numpy as np

from modelkiln.backends.tinygrad.internals import contract
from modelkiln.backends.tinygrad.internals.buffers import to_array, to_tensor
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.model.compile import device_settings
from modelkiln.backends.tinygrad.worker.model.program import Program
from modelkiln.onnx.arrays import in_whole_bytes
from modelkiln.onnx.order import needed_nodes
from modelkiln.oracles.calls import Call
from modelkiln.oracles.camera import picture_of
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
    program = Program(spec)
    nodes = {name: node for node in needed_nodes(program.model.graph) for name in node.outputs if name}
    inputs = {name: to_tensor(in_whole_bytes(array)) for name, array in call.inputs.items()}
    for name, camera in program.model.cameras.items():
        picture = to_array(program.frontend.intermediates(inputs, [name])[name].realize())
        if failure := judge_arrays(
            [{name: picture}], [{name: picture_of(camera, call.inputs[name])}], tolerance
        ).failure:
            return f'The first to diverge is the preprocess of input "{name}", where {failure.detail}'
    tensors = list(program.frontend.intermediates(inputs, list(nodes)).items())
    feeds, done = {**call.inputs, **program.constants}, 0
    while done < len(tensors):
        sizes = np.cumsum([tensor.nbytes() for _, tensor in tensors[done:]])
        batch = dict(tensors[done : done + max(int(np.searchsorted(sizes, _BATCH_BYTES)), 1)])
        wanted = intermediates(runtime, program.model, spec.source, feeds, list(batch))
        for name, tensor in batch.items():
            context.progress(f"comparing node {(done := done + 1)} of {len(tensors)}")
            # Realized in place, so that later nodes start from its buffer.
            computed = to_array(tensor if tensor.device is None else tensor.realize())
            if failure := judge_arrays([{name: computed}], [{name: np.asarray(wanted[name])}], tolerance).failure:
                return f"The first to diverge is {nodes[name].label}, where {failure.detail}"
    return "Run one at a time, every node agrees, so the fault lies in the fused kernels or in the stored file"
