"""Writes a package as a folder or, by the ending of its name, as one archive. The same files give the same bytes."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.shipping.archive import MANIFEST, Entry, write_archive, write_folder
from modelkiln.shipping.staging import staged

ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz")
_OWN_NAMES = ("artifacts", "compatibility", "evidence", "manifest", "runtime-compatibility", "")


@contextlib.contextmanager
def staged_package(path: Path, entries: Sequence[Entry]) -> Iterator[Path]:
    """Yields the package, written beside `path`. It takes that place if the block ends well."""
    as_folder = path.is_dir() or not (path.is_file() or path.name.lower().endswith(ARCHIVE_ENDINGS))
    with staged(path, _refuse_to_destroy, may_vanish=True) as new:
        (write_folder if as_folder else write_archive)(new, entries)
        yield new


def _refuse_to_destroy(path: Path) -> None:
    if path.is_dir():
        names = os.listdir(path)
        foreign = [name for name in names if name.partition(".")[0] not in _OWN_NAMES or name.startswith(".git")]
        if foreign or (names and MANIFEST not in names):
            raise KilnError(
                f"holds {min(foreign or names)}, so it is no package, and recording replaces the whole folder",
                "Name a new folder or archive.",
                path,
            )
    elif path.exists() and not path.name.lower().endswith(ARCHIVE_ENDINGS):
        endings = ", ".join(ARCHIVE_ENDINGS)
        raise KilnError("is a file but no package", f"Name the package first: a folder, or {endings}", path)
