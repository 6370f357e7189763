"""What `bench`, `diff` and `doctor` do for TensorRT."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from modelkiln.app.bench import check_seconds
from modelkiln.backends.tensorrt.recipes.host import Host
from modelkiln.backends.tensorrt.recipes.jobs import CallPlan, ObservePlan
from modelkiln.backends.tensorrt.recipes.plan import PlanRecipe
from modelkiln.backends.tensorrt.runtime.packages import FULL, LEAN, RTX, TF32_OVERRIDE, not_installed
from modelkiln.backends.tinygrad.recipes.diff_jobs import Call, Observe
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.base.quantities import format_size
from modelkiln.core.freshness import require_intact
from modelkiln.core.job import Json, Runtime, Task
from modelkiln.core.receipt import read_receipt
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace, workspace

_USES = {FULL: "builds for the GPU that is present", RTX: "builds with no GPU", LEAN: "only loads plans"}


def bench_plan(recipe: PlanRecipe, seconds: float, sample: Path | None, session: Session) -> Json:
    check_seconds(seconds)
    plan, receipt = recipe.output, read_receipt(recipe.output)
    require_intact(plan, receipt, session)
    with (
        tempfile.TemporaryDirectory(prefix="modelkiln-") as folder,
        workspace(plan, session, Path(folder, "w")) as work,
    ):
        sha256 = chunks.joined_sha256(plan, copy_to=work.artifact)
        report = recipe.bench(receipt, work, seconds, sample)
    return {"version": 1, "artifact": display_path(plan), "sha256": sha256, **report}


def plan_runner(recipe: PlanRecipe, folder: Path, session: Session) -> tuple[Runtime, Callable[[Any], Task[Any]]]:
    """How `diff` and `run` call a plan, with `folder` for its files. The error says why this machine cannot."""
    receipt, work = read_receipt(recipe.output), Workspace(recipe.output, folder, session)
    folder.mkdir()
    work.clear()
    _, host, spec, no_onnx = recipe.deployed(receipt, work)
    if not host.gpu()["gpu"]:
        raise KilnError(host.gpu()["reason"])
    chunks.joined_sha256(recipe.output, copy_to=work.artifact)
    spec.links.mkdir()

    def task_for(asked: Observe | Call) -> Task[Any]:
        loading = spec, receipt.details, no_onnx
        return CallPlan(*loading, asked) if isinstance(asked, Call) else ObservePlan(*loading, asked)

    return host.runtime(spec.links), task_for


def tensorrt_findings(python: Path | str | None, session: Session) -> Iterator[tuple[str, str]]:
    """Rows for `modelkiln doctor`. Few builds need TensorRT, so nothing about it is a problem."""
    host, rows = Host(python, (), None, session), {}
    for package in (FULL, RTX):
        try:
            found = host.tensorrt(package, loads_only=True)
            rows[package] = f"{found.package} {found.version}, which {_USES[found.package]}"
        except KilnError as error:
            if error.cause != not_installed(package).cause:
                rows[package] = str(error)
    yield from (("TensorRT", row) for row in rows.values() or ["not installed; only plans need it"])
    if rows:
        gpu = host.gpu()["gpu"]
        described = gpu and f"{gpu['name']}, {gpu['capability']}, {format_size(gpu['memory'])}, CUDA {gpu['cuda']}"
        yield "plans run on", described or f"nothing here: {host.gpu()['reason']}"
        if (value := session.variables.get(TF32_OVERRIDE)) is not None:
            yield "TF32", f"{TF32_OVERRIDE} is {value} here, so plans to load here need tf32_override={value}"
