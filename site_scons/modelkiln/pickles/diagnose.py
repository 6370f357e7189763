"""Explain in one line why a pickle is incompatible with a tinygrad tree."""

import contextlib
from pathlib import Path

from modelkiln.base.errors import KilnError, printable
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import read_receipt
from modelkiln.pickles.built_by import changes_in_tree
from modelkiln.pickles.mismatch import mismatches
from modelkiln.pickles.scan import Scan, scan_file
from modelkiln.pickles.source import SourceTree

MOST_CAUSES = 3


def refuse_other_tree(path: Path, tree: Path) -> None:
    """Refuse an incompatible tree before loading. A new field or renumbered ops fail only in a call.

    The pickle is not scanned if its receipt shows that this very code built it.
    """
    with contextlib.suppress(KilnError):
        if changes_in_tree(read_receipt(path), tree) == []:
            return
    if error := explain_load_failure(path, tree):
        raise error


def explain_load_failure(path: Path, tree: Path) -> KilnError | None:
    """The diagnosis that `release check` gives for the artifact, or None if its bytes and classes look right."""
    try:
        return explain_mismatch(display_path(path), scan_file(path), SourceTree(Path(display_path(tree))))
    except KilnError as error:
        return error


def explain_mismatch(name: str, scan: Scan, tree: SourceTree) -> KilnError | None:
    causes = mismatches(scan, tree)
    if not causes:
        return None
    cause = f"built for another tinygrad than the one in {tree.root}: {first_few(causes)}"
    return KilnError(cause, "Rebuild it with this tree, or use the tree that built it.", name)


def first_few(causes: list[str]) -> str:
    more = f"; and {len(causes) - MOST_CAUSES} more" if len(causes) > MOST_CAUSES else ""
    return printable("; ".join(causes[:MOST_CAUSES]) + more)
