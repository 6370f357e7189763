"""Unpacks a bundle. Nothing reaches the destination until all of it has been checked."""

import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modelkiln.base.documents import LARGEST_DOCUMENT
from modelkiln.base.errors import KilnError, printable
from modelkiln.base.files import sha256_file
from modelkiln.base.paths import display_path
from modelkiln.core import requirements
from modelkiln.core.pipeline import naming
from modelkiln.core.receipt import read_receipt
from modelkiln.core.session import Session
from modelkiln.shipping.archive import Entry, Refused, in_tar, write_folder
from modelkiln.shipping.release import integrity, machine, manifest, required_files
from modelkiln.shipping.release.additions import added_files
from modelkiln.shipping.release.check import Expectations, Report, check_release
from modelkiln.shipping.release.manifest import Manifest
from modelkiln.shipping.release.neighbours import Neighbours
from modelkiln.shipping.staging import staged


def install(bundle: Path, folder: Path, expected: Expectations, session: Session, cpu: str | None = None) -> Manifest:
    """Install a bundle. With a compiler tree in `expected`, it must also pass `check_release`. Other files stay.

    It must suit the expected targets and `cpu`, which by default are this machine's.
    """
    others = Neighbours()
    with naming(folder), staged(folder, session, others.survey, keep=others.carry_over) as new:
        new.mkdir()
        release = unpack(bundle, new, expected.trusted_keys)
        faults = [*map(str, required_files.not_among(expected.required_files, release.files))]
        faults += check_release(new, expected).all_faults if expected.compiler_trees else []
        for name in release.artifacts:
            receipt = read_receipt(new / name)
            faults += map(str, machine.misfits(name, receipt, expected.targets, cpu))
            faults += map(str, requirements.unmet(expected.required, receipt, name))
        if expected.trusted_keys or expected.compiler_trees:
            is_signed = bool(expected.trusted_keys)
            faults += map(str, added_files(folder, release, is_signed, expected.exclude, folder, others.replaced))
        if faults:
            raise KilnError(f"not installed: {faults[0].replace(f'{display_path(new)}/', '')}", subject=bundle)
        others.give_way_to(release, folder, session)
    return release


def check_bundle(bundle: Path, expected: Expectations) -> Report:
    """`check_release` on what the bundle would install."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as temporary:
        folder = Path(temporary)
        try:
            with naming(bundle):
                unpack(bundle, folder, expected.trusted_keys)
        except KilnError as error:
            return Report(faults=[printable(str(error))])
        report = check_release(folder, expected)
    for faults in (report.faults, *(finding.faults for finding in report.artifacts)):
        faults[:] = [fault.replace(display_path(folder), display_path(bundle)) for fault in faults]
    for finding in report.artifacts:
        finding.path = bundle / finding.path.relative_to(folder)
    return report


def unpack(bundle: Path, folder: Path | None, trusted_keys: Path | None) -> Manifest:
    """Check a bundle against its manifest, and extract it if there is a folder."""
    if not bundle.is_file():
        raise KilnError("no such file", "Check the path.", bundle)
    integrity.refuse_pointer(bundle)
    name = display_path(bundle)
    try:
        with open(bundle, "rb") as file:
            # Names are taken as they are: only those that the manifest lists, and has checked, are written.
            return _unpack(map(_file, in_tar(file, _Header, name_of=str)), folder, trusted_keys, name)
    except (tarfile.TarError, Refused, ValueError, RecursionError) as error:
        raise KilnError(f"is no whole release bundle ({error})", "Copy or build it again.", name) from None


def _file(entry: Entry | None) -> Entry:
    if entry is None:
        raise ValueError("a folder is not a plain file")
    return entry


def _unpack(files: Iterator[Entry], folder: Path | None, keys: Path | None, name: str) -> Manifest:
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
        if (blob := awaited.pop(current.name, None)) is None or blob.size != current.size:
            raise ValueError(f"{current.name!r:.80} is not as its manifest lists it")
        if folder:
            write_folder(folder, [current])
        if (sha256_file(folder / current.name) if folder else current.sha256()) != blob.sha256:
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
