"""A compiler tree: the folder that holds `tinygrad/`."""

import os
from dataclasses import dataclass
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.key import UNREAD
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.interpreter import Interpreter

TAG = "compiler"
# These count by name alone: one can shadow a module, and tinygrad finds its devices by listing a folder.
IMPORTABLE = (".py", ".pyc", ".so")


@dataclass(frozen=True)
class CompilerTree:
    folder: Path
    # Relative to the folder, such as "tinygrad/tensor.py".
    names: list[str]

    @property
    def facts(self) -> dict[str, str]:
        """The tree's files as facts. Those that a compile reads later get their hash in place of "unread"."""
        return {f"{TAG} {name}": UNREAD for name in self.names}


def find_tree(folder: Path | None, interpreter: Interpreter, session: Session) -> CompilerTree:
    """Find the compiler tree. None means the tinygrad that is installed for the interpreter."""
    if folder is None:
        if "tinygrad" not in interpreter.folders:
            raise KilnError(
                f"tinygrad is not installed for {interpreter.executable}",
                "Set MODELKILN_COMPILER_TREE to your checkout, or run `pip install tinygrad`.",
            )
        folder = Path(interpreter.folders["tinygrad"]).parent
    root = os.fspath(folder)
    names = session.remember(f"tree {root}", lambda watch: _list(root, "tinygrad", watch, frozenset()))
    if "tinygrad/__init__.py" not in names:
        fix = (
            "Name its parent" if (folder / "tensor.py").exists() else "Check the path, and that submodules are present"
        )
        raise KilnError(f"the compiler tree {display_path(folder)} holds no tinygrad/ package", f"{fix}.")
    return CompilerTree(folder, names)


def _list(root: str, relative: str, watch: Watch, ancestors: frozenset[str]) -> list[str]:
    folder = os.path.join(root, relative)
    watch(folder)
    if not os.path.isdir(folder) or (real := os.path.realpath(folder)) in ancestors:
        return []
    names = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            watch(entry.path)  # what it points to can come and go with no change to this folder
        if entry.is_dir():
            if entry.name.isidentifier() and entry.name != "__pycache__":
                names += _list(root, f"{relative}/{entry.name}", watch, ancestors | {real})
        elif entry.name.endswith(IMPORTABLE) and not entry.name.startswith(".") and entry.is_file():
            names.append(f"{relative}/{entry.name}")
    return names
