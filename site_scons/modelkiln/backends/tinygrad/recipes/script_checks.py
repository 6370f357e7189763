"""Put together the default check of a script's outputs: its ONNX calls, and each pickle that holds a capture."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.receipt import WAIVED, Check
from modelkiln.pickles.scan import holds_capture

OUTPUTS = "outputs"


def default_checks(
    run: jobs.ScriptRun,
    files: jobs.Staged,
    loader: tuple[Path, str] | None,
    check_pickle: Callable[[jobs.CheckPickle], jobs.Replayed],
    details: Json,
) -> list[Check]:
    """Empty if the script has no `TinyJit`. The first output's kernel counts are added to `details`."""
    checks, repeated, unread = list(run.model_checks), set[int](), list[str]()
    for index, (output, staged) in enumerate(zip(files.outputs, files.staged, strict=True)):
        own_loader = loader if index == 0 and run.has_pickled else None
        try:
            if not (own_loader or holds_capture(staged)):
                continue
        except KilnError:
            unread.append(output.name)
            continue
        replayed = check_pickle(jobs.CheckPickle(files, index, own_loader, run.obstacles))
        checks += replayed.checks
        unread += [f"a part of {output.name}"] if replayed.holds_bytes else []
        repeated.update(replayed.functions)
        details |= {"counts": replayed.counts} if index == 0 and replayed.counts else {}
    if unread and (set(run.functions) - repeated or (run.has_pickled and not repeated)):
        note = (
            f"{unread[0]} is in no container that modelkiln reads, and may hold a TinyJit; name its loader with loader="
        )
        return [*checks, Check(unread[0], "not run", note)]
    # A model's check says nothing of outputs that do not hold the model.
    return checks if len(checks) > len(run.model_checks) else []


def beside_users_check(given: Sequence[Check], default: Sequence[Check]) -> list[Check]:
    """All the checks. Where the user's own has passed, the default ones' gaps become a part of its note."""
    if not any(check.name == OUTPUTS and check.status == "passed" for check in given):
        lacking = [] if default or any(check.name == OUTPUTS for check in given) else [_NO_CHECK]
        return [*given, *default, *lacking]
    gaps = dict.fromkeys(filter(None, (check.weak if check.status == "passed" else check.note for check in default)))
    remark = f"; the default check has gaps: {'; '.join(gaps)}" if gaps else ""
    noted = [replace(check, note=check.note + remark) if check.name == OUTPUTS else check for check in given]
    return [*noted, *(replace(check, weak="") for check in default if check.status == "passed")]


_NO_CHECK = Check(
    OUTPUTS, "not run", "no check was given for the script's outputs, and they hold no TinyJit", gap=WAIVED
)
