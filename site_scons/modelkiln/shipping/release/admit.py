"""Which artifacts may go into a release."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from modelkiln.backends.c.recipes.library import LibraryRecipe
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core import freshness, requirements
from modelkiln.core.key import ABSENT, UNREAD
from modelkiln.core.pipeline import naming, summary
from modelkiln.core.receipt import Receipt
from modelkiln.core.session import Session
from modelkiln.pickles.built_by import COMPILER
from modelkiln.shipping.packages.stored_recipes import decode_recipe
from modelkiln.shipping.release import integrity, provenance
from modelkiln.shipping.release.needs import MIXED_GPUS_FIX, mix_of_gpus, needs_of

# Gives a session that has the tools and variables of a receipt's build.
SessionWith = Callable[[Receipt], Session]


def admit(
    artifact: Path, targets: Collection[str], session_with: SessionWith | None, required: Collection[str] = ()
) -> Receipt:
    """Returns the receipt less all that differs between two builds of the same sources. The files are not read.

    With no session, the caller vouches that the artifact is up to date.
    """
    with naming(artifact):
        receipt = integrity.shipped_receipt(artifact)
        if receipt is None:
            integrity.check_integrity(artifact, None)
            raise KilnError("has no receipt, so nothing is known of it", "Build it with modelkiln.")
        faults = [*provenance.failed_checks(display_path(artifact), receipt.checks)]
        if faults := faults or [*needs_of(receipt).target_faults(display_path(artifact), targets)]:
            raise faults[0]
        requirements.enforce(required, receipt, artifact)
        reads = receipt.reads
        if session_with is not None:
            session = session_with(receipt)
            state = freshness.assess(decode_recipe(receipt.recipe, artifact), session)
            if state.reasons:
                raise KilnError(f"is stale ({summary(tuple(state.reasons))})", "Build it again before releasing it.")
            # A receipt from the cache may have seen these files with other comments.
            reads = {name: freshness.present(name, state.resolved, session) for name in reads}
    recipe = provenance.portable_recipe(receipt.recipe)
    return dataclasses.replace(receipt, reads=reads, cost={}, variables={}, recipe=recipe, signer="")


def refuse_mixed_trees(receipts: Mapping[str, Receipt]) -> None:
    """A device has one tinygrad, so every artifact for it must have seen the same files."""
    # Most artifacts saw the same files, so one of each such group stands for the rest.
    groups: dict[tuple[str, frozenset[tuple[str, str]]], str] = {}
    for name, receipt in receipts.items():
        if (tree := receipt.key.tagged(COMPILER)) and receipt.kind != LibraryRecipe.kind:  # which needs no tinygrad
            groups.setdefault((provenance.target_of(receipt), frozenset(tree.items())), name)
    for ((their_target, theirs), other), ((target, ours), name) in itertools.combinations(groups.items(), 2):
        if target == their_target and (file := _difference(dict(theirs), dict(ours))):
            raise KilnError(
                f"built for {target} by another compiler tree than {other} ({file} differs)",
                "Build both with one tree.",
                name,
            )


def refuse_other_gpus(receipts: Mapping[str, Receipt], gpus: Collection[str]) -> None:
    """Each artifact must run on one of `gpus`. With none named, one GPU must run them all."""
    needs = {name: needs_of(receipt) for name, receipt in receipts.items()}
    for fault in (fault for name, each in needs.items() for fault in each.gpu_faults(name, gpus)):
        raise fault
    if not gpus and (mix := mix_of_gpus(needs)):
        raise KilnError(f"would mix GPUs: {mix}", MIXED_GPUS_FIX)


def _difference(first: Mapping[str, str], second: Mapping[str, str]) -> str | None:
    """How two receipts' compiler trees differ, by their lists of modules and the hashes of those read."""
    for file in sorted(first.keys() | second.keys()):
        facts = {first.get(file, ABSENT), second.get(file, ABSENT)}
        is_listed = file.startswith("tinygrad/") and file.endswith(".py")
        if facts == {UNREAD, ABSENT} or (len(facts - {UNREAD}) == 2 and (is_listed or ABSENT not in facts)):
            return file
    return None
