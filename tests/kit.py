"""Small real models and warps, and a real tinygrad tree that misbehaves to order."""

import os

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper

from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.recipes.warp import WarpRecipe
from tests.support import copy_tree

WARP = ("warp", "--frame", "64x48", "--warp-to", "32x16")
FRAME = Nv12.for_camera(64, 48)


def weights(seed):
    random = np.random.default_rng(seed)
    return random.standard_normal((24, 20), np.float32), random.standard_normal(20, np.float32)


def write_model(path, seed=0, external=None, last="Relu"):
    """y = last(x @ w + b). With `external`, the weights lie in a file of that name."""
    nodes = [("MatMul", ["x", "w"], ["p"]), ("Add", ["p", "b"], ["s"]), (last, ["s"], ["y"])]
    graph = helper.make_graph(
        [helper.make_node(*node) for node in nodes],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 24))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, 20))],
        [numpy_helper.from_array(array, name) for name, array in zip("wb", weights(seed), strict=True)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    if external:
        (path.parent / external).unlink(missing_ok=True)  # onnx would append
    onnx.save(model, path, save_as_external_data=bool(external), location=external, size_threshold=0)
    return path


def model_result(seed, x):
    w, b = weights(seed)
    return np.maximum(x @ w + b, 0)


def model_recipe(output, source, target=None, **more):
    return ModelRecipe(output=output, source=source, target=target or Target("cpu"), **more)


def warp_recipe(output, size=(32, 16), target=None, **more):
    return WarpRecipe(output=output, target=target or Target("cpu"), warp=Warp(FRAME, size), **more)


_HOOK = """

_plain_prepare = _prepare_jit_inputs
def _prepare_jit_inputs(*arguments):
  import os, signal, sys, time
  if os.path.exists({orders!r}) and "modelkiln.backends.tinygrad.worker.probe" not in sys.modules:
    compiling = "modelkiln.backends.tinygrad.internals.counts" in sys.modules
    with open({orders!r}) as file: exec(file.read(), {{**globals(), **locals()}})
  return _plain_prepare(*arguments)
"""


def obedient_tree(folder, orders):
    """Runs the code in `orders`, which is in no key, whenever a function is captured or a capture is called."""
    with open(copy_tree(folder) / "tinygrad/engine/jit.py", "a") as file:
        file.write(_HOOK.format(orders=str(orders)))
    return folder


def processes_in(folder):
    """Workers keep the working directory of the build that started them, even once it has died."""
    return [
        process
        for process in psutil.process_iter(["cwd", "status"])
        if process.pid != os.getpid()
        and process.info["status"] != psutil.STATUS_ZOMBIE
        and f"{process.info['cwd']}/".startswith(f"{folder}/")
    ]


def leftovers(*folders):
    """Temporary files and locks."""
    found = [path for folder in folders for path in folder.rglob("*")]
    return [
        p for p in found if p.name.endswith(("kiln-tmp", ".tmp", ".lock")) or p.parent.name in (".unfinished", "locks")
    ]
