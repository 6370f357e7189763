"""Replaces a package or a release in one step: a reader, or a power cut, finds the old one or the new one."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.files import fsync, refuse_special_file
from modelkiln.base.locks import locked
from modelkiln.base.paths import display_path
from modelkiln.core.session import Session
from modelkiln.core.workspace import staging_folder

AT_FDCWD, RENAME_EXCHANGE, RENAME_SWAP = -100, 2, 2


@contextlib.contextmanager
def staged(
    path: Path,
    session: Session,
    check_old: Callable[[Path], None],
    may_vanish: bool = False,
    keep: Callable[[Path, Path], None] | None = None,
) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder. It takes the place of `path` if the block ends well.

    `may_vanish` allows an instant with no folder, on a file system that cannot swap two. `keep(old, new)` carries
    files over from an old folder: before the swap, and again after it for any that were written meanwhile.
    """
    refuse_special_file(path := path.resolve())
    staging, tick = staging_folder(path), session.reporting_waits()

    def waiting(holder: str) -> None:
        tick(f"waiting for {display_path(path)}, which is being replaced by {holder}")

    with locked(staging, folder=True, waiting=waiting, patience=session.patience):
        try:
            check_old(path)
            for left_by_a_kill in ("new", "old"):
                shutil.rmtree(staging / left_by_a_kill, ignore_errors=True)
            (new := staging / "new" / path.name).parent.mkdir()
            yield new
            for written in (*new.rglob("*"), new):
                fsync(written)
            if keep and path.is_dir():
                keep(path, new)
            if not path.is_dir():
                os.replace(new, path)
            elif not _exchange(new, path):
                if not may_vanish:
                    cause = f"cannot be replaced in one step: {os.strerror(ctypes.get_errno())}"
                    raise KilnError(cause, "Install into a new folder and point a link at it.", path)
                os.rename(path, staging / "old")
                os.rename(new, path)
            elif keep:
                keep(new, path)
            fsync(path.parent)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, and say whether that worked. Two renames would leave a gap."""
    library, paths = ctypes.CDLL(None, use_errno=True), (os.fsencode(first), os.fsencode(second))
    if sys.platform == "darwin":
        return not library.renamex_np(*paths, RENAME_SWAP)
    return not library.renameat2(AT_FDCWD, paths[0], AT_FDCWD, paths[1], RENAME_EXCHANGE)
