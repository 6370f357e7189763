"""Make Python's file functions use other paths, so that a script which picks its own cannot tear a published file."""

import builtins
import functools
import io
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_ONE_PATH = ("access", "chmod", "lstat", "open", "remove", "stat", "truncate", "unlink", "utime")
_TWO_PATHS = ("link", "rename", "replace")
_PATH_KEYWORDS = ("file", "path", "src", "dst")


class Redirection:
    """Sends each path in `outputs`, with its chunks, and each in `inputs` to another, until the process ends."""

    def __init__(self, outputs: Mapping[Path, Path], inputs: Mapping[Path, Path]) -> None:
        self._outputs = {_real(path): str(staged) for path, staged in outputs.items()}
        self._all = {_real(path): str(joined) for path, joined in inputs.items()} | self._outputs
        self._names = tuple(map(os.path.basename, self._all))
        self._opened: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        for name in (*_ONE_PATH, *_TWO_PATHS):
            setattr(os, name, self._redirected(getattr(os, name), 1 + (name in _TWO_PATHS)))
        plain_open = self._redirected(io.open, 1)

        def remembering_open(*arguments: Any, **keywords: Any) -> Any:
            self._opened.add(file := plain_open(*arguments, **keywords))
            return file

        # As with a built-in function, a class that stores it must not get a method.
        for module in (builtins, io):
            setattr(module, "open", staticmethod(remembering_open))  # noqa: B010

    def flush(self) -> None:
        """Flush the files that the script left open, as the end of its own process would."""
        for file in list(self._opened):
            if not file.closed and file.writable():
                file.flush()

    def target_of(self, path: Any) -> Any:
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        if not os.path.basename(text := os.fsdecode(path)).startswith(self._names):
            return path
        if (real := _real(text)) in self._all:
            return self._all[real]
        whole, mark, rest = real.rpartition(".chunk")
        return self._outputs[whole] + mark + rest if whole in self._outputs else path

    def _redirected(self, function: Callable[..., Any], count: int) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if all(value is None for name, value in keywords.items() if name.endswith("dir_fd")):
                arguments = (*map(self.target_of, arguments[:count]), *arguments[count:])
                keywords |= {name: self.target_of(keywords[name]) for name in _PATH_KEYWORDS if name in keywords}
            return function(*arguments, **keywords)

        return call


def _real(path: Path | str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)
