"""The reasons not to put a whole release into a folder on this machine."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.core import requirements
from modelkiln.core.session import Session
from modelkiln.shipping.release import machine, required_files, triton
from modelkiln.shipping.release.additions import added_files
from modelkiln.shipping.release.check import Expectations, check_release
from modelkiln.shipping.release.contents import Contents
from modelkiln.shipping.release.needs import MIXED_GPUS_FIX, mix_of_gpus


def misfits(contents: Contents, expected: Expectations) -> Iterator[KilnError]:
    for name, needs in contents.needs.items():
        yield from machine.misfits(name, needs, expected)
    if not expected.gpus and (mix := mix_of_gpus(contents.needs)):
        yield KilnError(f"it mixes GPUs: {mix}", MIXED_GPUS_FIX)


def tensorrt_faults(contents: Contents, expected: Expectations, session: Session) -> Iterator[KilnError]:
    for name, needs in contents.needs.items():
        if needs.target == "tensorrt" and (fault := machine.tensorrt_fault(needs, expected.python, session)):
            yield KilnError(f"is for {needs.compiler}, and {fault}", "Build it with that version.", name)


def file_faults(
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


def unmet_requirements(contents: Contents, expected: Expectations) -> Iterator[KilnError]:
    for name, receipt in contents.receipts.items():
        yield from requirements.unmet(expected.required, receipt, name)
