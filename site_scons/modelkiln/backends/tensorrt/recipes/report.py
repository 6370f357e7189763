"""One report for a batch of plans, from their receipts."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.base.quantities import counted
from modelkiln.base.seal import SEAL
from modelkiln.core.freshness import require_intact
from modelkiln.core.job import Json
from modelkiln.core.overwriting import write_generated
from modelkiln.core.receipt import read_receipt, receipt_path
from modelkiln.core.session import Session

VERSION = 1


def write_report(output: Path, plans: Sequence[Path], session: Session) -> str:
    """Write the report, and return a one-line summary."""
    if receipt_path(output).exists():
        raise KilnError("exists and is not a report on plans", "Name the report first, then the plans.", output)
    entries = [_entry(plan, output.parent, session) for plan in dict.fromkeys(plans)]
    verified = sum(entry["verified"] for entry in entries)
    totals = {"plans": len(entries), "verified": verified, "size": sum(entry["size"] for entry in entries)}
    report = {"version": VERSION, "checksum": SEAL, "totals": totals, "plans": entries}
    write_generated(output, json.dumps(report, indent=1) + "\n", session)
    return f"{display_path(output)}: {counted(len(entries), 'plan')}, {verified} verified"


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
