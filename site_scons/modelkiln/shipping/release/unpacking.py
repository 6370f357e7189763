"""Reads a bundle, and holds each of its files to the manifest."""

import tarfile
from collections.abc import Container, Iterator
from pathlib import Path

from modelkiln.base.documents import LARGEST_DOCUMENT
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_file
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import LARGEST, SUFFIX
from modelkiln.shipping.archive import Entry, Refused, in_tar, write_folder
from modelkiln.shipping.release import integrity, manifest
from modelkiln.shipping.release.manifest import Manifest


def unpack(bundle: Path, folder: Path | None, trusted_keys: Path | None, was_installed: bool = False) -> Manifest:
    """Check a bundle against its manifest, and extract it if there is a folder.

    In one that `was_installed` on this machine, the receipts may hold what `modelkiln verify` added here.
    """
    if not bundle.is_file():
        raise KilnError("no such file", "Check the path.", bundle)
    integrity.refuse_pointer(bundle)
    name = display_path(bundle)
    try:
        with open(bundle, "rb") as file:
            # Names are taken as they are: only those that the manifest lists, and has checked, are written.
            return _unpack(map(_file, in_tar(file, _Header, name_of=str)), folder, trusted_keys, name, was_installed)
    except (tarfile.TarError, Refused, ValueError, RecursionError) as error:
        raise KilnError(f"is no whole release bundle ({error})", "Copy or build it again.", name) from None


def documents_in(bundle: Path, names: Container[str]) -> dict[str, bytes]:
    """Some small files of a bundle that `unpack` has accepted."""
    with open(bundle, "rb") as file:
        entries = map(_file, in_tar(file, _Header, name_of=str))
        return {each.name: b"".join(each.blocks()) for each in entries if each.name in names and each.size <= LARGEST}


def _file(entry: Entry | None) -> Entry:
    if entry is None:
        raise ValueError("a folder is not a plain file")
    return entry


def _unpack(files: Iterator[Entry], folder: Path | None, keys: Path | None, name: str, was_installed: bool) -> Manifest:
    """Extract the files. The manifest and its signature come first, and are checked before any write."""
    head: dict[str, bytes] = {}
    current = next(files, None)
    for wanted in (manifest.NAME, manifest.SIGNATURE_NAME):
        if current and current.name == wanted and current.size <= LARGEST_DOCUMENT:
            head[wanted] = current.read()
            current = next(files, None)
    if manifest.NAME not in head:
        raise ValueError(f"it does not start with {manifest.NAME}")
    if keys:
        manifest.verify(head[manifest.NAME], head.get(manifest.SIGNATURE_NAME), keys, name)
    release = Manifest.from_bytes(head[manifest.NAME], name)
    awaited = dict(release.files)
    while current:
        blob, is_receipt = awaited.pop(current.name, None), current.name.endswith(SUFFIX)
        is_verified = blob and was_installed and is_receipt and integrity.was_verified_since(current.read(), blob)
        if blob is None or not (is_verified or blob.size == current.size):
            raise ValueError(f"{current.name!r:.80} is not as its manifest lists it")
        if folder:
            write_folder(folder, [current])
        if not is_verified and (sha256_file(folder / current.name) if folder else current.sha256()) != blob.sha256:
            raise ValueError(f"{current.name} was altered")
        current = next(files, None)
    if awaited:
        raise ValueError(f"{min(awaited)} is missing")
    if folder is None:
        return release
    for empty in release.folders:
        (folder / empty).mkdir(parents=True, exist_ok=True)
    for program in release.executables:
        mode = (folder / program).stat().st_mode
        (folder / program).chmod(mode | (mode & 0o444) >> 2)
    for file, data in head.items():
        (folder / file).write_bytes(data)
    return release


LARGEST_EXTENDED_HEADER = 8 << 10  # room for the longest name that a manifest allows


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """Refuse a large extended header, which tarfile would read whole and parse in quadratic time."""
        if self.size < 0 or (self.type != tarfile.REGTYPE and self.size > LARGEST_EXTENDED_HEADER):
            raise Refused(f"the header of {self.name!r:.80} is damaged")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]
