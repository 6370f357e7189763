"""Record the files that the work depends on, with the hash of the bytes that it saw."""

import _imp
import contextlib
import glob
import importlib.machinery
import importlib.util
import marshal
import os
import site
import stat
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.files import sha256_bytes, sha256_file
from modelkiln.base.paths import stored_path, stored_start
from modelkiln.core.probes import GLOB, SYSTEM, observe

SYSTEM_FOLDERS = ["/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sys", "/usr/lib", "/usr/lib64", "/usr/share"]
SYSTEM_FOLDERS += ["/usr/local/lib", "/usr/local/cuda", "/opt/homebrew", "/Library", "/System"]
# These describe the running machine, and may differ at each read.
_VOLATILE = ("/proc/", "/sys/")
# The key has the versions of these, or of the library that brings them.
VERSIONED = {"google", "ml_dtypes", "modelkiln", "numpy", "onnx", "onnxruntime", "tinygrad", "typing_extensions"}


class Tracer:
    def __init__(self, roots: Mapping[str, str], packages: Mapping[str, str], blob_cache: BlobCache, home: str) -> None:
        self.reads: dict[str, str | None] = {}
        self._roots, self._packages, self._blob_cache = dict(roots), packages, blob_cache
        self._roots[SYSTEM], self._home = os.sep, home
        self._elsewhere: str | None = None
        self._pythons_path = set(sys.path)
        # Folders of PYTHONPATH that pip has filled. Their files count, but as this machine's and not as the project's.
        self._pip_folders = tuple(_prefix(folder) for folder in sys.path if glob.glob("*.dist-info", root_dir=folder))
        self._is_users: dict[str, bool] = {}
        self._busy = False
        # The longest matching prefix decides a file's tag. Installed libraries count by version, so have none.
        self._tags: dict[str, str | None] = {_prefix(folder): tag for tag, folder in roots.items()}
        libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
        libraries += [os.path.realpath(folder) for folder in libraries]  # as the dynamic loader names their files
        self._tags.update({_prefix(folder): SYSTEM for folder in SYSTEM_FOLDERS})
        self.ignore(*libraries, *_VOLATILE, *([os.fspath(blob_cache.folder)] if blob_cache.folder else []))
        self._tags.update({_prefix(os.path.join(roots[tag], name)): tag for name, tag in packages.items()})
        # Code that resolves its own path reads a linked tree's files under another name.
        folders = [_prefix(os.path.join(roots[tag], name)) for name, tag in packages.items()]
        self._linked = {real: folder for folder in folders if (real := _prefix(os.path.realpath(folder))) != folder}

    def install(self) -> None:
        plain_get_code = importlib.machinery.SourceFileLoader.get_code

        def get_code(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
            return self.load_code(loader.path) if self._fact(loader.path) else plain_get_code(loader, name)

        setattr(importlib.machinery.SourceFileLoader, "get_code", get_code)  # noqa: B010
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def ignore(self, *folders: str) -> None:
        self._tags.update({_prefix(folder): None for folder in folders})

    def add_import_roots(self, roots: Mapping[str, str]) -> None:
        self._roots.update(roots)
        self._tags = {**{_prefix(folder): tag for tag, folder in roots.items()}, **self._tags}
        self._elsewhere = next(iter(roots), None)
        sys.path[:0] = roots.values()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = before

    def note(self, path: str, installed_too: bool = False, system_too: bool = False) -> str | None:
        """Depend on a file, or on its absence. Returns the fact if it is a new one."""
        if (fact := self._fact(path, installed_too, system_too)) is None or fact in self.reads:
            return None
        with self.paused():
            try:
                if stat.S_ISREG(os.stat(path).st_mode):
                    self.reads[fact] = sha256_file(path)
            except OSError:
                self.reads[fact] = None
        return fact if fact in self.reads else None

    @contextlib.contextmanager
    def noting_installed_imports(self) -> Iterator[None]:
        """Depend on the files of the installed packages that the block imports, if the key lacks their versions."""
        before = set(sys.modules)
        yield
        for name in sys.modules.keys() - before:
            package, file = name.partition(".")[0], getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if file and package not in VERSIONED and package not in sys.stdlib_module_names:
                self.note(file, installed_too=True)

    def probe(self, probe: str, path: str, pattern: str = "") -> None:
        """Depend on the answer to one of the questions in core/probes.py."""
        # A folder goes by the tag of its contents.
        if (fact := self._fact(os.path.join(path, "\0"), system_too=True)) is None:
            return
        tag, _, relative = fact.partition(" ")
        relative = os.path.dirname(relative) or "."
        relative = "~/." if relative == "~" else relative
        if probe == GLOB:
            relative = os.path.join(glob.escape(relative), pattern).removeprefix("./")
        if (name := f"{probe} {tag} {relative}") not in self.reads:
            with self.paused():
                self.reads[name] = observe(probe, *stored_start(relative, self._roots[tag], self._home))

    def called_by_user(self, frame: FrameType | None, probing: bool = False) -> str | None:
        """If `frame` works for the user's code, the name of the function that that code called. Else None.

        tinygrad and the import system search the system for their own ends. So does modelkiln, but it also opens
        files on a script's behalf.
        """
        others = ("importlib", "_frozen_importlib", "_frozen_importlib_external", *self._packages)
        called = ""
        while frame is not None and self._elsewhere is not None and not self._busy:
            package, file = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename
            if package in others or (probing and package == "modelkiln"):
                break
            if file not in self._is_users:
                self._is_users[file] = package != "modelkiln" and file[:1] != "<" and self._fact(file) is not None
            if self._is_users[file]:
                return called
            called, frame = frame.f_code.co_name, frame.f_back
        return None

    def path_of(self, fact: str) -> str:
        tag, _, relative = fact.partition(" ")
        return os.path.join(*stored_start(relative, self._roots[tag], self._home))

    def peek(self, fact: str) -> bytes | None:
        """A file's present bytes, with no dependency on them."""
        self._busy = True
        try:
            with open(self.path_of(fact), "rb") as file:
                return file.read()
        except OSError:
            return None
        finally:
            self._busy = False

    def load_code(self, path: str) -> CodeType:
        """Compile a file, caching bytecode by content. A .pyc goes by size and mtime, which an edit can keep."""
        self._busy = True
        try:
            with open(path, "rb") as file:
                source = file.read()
            digest = sha256_bytes(source)
            if fact := self._fact(path):
                self.reads[fact] = digest
            name = f"{importlib.util.MAGIC_NUMBER.hex()} {digest}"
            code: CodeType = marshal.loads(
                self._blob_cache.made_once(
                    "bytecode", name, lambda: marshal.dumps(compile(source, path, "exec", dont_inherit=True))
                )
            )
            _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
            return code
        finally:
            self._busy = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in self._packages:
            return importlib.machinery.PathFinder.find_spec(name, [self._roots[self._packages[name]]])
        if self._elsewhere is not None and name.partition(".")[0] not in (*self._packages, "modelkiln"):
            # A module that appears in one of these places later would shadow the one found now.
            stem = name.rpartition(".")[2]
            for folder in sys.path if path is None else path:
                if not self._is_the_machines(folder):
                    self.note(os.path.join(folder, f"{stem}.py"))
                    self.note(os.path.join(folder, stem, "__init__.py"))
                found = importlib.machinery.PathFinder.find_spec(name, [folder])
                if found is not None and found.has_location and found.origin is not None:
                    self.note(found.origin)
                    break
        return None

    def _is_the_machines(self, folder: str) -> bool:
        """Whether only this machine's Python searches there. What it finds there is in the key, but not the place."""
        is_projects = os.path.isdir(folder) and _prefix(folder).startswith((*self._tags, _prefix(os.getcwd())))
        return folder in self._pythons_path and not is_projects

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not self._busy:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                self.note(os.fsdecode(path), system_too=self.called_by_user(sys._getframe().f_back) is not None)
        # Native code is opened by the system's loader, which raises no "open".
        elif event == "import" and isinstance(arguments[1], str):
            self.note(arguments[1])
        elif event == "ctypes.dlopen" and os.sep in (library := os.fsdecode(arguments[0] or "")):
            self.note(library)

    def _fact(self, path: str, installed_too: bool = False, system_too: bool = False) -> str | None:
        path = os.path.abspath(path)
        for real, given in self._linked.items():
            if path.startswith(real) and not path.startswith(given):
                path = given + path.removeprefix(real)
        folder = max((prefix for prefix in self._tags if path.startswith(prefix)), key=len, default=None)
        tag = self._elsewhere if folder is None else self._tags[folder]
        if tag == SYSTEM and not system_too:
            tag = None
        if tag is not None and folder is None and path.startswith(self._pip_folders):
            tag = SYSTEM
        if installed_too:
            tag = tag or self._elsewhere
        if tag is None or "__pycache__" in path:
            return None
        return f"{tag} {stored_path(path, self._roots[tag], self._home)}"


def _prefix(folder: str) -> str:
    return os.path.join(os.path.abspath(folder), "")
