"""Run a user's script, once to capture what it describes and once more to check the result."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes.jobs import ScriptSpec
from modelkiln.backends.tinygrad.worker.any_script import note_installed_imports
from modelkiln.backends.tinygrad.worker.capture.captures import Capture
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.receipt import Check
from modelkiln.workers.process import context


def make(script: ScriptSpec) -> tuple[dict[Any, Any], Json]:
    preloaded = set(sys.modules)
    artifact = _entries(script)
    specs: Json = {}
    for key, entry in artifact.items():
        if isinstance(entry, Capture):
            ports = {name: getattr(entry, name) for name in ("input_specs", "output_specs") if hasattr(entry, name)}
            specs[key if isinstance(key, str) else repr(key)] = ports
            with _naming(key):
                artifact[key] = entry.trace()
    note_installed_imports(preloaded)
    return artifact, {"captures": specs}


def check(loaded: Mapping[Any, Any], script: ScriptSpec) -> list[Check]:
    checks = []
    for key, entry in _entries(script).items():
        if isinstance(entry, Capture):
            with _naming(key):
                checks += entry.check(loaded[key], str(key))
        elif hasattr(entry, "captured"):
            checks.append(Check(str(key), "not run", f"{key} is a bare TinyJit, not a modelkiln.Capture"))
    return checks


def _entries(script: ScriptSpec) -> dict[Any, Any]:
    path, name = str(script.script), script.function
    spec = importlib.util.spec_from_loader("user_script", loader := SourceFileLoader("user_script", path))
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        raise KilnError(f"has no function {name}()", "Define it, or name another with function=.", Path(path))
    entries = function(**script.files, **script.keywords)
    if isinstance(entries, Capture):
        outputs = {"output_specs": entries.output_specs} if hasattr(entries, "output_specs") else {}
        metadata = getattr(entries, "metadata", {})
        return {"metadata": metadata, "run": entries, "input_specs": entries.input_specs, **outputs}
    if not isinstance(entries, dict) or not any(
        isinstance(e, Capture) or hasattr(e, "captured") for e in entries.values()
    ):
        raise KilnError(f"{name}() gave no capture", "Return a modelkiln.Capture, or a dict with some.", Path(path))
    return dict(entries)


@contextlib.contextmanager
def _naming(key: Any) -> Iterator[None]:
    context.progress(str(key))
    try:
        yield
    except KilnError as error:
        raise error.about(f"entry {key!r}") from None
