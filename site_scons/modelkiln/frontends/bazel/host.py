"""Describes this machine to the `modelkiln_host` repository rule, and says what to watch for a change."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from modelkiln.app.variables import open_session
from modelkiln.backends.tinygrad.recipes.target import platform_target
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.memo import Memo, T, Watch
from modelkiln.core.session import Session
from modelkiln.frontends.bazel.facts import GROUPS, own_variables
from modelkiln.toolchain.compilers import find_clang, find_llvm
from modelkiln.toolchain.gpus import CUDA_VARIABLES
from modelkiln.toolchain.interpreter import find_interpreter
from modelkiln.toolchain.opencl import OPENCL_VARIABLES

SEARCH_PATHS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONPATH", "PYTHONUSERBASE")
PASSED_ON = (*SEARCH_PATHS, *CUDA_VARIABLES, *OPENCL_VARIABLES, "NVRTC_PATH")
CHOOSING = ("CC", "MODELKILN_CC", "LLVM_PATH", "MODELKILN_LLVM")


class _Watching(Memo):
    watched: set[str]

    def remember(self, name: str, compute: Callable[[Watch], T]) -> T:
        def noting(watch: Watch) -> T:
            def note(path: Path | str | None) -> None:
                self.watched.update([os.path.abspath(path)] if path else [])
                watch(path)

            return compute(note)

        return super().remember(name, noting)


def describe(session: Session) -> Json:
    session.memo = memo = _Watching(session.blob_cache, "")
    memo.watched = set()
    facts = {group: find(session) for group, find in GROUPS.items()}
    # A new modelkiln may spell the facts differently.
    memo.watched |= {str(module.__file__) for name, module in sys.modules.items() if name.startswith("modelkiln.")}
    return {
        "python": sys.executable,
        "env": _environment(session),
        "target": platform_target(),
        "facts": facts,
        "tinygrad": find_interpreter(None, session).folders.get("tinygrad"),
        "variables": [*PASSED_ON, *CHOOSING],
        "files": sorted({__file__, *(path for path in memo.watched if not os.path.isdir(path))}),
        "folders": sorted(path for path in memo.watched if os.path.isdir(path) and os.access(path, os.R_OK)),
    }


def _environment(session: Session) -> dict[str, str]:
    """The actions' environment. It leaves out the user's PATH, so that users can share actions."""
    interpreter = find_interpreter(None, session)
    llvm, brew = find_llvm(interpreter, session), shutil.which("brew")
    environment = {name: value for name in PASSED_ON if (value := session.variables.get(name))}
    environment["PATH"] = os.pathsep.join(["/usr/bin", "/bin", *([os.path.dirname(brew)] if brew else [])])
    environment["MODELKILN_LLVM"] = llvm.path if llvm else "off"
    with contextlib.suppress(KilnError):
        clang = find_clang(interpreter, session)
        environment["MODELKILN_CC"] = clang.path
        if "MODELKILN_ZIG" in clang.environment:
            environment["MODELKILN_CC"] = "zig"
            environment["PATH"] += "" if "ziglang" in interpreter.folders else os.pathsep + os.path.dirname(clang.path)
    return environment


def main() -> None:
    variables = {**own_variables(), "MODELKILN_CACHE": "off", "MODELKILN_REMOTE_CACHE": "off"}
    try:
        with open_session(variables) as session:
            print(json.dumps(describe(session)))
    except KilnError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
