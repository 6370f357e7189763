"""What a user's code does beyond the tracer's sight: the programs that it starts, and the files that those use.

On Linux, log_opens.c logs every open by native code and other programs. A record's letter is `r` to read, `w` to
write, `u` for both, `l` to list a folder, `e` to execute, and `x` for a refused write to a published output.
"""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.base.bytecode import holds_its_source, source_of
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.probes import GLOB, PROGRAM, program_sha256
from modelkiln.workers.process.tracer import VERSIONED, Tracer

LOG_VARIABLE, PUBLISHED_VARIABLE = "MODELKILN_OPEN_LOG", "MODELKILN_PUBLISHED"
# In the place of a file's hash, this makes the build start again.
_CHANGED_MEANWHILE = "0" * 64
# This function of ctypes starts ldconfig, which is no step of the user's.
FINDS_A_LIBRARY = "find_library"
# The audit events of a new process, and the modules through which multiprocessing starts a new Python.
_STARTING = ("subprocess.Popen", "os.posix_spawn", "os.system", "os.fork")
_NEW_PYTHONS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")


class Record(NamedTuple):
    letter: str
    pid: int
    path: str


class Activity:
    def __init__(self, tracer: Tracer, scratch: Path, folders: Iterable[str], cache: Path | None) -> None:
        """Start watching. Reads count if they lie in one of `folders`."""
        self._tracer, self._log, self._offset = tracer, scratch / f"opened-{os.getpid()}", 0
        self._folders, self._search_path = _prefixes(folders), os.environ.get("PATH", "")
        # Where the build, drivers and tools keep files of their own.
        theirs = [scratch.parent, cache, os.environ.get("XDG_CACHE_HOME")]
        theirs += os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        hidden_in_home = os.path.join(os.path.expanduser("~"), ".")
        self._not_the_users = tuple(
            prefix
            for prefix in (*_prefixes(str(folder) for folder in theirs if folder), hidden_in_home)
            if not any(folder.startswith(prefix) for folder in self._folders)
        )
        # The files that the code wrote before it read them, and the published outputs that it tried to write.
        self.made: set[str] = set()
        self.refused: list[str] = []
        self._read: set[str] = set()
        # The files that command lines name, and the programs that they start.
        self._named: list[str] = []
        self._programs: list[str] = []
        self._has_started_a_process = self._has_unseen_python = False
        self._log.write_bytes(b"")
        self._started = self._log.stat().st_ctime_ns
        os.environ[LOG_VARIABLE] = os.fspath(self._log)
        self._log.read_bytes()  # the library, if it is loaded, logs this
        self._is_logged = self._log.stat().st_size > 0
        if not self._is_logged:
            os.environ.pop("LD_PRELOAD", None)
        sys.addaudithook(self._audit)

    @property
    def has_started_a_process(self) -> bool:
        # multiprocessing starts these with no audit event.
        return self._has_started_a_process or any(name in sys.modules for name in _NEW_PYTHONS)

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
            others = [record for record in records if record.pid != os.getpid()]
            files = [path for letter, _, path in records if letter in "rue" and self._is_users(path)]
            files += [*self._named, *self._imported_sources(others)]
            files += self._all_python() if self._has_unseen_python else ()
            for path in dict.fromkeys(files):
                # These are hashed only now, so an edit since they were read must not pass for what was read.
                if path not in self.made and (fact := self._tracer.note(path)) and has_changed(path):
                    self._tracer.reads[fact] = _CHANGED_MEANWHILE
            if self.has_started_a_process:
                self._note_programs([*self._programs, *(path for letter, _, path in others if letter == "e")])
            self._note_listings(others)
            self._named, self._programs, self._has_unseen_python = [], [], False

    def refuse_side_files(self, script: str, outputs: Sequence[Path] = ()) -> None:
        """Refuse a script that left files in the user's folders, or by its outputs. Hidden folders hold its caches."""
        self.settle()
        tops = (*self._folders, *_prefixes(os.fspath(path.parent) for path in outputs))
        listed = tuple(os.path.realpath(path) for path in outputs)

        def is_side_file(path: str) -> bool:
            inside = [path.removeprefix(top).split("/")[:-1] for top in tops if path.startswith(top)]
            is_cache = any(name.startswith(".") or name == "__pycache__" for names in inside for name in names)
            is_output = os.path.realpath(path).partition(".chunk")[0] in listed
            return bool(inside) and not (is_cache or is_output or path.startswith(self._not_the_users))

        with self._tracer.paused():
            found = [display_path(Path(p)) for p in sorted(self.made) if is_side_file(p) and os.path.isfile(p)]
        if found:
            raise KilnError(
                f"{script} also wrote {', '.join(found[:3])}, which no cache would restore with its outputs",
                "List such a file among a script's outputs, or write it to a temporary or hidden folder.",
            )

    def _imported_sources(self, records: list[Record]) -> Iterator[str]:
        """The user's modules that another Python took from bytecode. It also notes that Python's installed imports."""
        opened = {path for letter, _, path in records if letter == "r" and path.endswith((".py", ".pyc"))}
        for path in sorted(filter(os.path.isfile, opened)):
            source = os.fspath(source_of(Path(path))) if "/__pycache__/" in path else path
            if package := source.partition("-packages/")[2].partition("/")[0].removesuffix(".py"):
                self._tracer.note(source, installed_too=package not in VERSIONED)
            elif source not in opened and self._is_users(source):
                if _passes_for(Path(path), Path(source)) and holds_its_source(Path(path)) is False:
                    cause = "is older than its source, and a Python that the script starts would still run it"
                    raise KilnError(cause, "Delete it.", Path(path))
                yield source

    def _note_programs(self, paths: Iterable[str]) -> None:
        """Depend on what PATH gives for each program that was found there."""
        for path in dict.fromkeys(paths):
            if path == shutil.which(name := os.path.basename(path), path=self._search_path) and path not in self.made:
                self._tracer.reads.setdefault(f"{PROGRAM} {name}", program_sha256(name, self._search_path))

    def _note_listings(self, records: list[Record]) -> None:
        # Python lists each folder that it imports from, once. Only a further listing is the program's own.
        modules = [record for record in records if record.letter == "r" and record.path.endswith((".py", ".pyc"))]
        searched = {(pid, os.path.dirname(path).removesuffix("/__pycache__")) for _, pid, path in modules}
        searched |= {(pid, folder.rstrip("/")) for _, pid, _ in modules for folder in self._folders}
        for (pid, path), count in Counter((pid, path) for letter, pid, path in records if letter == "l").items():
            if count > ((pid, path) in searched) and "-packages/" not in path and self._is_users(f"{path}/"):
                self._tracer.probe(GLOB, path, "*")

    def _records(self) -> Iterator[Record]:
        data = self._log.read_bytes()
        *lines, _ = data[self._offset :].split(b"\0")
        self._offset = data.rfind(b"\0") + 1
        for line in lines:
            head, _, path = os.fsdecode(line).partition(" ")
            yield Record(head[0], int(head[1:]), os.path.normpath(path))

    def _is_users(self, path: str) -> bool:
        return path.startswith(self._folders) and not path.startswith(self._not_the_users)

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
        elif event in _STARTING and self._tracer.called_by_user(sys._getframe(1)) not in (None, FINDS_A_LIBRARY):
            self._has_started_a_process = True
            with self._tracer.paused():
                if event == "os.system":
                    self._note_command(arguments[0], None, None)
                elif event != "os.fork":
                    folder = arguments[2] if event == "subprocess.Popen" else None
                    self._note_command(arguments[1], folder, arguments[-1])

    def _note_command(self, command: Any, folder: Any, environment: Any) -> None:
        whole = map(os.fsdecode, command if isinstance(command, list | tuple) else [command])
        words = [part for word in whole for part in (word, *word.split())]
        start = os.path.abspath(os.fsdecode(folder or "."))
        if self._is_users(f"{start}/"):  # it may be a link that leads out, and the log has only real folders
            self._folders += _prefixes([start])
        for path in (os.path.normpath(os.path.join(start, word)) for word in words):
            if os.path.isfile(path) and (self._is_users(path) or path.endswith(".py") or not os.access(path, os.X_OK)):
                self._named.append(path)
        if words and (program := shutil.which(words[0], path=self._search_path)):
            self._programs.append(program)
        inherited = os.environ if environment is None else environment
        is_logged = self._is_logged and LOG_VARIABLE in inherited and "LD_PRELOAD" in inherited
        is_python = any(os.path.basename(word).startswith("python") or word.endswith(".py") for word in words)
        self._has_unseen_python |= is_python and not is_logged


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    """Each folder with a final slash, as it is given and with its links resolved."""
    forms = (form(folder) for folder in folders for form in (os.path.abspath, os.path.realpath))
    return tuple(dict.fromkeys(os.path.join(folder, "") for folder in forms))


def _passes_for(bytecode: Path, source: Path) -> bool:
    """Whether Python would take the bytecode, by the size and time in its header."""
    status, header = source.stat() if source.exists() else None, bytecode.read_bytes()[8:16]
    numbers = (int(status.st_mtime), status.st_size) if status else ()
    return header == b"".join((number & 0xFFFFFFFF).to_bytes(4, "little") for number in numbers)
