"""Writes a package as a folder or, by the ending of its name, as one archive. The same files give the same bytes."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.core.overwriting import refuse_to_destroy, refuse_to_destroy_folder
from modelkiln.core.session import Session
from modelkiln.shipping.archive import MANIFEST, Entry, Refused, open_package, write_archive, write_folder
from modelkiln.shipping.packages import evidence
from modelkiln.shipping.packages.check import SIGNATURE_SUFFIX
from modelkiln.shipping.packages.manifest import ARTIFACTS, manifest_from, parse_document
from modelkiln.shipping.staging import staged

ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz")
_DOCUMENTS = frozenset(
    name + suffix
    for name in (MANIFEST, evidence.NAME, evidence.STARPILOT_NAME, "runtime-compatibility.json", ".DS_Store")
    for suffix in ("", SIGNATURE_SUFFIX)
)


@contextlib.contextmanager
def staged_package(path: Path, entries: Sequence[Entry], key: Path | None, session: Session) -> Iterator[Path]:
    """Yields the package, written beside `path`. It takes that place if the block ends well."""
    as_folder = path.is_dir() or not (path.is_file() or path.name.lower().endswith(ARCHIVE_ENDINGS))
    with staged(path, session, lambda old: _make_way(old, key, session), may_vanish=True) as new:
        (write_folder if as_folder else write_archive)(new, entries)
        yield new


def _make_way(path: Path, key: Path | None, session: Session) -> None:
    """Refuse to replace anything but an earlier package, as it was written."""
    if path.is_dir():
        hashes = _listed_in(path)
        build_outputs = hashes if session.was_built(path / MANIFEST) else ()
        refuse_to_destroy_folder(path, hashes, _DOCUMENTS if hashes else (), session, build_outputs)
        return
    if path.exists() and not path.name.lower().endswith(ARCHIVE_ENDINGS):
        endings = ", ".join(ARCHIVE_ENDINGS)
        raise KilnError("is a file but no package", f"Name the package first: a folder, or {endings}", path)

    def is_ours() -> bool:
        hashes = _listed_in(path)
        with contextlib.suppress(Refused), open_package(path) as entries:
            others = [entry for name, entry in entries.items() if name not in _DOCUMENTS]
            return bool(hashes) and all(entry.sha256() == hashes.get(entry.name) for entry in others)
        return False

    refuse_to_destroy(path, is_ours, session, inputs=[key])


def _listed_in(package: Path) -> dict[str, str]:
    """The hash of each file that a package's manifest lists. Empty for anything that is no package."""
    try:
        with open_package(package) as entries:
            manifest = manifest_from(parse_document(entries[MANIFEST].read(), MANIFEST))
    except Refused:
        return {}
    return {
        ARTIFACTS + name + suffix: blob.sha256
        for name in manifest.artifacts
        for suffix, blob in manifest.files_of(name).items()
    }
