"""Installs a bundle, or goes back to the release before. Nothing reaches the folder until all of it is checked."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core import failures
from modelkiln.core.pipeline import naming
from modelkiln.core.receipt import read_receipt
from modelkiln.core.session import Session
from modelkiln.shipping.archive import file_entry, tar_blocks
from modelkiln.shipping.release import install_gate, manifest
from modelkiln.shipping.release.check import Expectations
from modelkiln.shipping.release.contents import Contents, faults_in, read_folder
from modelkiln.shipping.release.neighbours import Neighbours
from modelkiln.shipping.release.unpacking import unpack
from modelkiln.shipping.release.verifying import Verify, failed_here, finish_checks, waiting_checks
from modelkiln.shipping.staging import staged


@dataclass(frozen=True)
class Installed:
    contents: Contents
    # The number of artifacts whose waiting checks ran and passed.
    verified: int = 0
    # Why the release that was replaced cannot be returned to, if it cannot.
    not_kept: str = ""


def install(
    bundle: Path, folder: Path, expected: Expectations, session: Session, verify: Verify | None = None
) -> Installed:
    """Install a bundle, and keep the release that it replaces for `roll_back`. The folder's other files stay."""
    others = Neighbours()
    with naming(folder), staged(folder, session, others.survey, keep=others.carry_over) as new:
        new.mkdir()
        for name in unpack(bundle, new, expected.trusted_keys).artifacts:
            read_receipt(new / name)  # Refuse an unreadable one, which `read_folder` would leave out.
        contents = read_folder(new)
        with _refusing(bundle, new):
            _raise_first(install_gate.misfits(contents, expected))
            # A C++ program or Triton has a TensorRT of its own, so Python's counts only on request.
            if verify or expected.python:
                _raise_first(install_gate.tensorrt_faults(contents, expected, session))
            _raise_first(install_gate.file_faults(new, folder, contents, expected, others.replaced))
            failed = failed_here(folder, contents, session)
            if failed and not verify:
                fix = "Install another release, or give --verify to check this one again."
                raise KilnError("has failed a check on this machine", fix, failed[0])
        others.give_way_to(contents.release, folder, session)
        waiting = [name for name, receipt in contents.receipts.items() if waiting_checks(receipt) or name in failed]
        if verify and waiting:
            if folder.is_dir():
                others.carry_over(folder, new)  # a check may need an ONNX file that lies beside the release
            with _refusing(bundle, new):
                for name in waiting:
                    finish_checks(new / name, contents.receipts[name], verify, name in failed)
                    failures.mark(session, contents.receipts[name], failed=False)
                contents = read_folder(new)
        with _refusing(bundle, new):
            _raise_first(install_gate.unmet_requirements(contents, expected))
        return Installed(contents, len(waiting) if verify else 0, _keep_previous(folder, new, contents))


def roll_back(folder: Path, expected: Expectations, session: Session) -> Contents:
    """Put the earlier release in the current one's place. The current one goes, so a repeat cannot bring it back."""
    others, previous = Neighbours(), folder / manifest.PREVIOUS_NAME

    def survey(old: Path) -> None:
        if not previous.is_file():
            raise KilnError("has no earlier release to return to", "Install the one that you want.")
        others.survey(old)

    if not folder.is_dir():  # the lock would create a mistyped path
        raise KilnError("is no folder", "Name the one in which the release is installed.", folder)
    with naming(folder), staged(folder, session, survey, keep=others.carry_over) as new:
        new.mkdir()
        try:
            unpack(previous, new, expected.trusted_keys, was_installed=True)
        except KilnError as error:
            raise KilnError(error.problem, "Install the release that you want.") from None
        contents = read_folder(new)
        with _refusing(previous, new):
            _raise_first(install_gate.file_faults(new, folder, contents, expected, others.replaced))
        others.give_way_to(contents.release, folder, session)
    return contents


def already_installed(folder: Path, id: str, expected: Expectations, must_verify: bool) -> Contents | None:
    """The folder's release, if its manifest has this hash and installing it again would gain nothing."""
    with contextlib.suppress(KilnError, OSError):
        contents = read_folder(folder, expected.trusted_keys)
        if contents.id == id and not (must_verify and any(map(waiting_checks, contents.receipts.values()))):
            faults = [*faults_in(folder, contents), *install_gate.file_faults(folder, folder, contents, expected, ())]
            return None if faults or any(install_gate.unmet_requirements(contents, expected)) else contents
    return None


def _raise_first(faults: Iterator[KilnError | str]) -> None:
    for fault in faults:
        raise KilnError(str(fault))


@contextlib.contextmanager
def _refusing(bundle: Path, new: Path) -> Iterator[None]:
    """Make an error name the bundle, and leave out the temporary folder."""
    try:
        yield
    except KilnError as error:
        raise KilnError(f"not installed: {str(error).replace(f'{display_path(new)}/', '')}", subject=bundle) from None


def _keep_previous(folder: Path, new: Path, coming: Contents) -> str:
    """Pack the folder's release into the new folder, so that one exchange replaces both. Returns why not, if not.

    In place of one that is damaged, failed a check or is being installed again, the release before it stays.
    """
    earlier, fault = folder / manifest.PREVIOUS_NAME, ""
    try:
        current = read_folder(folder) if (folder / manifest.NAME).exists() else coming
        fault = next(iter(faults_in(folder, current)), "") if current.id != coming.id else ""
    except KilnError as error:
        current, fault = coming, str(error)
    if current.id != coming.id and not fault:
        names = [name for name in (manifest.NAME, manifest.SIGNATURE_NAME) if (folder / name).exists()]
        files = [file_entry(n, folder / n, 0, (folder / n).stat().st_size) for n in (*names, *current.release.files)]
        with open(new / earlier.name, "wb") as archive:
            archive.writelines(tar_blocks(files))
    elif earlier.is_file():
        os.link(earlier, new / earlier.name)
    return fault
