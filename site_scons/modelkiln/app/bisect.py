"""Find the tinygrad commit that broke an artifact's build, check or budget.

`git bisect run` drives this module as a program, once for each commit, in a temporary worktree.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.app.diff.preview import failure_cause, on_tree
from modelkiln.app.diff.side import Side
from modelkiln.app.variables import as_built_with, open_session
from modelkiln.base.errors import KilnError, error_text
from modelkiln.core.job import OWN_CODE, Json, from_message, to_message
from modelkiln.core.pipeline import build
from modelkiln.core.publish import published_files
from modelkiln.core.receipt import Environment
from modelkiln.core.recipe import Recipe
from modelkiln.core.session import Session

VERSION = 1
# What `git bisect run` takes an exit status to mean.
_STATUS = {"good": 0, "bad": 1, "skipped": 125, "abort": 128}


@dataclass(frozen=True)
class Request:
    """What each step needs."""

    recipe: Recipe[Any]
    budget: Mapping[str, str]
    worktree: Path
    # Each step adds a line of JSON.
    log: Path
    # The stage at which the bad commit fails. A commit that fails earlier cannot be judged, and is skipped.
    stage: str
    # The variables that the artifact's script read.
    environment: Environment


def bisect(
    side: Side, repository: Path, good: str, bad: str, limits: Mapping[str, str], python: Any, session: Session
) -> Json:
    """The document that `modelkiln bisect --json` prints. `limits` go over the artifact's own budget."""
    if not repository.is_dir():
        raise KilnError("is not a folder", "Name a clone of tinygrad with --repository.", repository)
    ends = [_commit(repository, revision) for revision in (good, bad)]
    if ends[0] == ends[1] or _git(repository, "merge-base", *ends) != ends[0]:
        raise KilnError(f"{good} does not come before {bad}", "Give the older commit as --good.", repository)
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as temporary:
        folder = Path(temporary)
        recipe = on_tree(side, folder / "tree", folder / side.path.name, python)
        assert side.recipe is not None and side.receipt is not None
        session = as_built_with(session, side.receipt)
        request = Request(
            recipe, {**side.recipe.budget, **limits}, folder / "tree", folder / "steps.jsonl", "", session.environment
        )
        _git(repository, "worktree", "add", "--detach", str(request.worktree), ends[1])
        try:
            request = _check_ends(request, ends, session)
            _run_git_bisect(request, ends, session)
            left = _git(request.worktree, "rev-list", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*").split()
            steps = [json.loads(line) for line in request.log.read_text().splitlines()]
        finally:
            _git(repository, "worktree", "remove", "--force", str(request.worktree))
    return {
        "version": VERSION,
        "artifact": side.label,
        "stage": request.stage,
        "commits": int(_git(repository, "rev-list", "--count", f"{ends[0]}..{ends[1]}")),
        # More than one only if some were skipped.
        "first_bad": [{"commit": commit, "subject": _subject(repository, commit)} for commit in left],
        "error": next(step["error"] for step in steps if step["commit"] == left[0]),
        "steps": steps,
    }


def _check_ends(request: Request, ends: list[str], session: Session) -> Request:
    """Git takes the two ends on trust, and would name a commit even if nothing were wrong."""
    bad = _step(request, session)
    session.report(describe_step(bad))
    if bad["verdict"] == "good":
        raise KilnError(f"{ends[1]:.10} builds, passes its check and is within budget", "Give a --bad that fails.")
    request = replace(request, stage=bad["stage"])
    _git(request.worktree, "checkout", "--detach", ends[0])
    good = _step(request, session)
    session.report(describe_step(good))
    if good["verdict"] != "good":
        raise KilnError(f"{ends[0]:.10} fails too: {good['error']}", "Give a --good that passes.")
    return request


def _run_git_bisect(request: Request, ends: list[str], session: Session) -> None:
    (file := request.log.with_name("request.json")).write_text(json.dumps(to_message(request)))
    _git(request.worktree, "bisect", "start", ends[1], ends[0])
    path = os.pathsep.join(filter(None, [str(OWN_CODE.parent), session.variables.get("PYTHONPATH")]))
    # -P keeps the worktree off the import path. Steps start in this folder, as variables may hold relative paths.
    step = [sys.executable, "-P", "-c", f"import {__name__} as m; m.main()", str(file), os.getcwd()]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [*_GIT, "bisect", "run", *step],
            cwd=request.worktree,
            env=_environment({**session.variables, "PYTHONPATH": path}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            _follow(process, request.log, session.report)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()
        if process.returncode not in (0, 2):  # 2: only skipped commits are left
            output.seek(0)
            raise KilnError(f"git bisect stopped: {error_text(output.read())}", "Run the command again.")


def _follow(process: "subprocess.Popen[bytes]", log: Path, report: Callable[[str], None]) -> None:
    """Report each step as it ends."""
    with log.open() as lines:
        lines.read()
        while True:
            try:
                status = process.wait(0.2)
            except subprocess.TimeoutExpired:
                status = None
            for line in lines.readlines():
                report(describe_step(json.loads(line)))
            if status is not None:
                return


def describe_step(step: Json) -> str:
    detail = "; ".join(filter(None, [step["how"], step["error"]]))
    return f"{step['commit']:.10} {step['verdict']:<7} {detail}"


def _step(request: Request, session: Session) -> Json:
    """Judge the worktree's commit, and add it to the log."""
    stage, how, error = _first_failure(request, session)
    stages = ("compile", "check", "budget")
    is_early = stage and request.stage and stages.index(stage) < stages.index(request.stage)
    is_bad = stage and request.stage in ("", stage)
    verdict = "skipped" if is_early else "bad" if is_bad else "good"
    commit = _git(request.worktree, "rev-parse", "HEAD")
    step = {"commit": commit, "verdict": verdict, "stage": stage, "how": how, "error": error}
    with request.log.open("a") as log:
        log.write(json.dumps(step) + "\n")
    return step


def _first_failure(request: Request, session: Session) -> tuple[str, str, str]:
    """The stage that failed or "", how the artifact was obtained, and the error."""
    recipe: Any = request.recipe
    session = replace(session, report=lambda line: None, environment=request.environment)
    for file in published_files(recipe.output):
        file.unlink(missing_ok=True)
    try:
        how = build(recipe, session).how
    except KilnError as error:
        cause = failure_cause(error, recipe)
        try:
            is_compiled = getattr(recipe, "checked", False) and build(replace(recipe, checked=False), session)
        except KilnError:
            is_compiled = False
        return "check" if is_compiled else "compile", "", cause
    try:
        build(replace(recipe, budget=request.budget), session)
    except KilnError as error:
        return "budget", how, error.cause
    return "", how, ""


# A checkout must not run the repository's hooks.
_GIT = ("git", "-c", f"core.hooksPath={os.devnull}")


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Without the variables by which a caller's git would choose another repository."""
    chosen = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
    return {name: value for name, value in variables.items() if name not in chosen}


def _git(folder: Path, *words: str) -> str:
    # Without the ceiling, git would take a vendored tree for the project that it lies in.
    environment = {**_environment(os.environ), "GIT_CEILING_DIRECTORIES": str(folder.resolve().parent)}
    try:
        ran = subprocess.run([*_GIT, *words], cwd=folder, env=environment, capture_output=True, check=False)
    except FileNotFoundError:
        raise KilnError("git is not installed", "Install it.") from None
    if ran.returncode:
        cause = error_text(ran.stderr.decode(errors="replace"))
        raise KilnError(f"git {words[0]} failed: {cause}", "Name a full clone of tinygrad with --repository.", folder)
    return ran.stdout.decode(errors="replace").strip()


def _commit(repository: Path, revision: str) -> str:
    _git(repository, "rev-parse", "--git-dir")
    try:
        return _git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except KilnError:
        raise KilnError(f'has no commit "{revision}"', "Check the name, or run `git fetch`.", repository) from None


def _subject(repository: Path, commit: str) -> str:
    return _git(repository, "show", "--no-patch", "--format=%s", commit)


def main() -> None:
    """One step of `git bisect run`. A crash must stop the search, as its usual status would mean "bad"."""
    verdict = "abort"
    try:
        request = from_message(json.loads(Path(sys.argv[1]).read_text()))
        os.chdir(sys.argv[2])
        with open_session(_environment(os.environ)) as session:
            verdict = _step(request, session)["verdict"]
    except Exception as error:
        print(f"error: {error}", file=sys.stderr)
    sys.exit(_STATUS[verdict])
