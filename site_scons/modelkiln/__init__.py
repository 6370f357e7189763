"""Compile ONNX models and camera warps into verified tinygrad pickles and TensorRT plans."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelkiln.backends.tensorrt.runtime.load import load_plan
    from modelkiln.backends.tinygrad.recipes.geometry import Nv12
    from modelkiln.backends.tinygrad.recipes.target import Target
    from modelkiln.backends.tinygrad.runtime.load import alias, load
    from modelkiln.backends.tinygrad.runtime.session import Session, run
    from modelkiln.backends.tinygrad.worker.bounded_wait.rewrite import harden
    from modelkiln.backends.tinygrad.worker.capture.captures import Capture
    from modelkiln.base.errors import KilnError
    from modelkiln.cameras.options import Frame, Preprocess
    from modelkiln.frontends.scons.tool import exists, generate

__version__ = "0.1.0"
__all__ = [
    "Capture",
    "Frame",
    "KilnError",
    "Nv12",
    "Preprocess",
    "Session",
    "Target",
    "alias",
    "exists",
    "generate",
    "harden",
    "load",
    "load_plan",
    "run",
]

# Imported on first use: workers have no SCons, and a device that only loads needs no build code.
_HOMES = {
    "backends.tensorrt.runtime.load": ("load_plan",),
    "backends.tinygrad.recipes.geometry": ("Nv12",),
    "backends.tinygrad.recipes.target": ("Target",),
    "backends.tinygrad.runtime.load": ("alias", "load"),
    "backends.tinygrad.runtime.session": ("Session", "run"),
    "backends.tinygrad.worker.bounded_wait.rewrite": ("harden",),
    "backends.tinygrad.worker.capture.captures": ("Capture",),
    "base.errors": ("KilnError",),
    "cameras.options": ("Frame", "Preprocess"),
    "frontends.scons.tool": ("exists", "generate"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"modelkiln.{module}"), name)
    raise AttributeError(f"modelkiln has no {name!r}. It has: {', '.join(__all__)}.")
