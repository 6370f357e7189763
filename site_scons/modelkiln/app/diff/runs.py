"""Run both sides of a pair at the same time, each in a process of its own, and compare their outputs."""

import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from modelkiln.app.bench import check_seconds
from modelkiln.app.diff.side import Runner, Side, find_runner, oracle_runtime
from modelkiln.backends.tensorrt.recipes.plan import PlanRecipe
from modelkiln.backends.tensorrt.recipes.points import usual_point
from modelkiln.backends.tinygrad.constants import STORED_CALLS
from modelkiln.backends.tinygrad.recipes import diff_jobs
from modelkiln.backends.tinygrad.recipes.diff_jobs import Observed
from modelkiln.backends.tinygrad.recipes.footprint import memory_to_run
from modelkiln.backends.tinygrad.recipes.host import find_host
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.quantities import checked_tolerance
from modelkiln.core.job import Job, Json, Runtime
from modelkiln.core.session import Session
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.preflight import scan

MOST_STEPS = 10_000


@dataclass(frozen=True)
class Settings:
    """The user's choices for a comparison."""

    # For pickles with no receipt. Its tree is also a candidate for the others, and its Python replaces theirs.
    target: Target
    samples: Sequence[Path] = ()
    steps: int | None = None
    seconds: float = 0.5
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        check_seconds(self.seconds)
        if self.steps is not None and not 1 <= self.steps <= MOST_STEPS:
            raise KilnError(f"--steps is {self.steps}", f"Give 1 to {MOST_STEPS}.")
        for name in ("rtol", "atol"):
            checked_tolerance(f"--{name}", getattr(self, name))


def samples_at(path: Path | None) -> list[Path]:
    """One .npz file, or those of a folder in the order of their names. Digits count as numbers."""
    if path is None or path.is_file():
        return [path] if path else []
    files = [file for file in path.glob("*") if file.suffix.lower() == ".npz" and not file.name.startswith(".")]
    if not 1 <= len(files) <= MOST_STEPS:
        raise KilnError(f"is no .npz file, nor a folder of 1 to {MOST_STEPS} of them", "Check the path.", path)
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


@dataclass
class Run:
    """How one side's outputs were obtained."""

    side: Side
    runner: Runner | None = None
    observed: Observed | None = None
    # Why this machine cannot run it; or how it failed where it should have run.
    not_run: str = ""
    failure: str = ""
    stored_inputs: list[Path] = field(default_factory=list)

    @property
    def has_outputs(self) -> bool:
        return bool((self.observed and self.observed.ports) or self.stored_inputs)


def run_pair(a: Side, b: Side, settings: Settings, folder: Path, session: Session) -> tuple[list[Run], Json | None]:
    """Returns both runs, and the comparison of their outputs if both have any."""
    runs, has_oracle = [Run(a), Run(b)], a.is_onnx or b.is_onnx
    # An oracle runs the graph as it is written, and so is no peer for speed.
    settings = replace(settings, seconds=0) if has_oracle else settings
    for index, run in enumerate(runs):
        try:
            if not run.side.is_onnx:
                other = runs[1 - index].side
                run.runner = find_runner(run.side, other, settings.target, folder / f"plan-{index}", session)
        except KilnError as error:
            run.not_run = error.problem
    for index, run in ((index, run) for index, run in enumerate(runs) if run.side.is_onnx):
        try:
            run.observed = _ask_oracle(run.side, runs[1 - index], index, settings, folder, session)
        except KilnError as error:
            run.not_run = str(error).rstrip(".")
            continue
        if run.observed.bad_sample:
            raise KilnError(run.observed.bad_sample, subject=run.side.label)
        run.stored_inputs = [diff_jobs.inputs_path(folder, index, step) for step in range(run.observed.steps)]
    # Stored calls hold an oracle's outputs, so beside an ONNX file they would say nothing about the artifact.
    for index, run in enumerate(runs if not has_oracle else ()):
        if not run.runner and run.side.receipt and STORED_CALLS in run.side.receipt.companions:
            unpack = diff_jobs.UnpackStoredCalls(run.side.path, folder, index)
            run.stored_inputs = session.run(Job(_helper(runs, settings, session), unpack))
    _observe(runs, settings, folder, session)
    if not all(run.has_outputs for run in runs):
        return runs, None
    slices = [run.observed.metadata.get("output_slices", "") if run.observed else "" for run in runs]
    slices = [own if run.observed else max(slices) for own, run in zip(slices, runs, strict=True)]
    sliced = [run.observed.sliced if run.observed else "" for run in runs]
    models = list(dict.fromkeys(filter(None, (_model_of(run.side, session) for run in runs))))
    precisions = [name for run in runs for name in _precisions(run)]
    rtol, atol = (_loosest(name, settings, runs) for name in ("rtol", "atol"))
    task = diff_jobs.CompareOutputs(folder, slices, sliced, models, precisions, rtol, atol)
    outputs = session.run(Job(_helper(runs, settings, session), task))
    return runs, outputs if outputs["steps"] else None


