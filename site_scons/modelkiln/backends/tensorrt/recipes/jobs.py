"""The tasks that the build gives to TensorRT workers. `worker/jobs.py` says which function does each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.backends.tensorrt.recipes.preflight import Preflight
from modelkiln.backends.tensorrt.recipes.settings import Hook, Settings
from modelkiln.core.job import Json, Result, Task
from modelkiln.core.receipt import Check
from modelkiln.onnx.accuracy import Metrics, Samples

if TYPE_CHECKING:  # What this file imports is in every plan's key.
    from modelkiln.backends.tinygrad.recipes.diff_jobs import Call, Observe, Observed  # noqa: F401


class _Task(Task[Result]):
    worker = "modelkiln.backends.tensorrt.worker.jobs"


@dataclass(frozen=True)
class PlanSpec:
    """What both the build and the check of a plan need."""

    package: str
    artifact: Path
    # None on a machine that has the plan alone.
    onnx: Path | None
    settings: Settings
    # Each one's kind and place.
    plugins: Sequence[Sequence[str]]
    # A folder on the library path, for links to TensorRT's libraries.
    links: Path
    sample: Samples
    rtol: float | None
    atol: float | None
    outputs: Sequence[str] = ()
    reference: Path | None = None
    metric: Metrics = ()
    # For int8, the QDQ graph: the build writes it, and the plan is compared with it.
    quantized: Path | None = None
    # The plan's copy of an expected-outputs file, which takes the oracle's place.
    recorded: Path | None = None


@dataclass(frozen=True)
class BuiltPlan:
    details: Json
    cost: Json
    # What each plugin registered.
    creators: list[list[str]]


class BuildPlan(_Task[BuiltPlan]):
    spec: PlanSpec
    profiles: Sequence[Any]
    config_hook: Hook | None
    checked: bool
    # TensorRT's log, and the least severity that goes in it.
    log: tuple[Path, str] | None
    expected: Path | None


class UsePlan(_Task[Result]):
    """Load a plan that is built."""

    doing = "verifying"
    spec: PlanSpec
    details: Json
    # Why `spec.onnx` is None.
    no_onnx: str


class CheckPlan(UsePlan[list[Check]]):
    has_sample: bool


class CheckLoader(UsePlan[Check]):
    loader: Hook


class ObservePlan(UsePlan["Observed"]):
    doing = "running"
    asked: "Observe"


class CallPlan(UsePlan[Mapping[str, str]]):
    doing = "running"
    asked: "Call"


class MeasurePlan(UsePlan[Json]):
    doing = "timing"
    seconds: float


@dataclass(frozen=True)
class Installation:
    package: str
    version: str
    module: str
    # The sizes of its core libraries, by path.
    libraries: Mapping[str, int]


class FindTensorRT(_Task[Installation]):
    doing = "probing the installation"
    package: str | None
    loads_only: bool = False


class FindModule(_Task[list[str]]):
    """Find a module's top-level package without importing it."""

    doing = "probing the module"
    name: str


class FindGpu(_Task[tuple[Json | None, str | None]]):
    """Describe the GPU. The result is the description, or None and the reason."""

    doing = "probing the gpu"


class RunPreflight(_Task[None]):
    doing = "checking first"
    checks: Sequence[Preflight]
