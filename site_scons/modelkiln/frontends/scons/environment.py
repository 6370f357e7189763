"""Read paths, targets and sessions out of a construction environment."""

import atexit
import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import SCons.Node.FS
from SCons.Script import ARGUMENTS, GetOption

from modelkiln.app.variables import CROSS_BUILD, choose_python, choose_target, chosen_tools, open_session
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base.chunks import manifest_path, parts
from modelkiln.base.errors import KilnError
from modelkiln.core import requirements
from modelkiln.core.session import Session, print_line

# These belong to a target, so environments that differ only in them share a session.
_PER_TARGET = {
    f"MODELKILN_{name}"
    for name in ("TARGET", "COMPILER_TREE", "PYTHON", "DRIVER", "FLAGS", "CPU", "BOUNDED_WAIT", "COMSTR")
}
_SESSION_PATHS = ("MODELKILN_CACHE", "MODELKILN_SIGNING_KEY", "MODELKILN_TRUSTED_KEYS")

_sessions: dict[frozenset[tuple[str, str]], Session] = {}
_shared: dict[Any, Any] = {}
_lock = threading.Lock()


def lookup(env: Any, name: str) -> Any:
    """The construction variable, else `scons NAME=value`, else `env["ENV"]`, else the environment of scons."""
    value = env.get(name)
    if value is None or value == "":
        return ARGUMENTS.get(name) or env.get("ENV", {}).get(name) or os.environ.get(name) or None
    return env.subst(value) if isinstance(value, str) else value


def one_file(env: Any, given: Any, what: str) -> Any:
    """The File node for a name, a Path, a node, or a list of one of those."""
    items = env.Flatten([given])
    if len(items) != 1 or not (isinstance(items[0], str | os.PathLike) or hasattr(items[0], "get_abspath")):
        raise KilnError(f"{what} is {[str(item) for item in items]}", "Give exactly one file.")
    try:
        return env.File(os.fspath(items[0]) if isinstance(items[0], Path) else items[0])
    except TypeError:
        raise KilnError(f"is a folder, and {what} must be a file.", subject=items[0]) from None


def as_folder(env: Any, given: Any) -> Path | None:
    """The path of a name or a node, if it is a folder."""
    if not (isinstance(given, str | os.PathLike) or hasattr(given, "srcnode")):
        return None
    path = any_path(env, env.subst(given) if isinstance(given, str) else given)
    return path if path.is_dir() else None


def output_path(env: Any, target: Any) -> Path:
    return Path(one_file(env, target, "the target").get_abspath())


def source_path(node: Any) -> Path:
    """Where a source's bytes lie. Under a VariantDir that is the original, beside its external weights."""
    if isinstance(node, Path):
        return node
    return Path((node if node.has_builder() else node.srcnode()).get_abspath())


def source_nodes(env: Any, node: Any) -> list[Any]:
    """What SCons must have before it can build from a source, which may exist only in chunks."""
    manifest = manifest_path(source_path(node))
    return [env.fs.File(str(manifest))] if not node.has_builder() and manifest.is_file() else [node]


def built_as(env: Any, file: Any) -> Any:
    """The node of an artifact that is given by name, and that may be built in chunks."""
    manifest = env.fs.File(f"{file.get_abspath()}.chunkmanifest")
    return manifest if manifest.has_builder() else file


def any_path(env: Any, given: Any) -> Path:
    """A folder or a program. "#" is the top of the project, as everywhere in SCons."""
    if hasattr(given, "srcnode"):
        return Path(given.srcnode().get_abspath())
    text = os.path.expanduser(given)
    base = env.Dir("#") if text.startswith("#") else env.Dir(".").srcnode()
    return Path(os.path.abspath(os.path.join(base.get_abspath(), text[1:].lstrip("/") if text[:1] == "#" else text)))


def tinygrad_target(env: Any) -> Target:
    """The target that this environment builds for. No device is opened."""

    def from_top(name: str) -> Any:
        """Look up a variable. A relative path in it starts at the top of the project."""
        value = lookup(env, name)
        is_path = name == "MODELKILN_COMPILER_TREE" or (name == "MODELKILN_PYTHON" and os.sep in str(value))
        return _from_top(env, value) if value and is_path else value

    return choose_target(from_top, lambda given: _from_top(env, given))


