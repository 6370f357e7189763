"""One report for a batch of plans, from their receipts."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing
from modelkiln.base.paths import display_path
from modelkiln.core.freshness import require_intact
from modelkiln.core.job import Json
from modelkiln.core.receipt import read_receipt
from modelkiln.core.session import Session

VERSION = 1


def write_report(output: Path, plans: Sequence[Path], session: Session) -> str:
    """Write the report, and return a one-line summary."""
    if output.exists() and not _is_report(output):
        raise KilnError("exists and is not a report on plans", "Name the report first, then the plans.", output)
    entries = [_entry(plan, output.parent, session) for plan in dict.fromkeys(plans)]
    verified = sum(entry["verified"] for entry in entries)
    totals = {"plans": len(entries), "verified": verified, "size": sum(entry["size"] for entry in entries)}
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as file:
        file.write(json.dumps({"version": VERSION, "totals": totals, "plans": entries}, indent=1).encode() + b"\n")
    return f"{display_path(output)}: {len(entries)} plan{'s' * (len(entries) != 1)}, {verified} verified"


def _is_report(path: Path) -> bool:
    """Whether the file may be overwritten. `plan-report *.plan` must not replace the first plan."""
    with open(path, "rb") as file:
        return path.suffix.lower() == ".json" or file.read(1) in (b"", b"{")


def _entry(plan: Path, folder: Path, session: Session) -> Json:
    receipt = read_receipt(plan)
    if receipt.backend != "tensorrt":
        raise KilnError(f"is a {receipt.kind}, not a TensorRT plan", "Leave it out of the report.", plan)
    require_intact(plan, receipt, session)
    return {
        "plan": os.path.relpath(plan, folder),
        **vars(receipt.artifact),
        "key": receipt.key.digest,
        "verified": all(check.status == "passed" for check in receipt.checks),
        "checks": [vars(check) for check in receipt.checks],
        "details": receipt.details,
        "cost": receipt.cost,
    }
