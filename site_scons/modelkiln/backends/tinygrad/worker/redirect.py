"""Make Python's file functions use other paths, so that a script which picks its own cannot tear a published file."""

import builtins
import functools
import io
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core import receipt
from modelkiln.core.hidden import VARIABLE
from modelkiln.core.probes import PROBES, PROGRAM
from modelkiln.workers.process import context, probing

_ONE_PATH = ("access", "chmod", "lstat", "open", "readlink", "remove", "stat", "truncate", "unlink", "utime")
_TWO_PATHS = ("link", "rename", "replace")
_PATH_KEYWORDS = ("file", "path", "src", "dst")
_ONLY_LOOKING = ("access", "lstat", "readlink", "stat")


def side_by_side(outputs: Sequence[Path], top: Path) -> dict[Path, Path]:
    """A place under `top` for each output. It keeps its name and its neighbours, from which scripts derive paths."""
    folders = list(dict.fromkeys(path.parent for path in outputs))
    for number in range(len(folders)):
        (top / str(number)).mkdir(parents=True)
    return {path: top / str(folders.index(path.parent)) / path.name for path in outputs}


class Redirection:
    """Sends each path in `outputs`, with its chunks and its receipt, and each in `inputs` to another.

    Any other file under `protected` is first copied to the scratch folder if it is to be changed.
    """

    def __init__(self, outputs: Mapping[Path, Path], inputs: Mapping[Path, Path], protected: Path | None = None):
        self._outputs = {_real(path): str(staged) for path, staged in outputs.items()}
        self._all = {_real(path): str(joined) for path, joined in inputs.items()} | self._outputs
        self._names = tuple(map(os.path.basename, self._all))
        self._protected = protected and os.path.realpath(protected)
        self._opened: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self, as_published: bool = False) -> None:
        """Redirect until the process ends. `as_published` lists the outputs, and hides that they are links."""
        for name in (*_ONE_PATH, *_TWO_PATHS):
            setattr(os, name, self._redirected(getattr(os, name), 1 + (name in _TWO_PATHS)))
        plain_open = self._redirected(io.open, 1)

        def remembering_open(*arguments: Any, **keywords: Any) -> Any:
            self._opened.add(file := plain_open(*arguments, **keywords))
            return file

        # As with a built-in function, a class that stores it must not get a method.
        for module in (builtins, io):
            setattr(module, "open", staticmethod(remembering_open))  # noqa: B010
        if as_published:
            self._redirect_listings()
            self._hide_links()
        if self._protected:
            sys.addaudithook(self._refuse_removal)
        assert context.tracer is not None
        probing.install(context.tracer)  # again, as it must be called by the user's code itself to count

    def flush(self) -> None:
        """Flush the files that the script left open, as the end of its own process would."""
        for file in list(self._opened):
            if not file.closed and file.writable():
                file.flush()

    def forget_reads(self, others: Callable[[str], bool] = lambda path: False) -> None:
        """Take the redirected files, and `others`, out of what the job depends on."""
        tracer = context.tracer
        assert tracer is not None and context.activity is not None
        context.activity.settle()
        for fact in list(tracer.reads):
            probe, _, rest = fact.partition(" ")
            if probe in (VARIABLE, PROGRAM):
                continue
            path = os.path.normpath(tracer.path_of(rest if probe in PROBES else fact))
            if others(path) or self.target_of(path) != path:
                del tracer.reads[fact]

    def target_of(self, path: Any) -> Any:
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        if not os.path.basename(text := os.fsdecode(path)).startswith(self._names):
            return path
        if (real := _real(text)) in self._all:
            return self._all[real]
        whole, mark, rest = real.rpartition(receipt.SUFFIX if real.endswith(receipt.SUFFIX) else ".chunk")
        return self._outputs[whole] + mark + rest if whole in self._outputs else path

    def _redirected(self, function: Callable[..., Any], count: int) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if all(value is None for name, value in keywords.items() if name.endswith("dir_fd")):
                is_protecting = self._protected and _changes_the_file(function, arguments, keywords)
                target_of = self._copy_of if is_protecting else self.target_of
                arguments = (*map(target_of, arguments[:count]), *arguments[count:])
                keywords |= {name: target_of(keywords[name]) for name in _PATH_KEYWORDS if name in keywords}
            return function(*arguments, **keywords)

        return call

    def _copy_of(self, path: Any) -> Any:
        """Where to change a file: for a protected one, in a copy that takes its place from now on."""
        if (target := self.target_of(path)) is not path or not isinstance(path, str | bytes | os.PathLike):
            return target
        real = Path(_real(os.fsdecode(path)))
        if not self._is_protected(real):
            return path
        (copy := context.scratch / "copies" / str(len(self._all)) / real.name).parent.mkdir(parents=True)
        if real.is_file():
            shutil.copyfile(real, copy)
        self._all[str(real)], self._names = str(copy), (*self._names, real.name)
        return str(copy)

    def _refuse_removal(self, event: str, arguments: tuple[Any, ...]) -> None:
        """`shutil.rmtree` goes by file descriptors, which cannot be redirected."""
        if event != "shutil.rmtree":
            return
        folder = Path(os.path.realpath(os.fsdecode(arguments[0])))
        if self._is_protected(folder) and any(files for _, _, files in os.walk(folder)):
            raise KilnError(
                f"the script would delete {display_path(folder)}, and this run must change no file of the project",
                "Remove that folder first, or have the script use a temporary one.",
            )

    def _is_protected(self, real: Path) -> bool:
        return real.is_relative_to(str(self._protected)) and not real.is_relative_to(context.scratch.parent.resolve())

    def _hide_links(self) -> None:
        stat, lstat = os.stat, os.lstat

        def looking_through(path: Any, **keywords: Any) -> Any:
            return (lstat if self.target_of(path) is path else stat)(path, **keywords)

        os.lstat = looking_through

    def _redirect_listings(self) -> None:
        plain_scandir, plain_listdir = os.scandir, os.listdir
        staged = {os.path.dirname(real): os.path.dirname(place) for real, place in self._outputs.items()}

        def staged_folder(path: Any) -> str | None:
            return staged.get(os.path.realpath(path)) if isinstance(path, str | os.PathLike) else None

        def scandir(path: Any = ".") -> Any:
            if (folder := staged_folder(path)) is None:
                return plain_scandir(path)
            kept = [entry for entry in plain_scandir(path) if self.target_of(entry) is entry]
            return _Listing([*kept, *plain_scandir(folder)])

        def listdir(path: Any = ".") -> Any:
            return [entry.name for entry in scandir(path)] if staged_folder(path) else plain_listdir(path)

        os.scandir, os.listdir = scandir, listdir


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[os.DirEntry[str]]:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def close(self, *_: object) -> None:
        """Nothing is held open."""

    __exit__ = close


def _changes_the_file(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    if function.__name__ != "open":
        return function.__name__ not in _ONLY_LOOKING
    how = arguments[1] if len(arguments) > 1 else keywords.get("flags", keywords.get("mode", "r"))
    if isinstance(how, int):  # tinygrad opens each file that it only reads with O_RDWR | O_CREAT
        return bool(how & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND))
    return not set(how).isdisjoint("wax+")


def _real(path: Path | str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)