def python(env: Any, given: Any = None) -> Path | str | None:
    """The interpreter. A relative path in `given` starts at the SConscript; one in the variable, at the top."""
    if given:
        return choose_python(given, lambda path: any_path(env, path))
    return choose_python(lookup(env, "MODELKILN_PYTHON"), lambda path: _from_top(env, path))


def process_environment(env: Any) -> dict[str, str]:
    """`env["ENV"]` as text, as SCons gives it to a command."""
    return {name: _joined(value) for name, value in env.get("ENV", {}).items()}


def variables_of(env: Any) -> dict[str, str]:
    inner = process_environment(env)
    variables = {**os.environ, **inner}
    variables["PATH"] = os.pathsep.join(filter(None, (inner.get("PATH"), os.environ.get("PATH"))))
    ours = {name for name in (*env.Dictionary(), *ARGUMENTS) if name.startswith(("MODELKILN_", CROSS_BUILD))}
    for name in ours - _PER_TARGET:
        if (value := lookup(env, name)) is not None:
            is_place = hasattr(value, "srcnode") or (name in _SESSION_PATHS and str(value).startswith("#"))
            variables[name] = str(_from_top(env, value) if is_place else value)
    if required := lookup(env, requirements.VARIABLE):
        variables[requirements.VARIABLE] = requirements.spelled(required)
    return {name: value for name, value in variables.items() if name not in _PER_TARGET}


def session_for(variables: Mapping[str, str]) -> Session:
    """Targets that differ only in what they require share their workers."""
    session = _shared_session({name: value for name, value in variables.items() if name != requirements.VARIABLE})
    return dataclasses.replace(session, variables=variables) if requirements.VARIABLE in variables else session


def _shared_session(variables: Mapping[str, str]) -> Session:
    with _lock:
        if (name := frozenset(variables.items())) not in _sessions:
            session = open_session(variables, GetOption("num_jobs"), read_only=is_dry_run(), shared=_shared)
            session.report = (lambda line: None) if GetOption("silent") else print_line
            with contextlib.suppress(AttributeError):  # openpilot's SConstruct adds this option
                session.verbose |= bool(GetOption("verbose"))
            session.chosen = chosen_tools(variables)
            session.interrupts, session.was_built = interrupts.count, _was_built
            atexit.register(session.close)
            _sessions[name] = session
        return _sessions[name]


def _was_built(path: Path) -> bool:
    """Whether .sconsign records an action for the file, or for each of its chunks."""
    try:
        with _lock:
            records = SCons.Node.FS.get_default_fs().Dir(os.fspath(path.parent)).sconsign()
            return all(getattr(records.get_entry(part.name).binfo, "bactsig", None) for part in parts(path))
    except (KeyError, KilnError):
        return False


def is_dry_run() -> bool:
    """Whether -n, -q, -c or -h was given, so that nothing is built."""
    return any(GetOption(option) for option in ("no_exec", "question", "clean", "help"))


def _from_top(env: Any, given: Any) -> Path:
    if isinstance(given, str | Path) and not os.path.isabs(given := os.path.expanduser(given)):
        given = f"#{str(given).removeprefix('#')}"
    return any_path(env, given)


def _joined(value: Any) -> str:
    return os.pathsep.join(map(str, value)) if isinstance(value, list | tuple) else str(value)


class _Interrupts:
    """Counts Ctrl-C through Python's wake-up pipe, since SCons handles the signal itself."""

    def __init__(self) -> None:
        self._seen = 0
        self._pipe, writer = os.pipe()
        os.set_blocking(self._pipe, False)
        os.set_blocking(writer, False)
        with contextlib.suppress(ValueError):  # outside the main thread
            if (previous := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(previous)

    def count(self) -> int:
        with _lock, contextlib.suppress(BlockingIOError):
            self._seen += sum(n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) for n in os.read(self._pipe, 256))
        return self._seen


interrupts = _Interrupts()
