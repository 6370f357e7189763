"""Preview a bump: build each artifact on another tree, in a scratch folder, and compare it with today's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln.app.diff.compare import NOT_COMPARED, compare_pair
from modelkiln.app.diff.pairs import Pair
from modelkiln.app.diff.runs import Settings
from modelkiln.app.diff.side import Side
from modelkiln.app.variables import with_chosen_tools
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core import budget
from modelkiln.core.job import Json
from modelkiln.core.pipeline import build
from modelkiln.core.recipe import Recipe
from modelkiln.core.session import Session
from modelkiln.pickles.diagnose import explain_load_failure
from modelkiln.pickles.scan import scan_file


def on_tree(side: Side, tree: Path, output: Path, python: Path | str | None) -> Recipe[Any]:
    """A side's recipe for another tree and output, with no budget. Building it writes nothing in the project."""
    if side.recipe is None or side.target is None:
        raise KilnError("has no receipt with a tinygrad recipe", "Name a model, a warp or a capture.", side.label)
    if side.recipe.kind == "script":
        cause = "is a script's output, and a script may write to the project's own files"
        raise KilnError(cause, "Build it in a second checkout, and compare the two folders.", side.label)
    target = replace(side.target, compiler_tree=tree, cache_dir=None, python=python or side.target.python)
    changes: dict[str, Any] = {"target": target, "output": output, "budget": {}}
    if getattr(side.recipe, "tune", None):  # a search would write the tuning file
        tuning = getattr(side.recipe, "tuning", None)
        changes |= {"tune": None, "tuning": tuning if tuning and tuning.exists() else None}
    return replace(side.recipe, **changes)


def preview(side: Side, tree: Path, settings: Settings, scratch: Path, session: Session) -> Json:
    """`compare_pair` for today's artifact and the next, with whether the other tree can still run today's."""
    try:
        recipe = on_tree(side, tree, scratch / side.path.name, settings.target.python)
    except KilnError as error:
        return without_building(side, error.cause, tree, settings, session)
    assert side.receipt is not None and side.recipe is not None

    def report(line: str) -> None:
        session.report(line.replace(display_path(recipe.output), f"{side.label}, on {display_path(tree)}"))

    building = replace(with_chosen_tools(session, side.receipt.variables), report=report)
    try:
        outcome = build(recipe, building)
    except KilnError as error:
        entry: Json = {"name": side.label, "verdict": "failed", "build_error": failure_cause(error, recipe)}
    else:
        rebuilt = Side(recipe.output, f"built on {display_path(tree)}", outcome.receipt, tree)
        entry = compare_pair(Pair(side.label, side, rebuilt), settings, session)
        entry["build"] = replace(outcome, reasons=()).status
        figures = {name: both["b"] for name, both in entry.get("figures", {}).items() if both["b"] is not None}
        entry["over_budget"] = budget.overruns(side.recipe.budget, figures)
    return {**entry, "old_pickle": _under_other_tree(side, tree, settings, session)}


def without_building(side: Side, why: str, tree: Path, settings: Settings, session: Session) -> Json:
    """The entry of an artifact that cannot be rebuilt here. If it is a pickle, `tree` must still load it."""
    entry: Json = {"name": side.label, "verdict": NOT_COMPARED, "not_built": why}
    try:
        scan_file(side.path)
    except KilnError:
        return entry
    return {**entry, "old_pickle": _under_other_tree(side, tree, settings, session)}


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
