"""The rewrite as a step of a build: one job changes the file, and a second reads the written bytes back."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from modelkiln.backends.tinygrad.constants import EXIT_DEADLINE, NO_HOST_LOOP, REWRITTEN
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_file
from modelkiln.base.paths import display_path
from modelkiln.core.job import MEGABYTE, Job, Json, Runtime
from modelkiln.core.receipt import Check
from modelkiln.core.requirements import BOUNDED_WAIT
from modelkiln.core.workspace import Workspace


def harden_staged(work: Workspace, runtime: Runtime, task: jobs.Harden) -> Json:
    """Rewrite `work.artifact`, and return the receipt's "bounded_wait"."""
    original = sha256_file(work.artifact)
    report = work.run(Job(runtime, task, 300 * MEGABYTE + 2 * work.artifact.stat().st_size))
    return {**report, "original_sha256": original, "arena_device": task.arena_device}


def check_staged(work: Workspace, runtime: Runtime, report: Json) -> Check:
    """Rewrite the file again: that must change nothing, and find the original payloads and weights."""
    if report["status"] == NO_HOST_LOOP:
        return Check(BOUNDED_WAIT, "not run", f"the bounded wait, as it has {summary(report)}")
    task = jobs.Harden(work.artifact, display_path(work.output), report["arena_device"], report["timeout_seconds"])
    again = harden_staged(work, runtime, task)
    if again["status"] == REWRITTEN:
        raise KilnError("failed its check: the written file still holds an unbounded wait", "Nothing was published.")
    if any(again[part] != report[part] for part in ("captures", "weights_sha256")):
        raise KilnError("failed its check: the rewrite changed a GPU payload or a weight", "Nothing was published.")
    return Check(BOUNDED_WAIT, "passed", f"{summary(report)}; read back from the file, not run on a stalled device")


def summary(report: Mapping[str, Any]) -> str:
    if report["status"] == NO_HOST_LOOP:
        return (
            "no host loop, so nothing was rewritten and its waits are NOT bounded. "
            f"Load it with modelkiln.load(path, deadline={report['timeout_seconds']:g})"
        )
    captures = report["captures"]
    waits = sum((Counter(capture["waits"]) for capture in captures.values()), Counter[str]())
    payloads = {digest for capture in captures.values() for digest in capture["payload_sha256"]}
    text = (
        f"{report['status']}: {waits.total()} waits ({', '.join(f'{n} {kind}' for kind, n in sorted(waits.items()))}) "
        f"exit {EXIT_DEADLINE} after {report['timeout_seconds']:g} s; {len(payloads)} GPU payloads unchanged"
    )
    if untouched := [name for name, capture in captures.items() if not capture["waits"]]:
        text += f"; no host loop in {', '.join(untouched)}"
    return text
