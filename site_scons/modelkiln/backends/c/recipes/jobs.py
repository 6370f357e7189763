"""The tasks that a library's recipe gives to workers. `worker/jobs.py` says which function does each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelkiln.backends.tinygrad.recipes.jobs import Compile, Compiled, ModelSpec
from modelkiln.core.job import Json, Result, Task
from modelkiln.core.receipt import Check

# In a cross build's scratch folder: the same library for this machine, which gets the whole check.
HOST_LIBRARY = "host library.a"


class _Task(Task[Result]):
    worker = "modelkiln.backends.c.worker.jobs"


@dataclass(frozen=True)
class Files:
    library: Path
    header: Path
    # Those of its variants, or its only one, as in the receipt's details.
    interfaces: Sequence[Json]
    # "x86_64" or "arm64".
    machine: str


class CompileLibrary(_Task[Compiled]):
    compile: Compile
    name: str
    header: Path


class VerifyLibrary(_Task[list[Check]]):
    doing = "verifying"
    runs_users_checks = True
    files: Files
    model: ModelSpec
    # In a cross build, the artifact beside which the calls are stored.
    for_device: Path | None


class CheckStoredCalls(_Task[Check | None]):
    """Check a cross build's own code. None if this machine cannot run it, not even under qemu."""

    doing = "verifying its machine code"
    files: Files


class TimeLibrary(_Task[float]):
    """The median time of a call on one thread, in milliseconds."""

    doing = "timing"
    files: Files
    seconds: float
