"""The tasks that the build gives to tinygrad workers. `worker/jobs.py` says which function does each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from modelkiln.backends.tinygrad.recipes.geometry import Warp
from modelkiln.backends.tinygrad.recipes.tuning import Tuning
from modelkiln.backends.tinygrad.recipes.tuning_file import Section
from modelkiln.base.errors import KilnError, about
from modelkiln.base.paths import display_path
from modelkiln.cameras.options import Preprocess
from modelkiln.core.job import Json, Result, Task
from modelkiln.core.receipt import Check
from modelkiln.onnx.accuracy import Metrics, Samples
from modelkiln.onnx.interface import Interface

if TYPE_CHECKING:
    from modelkiln.onnx.graph import Model


class _Task(Task[Result]):
    worker = "modelkiln.backends.tinygrad.worker.jobs"


@dataclass(frozen=True)
class Twin:
    """A second compile of a quantized model, for its check alone, which also returns its quantizers' integers."""

    file: Path
    is_cross_built: bool
    # Whether it is known to launch all the artifact's kernels, and so must give the artifact's outputs.
    runs_the_same_kernels: bool


@dataclass(frozen=True)
class ModelSpec:
    """An ONNX file, with the options that its compile and its check need."""

    source: Path
    display_name: str
    shapes: Mapping[str, Any]
    constants: Mapping[str, Any]
    sample: Samples = None
    expected: Path | None = None
    rtol: float | None = None
    atol: float | None = None
    # The coarsest float type that the target computes in, which sets the tolerance.
    precision: str = "float32"
    # The user's `precision=`: "fp32", "tf32", "fp16" or "int8".
    arithmetic: str = "fp32"
    memory_ceiling: int | None = None
    interface: Interface = field(default_factory=Interface)
    reference: Path | None = None
    metric: Metrics = ()
    frontend: str = "builtin"
    # For a twin's compile, the values inside the graph that it also returns. For a check, that twin.
    exposed: Sequence[str] = ()
    twin: Twin | None = None
    preprocess: Mapping[str, Preprocess] = field(default_factory=dict)
    # The shapes of each variant by its name, and the name of the one that `shapes` belongs to.
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    variant: str = ""

    def each_variant(self) -> list["ModelSpec"]:
        """A spec for each variant, or with no variants this one."""
        return [
            replace(
                self,
                variant=name,
                shapes=own,
                interface=replace(self.interface, reshaped=self.interface.reshaped and own),
            )
            for name, own in self.variants.items()
        ] or [self]

    @property
    def variant_number(self) -> int:
        return list(self.variants).index(self.variant) if self.variants else 0

    @property
    def expectation_file(self) -> str:
        """The name under which the oracle's job leaves its answers in the scratch folder."""
        return f"expectation {self.variant_number}.pickle"

    @property
    def is_calibrated(self) -> bool:
        """Whether the build quantizes the model, from its samples."""
        return self.arithmetic == "int8"

    def scan(self) -> "Model":
        """The graph that is compiled, and that the oracle must run."""
        from modelkiln.cameras.inputs import camera_input
        from modelkiln.onnx.preflight import scan
        from modelkiln.onnx.shapes import bind_shapes, check_names

        model = scan(self.source, self.display_name, self.interface)
        if not self.preprocess:
            return model
        with about(self.display_name):
            check_names("preprocess", self.preprocess, model.graph.inputs)
            ports = {port.name: port for port in model.graph.inputs}
            shapes = bind_shapes(model.graph.inputs, self.shapes, ports.keys() - self.preprocess.keys())
            cameras = {n: camera_input(n, self.preprocess[n], shape, ports[n].dtype) for n, shape in shapes.items()}
        return replace(model, cameras=cameras)


@dataclass(frozen=True)
class Checking:
    """The user's options for the check of a script's captures."""

    # Expected-outputs files, in any order. Each belongs to the ONNX file that it was recorded for.
    expected: Sequence[Path] = ()
    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class Staged:
    """New files that are not published yet."""

    outputs: Sequence[Path]
    staged: Sequence[Path]
    # The size of the first one's chunks.
    chunk_size: int | None = None


@dataclass(frozen=True)
class ScriptSpec:
    """A user's function that returns captures, and its keyword arguments."""

    script: Path
    function: str
    files: Mapping[str, Path]
    keywords: Mapping[str, Any]
    checking: Checking = Checking()


Spec = ModelSpec | Warp | ScriptSpec


class WarmUp(_Task[None]):
    """The imports that a server does once, before it forks."""

    purpose: Literal["tinygrad", "tinygrad and onnx", "onnxruntime", "any oracle"]


@dataclass(frozen=True)
class Compiled:
    details: Json
    generated_kernels: int
    reused_kernels: int


class Compile(_Task[Compiled]):
    spec: Spec
    artifact: Path
    container: str
    # A digest of the settings, the toolchain and the hardware, under which kernels are cached.
    kernel_scope: str
    tuning: Section | None
    stand_in: bool
    cross_cpu: str | None
    abi: str = "dict"
    retargetable: bool = False
    # With the "jit" abi, where a model's side file goes.
    metadata_file: Path | None = None
    # The digest of the base key, which sets this artifact's buffers apart from another's.
    base_key: str = ""


class CompileTwin(_Task[Compiled]):
    """A compile that leaves all its files in the folder of its artifact."""

    doing = "compiling the twin for its check"
    compile: Compile


