"""Tasks, and the worker processes that run them."""

import importlib
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, cast

from modelkiln.core.codec import decode, encode

if TYPE_CHECKING:
    from typing import dataclass_transform
else:  # It only informs type checkers, and a TensorRT worker may run Python 3.10, which lacks it.

    def dataclass_transform(**_):
        return lambda cls: cls


Json = dict[str, Any]

OWN_CODE = Path(sys.modules["modelkiln"].__path__[0]).absolute()
MEGABYTE = 1 << 20
SCRATCH = "${SCRATCH}"
# Holds a digest of the C and CUDA compilers. A worker caches their results under it.
TOOLCHAIN_VARIABLE = "MODELKILN_TOOLCHAIN"


Result = TypeVar("Result")
_making_a_class = threading.Lock()


@dataclass_transform(frozen_default=True)
class Task(Generic[Result]):
    """A request to a worker. Each subclass becomes a frozen dataclass, and names the type of its result."""

    # The module whose `run(task)` does the work. The build never imports it.
    worker: ClassVar[str]
    # For progress lines and errors.
    doing: ClassVar[str] = "compiling"
    # Whether it may import the user's loader or metric, which a compile must not.
    runs_users_checks: ClassVar[bool] = False

    def __new__(cls, *_: Any, **__: Any) -> Any:
        # At first use, as making them all would be a tenth of a build with nothing to do.
        with _making_a_class:
            for each in reversed(cls.__mro__[: cls.__mro__.index(Task)]):
                if "__dataclass_fields__" not in vars(each):
                    dataclass(frozen=True)(each)
        return super().__new__(cls)

    def run(self) -> Result:
        """Do the task. Only a worker calls this."""
        return cast(Result, importlib.import_module(self.worker).run(self))


def to_message(value: Any) -> Any:
    """A task or a result as JSON data. Pickle would not do, as a worker may run another version of Python."""
    return encode(value, lambda cls: f"{cls.__module__}:{cls.__name__}")


def from_message(data: Any) -> Any:
    def class_of(tag: str) -> Any:
        module, _, name = tag.partition(":")
        return getattr(importlib.import_module(module), name)

    return decode(data, class_of, Path())


@dataclass(frozen=True)
class Runtime:
    """How a worker starts. Jobs with equal runtimes are forked from one warm server."""

    python: str
    # The worker's whole environment: nothing is inherited.
    environment: Mapping[str, str]
    # Folders by key tag. Each file that a job reads under one becomes the fact "<tag> <relative path>".
    roots: Mapping[str, Path] = field(default_factory=dict)
    # Top-level packages that are imported from a root, named by its tag, and from nowhere else.
    packages: Mapping[str, str] = field(default_factory=dict)
    # Run once in the server before it forks. With none, each job gets a new interpreter.
    preload: Task[None] | None = None
    affinity: tuple[int, ...] = ()
    # Set as each job starts, and so after the preload. SCRATCH in a value stands for the job's temporary folder.
    job_environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job(Generic[Result]):
    """A task, and the process and resources that it needs."""

    runtime: Runtime
    task: Task[Result]
    # The expected peak in bytes. Jobs wait until theirs fits.
    memory: int = 400 * MEGABYTE
    # One job at a time runs on a named device, across all builds of this user.
    device: str | None = None
    # Roots for this job alone, put first on sys.path. Reads outside every root count towards the first of these.
    import_roots: Mapping[str, Path] = field(default_factory=dict)
    # For the user's own code. It gets these variables, and those that it reads become facts of the key.
    variables: Mapping[str, str] | None = None
    # Seconds; None means the session's limit.
    timeout: float | None = None
    # True inside `Workers.reserve`, which has already taken the job's device and memory.
    reserved: bool = False
    # True for a job that times nothing. It runs beside others like it on the device.
    shares_device: bool = False
    # True for a job that measures speed. Other builds pause for it, but only briefly.
    is_timing: bool = False
    # Whether tinygrad takes `variables` as settings too, as it does in a script that is run by hand.
    variables_are_settings: bool = False
    # The arguments of the user's code. They may be secret, so missing paths that contain one are not recorded.
    arguments: tuple[str, ...] = ()
    # Where what it prints is left. By default that is dropped when the job ends.
    log: Path | None = None


@dataclass(frozen=True)
class Finished(Generic[Result]):
    result: Result
    # Fact name -> SHA-256 of the bytes that the job saw, or None for a file it looked for in vain.
    reads: Mapping[str, str | None]
    cpu_seconds: float
    peak_memory: int


class Workers(Protocol):
    def run(
        self, job: Job[Result], scratch: Path, tick: Callable[[str], None], installed: Mapping[str, str] | None = None
    ) -> Finished[Result]:
        """Run a job with `scratch` as its temporary folder. `tick(status)` is called often, and may raise.

        `installed` has the job's tool and library versions. A server is reused only if it has the same versions.
        """

    def reserve(
        self, memory: int, device: str | None, tick: Callable[[str], None], is_timing: bool = False
    ) -> AbstractContextManager[None]:
        """Hold memory and a device for `reserved` jobs that must run at the same time."""

    def retire(self) -> None:
        """Stop using the present warm servers, because something that they loaded has changed."""

    def close(self) -> None: ...
