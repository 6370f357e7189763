"""Record what a user's code asks of the file system other than by opening a file: see core/probes.py."""

import functools
import glob
import os
import pathlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from modelkiln.core.hidden import VARIABLE
from modelkiln.core.probes import EXISTS, GLOB, PROGRAM, RESOLVED
from modelkiln.workers.process.tracer import Tracer

# A `stat` under one of these gives its caller a size or a time. Under any other it only says what the path is.
_MEASURING = ("stat", "lstat", "getsize", "getmtime", "getctime")
# A hash would not protect a shorter value, and it would be found in many a path by chance.
_SHORTEST_SECRET = 8


def install(tracer: Tracer) -> None:
    """Wrap the functions that raise no audit event. Only a job's own process does this, never a server."""

    def wrap(owner: Any, name: str, note: Callable[..., None], is_lazy: bool = False) -> None:
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if (called := tracer.called_by_user(sys._getframe(1), probing=True)) is None:
                return plain(*arguments, **keywords)
            with tracer.paused():
                if keywords.get("dir_fd") is None and not any(type(first) is int for first in arguments[:1]):
                    note(called or name, *arguments, **keywords)
                result = plain(*arguments, **keywords)
                return iter(list(result)) if is_lazy else result

        setattr(owner, name, wrapper)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if plain in supported:
                supported.add(wrapper)

    def status(called: str, path: Any, *_: Any, **__: Any) -> None:
        tracer.probe(EXISTS, os.fsdecode(path))
        if called in _MEASURING:
            tracer.note(os.fsdecode(path), system_too=True)

    def link(called: str, path: Any = "", *_: Any, **keywords: Any) -> None:
        status(called, path := path or keywords.get("filename", "."))
        tracer.probe(RESOLVED, os.fsdecode(path))

    def listing(called: str, path: Any = None) -> None:
        tracer.probe(GLOB, os.fsdecode(path or "."), "*")

    def pattern(called: str, pathname: Any, *, root_dir: Any = None, **_: Any) -> None:
        tracer.probe(GLOB, *_split_at_wildcard(os.fsdecode(root_dir or "."), os.fsdecode(pathname)))

    def method(prefix: str) -> Callable[..., None]:
        return lambda called, folder, pattern, **_: tracer.probe(
            GLOB, *_split_at_wildcard(os.fspath(folder), prefix + os.fspath(pattern))
        )

    for name, note in (("stat", status), ("access", status), ("lstat", link), ("readlink", link)):
        wrap(os, name, note)
    wrap(os, "listdir", listing)
    wrap(os, "scandir", listing)
    wrap(os.path, "realpath", link)
    wrap(glob, "iglob", pattern, is_lazy=True)
    wrap(pathlib.Path, "glob", method(""), is_lazy=True)
    wrap(pathlib.Path, "rglob", method("**/"), is_lazy=True)


def conceal(tracer: Tracer, secrets: Iterable[str]) -> None:
    """Take out of the reads each missing path that holds one of these values, as when a URL was tried as a file.

    In its place comes a pattern for any name of that length, so that the file's arrival is still seen.
    """
    forms = {form(value) for value in secrets if value for form in (os.path.normpath, os.path.basename)}
    forms = {form for form in forms if len(form) >= _SHORTEST_SECRET}
    for fact, seen in list(tracer.reads.items()):
        tag, _, rest = fact.partition(" ")
        if tag in (VARIABLE, PROGRAM, GLOB) or (seen and tag != RESOLVED) or fact.endswith(".py"):
            continue
        path = pathlib.Path(os.path.normpath(tracer.path_of(rest if tag in (EXISTS, RESOLVED) else fact)))
        with tracer.paused():
            missing = [each for each in (path, *path.parents) if not os.path.lexists(each)]
        if missing and any(form in str(path) and form not in str(missing[-1].parent) for form in forms):
            del tracer.reads[fact]
            tracer.probe(GLOB, str(missing[-1].parent), "?" * len(missing[-1].name))


def _split_at_wildcard(folder: str, pattern: str) -> tuple[str, str]:
    """The deepest folder that a pattern names outright, and the rest of it."""
    parts = list(pathlib.PurePath(pattern).parts) or ["."]
    while len(parts) > 1 and not glob.has_magic(literal := parts[0].replace("[[]", "\0")):
        folder = os.path.join(folder, literal.replace("\0", "["))
        del parts[0]
    return folder, "/".join(parts)
