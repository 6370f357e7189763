"""Call a function that the user names as FILE:FUNCTION: a fork's loader, or a script's check."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.workers.process import context

# A loader whose first parameter has one of these names gets the open file, as openpilot's `load_oob(f)` expects.
OPEN_FILE_NAMES = ("f", "fh", "fp", "fileobj", "stream")


def function_in(file: Path, name: str) -> Callable[..., Any]:
    """Import the file. Its own imports may come from its folder, the top of the project and the compiler tree."""
    assert context.tracer is not None
    sys.path += [str(file.parent), os.getcwd(), context.tracer.path_of("compiler ")]
    loader = SourceFileLoader(f"user_{file.stem}", str(file))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    context.tracer.note(str(file), installed_too=True)
    with context.noting_installed_imports():
        loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise KilnError(f"{display_path(file)} has no function {name}()", "Define it, or name another.")
    return function


def load_with(loader: Sequence[Any], artifact: Path) -> Any:
    """What the user's loader makes of a file. As in openpilot, it may leave a retargetable file to its caller."""
    file, name = loader
    load = function_in(file, name)
    try:
        if next(iter(inspect.signature(load).parameters), None) not in OPEN_FILE_NAMES:
            return load(artifact)
        with open(artifact, "rb") as stream:
            return load(stream)
    except Exception as error:
        detail = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise KilnError(
            f"{display_path(file)}:{name} cannot load it ({detail})",
            "Nothing was published. Check that container= and abi= are those that this loader reads.",
        ) from error
