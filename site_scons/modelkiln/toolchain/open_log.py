"""Build the library that logs which files native code and other programs open: see workers/process/activity.py."""

import ctypes
import functools
import os
import sys
import tempfile
from pathlib import Path

from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_file
from modelkiln.core.job import OWN_CODE
from modelkiln.core.session import Session
from modelkiln.toolchain.compilers import NoClang, find_clang
from modelkiln.toolchain.interpreter import Interpreter
from modelkiln.toolchain.programs import ProbeStopped, output_of

SOURCE = OWN_CODE / "workers" / "process" / "log_opens.c"
_CLOSE_ON_EXEC = 1


def preloading(interpreter: Interpreter, session: Session) -> dict[str, str]:
    """The variables that load the library into a worker. Empty off Linux, or with no compiler that links."""
    if sys.platform != "linux":
        return {}
    try:
        clang = find_clang(interpreter, session)
    except NoClang:
        return {}
    compiler = (clang.path, "cc") if "MODELKILN_ZIG" in clang.environment else (clang.path,)
    path = _library(compiler, clang.fact, interpreter.environment["PATH"], session.blob_cache)
    # AddressSanitizer would refuse to start behind another preloaded library.
    return {"LD_PRELOAD": path, "ASAN_OPTIONS": "verify_asan_link_order=0"} if path else {}


@functools.cache
def _library(compiler: tuple[str, ...], version: str, search_path: str, cache: BlobCache) -> str | None:
    def compile_it() -> bytes:
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            library = Path(folder, "library.so")
            flags = ["-shared", "-fPIC", "-O1", "-w", "-fno-delete-null-pointer-checks", str(SOURCE), "-ldl"]
            output_of([*compiler, *flags, "-o", str(library)], {"PATH": search_path, "HOME": folder})
            return library.read_bytes()

    try:
        code = cache.made_once("open log", f"{sha256_file(SOURCE)} {version} {os.uname().machine}", compile_it)
        # In memory: LD_PRELOAD allows no space in a path, and a temporary folder may forbid code.
        # Through ctypes, as Pythons that are built for an old libc lack os.memfd_create.
        os.write(descriptor := ctypes.CDLL(None).memfd_create(b"modelkiln-open-log", _CLOSE_ON_EXEC), code)
    except ProbeStopped:
        raise
    except (KilnError, OSError, AttributeError):
        return None
    return f"/proc/{os.getpid()}/fd/{descriptor}"