class Quantize(_Task[Json]):
    """Write the model in int8, calibrated on its samples. The result goes in the receipt's details."""

    doing = "quantizing"
    model: ModelSpec
    destination: Path


@dataclass(frozen=True)
class Probed:
    # What went wrong, if anything did.
    fault: str | None
    # The optimizations that are known to be its cause, each with the reason.
    blamed: Mapping[str, str]
    # The files that the job read, with their hashes.
    reads: Mapping[str, str | None]


class Probe(_Task[Probed]):
    """Without the optimizations in `off`, build `files[index]`, or with None check all."""

    doing = "probing the compiler tree"
    off: Sequence[str]
    files: Sequence[Path]
    index: int | None


class Search(_Task[str]):
    """Tune a model's kernels and save the choices. The result is a summary, or "" if nothing was left to do."""

    doing = "tuning"
    model: ModelSpec
    kernel_scope: str
    tuning: Tuning


class PrintPasses(_Task[str]):
    model: ModelSpec
    stand_in: bool


class Describe(_Task[Json]):
    """Load an artifact that a tree's own script wrote. The result is the receipt's details."""

    artifact: Path
    container: str
    script: str


class Verify(_Task[list[Check]]):
    doing = "verifying"
    runs_users_checks = True
    spec: Spec
    artifact: Path
    stand_in: bool
    cross_cpu: str | None
    # The user's file and function that must load it.
    loader: tuple[Path, str] | None = None
    files: Staged | None = None


@dataclass(frozen=True)
class ScriptRun:
    has_pickled: bool = False
    # The numbers of the functions that it pickled, and that left references in the scratch folder.
    functions: Sequence[int] = ()
    # Why some left none, by their inputs.
    obstacles: Mapping[str, str] = field(default_factory=dict)
    model_checks: Sequence[Check] = ()
    # How many kernels it generated, and how many it took from the cache.
    kernels: Mapping[str, int] = field(default_factory=dict)


def written_in_place(script: str, output: Path) -> KilnError:
    return KilnError(
        f"{script} tried to write {display_path(output)} in place, through native code or another program",
        "The previous file stays. Pass that program the path as ${TARGETS[n]}.",
    )


class RunAnyScript(_Task[ScriptRun]):
    """Run a script or a module, and leave each of its outputs at its staged place."""

    doing = "running the script"
    script: Path | str
    arguments: Sequence[str]
    folder: Path
    inputs: Sequence[Path]
    files: Staged
    # None for no check.
    checking: Checking | None
    # True for a run that must change none of the project's files.
    is_trial: bool
    # None if its kernels are not to be cached.
    kernel_scope: str | None


@dataclass(frozen=True)
class Replayed:
    checks: Sequence[Check]
    # The numbers of the functions that its captures repeat.
    functions: Sequence[int]
    counts: Json
    # Whether it holds bytes, in which the script may have packed another capture.
    holds_bytes: bool = False


class CheckPickle(_Task[Replayed]):
    """Compare the captures in one of a script's outputs with the references that its run left."""

    doing = "verifying"
    files: Staged
    index: int
    loader: tuple[Path, str] | None
    obstacles: Mapping[str, str]


class CheckScript(_Task[list[Check]]):
    """Run the checks that the user gave."""

    doing = "verifying"
    folder: Path
    files: Staged
    function: tuple[Path, str] | None
    model: ModelSpec | None
    loader: tuple[Path, str] | None


class CheckTogether(_Task[None]):
    """Run a user's test of several published artifacts."""

    doing = "checking"
    folder: Path
    artifacts: Sequence[Path]
    function: tuple[Path, str]


@dataclass(frozen=True)
class Asked:
    has_outputs: bool
    # The names of the quantizers' integers to which the oracle can be held.
    holdable: Sequence[str] = ()


class AskOracle(_Task[Asked]):
    """Leave a model's expected outputs in the scratch folder."""

    doing = "running the oracle"
    model: ModelSpec
    inputs: Mapping[str, Sequence[int]]
    outputs: Mapping[str, Sequence[int]]
    onnxruntime_only: bool = False


class RecordExpected(_Task[Json]):
    """Write the file `model.expected`. The result is the receipt's details."""

    doing = "running the oracle"
    model: ModelSpec


class FindAdreno(_Task[bool]):
    doing = "opening the GPU"


class CheckStoredCalls(_Task[Check]):
    doing = "verifying"
    artifact: Path
    device: str


class HashOutputs(_Task[list[str]]):
    """Hash an artifact's outputs for each label in `inputs`. Equal labels get equal inputs."""

    doing = "running"
    artifact: Path
    inputs: Sequence[str]


class Harden(_Task[Json]):
    """Bound the waits in a file. The result is the receipt's "bounded_wait"."""

    doing = "bounding its waits"
    artifact: Path
    display_name: str
    arena_device: str
    timeout: float
    expected_device: str | None = None
    expected_captures: int | None = None


class Measure(_Task[Json]):
    """Time an artifact. The result is what `modelkiln bench --json` prints."""

    doing = "timing"
    artifact: Path
    captures: Json | None
    seconds: float
    sample: Path | None
    by_kernel: bool = True
    # As for `Session`. With 1, the pickle's own function is called, as any loader would call it.
    threads: int | None = 1