def _ask_oracle(side: Side, other: Run, index: int, settings: Settings, folder: Path, session: Session) -> Observed:
    """Run an ONNX file under the options with which the other side was built."""
    recipe, details = other.side.recipe, other.side.details
    spec, shapes, values = ModelSpec(side.path, side.label, {}, {}), None, {}
    if isinstance(recipe, ModelRecipe):
        specs = replace(recipe, source=side.path).spec(session).each_variant()
        spec = next(each for each in specs if each.variant == side.variant)
        ports = details["variants"][side.variant] if side.variant else details
        shapes = {port["name"]: tuple(port["shape"]) for port in ports["inputs"]}
    elif isinstance(recipe, PlanRecipe):
        point = usual_point(details)
        spec, values = replace(spec, shapes=point.shapes, interface=Interface(recipe.outputs)), point.values
    elif other.runner:  # A script's pickle, or one with no receipt, knows its shapes only once it is loaded.
        declared = {port.name for port in scan(side.path).graph.inputs}
        found = session.run(Job(other.runner.runtime, diff_jobs.FindShapes(other.side.path, details.get("captures"))))
        spec = replace(spec, shapes={name: shape for name, shape in found.items() if name in declared})
    spec = replace(spec, sample=tuple(other.stored_inputs or settings.samples))
    task = diff_jobs.ObserveOnnx(spec, shapes, values, folder, index, settings.steps)
    return session.run(
        Job(oracle_runtime(settings.target, session), task, memory_to_run(chunks.joined_size(side.path)))
    )


def _observe(runs: list[Run], settings: Settings, folder: Path, session: Session) -> None:
    stored = runs[0].stored_inputs or runs[1].stored_inputs
    samples, steps = (stored, None) if stored else (settings.samples, settings.steps)
    sets_state, stop = bool(stored) and not any(run.side.is_onnx for run in runs), threading.Event()

    def tick(status: str) -> None:
        if stop.is_set():
            raise KilnError("interrupted")

    def observe(index: int) -> None:
        run, scratch = runs[index], folder / f"scratch-{index}"
        try:
            if run.runner:
                scratch.mkdir()
                captures, seconds = run.side.details.get("captures"), settings.seconds / 2
                asked = samples, steps, seconds, sets_state, run.side.variant
                task = diff_jobs.Observe(run.side.path, captures, folder, index, *asked)
                job = Job(run.runner.runtime, run.runner.task_for(task), reserved=True)
                run.observed = session.workers.run(job, scratch, tick).result
        except KilnError as error:
            run.not_run, run.failure = ("", error.cause) if run.side.must_load else (error.cause, "")
        finally:
            diff_jobs.gone_marker(folder, index).touch()

    if not (devices := {run.runner.device for run in runs if run.runner}):
        return
    # A turn on "CPU" gives the whole machine, and so also covers two different GPUs.
    device = "CPU" if len(devices) > 1 else None if devices == {"CPU"} and not settings.seconds else min(devices)
    memory = sum(memory_to_run(chunks.joined_size(run.side.path)) for run in runs if run.runner)
    turn = session.workers.reserve(memory, device, session.reporting_waits(), is_timing=device is not None)
    with turn, ThreadPoolExecutor(2) as threads:
        try:
            list(threads.map(observe, (0, 1)))
        finally:
            stop.set()
    for run in runs:
        if run.observed and run.observed.bad_sample and not stored:
            raise KilnError(run.observed.bad_sample, subject=run.side.label)
        if run.observed and run.observed.bad_sample:
            run.observed, run.not_run = None, "the other side's stored inputs do not fit it"


def _helper(runs: list[Run], settings: Settings, session: Session) -> Runtime:
    """A runtime for work that runs no artifact."""
    if runners := [run.runner for run in runs if run.runner]:
        return runners[-1].runtime
    if any(run.side.is_onnx for run in runs):
        return oracle_runtime(settings.target, session)
    trees = [run.side.target.compiler_tree for run in runs if run.side.target]
    tree = settings.target.compiler_tree or next((each for each in trees if each and Path(each).is_dir()), None)
    return find_host(Target("cpu", compiler_tree=tree, python=settings.target.python), session).runtime


def _model_of(side: Side, session: Session) -> Path | None:
    """The ONNX file that built a side, if it is still there."""
    if side.is_onnx:
        return side.path
    source = getattr(side.recipe, "source", getattr(side.recipe, "onnx", None))
    if not (side.receipt and isinstance(source, Path) and chunks.exists(source)):
        return None
    return source if session.sha256(source) == side.receipt.key.facts.get("source onnx") else None


def _precisions(run: Run) -> list[str]:
    facts = run.side.receipt.key.facts if run.side.receipt else {}
    is_halved = facts.get("setting FLOAT16", "0") != "0" or facts.get("option precision", "fp32") not in (
        "fp32",
        "onnx",
    )
    is_halved |= "option tf32" in facts or bool(run.observed and run.observed.has_halves)
    ports = run.observed.ports if run.observed else run.side.stored_ports()
    coarser = ["float16"] * is_halved + ["quantized"] * (facts.get("option precision") == "int8")
    return [*coarser, *(port.partition(" ")[0] for port in ports.values())]


def _loosest(name: str, settings: Settings, runs: list[Run]) -> float | None:
    """The user's rtol or atol, or else the larger of those that the artifacts were built with."""
    given: float | None = getattr(settings, name)
    built = [value for run in runs if (value := getattr(run.side.recipe, name, None)) is not None]
    return max(built, default=None) if given is None else given
