"""Finds the artifacts, release manifests and compiler trees in a shipped tree."""

import fnmatch
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.base.chunks import CHUNK_SUFFIX
from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import SUFFIX
from modelkiln.shipping.release import manifest

PICKLE_SUFFIXES = (".pkl", ".pickle")
PLAN_SUFFIXES = (".plan", ".engine")


@dataclass
class Survey:
    artifacts: set[Path] = field(default_factory=set)
    manifests: list[Path] = field(default_factory=list)
    compiler_trees: list[Path] = field(default_factory=list)


def is_compiler_tree(folder: Path) -> bool:
    return (folder / "tinygrad" / "tensor.py").is_file()


def survey(root: Path, exclude: Sequence[str] = ()) -> Survey:
    """List a shipped tree. It follows links, and skips hidden folders, virtual environments and trees."""
    if not root.is_dir():
        raise KilnError("is not a folder", "Name the tree that is shipped.", root)
    found, visited = Survey(), set()
    trees: dict[Path, Path] = {}

    def wanted(path: Path) -> bool:
        return not is_excluded(path, root, exclude)

    for top, folders, files in os.walk(root, onerror=_unreadable, followlinks=True):
        folder = Path(top)
        # A link that leads back up would otherwise take in the neighbours of the tree.
        real = folder.resolve()
        repeated = real in visited or real in root.resolve().parents
        visited.add(real)
        if not repeated and "tinygrad" in folders and is_compiler_tree(folder):
            trees.setdefault((folder / "tinygrad").resolve(), folder)
            folders.remove("tinygrad")
        if repeated or (folder != root and ("pyvenv.cfg" in files or _is_tinygrad_checkout(folder))):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and wanted(folder / name))
        for name in files:
            if name == manifest.NAME:
                found.manifests.append(folder / name)
            elif (artifact := artifact_name(name)) and wanted(folder / artifact):
                found.artifacts.add(folder / artifact)
    found.compiler_trees = list(trees.values())
    return found


def is_excluded(path: Path, root: Path, patterns: Sequence[str]) -> bool:
    names = (path.relative_to(root).as_posix(), path.name)
    return any(fnmatch.fnmatchcase(name, pattern.rstrip("/")) for pattern in patterns for name in names)


def _is_tinygrad_checkout(folder: Path) -> bool:
    """Whether this is tinygrad's own repository, whose test data is no part of a release."""
    return is_compiler_tree(folder) and (folder / "examples").is_dir() and (folder / "extra").is_dir()


def artifact_name(name: str) -> str | None:
    if name.startswith("."):
        return None
    if name.endswith(SUFFIX):
        return name.removesuffix(SUFFIX)
    whole = CHUNK_SUFFIX.sub("", name)
    return whole if whole.lower().endswith(PICKLE_SUFFIXES + PLAN_SUFFIXES) else None


def _unreadable(error: OSError) -> None:
    raise KilnError(f"cannot be listed: {error.strerror}", "Check its permissions, or --exclude it.", error.filename)
