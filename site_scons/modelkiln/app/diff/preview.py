"""Preview a bump: build each artifact on another tree, in a scratch folder, and compare it with today's."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln.app.diff.compare import NOT_COMPARED, compare_pair
from modelkiln.app.diff.pairs import Pair
from modelkiln.app.diff.runs import Settings
from modelkiln.app.diff.side import Side
from modelkiln.app.variables import as_built_with
from modelkiln.backends.tinygrad.recipes.script import ScriptRecipe
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.base.paths import display_path
from modelkiln.core import budget
from modelkiln.core.job import Json
from modelkiln.core.outputs import OtherOutput
from modelkiln.core.pipeline import build
from modelkiln.core.receipt import read_receipt
from modelkiln.core.recipe import Recipe
from modelkiln.core.session import Session
from modelkiln.pickles.diagnose import explain_load_failure
from modelkiln.pickles.scan import scan_file


def on_tree(side: Side, tree: Path, output: Path, python: Path | str | None) -> Recipe[Any]:
    """A side's recipe for another tree and output, with no budget. Building it writes nothing in the project.

    For a second or later output it is the recipe of the first, which keeps its own name in that folder.
    """
    if side.recipe is None or side.target is None:
        raise KilnError("has no receipt with a tinygrad recipe", "Name a model, a warp or a capture.", side.label)
    recipe: Any = side.recipe
    if isinstance(recipe, OtherOutput):
        output = output.with_name(recipe.first.output.name)
        recipe = getattr(recipe.first, "original", recipe.first)
    target = replace(side.target, compiler_tree=tree, cache_dir=None, python=python or side.target.python)
    changes: dict[str, Any] = {"target": target, "output": output, "budget": {}}
    if isinstance(recipe, ScriptRecipe):
        others = (output.parent / str(number) / path.name for number, path in enumerate(recipe.more_outputs, 1))
        changes |= {"stands_for": recipe.outputs, "more_outputs": tuple(others)}
        old = Path(side.target.compiler_tree or tree)
        if recipe.script and recipe.script.is_relative_to(old) and not recipe.folder.is_relative_to(old):
            changes["script"] = tree / recipe.script.relative_to(old)  # such as compile3.py, which a bump replaces
    if getattr(recipe, "tune", None):  # a search would write the tuning file
        tuning = getattr(recipe, "tuning", None)
        changes |= {"tune": None, "tuning": tuning if tuning and tuning.exists() else None}
    rebuilt: Recipe[Any] = replace(recipe, **changes)
    return rebuilt


def preview(side: Side, tree: Path, settings: Settings, scratch: Path, session: Session) -> Json:
    """`compare_pair` for today's artifact and the next, with whether the other tree can still run today's."""
    # The outputs of one run share a folder, and so a build.
    first = side.recipe.first.output if isinstance(side.recipe, OtherOutput) else side.path
    folder = scratch / sha256_bytes(os.fsencode(first))[:16]
    folder.mkdir(exist_ok=True)
    try:
        recipe = on_tree(side, tree, folder / side.path.name, settings.target.python)
    except KilnError as error:
        return without_building(side, error.cause, tree, settings, session)
    assert side.receipt is not None and side.recipe is not None

    def report(line: str) -> None:
        session.report(line.replace(display_path(recipe.output), f"{side.label}, on {display_path(tree)}"))

    building = replace(as_built_with(session, side.receipt), report=report)
    outcome, failure = None, folder.with_suffix(".failure")
    try:
        outcome = None if failure.exists() else build(recipe, building)
    except KilnError as error:
        failure.write_text(failure_cause(error, recipe))
    if outcome is None:
        entry: Json = {"name": side.label, "verdict": "failed", "build_error": failure.read_text()}
    else:
        path = recipe.output
        if isinstance(side.recipe, OtherOutput):
            path = recipe.other_outputs[side.recipe.first.other_outputs.index(side.path)]
        rebuilt = Side(path, f"built on {display_path(tree)}", read_receipt(path), tree)
        entry = compare_pair(Pair(side.label, side, rebuilt), settings, session)
        entry["build"] = replace(outcome, reasons=()).status
        figures = {name: both["b"] for name, both in entry.get("figures", {}).items() if both["b"] is not None}
        entry["over_budget"] = budget.overruns(side.recipe.budget, figures)
    return entry if side.is_only_data else {**entry, "old_pickle": _under_other_tree(side, tree, settings, session)}


def without_building(side: Side, why: str, tree: Path, settings: Settings, session: Session) -> Json:
    """The entry of an artifact that cannot be rebuilt here. If it is a pickle, `tree` must still load it."""
    entry: Json = {"name": side.label, "verdict": NOT_COMPARED, "not_built": why}
    try:
        scan_file(side.path)
    except KilnError:
        return entry
    if side.receipt is None and not explain_load_failure(side.path, tree):
        # Another tool built it, so all that can be previewed is this very file under the other tree.
        entry |= compare_pair(Pair(side.label, side, replace(side, tree=tree)), settings, session)
    return entry if side.is_only_data else {**entry, "old_pickle": _under_other_tree(side, tree, settings, session)}


def failure_cause(error: KilnError, recipe: Recipe[Any]) -> str:
    """Why a build failed, without the name of its temporary output."""
    return error.cause if error.subject == display_path(recipe.output) else error.problem


def _under_other_tree(side: Side, tree: Path, settings: Settings, session: Session) -> Json:
    """Whether today's pickle works under `tree`. If its opcodes suit the tree, it is also run there."""
    if error := explain_load_failure(side.path, tree):
        return {"loads": False, "note": error.cause}
    quick = replace(settings, seconds=0, steps=2)
    entry = compare_pair(Pair(side.label, side, replace(side, tree=tree)), quick, session)
    if entry["verdict"] == "identical" or (entry["verdict"] == "same" and entry["b"]["from"] == "ran"):
        return {"loads": True, "note": "it ran there, with the same outputs"}
    if entry["b"]["failure"] or entry["verdict"] == "differs":
        return {"loads": False, "note": entry["b"]["failure"] or "it loads there, and gives other outputs"}
    if entry["b"]["from"] == "ran":
        return {"loads": True, "note": "it ran there, but its outputs could not be compared"}
    return {"loads": None, "note": "its opcodes suit that tree, but it could not be run on this machine"}
