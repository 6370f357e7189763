"""Prints the counts of tinygrad's own runner for an ONNX file, or those of a pickle that a plain script wrote."""

import json
import pickle
import runpy
import sys
import tempfile
from pathlib import Path

import onnx
from tinygrad import Tensor, TinyJit
from tinygrad.engine import realize
from tinygrad.nn.onnx import OnnxRunner, onnx_ops

from modelkiln.backends.tinygrad.internals.counts import count


class AnyGroupSize(dict):
    """Spares the peer its search, which takes most of a minute and changes no count."""

    def get(self, key):
        return (1, 1, 1)


def from_runner(path):
    model = onnx.load(path)
    for node in model.graph.node:
        node.domain = ""
    del model.opset_import[1:]
    onnx_ops["Contiguous"] = Tensor.contiguous
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        runner = OnnxRunner(file.name)

        def step(**inputs):
            """State is updated in place, as the device's loop needs, by tinygrad's own `assign`."""
            results = runner(inputs)
            state = {name: results.pop(f"next_{name}") for name in inputs if f"next_{name}" in results}
            outputs = [result.contiguous() for result in results.values()]
            # An update that reads its own state needs a temporary anyway, and tinygrad cannot narrow and pad at once.
            updates = [inputs[name].assign(new.contiguous().cast(inputs[name].dtype)) for name, new in state.items()]
            Tensor.realize(*outputs, *updates)
            return outputs

        run = TinyJit(step, prune=True)
        for _ in range(2):
            ports = runner.graph_inputs.items()
            run(**{name: Tensor.zeros(port.shape, dtype=port.dtype).contiguous().realize() for name, port in ports})
    return run


def from_script(script):
    sys.argv.pop(0)
    sys.path.insert(0, str(Path(script).parent))
    runpy.run_path(script, run_name="__main__")
    return pickle.loads(Path(sys.argv[-1]).read_bytes())


realize.local_size_cache = AnyGroupSize()
print(json.dumps(count((from_script if sys.argv[1].endswith(".py") else from_runner)(sys.argv[1]))))
