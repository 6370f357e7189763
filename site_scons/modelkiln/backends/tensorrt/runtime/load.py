"""`modelkiln.load_plan`. It has never run on a GPU: the tests use a fake that is held to NVIDIA's bindings."""

import os
from pathlib import Path
from typing import Any

from modelkiln.backends.tensorrt.runtime.api import Api
from modelkiln.backends.tensorrt.runtime.cuda import Gpu
from modelkiln.backends.tensorrt.runtime.deployed import Built
from modelkiln.backends.tensorrt.runtime.engine import deserialize, refit
from modelkiln.backends.tensorrt.runtime.packages import TF32_OVERRIDE
from modelkiln.backends.tensorrt.runtime.plugin_loading import load_plugins, require_creators
from modelkiln.backends.tensorrt.runtime.plugins import code_sha256, module_places, plugin_kind
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError, about
from modelkiln.base.files import sha256_bytes, sha256_file
from modelkiln.core.codec import decode
from modelkiln.core.receipt import Receipt, read_receipt


def load_plan(path: str | os.PathLike[str]) -> Any:
    """Load a TensorRT plan, after checking it and this machine against its receipt.

    `path` is the plan, whole or in chunks, with its receipt beside it. Its plugins are checked and loaded, and a
    stripped plan is refitted from its ONNX file. Returns TensorRT's `ICudaEngine`, or raises `KilnError`.
    """
    plan = Path(path).absolute()
    chunks.parts(plan)
    receipt = read_receipt(plan)
    with about(plan):
        if receipt.backend != "tensorrt":
            raise KilnError(f"is a {receipt.kind}, not a TensorRT plan", "Use modelkiln.load")
        with chunks.open_joined(plan) as file:
            data = file.read()
        if sha256_bytes(data) != receipt.artifact.sha256:
            raise KilnError("does not match its receipt", "Copy or build it again")
        if failed := [check for check in receipt.checks if check.status == "failed"]:
            raise KilnError(f"failed its check at {failed[0].name}", "Build it again")
        return _engine(plan, data, receipt)


def _engine(plan: Path, data: bytes, receipt: Receipt) -> Any:
    built, settings = Built(receipt, plan, chunks.joined_sha256), receipt.details["settings"]
    if (here := os.environ.get(TF32_OVERRIDE)) != built.tf32_override:
        raise KilnError(
            f"will not run here: {TF32_OVERRIDE} was {built.tf32_override or 'unset'} at the build, "
            f"and is {'unset' if here is None else here}",
            "Make them equal; the build's comes from tf32_override",
        )
    onnx, plugins = decode([receipt.recipe["onnx"], receipt.recipe["plugins"]], lambda _: dict, plan.parent)
    plugins = built.find_plugins(plugins, lambda name: code_sha256(module_places(name), sha256_file))
    api = Api(built.package, loads_only=True)
    built.check_tensorrt(api.package, api.version)
    built.check_gpu(gpu := Gpu().describe())
    load_plugins(api, [(plugin_kind(plugin), str(plugin)) for plugin in plugins])
    require_creators(api, receipt.details["plugins"])
    engine = deserialize(api, data, settings, f"on {gpu['name']} with {api}")
    if settings["strip_weights"]:
        onnx, no_onnx = built.find_onnx(onnx)
        if onnx is None:
            raise KilnError(f"a stripped plan needs its weights, and {no_onnx}")
        refit(api, engine, onnx)
    return engine
