"""Recipes that make several files in one run. The caches hold a run as one entry, and each file gets a receipt."""

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing, stamp
from modelkiln.core.freshness import require_intact
from modelkiln.core.overwriting import has_hash, refuse_to_destroy
from modelkiln.core.publish import publish
from modelkiln.core.receipt import Blob, Check, Receipt, read_receipt, receipt_path
from modelkiln.core.recipe import Recipe, Resolved, encode_recipe
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace, workspace


def staged_others(recipe: Recipe[Any], work: Workspace) -> list[Path]:
    """Where a compile writes the recipe's `other_outputs`."""
    return [work.companion(f".output-{number}") for number, _ in enumerate(recipe.other_outputs, 1)]


@dataclass(frozen=True, kw_only=True)
class OtherOutput(Recipe[Resolved]):
    """What the receipt of a second or later output stores: the recipe that made it along with the first."""

    first: Recipe[Any]

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.first.kind

    @property
    def backend(self) -> str:  # type: ignore[override]
        return self.first.backend

    def as_stored(self) -> "OtherOutput":
        return dataclasses.replace(self, first=self.first.as_stored())

    def resolve(self, session: Session) -> Resolved:
        resolved: Resolved = self.first.resolve(session)
        return resolved

    def compile(self, resolved: Resolved, work: Workspace) -> NoReturn:
        raise KilnError(f"is made along with {self.first.output.name}", "Build that.")

    def verify(self, resolved: Resolved, work: Workspace, details: Any) -> NoReturn:
        self.compile(resolved, work)

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        first = read_receipt(self.first.output)
        require_intact(self.first.output, first, work.session)
        if receipt.artifact.sha256 not in first.details.get("other_outputs", ()):
            raise KilnError(f"comes from another run than {self.first.output.name}", "Build or copy both again.")
        for suffix in first.files:
            chunks.joined_sha256(self.first.output.with_name(self.first.output.name + suffix), work.companion(suffix))
        return self.first.recheck(first, work)


@contextlib.contextmanager
def restoring(outputs: Sequence[Path], work: Workspace) -> Iterator[list[Path]]:
    """Undo what the block does to published files, even if it fails. Afterwards the list holds those it changed."""

    def stamps() -> dict[Path, list[int]]:
        files = {file for path in outputs for file in (path, chunks.manifest_path(path), *chunks.chunks_beside(path))}
        return {file: found[1:] for file in files if (found := stamp(file))}

    before, changed = stamps(), list[Path]()
    copies = {file: shutil.copy(file, work.folder / f"previous-{number}") for number, file in enumerate(before)}
    try:
        yield changed
    finally:
        after = stamps()
        changed += sorted(file for file in before.keys() | after.keys() if before.get(file) != after.get(file))
        for file in changed:
            if file in copies:
                shutil.move(copies[file], file)
            else:
                file.unlink()
        for copy in copies.values():
            Path(copy).unlink(missing_ok=True)


def publish_all(recipe: Recipe[Any], work: Workspace, receipt: Receipt) -> Receipt:
    """Publish each output, and return the first one's receipt. It goes last, and vouches for the others."""
    companions, others = (
        dict(receipt.companions),
        list(zip(recipe.other_outputs, staged_others(recipe, work), strict=True)),
    )
    blobs = [companions.pop(staged.name.removeprefix(work.artifact.name)) for _, staged in others]
    if others:
        details = {**receipt.details, "other_outputs": [blob.sha256 for blob in blobs]}
        receipt = dataclasses.replace(receipt, companions=companions, details=details)
    _make_way(recipe.output, receipt.files, work.session)
    for (path, _), blob in zip(others, blobs, strict=True):
        _make_way(path, {"": blob}, work.session)
    with contextlib.ExitStack() as stack:
        # All are staged before any is renamed, as one may lie on another disk, which may be full.
        places = [stack.enter_context(workspace(path, work.session)) for path, _ in others]
        for place, (_, staged) in zip(places, others, strict=True):
            shutil.move(staged, place.artifact)
        for place, blob in zip(places, blobs, strict=True):
            publish(place.artifact, place.output, _for_other(receipt, recipe, place.output, blob))
    publish(work.artifact, recipe.output, receipt)
    return receipt


def _make_way(output: Path, new: Mapping[str, Blob], session: Session) -> None:
    """Apply the overwriting rule to an artifact's files. Those with the previous or the new bytes are ours."""
    old: Mapping[str, Blob] = {}
    with contextlib.suppress(KilnError):
        old = read_receipt(output).files
    refuse_to_destroy(receipt_path(output), lambda: bool(old), session, is_build_output=chunks.exists(output))
    for suffix in old.keys() | new.keys():
        path = output.with_name(output.name + suffix)
        known = {files[suffix].sha256 for files in (old, new) if suffix in files}
        has_receipt = suffix in old or (not suffix and receipt_path(output).exists())
        refuse_to_destroy(path, functools.partial(has_hash, path, known, session), session, is_build_output=has_receipt)


def refresh_others(recipe: Recipe[Any], receipt: Receipt) -> None:
    """Give the other outputs' receipts the paths that the first one's now has."""
    for path in recipe.other_outputs:
        refreshed = _for_other(receipt, recipe, path, read_receipt(path).artifact)
        with replacing(receipt_path(path)) as file:
            file.write(refreshed.to_bytes())


def _for_other(receipt: Receipt, recipe: Recipe[Any], path: Path, blob: Any) -> Receipt:
    # What a release needs to tell which machine the file is for.
    kept: Sequence[str] = ("target", "device", "cross_cpu", "needed_cpu")
    details = {name: receipt.details[name] for name in kept if name in receipt.details}
    return dataclasses.replace(
        receipt,
        artifact=blob,
        companions={},
        chunk_size=None,
        details={**details, "made_with": recipe.output.name},
        recipe=encode_recipe(OtherOutput(output=path, first=recipe)),
    )
