"""SCons targets that decide for themselves whether they are stale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import SCons.Action
from SCons.Errors import BuildError

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.pipeline import naming
from modelkiln.frontends.scons import environment


@dataclass(frozen=True)
class BuildAction:
    """A target's action and its own test of staleness."""

    run: Callable[[], None]
    # The line to print before it runs, if any.
    announce: Callable[[], str | None]
    # None leaves the decision to SCons's signatures of the sources.
    is_stale: Callable[[], bool] | None
    # The file that its errors are about. SCons prints the target's name itself.
    subject: Path


def add_action(env: Any, targets: Sequence[Any], sources: Sequence[Any], action: BuildAction) -> Any:
    """Add a target that is never deleted first or taken from CacheDir, which checks nothing."""
    targets[0].attributes.modelkiln_step = action
    built = env.Builder(action=_ACTION)(env, targets, sources)
    if action.is_stale is not None:
        verdict = env.Value("modelkiln's key (see `modelkiln why`)")
        verdict.Decider(_is_stale)
        env.Depends(built, verdict)
    env.Precious(built)  # the old file must outlive a failed build
    env.NoCache(built)
    return built


def in_dry_runs(line: str) -> Callable[[], str | None]:
    return lambda: line if environment.is_dry_run() else None


def _is_stale(dependency: Any, target: Any, *_: Any) -> bool:
    action = getattr(target.attributes, "modelkiln_step", None)  # for a receipt, its artifact answers
    try:
        return action is not None and bool(action.is_stale())
    except (KilnError, OSError):
        return True  # the action meets the same fault, and reports it


def _run(target: Any, source: Any, env: Any) -> int:
    action: BuildAction = target[0].attributes.modelkiln_step
    try:
        with naming(action.subject):
            action.run()
    except KilnError as error:
        message = KilnError(error.cause, error.fix) if error.subject == display_path(action.subject) else error
        raise BuildError(target[0], str(message)) from None
    return 0


_ACTION = SCons.Action.Action(_run, strfunction=lambda target, *_: target[0].attributes.modelkiln_step.announce())
