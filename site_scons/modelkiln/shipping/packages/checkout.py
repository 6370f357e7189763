"""Compares a package with a checkout where there is no SConscript to say which artifacts are wanted."""

import dataclasses
from pathlib import Path

from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.core.hidden import with_variables_of
from modelkiln.core.session import Session
from modelkiln.shipping.archive import Refused
from modelkiln.shipping.packages import match, starpilot
from modelkiln.shipping.packages.check import Checked
from modelkiln.shipping.packages.manifest import STARPILOT, manifest_from
from modelkiln.shipping.packages.record import recipe_in


def require_current(checked: Checked, root: Path, tools: Target, session: Session) -> None:
    """Refuse a package whose sources or compiler tree differ from the checkout's."""
    manifest = manifest_from(checked.manifest)
    if manifest.version == STARPILOT:
        trees = [root / name for name in (starpilot.DEVICE_TREE, starpilot.TREE) if (root / name / "tinygrad").is_dir()]
        if trees and not tools.compiler_tree:
            tools = dataclasses.replace(tools, compiler_tree=trees[0])
        tree = match.tree_of(tools, session).folder
        changes, edits = (
            starpilot.source_changes(manifest, root, (), session),
            starpilot.tree_edits(manifest, tree, session),
        )
        match.require_none("it", changes, edits, checked.edits, tree)
        return
    for name, receipt in manifest.receipts.items():
        if name not in manifest.places:
            raise Refused(f"{name} was recorded from outside its checkout, so its sources cannot be found")
        recipe = recipe_in(receipt, root / manifest.places[name])
        target = dataclasses.replace(
            recipe.target, compiler_tree=tools.compiler_tree or recipe.target.compiler_tree, python=tools.python
        )
        wanted = match.wanted_by(dataclasses.replace(recipe, target=target), session)
        match.require_match(name, receipt, wanted, checked.edits, with_variables_of(receipt, session))
