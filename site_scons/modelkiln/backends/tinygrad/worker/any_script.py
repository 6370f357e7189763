"""Run any script as `python script.py ...` would, and collect its outputs. Nothing here imports tinygrad."""

import atexit
import contextlib
import gc
import os
import runpy
import shutil
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from modelkiln.backends.tinygrad.internals.kernel_cache import KernelCache
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.jits.watch import Watch
from modelkiln.backends.tinygrad.worker.redirect import Redirection, side_by_side
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError, error_text
from modelkiln.base.paths import display_path
from modelkiln.onnx.preflight import parse
from modelkiln.workers.process import context

_LOG_TAIL = 2000


def run_any_script(task: jobs.RunAnyScript) -> jobs.ScriptRun:
    tracer, activity = context.tracer, context.activity
    assert tracer is not None and activity is not None
    name, outputs = getattr(task.script, "name", str(task.script)), task.files.outputs
    places = side_by_side(outputs, context.scratch / "outputs")
    joined = joined_copies(task.inputs)
    note_inputs(task.inputs)
    activity.protect(outputs)
    os.chdir(task.folder)
    # Programs that the script starts get the same tinygrad.
    search_path = [str(task.folder), tracer.path_of("compiler "), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    redirection = Redirection(places, joined, task.folder if task.is_trial else None)
    watch = Watch(list(task.inputs)).install() if task.checking else Watch()
    cache = KernelCache(task.kernel_scope or "")
    if task.kernel_scope:
        cache.install()
    words = [_staged(word, Redirection(places, {})) for word in task.arguments]
    redirection.install()
    atexit._clear()  # those of the server that forked us
    with tracer.noting_installed_imports(), _naming_refused_writes(name):
        run_as_main(task.script, words)
        # A script's threads, exit handlers and finalizers may still have a part of its outputs to write.
        threading._shutdown()  # type: ignore[attr-defined]  # unlike a join, it also stops idle executors
    # Before the exit handlers, which close tinygrad's devices.
    run = _check_in_this_process(watch, task.checking) if task.checking and watch.has_pickled else jobs.ScriptRun()
    watch.forget()
    with tracer.noting_installed_imports():
        _end_as_python_does(redirection)

    redirection.forget_reads(activity.made.__contains__)  # its outputs and its temporary files are no inputs
    for (path, place), destination in zip(places.items(), task.files.staged, strict=True):
        if not chunks.exists(place):
            raise KilnError(f"{name} did not write {display_path(path)}", "Check its outputs and arguments.")
        if chunks.manifest_path(place).exists():
            chunks.joined_sha256(place, destination)
            for part in (*chunks.chunks_beside(place), chunks.manifest_path(place)):
                part.unlink()
            place.unlink(missing_ok=True)
        elif place.is_symlink() or place.stat().st_nlink > 1:  # perhaps to a source, which must not be published
            shutil.copyfile(place, destination)
            place.unlink()
        else:
            place.rename(destination)
    if lost := sorted(file.name for folder in {p.parent for p in places.values()} for file in folder.iterdir()):
        raise KilnError(f"{name} also wrote {lost[0]} beside its outputs", "List that file among them.")
    if not task.is_trial:
        activity.refuse_side_files(name, outputs)
    return replace(run, has_pickled=watch.has_pickled, kernels={"generated": cache.generated, "reused": cache.reused})


def note_inputs(paths: Iterable[Path]) -> None:
    """Depend on the Python files among a script's inputs, and on the external weights of the ONNX files."""
    assert context.tracer is not None
    for path in paths:
        if path.suffix == ".py":
            context.tracer.note(str(path), installed_too=True)
        elif path.suffix.lower() == ".onnx":
            with contextlib.suppress(KilnError):  # the script may know better what to make of it
                for name in parse(path).external_files:
                    context.tracer.note(str(path.parent / name))


@contextlib.contextmanager
def _naming_refused_writes(script: str) -> Iterator[None]:
    """Fail if a program's write to a published file was refused. This error replaces any that the refusal caused."""
    assert context.activity is not None
    try:
        yield
    finally:
        context.activity.settle()
        for path in context.activity.refused:
            raise jobs.written_in_place(script, Path(path))


def joined_copies(paths: Sequence[Path]) -> dict[Path, Path]:
    """A whole copy of each of these files that exists only in chunks."""
    joined = {path: context.scratch / f"input-{n}" for n, path in enumerate(paths) if not path.exists()}
    for path, copy in joined.items():
        chunks.joined_sha256(path, copy)
    return joined


def _check_in_this_process(watch: Watch, checking: jobs.Checking) -> jobs.ScriptRun:
    from modelkiln.backends.tinygrad.worker.jits import record, replay

    print("modelkiln: the script has ended, and its functions run again for the check", flush=True)
    links: list[record.Link] = []
    functions = replay.store(record.references(watch, checking, links))
    checks = record.check_models(watch, checking, links)
    return jobs.ScriptRun(True, functions, watch.obstacles, checks)


def run_as_main(script: Path | str, arguments: Sequence[str]) -> None:
    """Run a file, or with a name that is no `Path` a module."""
    assert context.tracer is not None
    sys.argv = [str(script), *arguments]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    try:
        if isinstance(script, Path):
            main.__file__ = str(script)
            if str(script.parent) not in sys.path:  # a script in the compiler tree has no import root of its own
                sys.path.insert(0, str(script.parent))
            exec(context.tracer.load_code(str(script)), vars(main))
        else:
            runpy._run_module_as_main(script)  # type: ignore[attr-defined]  # it is what `python -m` calls
    except SystemExit as stop:
        if isinstance(stop.__context__, runpy._Error):  # type: ignore[attr-defined]
            fix = "Name it as `python -m` would at the top of the project."
            raise KilnError(f"the module {script} cannot be run ({stop.__context__})", fix) from None
        if stop.code:
            said = f": {text}" if isinstance(stop.code, int) and (text := _last_words()) else ""
            cause = f"{os.path.basename(script)} stopped with {stop.code!r}{said}"
            raise KilnError(cause, "--verbose or MODELKILN_VERBOSE=1 shows its output.") from None


def _end_as_python_does(redirection: Redirection) -> None:
    atexit._run_exitfuncs()
    redirection.flush()  # first, as the collector may close a file before its buffer
    sys.modules["__main__"] = types.ModuleType("__main__")
    gc.collect()
    redirection.flush()


def _staged(word: str, outputs: Redirection) -> str:
    """An argument that names an output names its staging place, so that any program can write there."""
    flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
    return f"{flag}{equals}{outputs.target_of(value)}"


def _last_words() -> str:
    """The end of the job's log, where argparse and its like say what was wrong."""
    sys.stderr.flush()
    try:
        tail = os.pread(2, _LOG_TAIL, max(0, os.fstat(2).st_size - _LOG_TAIL))
    except OSError:
        return ""
    return error_text("".join(tail.decode(errors="replace").strip().splitlines()[-1:]))
