"""The warps and models that the build and run-time benchmarks share."""

import itertools
import os
import platform
import shutil
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

from modeld.cameras import CAMERAS, DRIVING_SIZE, MONITORING_SIZE
from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.core.job import Json
from tools import fetch, resnet18_onnx

HERE = Path(__file__).absolute().parent
ROOT = HERE.parent.parent
PLAIN, TUNING = HERE / "plain", HERE / "tuning"
TOKENS = 128
# The layers of a Go1 walking policy.
POLICY_WIDTHS = (48, 512, 256, 128, 12)


def warps() -> dict[str, Warp]:
    found = {}
    for width, height in CAMERAS:
        frame = Nv12.for_camera(width, height)
        found[f"driving_warp_{width}x{height}"] = Warp(frame.planes_only(), DRIVING_SIZE, "yuv420", frames=2)
        found[f"dm_warp_{width}x{height}"] = Warp(frame, MONITORING_SIZE, border_fill=16, transform_device="NPY")
    return found


def warp_arguments(warp: Warp) -> list[str]:
    """As both `modelkiln warp` and the plain script take them."""
    options = {
        "frame": ",".join(map(str, vars(warp.frame).values())),
        "warp-to": "x".join(map(str, warp.size)),
        "layout": warp.layout,
        "frames": warp.frames,
        "border-fill": warp.border_fill,
        "transform-device": warp.transform_device,
    }
    return [word for name, value in options.items() if value is not None for word in (f"--{name}", str(value))]


def warp_declarations() -> str:
    """The four warps, as lines of an SConstruct that has `env` and `Nv12`."""
    return "".join(f"env.TinygradWarp('{name}.pkl', **{vars(warp)!r})\n" for name, warp in warps().items())


def copy_compiler_tree(checkout: Path, tree: Path | None = None) -> None:
    ignored = shutil.ignore_patterns("__pycache__", ".git")
    shutil.copytree(tree or fetch.fetch("tinygrad"), checkout / "tinygrad_repo", ignore=ignored)


def resnet18_weights() -> Path:
    return fetch.fetch("resnet18") / "model.safetensors"


def write_resnet18(path: Path) -> None:
    resnet18_onnx.convert(resnet18_weights(), path)


def write_minilm(path: Path) -> None:
    """With its shapes fixed, which the plain script needs."""
    import onnx

    model = onnx.load(fetch.fetch("minilm") / "model.onnx")
    for port in (*model.graph.input, *model.graph.output):
        for dimension, size in zip(port.type.tensor_type.shape.dim, (1, TOKENS), strict=False):
            dimension.dim_value = size
    onnx.save(model, path)


def write_policy(path: Path) -> None:
    import numpy as np
    import onnx

    random, lines = np.random.default_rng(0), ["h0 = Identity(x)"]
    weights: dict[str, np.ndarray] = {}
    for i, shape in enumerate(itertools.pairwise(POLICY_WIDTHS)):
        weights |= {f"w{i}": random.standard_normal(shape) / shape[0] ** 0.5, f"b{i}": random.standard_normal(shape[1])}
        lines += [f"z{i} = Gemm(h{i}, w{i}, b{i})", f"s{i} = Sigmoid(z{i})", f"h{i + 1} = Mul(z{i}, s{i})"]
    ports = f"(float[1,{POLICY_WIDTHS[0]}] x) => (float[1,{POLICY_WIDTHS[-1]}] y)"
    body = " ".join([*lines[:-2], f"y = Tanh(z{i})"])
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> policy {ports} {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w.astype("f4"), name) for name, w in weights.items())
    onnx.save(model, path)


def clean_environment() -> dict[str, str]:
    unwanted = ("MODELKILN_", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    return {**inherited, "PYTHONPATH": os.pathsep.join([str(ROOT / "site_scons"), *filter(None, sys.path)])}


def plain_settings(target_name: str, tree: Path | None = None) -> dict[str, str]:
    """What today's SConscripts set, with the compilers that modelkiln finds. With a tree, as that tree spells it."""
    from modelkiln.app.variables import open_session
    from modelkiln.backends.tinygrad.recipes.older_trees import adapt_settings
    from modelkiln.backends.tinygrad.recipes.target import Target
    from modelkiln.toolchain.compiler_tree import find_tree
    from modelkiln.toolchain.compilers import find_clang, find_llvm
    from modelkiln.toolchain.interpreter import find_interpreter

    target = Target(target_name)
    settings = dict(target.all_settings)
    with open_session({**clean_environment(), "MODELKILN_CACHE": "off"}, jobs=1) as session:
        interpreter = find_interpreter(None, session)
        if target.device == "CPU":
            llvm = find_llvm(interpreter, session)
            settings |= find_clang(interpreter, session).environment
            settings |= {"DEV": "CPU:LLVM", **llvm.environment} if llvm else {"DEV": "CPU"}
        if tree:
            adapt_settings(find_tree(tree.absolute(), interpreter, session), settings, {}, target, session)
            settings["PYTHONPATH"] = os.pathsep.join([str(tree.absolute()), clean_environment()["PYTHONPATH"]])
    return settings


def provenance() -> Json:
    installed = {package.name.lower() for package in metadata.distributions()}
    libraries = ("tinygrad", "numpy", "onnx", "onnxruntime", "opencv-python-headless", "torch", "scons")
    processors = [line.partition(":")[2].strip() for line in _output("lscpu").splitlines() if "Model name" in line]
    return {
        "date": time.strftime("%Y-%m-%d"),
        "commit": _output("git", "-C", str(ROOT), "describe", "--always", "--dirty"),
        "cpu": processors[0] if processors else platform.processor(),
        "cores": os.cpu_count(),
        "gpu": _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
        "python": platform.python_version(),
        "libraries": {name: metadata.version(name) for name in libraries if name in installed},
    }


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
