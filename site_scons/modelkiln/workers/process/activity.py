"""What a user's code does beyond Python's sight: the files that native code and other programs read and write.

On Linux, log_opens.c logs them. The letter of each record says how the file was opened: `r` to read, `w` to write,
`u` for both, `l` to list a folder, and `x` for a write to a published output, which was refused.
"""

import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from modelkiln.core.probes import GLOB
from modelkiln.workers.process.tracer import VERSIONED, Tracer

LOG_VARIABLE, PUBLISHED_VARIABLE = "MODELKILN_OPEN_LOG", "MODELKILN_PUBLISHED"
STARTS_A_PROGRAM = ("subprocess.Popen", "os.posix_spawn", "os.system")
# In the place of a file's hash, this makes the build start again.
_CHANGED_MEANWHILE = "0" * 64


class Activity:
    def __init__(self, tracer: Tracer, scratch: Path, folders: Iterable[str]) -> None:
        """Start watching. Reads count if they lie in one of `folders`."""
        self._tracer, self._log, self._offset = tracer, scratch / f"opened-{os.getpid()}", 0
        self._folders = _prefixes(folders)
        # What drivers and tools keep for themselves.
        machines = (os.environ.get("XDG_CACHE_HOME"), *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        self._machines = tuple(
            p for p in _prefixes(filter(None, machines)) if not any(f.startswith(p) for f in self._folders)
        )
        self._dotfiles = os.path.join(os.path.expanduser("~"), ".")
        # The files that the code wrote before it read them, and the published outputs that it tried to write.
        self.made: set[str] = set()
        self.refused: list[str] = []
        self._read: set[str] = set()
        self._words: list[str] = []
        self._log.write_bytes(b"")
        self._started = self._log.stat().st_ctime_ns
        os.environ[LOG_VARIABLE] = os.fspath(self._log)
        self._log.read_bytes()  # the library, if it is loaded, logs this
        self._is_logged = self._log.stat().st_size > 0
        self._has_unseen_python = False
        if not self._is_logged:
            os.environ.pop("LD_PRELOAD", None)
        sys.addaudithook(self._audit)

    def protect(self, outputs: Iterable[Path]) -> None:
        """Have the library refuse writes to these files."""
        os.environ[PUBLISHED_VARIABLE] = "\n".join(["", *map(os.path.realpath, outputs), ""])

    def settle(self) -> None:
        """Depend on what has been read since the last call."""
        with self._tracer.paused():
            self._log.touch()  # the file system's clock may not be this machine's
            records, now = list(self._records()), self._log.stat().st_ctime_ns

            def has_changed(path: str) -> bool:
                return os.path.isfile(path) and self._started <= os.stat(path).st_ctime_ns <= now

            for letter, _, path in records:
                if letter == "x":
                    self.refused.append(path)
                elif (letter == "w" or (letter == "u" and has_changed(path))) and path not in self._read:
                    self.made.add(path)
                elif letter in "ru":
                    self._read.add(path)
            opened = [path for letter, _, path in records if letter in "ru" and self._is_users(path)]
            named = [os.path.abspath(word) for word in self._words if _is_data_or_python(word)]
            for path in dict.fromkeys((*opened, *named, *(self._all_python() if self._has_unseen_python else ()))):
                # These are hashed only now, so an edit since they were read must not pass for what was read.
                if path not in self.made and (fact := self._tracer.note(path)) and has_changed(path):
                    self._tracer.reads[fact] = _CHANGED_MEANWHILE
            self._note_imports_and_listings([record for record in records if record[1] != os.getpid()])
            self._words, self._has_unseen_python = [], False

    def _note_imports_and_listings(self, records: list[tuple[str, int, str]]) -> None:
        """For other processes. The tracer sees those of this one."""
        imported = [(pid, path) for letter, pid, path in records if letter == "r" and path.endswith((".py", ".pyc"))]
        for _, path in imported:
            source = importlib.util.source_from_cache(path) if "/__pycache__/" in path else path
            package = source.partition("-packages/")[2].partition("/")[0].removesuffix(".py")
            if package and os.path.isfile(source):
                self._tracer.note(source, installed_too=package not in VERSIONED)
        # Python lists each folder that it imports from, whatever else lies there.
        searched = {(pid, os.path.dirname(path)) for pid, path in imported}
        searched |= {(pid, folder.rstrip("/")) for pid in dict(imported) for folder in self._folders}
        for letter, pid, path in records:
            if (
                letter == "l"
                and (pid, path) not in searched
                and "-packages/" not in path
                and self._is_users(f"{path}/")
            ):
                self._tracer.probe(GLOB, path, "*")

    def _records(self) -> Iterator[tuple[str, int, str]]:
        data = self._log.read_bytes()
        *lines, _ = data[self._offset :].split(b"\0")
        self._offset = data.rfind(b"\0") + 1
        for line in lines:
            head, _, path = os.fsdecode(line).partition(" ")
            yield head[0], int(head[1:]), os.path.normpath(path)

    def _is_users(self, path: str) -> bool:
        is_dotfile = path.startswith(self._dotfiles) and not any(
            folder.startswith(self._dotfiles) and path.startswith(folder) for folder in self._folders
        )
        return path.startswith(self._folders) and not is_dotfile and not path.startswith(self._machines)

    def _all_python(self) -> Iterator[str]:
        """Every module that a Python which could not be watched may have imported from the user's folders."""
        tree = self._tracer.path_of("compiler tinygrad")
        for top in (tree, *(folder for folder in self._folders if "-packages/" not in folder)):
            for folder, inner, names in os.walk(top):
                inner[:] = [] if "pyvenv.cfg" in names else [name for name in inner if not name.startswith(".")]
                yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not self._is_logged and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if not arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                self._read.add(path)
            elif path not in self._read:
                self.made.add(path)
        elif event in STARTS_A_PROGRAM and self._tracer.called_by_user(sys._getframe(1)) is not None:
            command, environment = (arguments[0], None) if event == "os.system" else (arguments[1], arguments[-1])
            words = map(os.fsdecode, command if isinstance(command, list | tuple) else [command])
            self._words += (parts := [part for word in words for part in (word, *word.split())])
            inherited = os.environ if environment is None else environment
            is_logged = self._is_logged and LOG_VARIABLE in inherited and "LD_PRELOAD" in inherited
            is_python = any(os.path.basename(part).startswith("python") or part.endswith(".py") for part in parts)
            self._has_unseen_python |= is_python and not is_logged


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    """Each folder with a final slash, as it is given and with its links resolved."""
    return tuple(
        dict.fromkeys(os.path.join(f(folder), "") for folder in folders for f in (os.path.abspath, os.path.realpath))
    )


def _is_data_or_python(path: str) -> bool:
    return os.path.isfile(path) and (path.endswith(".py") or not os.access(path, os.X_OK))
