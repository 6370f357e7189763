"""The tasks of `modelkiln diff` and `modelkiln run`. They are apart from jobs.py, which is in every artifact's key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.core.job import Json, Result, Task

STATELESS_STEPS, STATEFUL_STEPS = 2, 50


class _Task(Task[Result]):
    worker = "modelkiln.backends.tinygrad.worker.diff.jobs"


@dataclass(frozen=True)
class Observed:
    """What one artifact did. Its outputs lie in the task's folder."""

    # Set, in place of all else, if the fault is the sample's.
    bad_sample: str = ""
    # "input NAME" or "output NAME" -> type and shape. Empty for a file with nothing to call.
    ports: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The other values in a script's pickle, by the keys that lead to them.
    data: Mapping[str, str] = field(default_factory=dict)
    # Words for each part of the file that was neither called nor read.
    uncompared: Sequence[str] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    has_halves: bool = False
    # In a fused file, the output that `output_slices` describes.
    sliced: str = ""
    state: Sequence[str] = ()
    # The names in the samples that are its inputs, and the others.
    sampled: Sequence[str] = ()
    unused: Sequence[str] = ()
    memory: int | None = None
    load_ms: float | None = None
    # The median latency of each of its turns.
    turns_ms: Sequence[float] = ()
    kernels_ms: Mapping[str, float] = field(default_factory=dict)
    # For an ONNX file: what ran it, and the number of steps whose inputs it left.
    oracle: str = ""
    steps: int = 0


class Observe(_Task[Observed]):
    """Run one side of a comparison. The other side runs at the same time, and the two take turns at all timing."""

    doing = "running"
    artifact: Path
    captures: Json | None
    # Shared by both sides. Outputs go in its subfolder `side`.
    folder: Path
    side: int
    samples: Sequence[Path]
    steps: int | None
    # For this side's share of the timing; 0 for none.
    seconds: float
    # Stored calls are not all one sequence, so the state that they hold replaces the carried one.
    samples_set_state: bool
    # The one variant to run. By default, all run.
    variant: str = ""


class ObserveOnnx(_Task[Observed]):
    """Run an ONNX file on an oracle, before the other side runs on the same inputs."""

    doing = "running the oracle"
    model: ModelSpec
    # Those that the other side was built for. None if the samples may choose them.
    shapes: Mapping[str, Sequence[int]] | None
    # Of a plan's shape inputs.
    values: Mapping[str, Sequence[int]]
    folder: Path
    side: int
    steps: int | None


class Call(_Task[Mapping[str, str]]):
    """Call an artifact once. The result has each output's type and shape."""

    doing = "running"
    artifact: Path
    captures: Json | None
    inputs: Path
    outputs: Path


class FindShapes(_Task[Mapping[str, Sequence[int]]]):
    """Load a pickle, and give the shapes of its inputs."""

    doing = "loading"
    artifact: Path
    captures: Json | None


class CallOnnx(_Task[Mapping[str, str]]):
    doing = "running the oracle"
    asked: Call


class UnpackStoredCalls(_Task[list[Path]]):
    """Write an artifact's stored outputs as `Observe` would have. The result is their inputs, as samples."""

    doing = "reading its stored calls"
    artifact: Path
    folder: Path
    side: int


class CompareOutputs(_Task[Json]):
    """Compare what the two sides left in `folder`. The result is the report's "outputs"."""

    doing = "comparing outputs"
    folder: Path
    # For each side, the `output_slices` property and `Observed.sliced`. Either may be "".
    slices: Sequence[str]
    sliced: Sequence[str]
    # The ONNX files that are at hand, and the types of arithmetic that are known to be used. Both set the tolerance.
    models: Sequence[Path]
    precisions: Sequence[str]
    rtol: float | None
    atol: float | None


def inputs_path(folder: Path, side: int, step: int) -> Path:
    """Where a side that does not run beside the other leaves a step's inputs."""
    return folder / f"inputs-{side}-{step}.npz"


def gone_marker(folder: Path, side: int) -> Path:
    """The file by which the build tells a worker that the other side has ended, or will never start."""
    return folder / f"gone-{side}"
