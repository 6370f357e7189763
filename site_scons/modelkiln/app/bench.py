"""Time an artifact in a worker."""

from dataclasses import replace
from pathlib import Path

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.footprint import memory_to_run
from modelkiln.backends.tinygrad.recipes.host import find_host
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.freshness import require_intact
from modelkiln.core.job import Job, Json
from modelkiln.core.receipt import read_receipt, receipt_path
from modelkiln.core.session import Session

LONGEST_SECONDS = 600


def check_seconds(seconds: float) -> None:
    if not 0 <= seconds <= LONGEST_SECONDS:
        raise KilnError(f"--seconds is {seconds}", f"Give 0 to {LONGEST_SECONDS}.")


def as_its_tool_built(target: Target) -> Target:
    """The target for a pickle with no receipt. It runs as a script's would: with its threads, on an unprobed tree."""
    return target if target.name in ("cpu-hcq", "qcom-ir3") else replace(target, driver="scripts")


def bench(
    artifact: Path, target: Target, seconds: float, sample: Path | None, threads: int | None, session: Session
) -> Json:
    """The report that `modelkiln bench --json` prints."""
    check_seconds(seconds)
    if threads is not None and threads < 1:
        raise KilnError(f"--threads is {threads}", "Give 1 or more.")
    memory, details = memory_to_run(chunks.joined_size(artifact)), Json()
    if receipt_path(artifact).exists():
        if (receipt := read_receipt(artifact)).backend != "tinygrad":
            fix = "For a library, time the same model's pickle, which has the same kernels."
            raise KilnError("is neither a pickle nor a plan", fix if receipt.backend == "c" else "Give one of those.")
        require_intact(artifact, receipt, session)
        details = receipt.details
    elif artifact.suffix.lower() == ".onnx":
        raise KilnError("is a model, and not yet an artifact", "Build it with `modelkiln model`, and time the result.")
    else:
        target = as_its_tool_built(target)
    host = find_host(target, session)
    task = jobs.Measure(artifact, details.get("captures"), seconds, sample, threads=threads)
    job = Job(host.runtime, task, memory, target.device, is_timing=True)
    about = {"version": 1, "artifact": display_path(artifact), "sha256": session.sha256(artifact), "host": host.facts}
    report = session.run(job)
    nodes = {kernel["name"]: kernel["nodes"] for kernel in details.get("kernels", ())}
    for capture in report["captures"].values():
        capture["kernels"] = [{**kernel, "nodes": nodes.get(kernel["name"], [])} for kernel in capture["kernels"]]
    return {**about, **report, "declined": details.get("declined", [])}
