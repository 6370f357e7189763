"""Installs a bundle, or goes back to the release before. Nothing reaches the folder until all of it is checked."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.base.paths import display_path
from modelkiln.core import failures, requirements
from modelkiln.core.pipeline import naming
from modelkiln.core.receipt import WAIVED, Check, Receipt, read_receipt
from modelkiln.core.session import Session
from modelkiln.shipping.archive import file_entry, tar_blocks
from modelkiln.shipping.release import machine, manifest, required_files, triton
from modelkiln.shipping.release.additions import added_files
from modelkiln.shipping.release.check import Expectations, check_release
from modelkiln.shipping.release.contents import Contents, faults_in, read_folder
from modelkiln.shipping.release.needs import MIXED_GPUS_FIX, mix_of_gpus
from modelkiln.shipping.release.neighbours import Neighbours
from modelkiln.shipping.release.unpacking import unpack
from modelkiln.shipping.staging import staged

# Runs an artifact's checks again, records them in its receipt, and returns them.
Verify = Callable[[Path], Collection[Check]]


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
            read_receipt(new / name)  # such as one in a later format
        contents = read_folder(new)
        with _refusing(bundle, new):
            _raise_first(_misfits(contents, expected))
            # A C++ program or Triton has a TensorRT of its own, so Python's counts only on request.
            _raise_first(_tensorrt_faults(contents, expected, session) if verify or expected.python else iter(()))
            _raise_first(_faults(new, folder, contents, expected, others.replaced))
            failed = _failed_here(folder, contents, session)
            for name in failed if not verify else ():
                fix = "Install another release, or give --verify to check this one again."
                raise KilnError("has failed a check on this machine", fix, name)
        others.give_way_to(contents.release, folder, session)
        waiting = [name for name, each in contents.receipts.items() if verify and (_waiting(each) or name in failed)]
        if waiting and folder.is_dir():
            others.carry_over(folder, new)  # a check may need an ONNX file that lies beside the release
        with _refusing(bundle, new):
            for name in waiting:
                assert verify is not None
                _finish_checks(new / name, contents.receipts[name], verify, name in failed)
                failures.mark(session, contents.receipts[name], failed=False)
            contents = read_folder(new)
            _raise_first(_unmet(contents, expected))
        return Installed(contents, len(waiting), _keep_previous(folder, new, contents))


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
            _raise_first(_faults(new, folder, contents, expected, others.replaced))
        others.give_way_to(contents.release, folder, session)
    return contents


def already_installed(folder: Path, id: str, expected: Expectations, must_verify: bool) -> Contents | None:
    """The folder's release, if its manifest has this hash and installing it again would gain nothing."""
    with contextlib.suppress(KilnError, OSError):
        contents = read_folder(folder, expected.trusted_keys)
        if contents.id == id and not (must_verify and any(map(_waiting, contents.receipts.values()))):
            faults = [*faults_in(folder, contents), *_faults(folder, folder, contents, expected, ())]
            return None if faults or any(_unmet(contents, expected)) else contents
    return None


def _misfits(contents: Contents, expected: Expectations) -> Iterator[KilnError]:
    for name, needs in contents.needs.items():
        yield from machine.misfits(name, needs, expected)
    if not expected.gpus and (mix := mix_of_gpus(contents.needs)):
        yield KilnError(f"it mixes GPUs: {mix}", MIXED_GPUS_FIX)


def _tensorrt_faults(contents: Contents, expected: Expectations, session: Session) -> Iterator[KilnError]:
    for name, needs in contents.needs.items():
        if needs.target == "tensorrt" and (fault := machine.tensorrt_fault(needs, expected.python, session)):
            yield KilnError(f"is for {needs.compiler}, and {fault}", "Build it with that version.", name)


def _failed_here(folder: Path, coming: Contents, session: Session) -> list[str]:
    """The artifacts whose bytes have failed a check here. A new copy's receipt does not know that."""
    failed = set()
    with contextlib.suppress(KilnError):
        receipts = read_folder(folder).receipts.values()
        failed = {each.artifact for each in receipts if any(check.status == "failed" for check in each.checks)}
    return [n for n, each in coming.receipts.items() if each.artifact in failed or failures.has_failed(session, each)]


def _faults(
    new: Path, folder: Path, contents: Contents, expected: Expectations, leaving: Collection[str]
) -> Iterator[KilnError | str]:
    """The faults of the release in `new`, and of the files that it would find in `folder`."""
    release = contents.release
    yield from required_files.not_among(expected.required_files, release.files)
    if expected.compiler_trees:  # Requirements come last, as a check that runs here may yet meet them.
        yield from check_release(new, replace(expected, required=())).all_faults
    for name, receipt in contents.receipts.items():
        yield from triton.config_faults(new / name, receipt)
    if expected.trusted_keys or expected.compiler_trees:
        yield from added_files(folder, release, bool(expected.trusted_keys), expected.exclude, folder, leaving)


def _unmet(contents: Contents, expected: Expectations) -> Iterator[KilnError]:
    for name, receipt in contents.receipts.items():
        yield from requirements.unmet(expected.required, receipt, name)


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


def _waiting(receipt: Receipt) -> list[str]:
    """The checks that the building machine could not run. No hardware helps one that was turned off."""
    left = [check.name for check in receipt.checks if check.status == "not run" and check.gap != WAIVED]
    return [name for name in left if name != requirements.BOUNDED_WAIT]


def _finish_checks(artifact: Path, receipt: Receipt, verify: Verify, has_failed: bool) -> None:
    try:
        checks = verify(artifact)
    except CheckFailed as error:
        raise KilnError(error.cause, "Build it again.", error.subject) from None
    for check in checks:
        if check.status == "failed":
            raise KilnError(f'failed its check "{check.name}" ({check.note})', "Build it again.", artifact)
    passed = {check.name for check in checks if check.status == "passed"}
    needed = [*_waiting(receipt), *(check.name for check in checks if has_failed)]
    for name in (name for name in needed if name not in passed):
        why = next((check.note for check in checks if check.name not in passed), "it has none for this machine")
        fix = "Install it where that check can run, or leave out --verify."
        raise KilnError(f'its check "{name}" cannot run here ({why})', fix, artifact)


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
