"""A cache for the results of tinygrad's code, which stay valid while that code and its variables are the same."""

import ast
import contextlib
import os
import pickle
import re
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

from modelkiln.backends.tinygrad.internals import patches
from modelkiln.base.files import sha256_bytes
from modelkiln.core.code_digest import code_digest, counts_by_code, known_digest
from modelkiln.core.hidden import VARIABLE
from modelkiln.core.job import OWN_CODE
from modelkiln.core.probes import PROBES
from modelkiln.workers.process import context
from modelkiln.workers.process.tracer import VERSIONED

# Code that patches tinygrad's generator names one of its parts. Scripts also import `Ops`, to count kernels.
_NAMES_THE_GENERATOR = re.compile(
    r"tinygrad\.(codegen|renderer|runtime|uop(?!(\.ops)? import Ops$))|\.(renderer|compiler)\b"
    r"|\b(codegen|Compiler|PatternMatcher|UOp|UPat)\b|import\b.*\b(renderer|runtime|uop)\b",
    re.MULTILINE,
)
_NOT_USERS = ("compiler tinygrad/", "modelkiln ", f"{VARIABLE} ", *(f"{probe} " for probe in PROBES))


class TracedCache:
    """Each entry lists the files and variables that had been read when it was made.

    It is used only while they are the same, and then counts as having read them: a build that generates no kernel
    still depends on the code generator. `scope` is a digest of the settings, the toolchain and the hardware.
    """

    def __init__(self, scope: str) -> None:
        assert context.tracer is not None
        self._scope, self._tracer = scope, context.tracer
        self._first_variables = _variables()
        self._unchanged: dict[tuple[str, str | None], bool] = {}
        # The user's files and the modules that have been searched for a patch, and whether one may hold any.
        self._searched: set[str] = set()
        self._may_be_patched = False

    def state(self) -> str:
        """What else decides a result: the scope, and whatever this process has changed since it started."""
        changed = sorted(_variables().items() ^ self._first_variables.items())
        exact = sys.modules.get(f"{__package__}.exact")
        is_exact = bool(exact and exact.install.cache_info().currsize)
        return sha256_bytes(repr((self._scope, changed, is_exact)).encode())

    def may_be_patched(self) -> bool:
        """Whether the user's code may patch the generator. A patch can depend on anything, so nothing is cached."""
        for name in self._tracer.reads.keys() - self._searched:
            self._searched.add(name)
            if (seen := self._tracer.reads[name]) and name.endswith(".py") and not name.startswith(_NOT_USERS):
                source = self._tracer.peek(name) or b""
                self._may_be_patched |= sha256_bytes(source) != seen or _names_the_generator(source)
        # Installed packages are among the reads only once a script has ended.
        for name in sys.modules.keys() - self._searched:
            self._searched.add(name)
            package, file = name.partition(".")[0], getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if file and package not in VERSIONED and package not in sys.stdlib_module_names:
                with self._tracer.paused(), contextlib.suppress(OSError):
                    source = b"" if file.endswith(".so") else Path(file).read_bytes()
                    self._may_be_patched |= b"tinygrad" in source and _names_the_generator(source)
        return self._may_be_patched

    def entry(self, value: bytes) -> bytes:
        """An entry for a value that this process has just made."""
        folders = {Path(__file__).absolute().parent, *patches.patching_folders}
        patching = (f"modelkiln {os.path.relpath(folder, OWN_CODE)}/" for folder in folders)
        prefixes = ("compiler tinygrad/", f"{VARIABLE} ", *patching)
        return pickle.dumps(({n: seen for n, seen in self._tracer.reads.items() if n.startswith(prefixes)}, value))

    def put(self, name: str, entry: bytes) -> bytes:
        """Store an entry, which a helper process may have made, and return its value."""
        if not self.may_be_patched():
            context.blob_cache.put("kernels", name, entry)
        return self._adopt(*pickle.loads(entry))

    def get(self, name: str) -> bytes | None:
        if self.may_be_patched() or (entry := context.blob_cache.get("kernels", name)) is None:
            return None
        reads, value = pickle.loads(entry)
        return self._adopt(reads, value) if all(self._is_unchanged(*read) for read in reads.items()) else None

    def _adopt(self, reads: Mapping[str, str | None], value: bytes) -> bytes:
        for name in reads.keys() - self._tracer.reads.keys():
            if name.startswith(f"{VARIABLE} "):
                self._tracer.reads[name] = reads[name]
            else:
                self._tracer.note(self._tracer.path_of(name))
        return value

    def _is_unchanged(self, name: str, then: str | None) -> bool:
        """Whether this process runs the code that a file held when its hash was `then`, or has a variable's value."""
        if self._tracer.reads.get(name, "") == then:
            return True
        if name.startswith(f"{VARIABLE} "):
            return context.variables is not None and context.variables.digest(name.partition(" ")[2]) == then
        if (name, then) not in self._unchanged:
            source = self._tracer.peek(name)
            now = None if source is None else sha256_bytes(source)
            is_same = now == then
            if not is_same and source is not None and then is not None and counts_by_code(name):
                is_same = known_digest(then, context.blob_cache) == code_digest(source, context.blob_cache)
            # If it differs from what was read, this process runs older code.
            self._unchanged[name, then] = is_same and self._tracer.reads.get(name, now) == now
        return self._unchanged[name, then]


def _names_the_generator(source: bytes) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            code = ast.unparse(ast.parse(source))  # without comments, and with each import on one line
    except (SyntaxError, ValueError, RecursionError):
        return True
    return bool(_NAMES_THE_GENERATOR.search(code))


def _variables() -> dict[bytes, bytes]:
    return dict(os.environ._data)  # type: ignore[attr-defined]  # a read through `os.environ` would be recorded
