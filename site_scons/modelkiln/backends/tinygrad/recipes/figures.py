"""Measure the figures of a budget that need the artifact to run."""

from pathlib import Path

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.footprint import memory_to_run
from modelkiln.backends.tinygrad.recipes.host import find_host
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.core.budget import COUNTS, Figures
from modelkiln.core.job import Job
from modelkiln.core.receipt import Receipt
from modelkiln.core.workspace import Workspace

SECONDS = 1.0


def measure(artifact: Path, receipt: Receipt, target: Target, timed: bool, work: Workspace) -> Figures:
    """The memory, and if `timed` the latency, summed over the captures. Empty if this machine cannot run them."""
    host = find_host(target, work.session)
    if target.is_stand_in or host.cross_cpu:
        return {}
    task = jobs.Measure(artifact, receipt.details.get("captures"), SECONDS if timed else 0, None, by_kernel=False)
    device = target.device if timed or target.device != "CPU" else None
    report = work.run(Job(host.runtime, task, memory_to_run(receipt.artifact.size), device, is_timing=timed))
    # A call runs only one of a model's variants.
    latency = (max if "variants" in receipt.details else sum)(
        [each["median_ms"] for each in report["captures"].values()]
    )
    # A script's pickle was counted only if it was checked.
    counted = {} if "counts" in receipt.details else {n: report["counts"][n] for n in COUNTS if n in report["counts"]}
    return {**counted, "memory": report["memory"]["device_bytes"], **({"latency": latency} if timed else {})}
