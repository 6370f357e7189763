"""The one rule for replacing or deleting a file: modelkiln must have written it, and nobody changed it since."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.blob_cache import writing
from modelkiln.base.errors import KilnError
from modelkiln.base.files import refuse_special_file, replacing
from modelkiln.base.paths import display_path
from modelkiln.base.quantities import is_on
from modelkiln.base.seal import is_sealed, sealed
from modelkiln.base.signing import SIGNING_KEY_VARIABLE, TRUSTED_KEYS_VARIABLE
from modelkiln.core.session import Session

FORCE_VARIABLE = "MODELKILN_FORCE"


def refuse_to_destroy(
    path: Path,
    is_ours: Callable[[], bool],
    session: Session,
    *,
    inputs: Iterable[Path | None] = (),
    is_build_output: bool = False,
) -> None:
    """Raise unless the file at `path`, whole or in chunks, may be replaced or deleted.

    `is_ours` says whether the file is as modelkiln wrote it; if it raises, the file is not. A key or one of the
    command's `inputs` is refused even with --force. A build output is repaired rather than refused, as a damaged
    one would stop a car from starting, and a copy of it goes to the cache.
    """
    if path.is_dir():
        raise KilnError("is a folder", "Name the file to write.", path)
    refuse_special_file(path)
    if not chunks.exists(path):
        return
    keys = (session.variables.get(name) for name in (SIGNING_KEY_VARIABLE, TRUSTED_KEYS_VARIABLE))
    for needed in (*filter(None, inputs), *(Path(key).expanduser() for key in keys if key)):
        if path.exists() and needed.exists() and path.samefile(needed):
            raise KilnError("is also one of its own sources or keys", "Give the output another name.", path)
    with contextlib.suppress(KilnError, OSError):
        if is_ours() or not chunks.joined_size(path):
            return
    if is_on(session.variables, FORCE_VARIABLE):
        return
    if is_build_output or session.was_built(path):
        _keep_a_copy(path, session)
        return
    fix = f"Move it away, or give --force (in SCons, {FORCE_VARIABLE}=1)."
    raise KilnError("would be lost: modelkiln did not write it, or it has been changed since", fix, path)


def refuse_to_destroy_folder(
    folder: Path, hashes: Mapping[str, str], documents: Container[str], session: Session, is_build_output: bool = False
) -> None:
    """Raise unless a folder may be replaced whole. It may hold files with these `hashes`, and its own `documents`."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name in hashes:
            is_ours = functools.partial(has_hash, path, [hashes[name]], session)
            refuse_to_destroy(path, is_ours, session, is_build_output=is_build_output)
        elif name not in documents and (path.is_symlink() or not path.is_dir()):
            cause = f"is not modelkiln's, and replacing {display_path(folder)} would delete it"
            raise KilnError(cause, "Name a folder of its own.", path)


def has_hash(path: Path, hashes: Container[str], session: Session) -> bool:
    return session.sha256(path) in hashes


def write_generated(path: Path, text: str, session: Session) -> None:
    """Write a report or a module, whose `text` holds a `SEAL`. Only an unedited earlier one is replaced."""
    refuse_to_destroy(path, lambda: is_sealed(path), session)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(sealed(text))


def _keep_a_copy(path: Path, session: Session) -> None:
    if (cache := session.blob_cache).folder is None:
        return
    with contextlib.suppress(KilnError, OSError):  # a chunk may be missing, or the cache full
        folder, name = cache.folder / cache.private("replaced"), session.sha256(path)
        with chunks.open_joined(path) as source, writing(folder, name) as copy:
            shutil.copyfileobj(source, copy)
        kept = os.fspath(folder / name)
        session.report(f"{display_path(path)}: is not as modelkiln wrote it, and is replaced. A copy is at {kept}")
