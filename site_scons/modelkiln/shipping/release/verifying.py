"""The checks that waited for this machine's hardware, run before a release is installed."""

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path

from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.base.paths import display_path
from modelkiln.core import failures, requirements
from modelkiln.core.receipt import WAIVED, Check, Receipt
from modelkiln.core.session import Session
from modelkiln.shipping.release.contents import Contents, read_folder
from modelkiln.shipping.release.provenance import failed_checks

# Runs an artifact's checks again, records them in its receipt, and returns them.
Verify = Callable[[Path], Collection[Check]]


def waiting_checks(receipt: Receipt) -> list[str]:
    """The checks that the building machine could not run. No hardware helps one that was turned off."""
    left = [check.name for check in receipt.checks if check.status == "not run" and check.gap != WAIVED]
    return [name for name in left if name != requirements.BOUNDED_WAIT]


def finish_checks(artifact: Path, receipt: Receipt, verify: Verify, has_failed: bool) -> None:
    """Run an artifact's checks, and raise unless each one that waited passes. After a failure, all must pass."""
    try:
        checks = verify(artifact)
    except CheckFailed as error:
        raise KilnError(error.cause, "Build it again.", error.subject) from None
    for fault in failed_checks(display_path(artifact), checks):
        raise fault
    passed = {check.name for check in checks if check.status == "passed"}
    needed = [*waiting_checks(receipt), *(check.name for check in checks if has_failed)]
    for name in (name for name in needed if name not in passed):
        why = next((check.note for check in checks if check.name not in passed), "it has none for this machine")
        fix = "Install it where that check can run, or leave out --verify."
        raise KilnError(f'its check "{name}" cannot run here ({why})', fix, artifact)


def failed_here(folder: Path, coming: Contents, session: Session) -> list[str]:
    """The artifacts whose bytes have failed a check here. A new copy's receipt does not know that."""
    failed = set()
    with contextlib.suppress(KilnError):
        receipts = read_folder(folder).receipts.values()
        failed = {each.artifact for each in receipts if any(check.status == "failed" for check in each.checks)}
    return [n for n, each in coming.receipts.items() if each.artifact in failed or failures.has_failed(session, each)]
