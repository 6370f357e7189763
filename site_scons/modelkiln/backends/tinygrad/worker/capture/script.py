"""Run a user's script, once to capture what it describes and once more to check the result."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.backends.tinygrad.recipes.jobs import ScriptSpec
from modelkiln.backends.tinygrad.worker.any_script import note_inputs
from modelkiln.backends.tinygrad.worker.capture.captures import Capture
from modelkiln.backends.tinygrad.worker.jits.watch import Watch
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.receipt import Check
from modelkiln.workers.process import context

if TYPE_CHECKING:
    from modelkiln.backends.tinygrad.worker.jits.record import Link


def make(script: ScriptSpec) -> tuple[dict[Any, Any], Json]:
    note_inputs(script.files.values())
    with context.noting_installed_imports():
        made = _traced(script)
    assert context.activity is not None
    context.activity.refuse_side_files(script.script.name)
    return made


def _traced(script: ScriptSpec) -> tuple[dict[Any, Any], Json]:
    artifact = _entries(script)
    specs: Json = {}
    for key, entry in artifact.items():
        if isinstance(entry, Capture):
            ports = {name: getattr(entry, name) for name in ("input_specs", "output_specs") if hasattr(entry, name)}
            specs[key if isinstance(key, str) else repr(key)] = ports
            with _naming(key):
                artifact[key] = entry.trace()
    return artifact, {"captures": specs}


def check(loaded: Mapping[Any, Any], script: ScriptSpec) -> list[Check]:
    from modelkiln.backends.tinygrad.worker.capture.replay import check_function
    from modelkiln.backends.tinygrad.worker.jits import record, replay

    watch = Watch(list(script.files.values())).install()
    entries, checks, links = _entries(script), list[Check](), list[record.Link]()
    for key, entry in entries.items():
        if isinstance(entry, Capture):
            with _naming(key):
                checks += entry.check(loaded[key], str(key)) or [check_function(entry, loaded[key], str(key))]
    # What the script captured itself starts from the state that the file holds.
    bare = captures_in({key: loaded[key] for key, entry in entries.items() if not isinstance(entry, Capture)})
    for capture in bare.values():
        watch.note_state(capture)
    references = list(record.references(watch, script.checking, links))
    checks += [replay.check_capture(bare[key], key, references, watch.obstacles)[0] for key in bare]
    unvouched = {key: entry for key, entry in entries.items() if isinstance(entry, Capture) and entry.checked_calls}
    if unvouched and record.can_compare_models(watch, script.checking):
        links += _with_models_apart(unvouched, _entries(script), watch)
    return [*checks, *(record.check_models(watch, script.checking, links) if bare or unvouched else ())]


def _with_models_apart(checked: Mapping[Any, Capture], fresh: Mapping[Any, Any], watch: Watch) -> Iterator["Link"]:
    """Repeat the first calls of each function. `fresh` has the same functions, with their state at its start."""
    from modelkiln.backends.tinygrad.worker.capture.replay import call
    from modelkiln.backends.tinygrad.worker.jits.record import OBSERVED_CALLS, Link

    for key, capture in checked.items():
        inputs, results = zip(*capture.checked_calls[:OBSERVED_CALLS], strict=True)
        with _naming(key), watch.observing():
            apart = [call(fresh[key].function, fresh[key], arrays) for arrays in inputs]
        yield Link(results, apart)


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
