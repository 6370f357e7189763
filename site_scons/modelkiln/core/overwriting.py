"""The one rule for replacing or deleting a file: modelkiln must have written it, and nobody changed it since."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import refuse_special_file, replacing, sha256_bytes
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

    `is_ours` says whether the file is as modelkiln wrote it; if it raises, the file is not. A build output is
    repaired rather than refused, as a damaged one would stop a car from starting, and a copy of it is kept.
    """
    refuse_even_by_force(path, session, inputs)
    if not chunks.exists(path) and not chunks.chunks_beside(path):
        return
    with contextlib.suppress(KilnError, OSError):
        if is_ours() or not sum(file.stat().st_size for file in (path, *chunks.chunks_beside(path))):
            return
    if is_on(session.variables, FORCE_VARIABLE):
        return
    if not (is_build_output or session.was_built(path)):
        fix = f"Move it away, or replace it with {FORCE_VARIABLE}=1 (--force)."
        raise KilnError("would be lost: modelkiln did not write it, or it has been changed since", fix, path)
    _keep_a_copy(path, session)


def refuse_even_by_force(path: Path, session: Session, inputs: Iterable[Path | None] = ()) -> None:
    """Raise if an output's path is a folder, a device, a key or one of the command's `inputs`."""
    if path.is_dir():
        raise KilnError("is a folder", "Name the file to write.", path)
    refuse_special_file(path)
    keys = (session.variables.get(name) for name in (SIGNING_KEY_VARIABLE, TRUSTED_KEYS_VARIABLE))
    for needed in (*filter(None, inputs), *(Path(key).expanduser() for key in keys if key)):
        if path.exists() and needed.exists() and path.samefile(needed):
            raise KilnError("is also one of its own sources or keys", "Give the output another name.", path)


def refuse_to_destroy_folder(
    folder: Path, hashes: Mapping[str, str], documents: Container[str], session: Session, build_outputs: Container[str]
) -> None:
    """Raise unless a folder may be replaced whole. It may hold files with these `hashes`, and its own `documents`."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name in hashes:
            is_ours = functools.partial(has_hash, path, [hashes[name]], session)
            refuse_to_destroy(path, is_ours, session, is_build_output=name in build_outputs)
        elif name not in documents and (path.is_symlink() or not path.is_dir()):
            cause = f"is not modelkiln's, and replacing {display_path(folder)} would delete it"
            raise KilnError(cause, "Name a folder of its own.", path)


def has_hash(path: Path, hashes: Container[str], session: Session) -> bool:
    """Whether the file has one of the hashes. A whole file that lies beside its chunks must have one too."""
    return session.sha256(path) in hashes and (not path.is_file() or str(session.memo.sha256(path)) in hashes)


def write_generated(path: Path, text: str, session: Session) -> None:
    """Write a report or a module, whose `text` holds a `SEAL`. Only an unedited earlier one is replaced."""
    refuse_to_destroy(path, lambda: is_sealed(path), session)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(sealed(text))


def _keep_a_copy(path: Path, session: Session) -> None:
    """Copy the whole file, or else its chunks joined, to the cache. With no cache, the copy is hidden beside it."""
    files, cache = [path] if path.is_file() else chunks.chunks_beside(path), session.blob_cache
    with contextlib.suppress(OSError):  # a full disk must not keep a damaged artifact from being repaired
        name = f"{path.name}.{sha256_bytes(repr(list(map(session.memo.sha256, files))).encode())[:12]}"
        kept = cache.folder / cache.private("replaced") / name if cache.folder else path.with_name(f".{name}")
        with replacing(kept, durable=False) as copy:
            for file in files:
                with open(file, "rb") as source:
                    shutil.copyfileobj(source, copy)
        session.report(f"{display_path(path)}: is not as modelkiln wrote it, and is replaced. A copy is at {kept}")
