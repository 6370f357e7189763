"""Recipes that make several files in one run. The caches hold a run as one entry, and each file gets a receipt."""

import contextlib
import dataclasses
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing
from modelkiln.core.freshness import require_intact
from modelkiln.core.publish import publish
from modelkiln.core.receipt import Check, Receipt, read_receipt, receipt_path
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
    with contextlib.ExitStack() as stack:
        # All are staged before any is renamed, as one may lie on another disk, which may be full.
        places = [stack.enter_context(workspace(path, work.session)) for path, _ in others]
        for place, (_, staged) in zip(places, others, strict=True):
            shutil.move(staged, place.artifact)
        for place, blob in zip(places, blobs, strict=True):
            publish(place.artifact, place.output, _for_other(receipt, recipe, place.output, blob))
    publish(work.artifact, recipe.output, receipt)
    return receipt


def refresh_others(recipe: Recipe[Any], receipt: Receipt) -> None:
    """Give the other outputs' receipts the paths that the first one's now has."""
    for path in recipe.other_outputs:
        refreshed = _for_other(receipt, recipe, path, read_receipt(path).artifact)
        with replacing(receipt_path(path)) as file:
            file.write(refreshed.to_bytes())


def _for_other(receipt: Receipt, recipe: Recipe[Any], path: Path, blob: Any) -> Receipt:
    details: dict[str, Any] = {name: receipt.details[name] for name in ("target", "device") if name in receipt.details}
    return dataclasses.replace(
        receipt,
        artifact=blob,
        companions={},
        chunk_size=None,
        details={**details, "made_with": recipe.output.name},
        recipe=encode_recipe(OtherOutput(output=path, first=recipe)),
    )
