"""Run any script as `python script.py ...` would, and collect its outputs. Nothing here imports tinygrad."""

import atexit
import gc
import os
import shutil
import sys
import threading
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.redirect import Redirection
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError, error_text
from modelkiln.base.paths import display_path
from modelkiln.core.probes import PROBES
from modelkiln.workers.process import context, probing

# The key has the versions of these, or of the library that brings them.
VERSIONED = {"google", "ml_dtypes", "modelkiln", "numpy", "onnx", "onnxruntime", "tinygrad", "typing_extensions"}
_LOG_TAIL = 2000


def run_any_script(task: jobs.RunAnyScript) -> list[str]:
    tracer = context.tracer
    assert tracer is not None
    name, places = task.script.name, side_by_side(task.outputs, context.scratch / "outputs")
    joined = {path: context.scratch / f"input-{n}" for n, path in enumerate(task.inputs) if not path.exists()}
    for path, copy in joined.items():
        chunks.joined_sha256(path, copy)
    for path in task.inputs:
        if path.suffix == ".py":
            tracer.note(str(path), installed_too=True)
    published, plain_stat = {path: _stamp(path, os.stat) for path in task.outputs}, os.stat
    os.chdir(task.folder)
    # Programs that the script starts get the same tinygrad.
    os.environ["PYTHONPATH"] = os.pathsep.join([str(task.folder), tracer.path_of("compiler ")])
    redirection, watcher, preloaded = Redirection(places, joined), _Watcher(), set(sys.modules)
    words = [_staged(word, Redirection(places, {})) for word in task.arguments]
    redirection.install()
    probing.install(tracer)  # again, as it must be called by the script itself to count
    sys.addaudithook(watcher.audit)
    atexit._clear()  # those of the server that forked us
    run_as_main(str(task.script), words)
    _end_as_python_does(redirection)

    note_installed_imports(preloaded)
    watcher.settle_reads(redirection)
    for (path, place), destination in zip(places.items(), task.staged, strict=True):
        if _stamp(path, plain_stat) != published[path]:
            raise KilnError(
                f"{name} wrote {display_path(path)} in place, through native code or another program",
                "Pass it the path as ${TARGETS[n]}.",
            )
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
    kept = [Path(path) for path in sorted(watcher.made) if os.path.isfile(path)]
    return [
        display_path(p) for p in kept if p.is_relative_to(task.folder) and not p.is_relative_to(context.scratch.parent)
    ]


def side_by_side(outputs: Sequence[Path], top: Path) -> dict[Path, Path]:
    """A place under `top` for each output. It keeps its name and its neighbours, from which scripts derive paths."""
    folders = list(dict.fromkeys(path.parent for path in outputs))
    for number in range(len(folders)):
        (top / str(number)).mkdir(parents=True)
    return {path: top / str(folders.index(path.parent)) / path.name for path in outputs}


def run_as_main(script: str, arguments: Sequence[str]) -> None:
    assert context.tracer is not None
    sys.argv = [script, *arguments]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    main.__file__ = script
    try:
        exec(context.tracer.load_code(script), vars(main))
    except SystemExit as stop:
        if stop.code:
            said = f": {text}" if isinstance(stop.code, int) and (text := _last_words()) else ""
            cause = f"{os.path.basename(script)} stopped with {stop.code!r}{said}"
            raise KilnError(cause, "MODELKILN_DEBUG=1 shows its output.") from None


def _end_as_python_does(redirection: Redirection) -> None:
    """A script's threads, exit handlers and finalizers may still have a part of its outputs to write."""
    threading._shutdown()  # type: ignore[attr-defined]  # unlike a join, it also stops idle executors
    atexit._run_exitfuncs()
    redirection.flush()  # first, as the collector may close a file before its buffer
    sys.modules["__main__"] = types.ModuleType("__main__")
    gc.collect()
    redirection.flush()


def note_installed_imports(preloaded: set[str]) -> None:
    """Depend on the files of installed packages whose versions the key lacks."""
    assert context.tracer is not None
    for name in sys.modules.keys() - preloaded:
        package, file = name.partition(".")[0], getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if file and package not in VERSIONED and package not in sys.stdlib_module_names:
            context.tracer.note(file, installed_too=True)


class _Watcher:
    """Sees what the tracer cannot tell: which files the script made itself, and whether it started another Python."""

    def __init__(self) -> None:
        self.made: set[str] = set()
        self._read: set[str] = set()
        self._commands: list[str] = []

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if not arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                self._read.add(path)
            elif path not in self._read:
                self.made.add(path)
        elif event in ("subprocess.Popen", "os.posix_spawn", "os.system"):
            command = arguments[0 if event == "os.system" else 1]
            words = map(os.fsdecode, command if isinstance(command, list | tuple) else [command])
            self._commands += [part for word in words for part in (word, *word.split())]

    def settle_reads(self, redirection: Redirection) -> None:
        tracer = context.tracer
        assert tracer is not None
        if any(os.path.basename(word).startswith("python") or word.endswith(".py") for word in self._commands):
            # Its reads are not traced, so all of tinygrad counts, and each file on its command line.
            for path in (*map(str, Path(tracer.path_of("compiler tinygrad")).rglob("*.py")), *self._commands):
                if os.path.isfile(path) and (not os.access(path, os.X_OK) or path.endswith(".py")):
                    tracer.note(path)
        # Its outputs and its temporary files are no inputs.
        for fact in list(tracer.reads):
            probe, _, rest = fact.partition(" ")
            path = os.path.normpath(tracer.path_of(rest if probe in PROBES else fact))
            if path in self.made or redirection.target_of(path) != path:
                del tracer.reads[fact]


def _staged(word: str, outputs: Redirection) -> str:
    """An argument that names an output names its staging place, so that any program can write there."""
    flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
    return f"{flag}{equals}{outputs.target_of(value)}"


def _stamp(path: Path, stat: Any) -> tuple[int, ...] | None:
    try:
        found = stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _last_words() -> str:
    """The end of the job's log, where argparse and its like say what was wrong."""
    sys.stderr.flush()
    try:
        tail = os.pread(2, _LOG_TAIL, max(0, os.fstat(2).st_size - _LOG_TAIL))
    except OSError:
        return ""
    return error_text("".join(tail.decode(errors="replace").strip().splitlines()[-1:]))
