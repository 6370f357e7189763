"""Check a published artifact again, perhaps on another machine, and keep what was learnt in its receipt."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from modelkiln.base import chunks
from modelkiln.base.errors import CheckFailed, Crashed, KilnError
from modelkiln.base.files import replacing
from modelkiln.core import failures
from modelkiln.core.freshness import require_intact
from modelkiln.core.hidden import with_variables_of
from modelkiln.core.pipeline import naming
from modelkiln.core.receipt import Check, Receipt, read_receipt, receipt_path, with_later_checks
from modelkiln.core.recipe import Recipe
from modelkiln.core.session import Session
from modelkiln.core.workspace import workspace

# The name under which a receipt keeps a failure that stopped the checks.
LATER_CHECK = "verify"


def recheck(artifact: Path, session: Session, recipe_in: Callable[[Receipt], Recipe[Any]]) -> Sequence[Check]:
    chunks.parts(artifact)
    receipt = read_receipt(artifact)
    session = with_variables_of(receipt, session)
    # Not beside the artifact: a deployed tree is often read-only.
    with (
        naming(artifact),
        tempfile.TemporaryDirectory(prefix="modelkiln-") as folder,
        workspace(artifact, session, Path(folder, "work")) as work,
    ):
        require_intact(artifact, receipt, session)
        for suffix, blob in receipt.files.items():
            if chunks.joined_sha256(artifact.with_name(artifact.name + suffix), work.companion(suffix)) != blob.sha256:
                raise KilnError("changed while it was read", "Run the command again.")
        try:
            checks = tuple(recipe_in(receipt).recheck(receipt, work))
        except (CheckFailed, Crashed) as error:
            is_recorded = _record(artifact, receipt, [Check(LATER_CHECK, "failed", error.problem)], session)
            where = "Its receipt now says so" if is_recorded else "Its receipt could NOT be changed to say so"
            raise CheckFailed(error.cause, f"{where}. Build it again.", error.subject) from None
    _record(artifact, receipt, checks, session)
    return checks


def _record(artifact: Path, receipt: Receipt, checks: Sequence[Check], session: Session) -> bool:
    """Merge `checks` into the receipt, and say whether it holds them."""
    # A check that this machine cannot run takes nothing from one that passed elsewhere.
    earlier = {check.name: check for check in receipt.checks}
    merged = {**earlier, **{c.name: c for c in checks if c.status != "not run" or c.name not in earlier}}
    if checks and all(check.status == "passed" for check in checks):
        merged.pop(LATER_CHECK, None)
    if _verdicts(merged.values()) == _verdicts(receipt.checks):
        return True
    failures.mark(session, receipt, any(check.status == "failed" for check in merged.values()))
    with contextlib.suppress(OSError, KilnError):
        if read_receipt(artifact) == receipt:
            with replacing(path := receipt_path(artifact)) as file:
                file.write(with_later_checks(path.read_bytes(), merged.values()))
            return True
    return False


def _verdicts(checks: Iterable[Check]) -> dict[str, tuple[str, str]]:
    return {check.name: (check.status, check.weak) for check in checks}
