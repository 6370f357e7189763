"""A checkout that holds real QCOM pickles, and a compiler tree whose GPU is a fake."""

import contextlib
import importlib.util
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from modelkiln.frontends.cli.main import main
from tests.support import copy_tree, need

TREE = "tinygrad_repo"
ARTIFACTS = ("models/warp.pkl", "models/net.pkl")
WARP = ("warp", "--frame", "64x48", "--warp-to", "32x16", "--border-fill", "16", "--transform-device", "NPY")
RUNTIME = "tinygrad/runtime/ops_qcom.py"

# The hardware that we lack: QCOM opens, and runs each kernel's UOps on the host. Like a device, it has no onnxruntime.
FAKE_GPU = """
FAULTY = False
class QCOMDevice:
  def __new__(cls, device):
    from modelkiln.backends.tinygrad.internals import tuned_kernels
    from modelkiln.backends.tinygrad.worker.adreno import stand_in
    tuned_kernels.stripped = lambda program: program
    sys.modules["onnx"] = sys.modules["onnxruntime"] = None
    stand_in.install()
    run = stand_in.HostReplay.__call__
    def faulty(self, *buffers, **launch):
      run(self, *buffers, **launch)
      buffers[0][3] ^= 0x20
    if FAULTY: stand_in.HostReplay.__call__ = faulty
    return stand_in.StandIn(device)
"""


def write_model(path, seed=0):
    """A padded convolution, which uses images, and a reduction, which uses shared memory and barriers."""
    random = np.random.default_rng(seed)
    weights = {"filter": (8, 4, 3, 3), "dense": (512, 4)}
    nodes = [
        helper.make_node("Conv", ["x", "filter"], ["convolved"], pads=[1] * 4),
        helper.make_node("Sigmoid", ["convolved"], ["squashed"]),
        helper.make_node("Flatten", ["squashed"], ["flat"]),
        helper.make_node("MatMul", ["flat", "dense"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 4, 8, 8))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, 4))],
        [numpy_helper.from_array(random.normal(0, 0.3, shape).astype("f"), name) for name, shape in weights.items()],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def linked_copy(source, destination):
    """Cheap enough for each test. Change its files with `rewrite`, never in place."""
    return shutil.copytree(source, destination, copy_function=os.link, dirs_exist_ok=True)


def rewrite(path, change):
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(change(data))


def append(path, text):
    rewrite(path, lambda data: data + text.encode())


def quietly(session, *arguments):
    """The command line, for fixtures that outlive a test."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert not main([*map(str, arguments)], session)
    return out.getvalue()


def warp_command(top=Path(), target="qcom-ir3"):
    return [*WARP, "--output", top / ARTIFACTS[0], "--target", target, "--compiler-tree", top / TREE]


def model_command(top=Path(), target="qcom-ir3"):
    files = (top / "models/net.onnx", top / ARTIFACTS[1])
    return ["model", *files, "--container", "frames", "--target", target, "--compiler-tree", top / TREE]


def device_checkout(tmp_path_factory, session):
    """A tree with the fake GPU, a model, both artifacts, and `package`, which holds them."""
    top = tmp_path_factory.getbasetemp() / "device"  # one a process, for every folder of tests
    if not (top / "package").exists():
        need(importlib.util.find_spec("tinymesa"), "needs tinymesa")
        append(copy_tree(top / TREE) / RUNTIME, FAKE_GPU)
        write_model(top / "models/net.onnx")
        quietly(session, *warp_command(top))
        quietly(session, *model_command(top))
        quietly(session, "package", "record", top / "package", *(top / name for name in ARTIFACTS), "--checkout", top)
    return top


def edit_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    rewrite(path, lambda _: json.dumps(document).encode())


def receipt_of(path):
    return json.loads(Path(f"{path}.receipt.json").read_text())


def checks_of(path):
    return {check["name"]: check for check in receipt_of(path)["checks"]}
