"""Recognize an up-to-date artifact by file stamps, without parsing its receipt.

This is the path of a build with nothing to do. Where it says no, `freshness.assess` decides.
"""

import json
import os
from pathlib import Path
from typing import Any

from modelkiln.base import chunks
from modelkiln.base.files import sha256_bytes
from modelkiln.core import freshness, requirements
from modelkiln.core.hidden import ALL, VARIABLE, variable_sha256
from modelkiln.core.job import OWN_CODE, Json
from modelkiln.core.key import Key
from modelkiln.core.memo import Watch
from modelkiln.core.receipt import Receipt, read_receipt, receipt_path
from modelkiln.core.recipe import Recipe, Resolved, encode_recipe
from modelkiln.core.session import Session
from modelkiln.core.trust import is_trusted


def is_untouched(recipe: Recipe[Any], session: Session) -> bool:
    """Whether the artifact is up to date, meets its requirements, and has today's paths in its receipt."""
    output = recipe.output
    if recipe.other_outputs or not (summary := _summary(output, session)):
        return False
    resolved = recipe.resolve(session)
    return (
        not resolved.unfinished
        and summary["base_key"] == freshness.base_key(recipe, resolved, session).digest
        and summary["chunk_size"] == recipe.chunk_size
        and summary["locations"] == _digest([encode_recipe(recipe), session.chosen])
        and set(requirements.required_by(session.variables)) <= set(summary["meets"])
        and is_trusted(summary["signer"], session)
        and not any(freshness.is_hidden(source, session) for source in resolved.sources.values())
        and (not recipe.chunk_size or _chunks_in(output.parent, session).get(output.name) == summary["chunks"])
        and _reads_are_unchanged(summary["reads"], output, resolved, session)
    )


def _summary(output: Path, session: Session) -> Json | None:
    """What a receipt asks of the build, or None if its own files already make the artifact stale."""

    def compute(watch: Watch) -> Json | None:
        watch(receipt_path(output))
        if not receipt_path(output).exists():
            return None
        receipt = read_receipt(output)
        for path in (output.with_name(output.name + suffix) for suffix in receipt.files):
            watch(path)
            watch(chunks.manifest_path(path))
            for part in chunks.parts(path):
                watch(part)
        if freshness.fault_in_files(output, receipt, session) or any(c.status == "failed" for c in receipt.checks):
            watch(None)  # such as stale chunks, which have no stamp here
            return None
        return {
            "base_key": receipt.base_key,
            "chunk_size": receipt.chunk_size,
            "chunks": len(chunks.parts(output)),
            "locations": _digest([receipt.recipe, receipt.variables]),
            "meets": [name for name in requirements.NAMES if not any(requirements.unmet([name], receipt, output))],
            "signer": receipt.signer,
            "reads": _reads_digest(receipt),
        }

    return session.remember(f"receipt 2 {output}", compute)


def _chunks_in(folder: Path, session: Session) -> dict[str, int]:
    """How many chunks each file has in a folder."""

    def compute(watch: Watch) -> dict[str, int]:
        watch(folder)
        return {name: len(parts) for name, parts in chunks.chunks_by_file(folder).items()}

    return session.remember(f"chunks {folder}", compute)


def _reads_are_unchanged(digest: str, output: Path, resolved: Resolved, session: Session) -> bool:
    """Artifacts of one kind read the same files, so they share this answer."""

    def compute(watch: Watch) -> bool:
        receipt = read_receipt(output)
        paths = [freshness.locate(name, resolved) for name in receipt.reads if not name.startswith(f"{VARIABLE} ")]
        for path in paths:
            watch(path)
        # What a script listed or tested has no stamp.
        if None in paths or _reads_digest(receipt) != digest:
            watch(None)
            return False
        now = freshness.full_key(Key({}), resolved, receipt.reads, session, known=receipt)
        return now.facts.items() <= receipt.key.facts.items()

    roots = {tag: os.fspath(root) for tag, root in resolved.roots.items()}
    variables = variable_sha256(ALL, session.environment)
    return session.remember(f"reads 2 {digest} {roots} {OWN_CODE} {variables}", compute)


def _reads_digest(receipt: Receipt) -> str:
    return _digest([[name, seen, receipt.key.facts.get(name)] for name, seen in receipt.reads.items()])


def _digest(data: Any) -> str:
    return sha256_bytes(json.dumps(data).encode())
