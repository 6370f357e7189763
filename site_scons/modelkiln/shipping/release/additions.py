"""Finds the files beside a release that are no part of it, and could change what it does."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath

from modelkiln.base.bytecode import holds_its_source, source_of
from modelkiln.base.errors import KilnError
from modelkiln.hub.request import is_code
from modelkiln.shipping.release import manifest, triton
from modelkiln.shipping.release.survey import artifact_name, is_compiler_tree, is_excluded


def added_files(
    folder: Path,
    release: manifest.Manifest,
    must_be_signed: bool,
    exclude: Sequence[str],
    root: Path,
    leaving: Collection[str] = (),
) -> Iterator[KilnError]:
    """An error for any added file in a Triton repository, and for added code beside a release that must be signed.

    `exclude` has patterns for paths from `root`. `leaving` names the files that an install is about to remove.
    """
    is_served = any(PurePath(name).name == triton.CONFIG for name in release.files)
    listed = {folder / name for name in (*release.files, *leaving, manifest.NAME, manifest.SIGNATURE_NAME)}

    def is_searched(path: Path) -> bool:
        is_apart = any((path / name).exists() for name in (manifest.NAME, "pyvenv.cfg"))
        return not (is_apart or (path.name == "tinygrad" and is_compiler_tree(path.parent)))

    for top, folders, files in os.walk(folder) if is_served or must_be_signed else ():
        paths = [Path(top, name) for name in sorted((*folders, *files)) if not name.startswith(".")]
        paths = [path for path in paths if not is_excluded(path, root, exclude) and path not in listed]
        inner = [path for path in paths if path.is_dir() and not path.is_symlink()]
        folders[:] = [path.name for path in inner if is_searched(path)]
        for path in (path for path in paths if path not in inner):
            # The check has a line of its own for an unsigned artifact.
            could_be_loaded = is_served or (is_code(path.name) and not artifact_name(path.name))
            if could_be_loaded and not _is_bytecode_of(path, listed):
                fix = "Delete it, bundle it, or pass over it with --exclude."
                yield KilnError("is not in the release, and could be loaded with it", fix, path)


def _is_bytecode_of(path: Path, sources: Collection[Path]) -> bool:
    """Whether Python wrote the file when it imported one of `sources`."""
    return path.parent.name == "__pycache__" and source_of(path) in sources and bool(holds_its_source(path))
