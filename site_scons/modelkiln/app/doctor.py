"""Find the tools that a build would use, and try them on a small warp."""

import dataclasses
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modelkiln.app.plan_tools import tensorrt_findings
from modelkiln.app.variables import local_store, memory_budget
from modelkiln.backends.tinygrad.internals.contract import COSTS
from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.backends.tinygrad.recipes.host import find_host
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.recipes.warp import WarpRecipe
from modelkiln.base.errors import KilnError
from modelkiln.base.quantities import format_size
from modelkiln.core.pipeline import build
from modelkiln.core.session import Session

_WITHOUT = {
    "onnx": "a few operators need it, and a build that meets one names it",
    "onnxruntime": "to check models here, run `modelkiln expect` elsewhere and give its file as expected= (--expected)",
}


def findings(target: Target, session: Session) -> Iterator[tuple[str, str]]:
    """The rows of `modelkiln doctor`. The first problem raises `KilnError`."""
    yield "target", target.name
    yield "memory", f"{format_size(memory_budget(session.variables))} for compiles"
    yield "cache", _cache_state(session)
    yield from tensorrt_findings(target.python, session)
    host = find_host(target, session)
    environment, interpreter = host.runtime.environment, host.interpreter
    yield "python", f"{interpreter.version} at {interpreter.executable}"
    yield "tinygrad", str(host.tree.folder)
    for name, reason in host.off.items():
        yield "off", f"{name}: {COSTS[name]} ({reason})"
    for name, value in host.facts.items():
        tag, _, tool = name.partition(" ")
        if tag in ("toolchain", "hardware"):
            yield tool, " ".join(word for word in value.split() if len(word) != 64) or "present"
    # What a user's own loader needs to find the same tools.
    names = [name for name in ("DEV", "CC", "MODELKILN_ZIG", "LLVM_PATH", "NVRTC_PATH") if name in environment]
    yield "settings", shlex.join(f"{name}={environment[name]}" for name in names)
    for library in ("numpy", "onnx", "onnxruntime"):
        found = [version for name, version in interpreter.facts(library).items() if "Python" not in name]
        if not found and library not in _WITHOUT:
            raise KilnError(f"{library} is not installed for that Python", f"Run `pip install {library}`.")
        yield library, found[0] if found else f"not installed: {_WITHOUT[library]}"
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        warp = Warp(Nv12.for_camera(64, 48), (32, 16))
        recipe = WarpRecipe(output=Path(folder, "trial.pkl"), target=target, warp=warp)
        outcome = build(recipe, dataclasses.replace(session, stores=()))
    yield "trial", outcome.status


def _cache_state(session: Session) -> str:
    if (store := local_store(session.variables)) is None:
        return "off"
    nearest = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    return f"{store.root.parent}{'' if nearest.is_dir() and os.access(nearest, os.W_OK) else ' (not writable)'}"
