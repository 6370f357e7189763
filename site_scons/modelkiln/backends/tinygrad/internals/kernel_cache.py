"""Generate each kernel once, keep it for later builds, and use idle cores for the rest.

It works on any tree from January 2026 on, and in a user's script. So it imports tinygrad only once the script has.
"""

import contextlib
import ctypes
import functools
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from modelkiln.backends.tinygrad.constants import HOST_DEVICES
from modelkiln.backends.tinygrad.internals import generation, group_sizes, patches
from modelkiln.backends.tinygrad.internals.generation import Pending
from modelkiln.backends.tinygrad.internals.traced_cache import TracedCache
from modelkiln.workers.process import context, forks


class KernelCache:
    """Gives tinygrad the programs that it would generate."""

    def __init__(self, scope: str) -> None:
        self.generated = self.reused = 0
        self._entries = TracedCache(scope)
        # By kernel and settings.
        self._programs: dict[tuple[Pending, str], Any] = {}
        self._binaries: dict[str, bytes] = {}
        self._is_generating = False

    def install(self) -> None:
        global installed
        installed, forks.gpu_is_open = self, generation.gpu_is_open
        patches.wrap(
            {
                "compile_linear": self._before_schedule,
                "jit_lower": self._before_schedule,
                "do_to_program": self._program,
                "Compiler.compile_cached": self._binary,
                "_Device.__getitem__": self._open_device,
            }
        )

    def get_ready(self, schedule: Any) -> None:
        """Generate a schedule's kernels together, before tinygrad asks for them one by one."""
        if generation.generator() and self._is_in_use():
            self._prepare(schedule)

    def provide(self, kernels: Sequence[Pending]) -> None:
        """Get the programs of a schedule's kernels ready."""
        state = self._state()
        if not (wanted := [each for each in dict.fromkeys(kernels) if (each, state) not in self._programs]):
            return
        if not self._programs:
            group_sizes.remember(self._entries)
        missing = list[Pending]()
        for kernel in wanted:
            if (program := self._load(kernel, state)) is None:
                missing.append(kernel)
            else:
                self._programs[kernel, state] = program
        self.reused += len(wanted) - len(missing)
        if not missing:
            return
        _release_free_memory()
        if self._entries.may_be_patched():
            forks.forker = None  # it is a copy from before the GPU opened, and may lack the patch
        with self._generating():
            entries = forks.map_in_forks(_make_entry, missing, generation.progress(len(missing)))
        for kernel, entry in zip(missing, entries, strict=True):
            self._programs[kernel, state] = self._store(kernel, state, entry)
        self.generated += len(missing)

    def program_of(self, kernel: Pending) -> Any:
        """The kernel's program under the present settings, or None if it has not been provided."""
        return self._programs.get((kernel, self._state()))

    def _state(self) -> str:
        return f"{self._entries.state()} {generation.settings()}"

    def _is_in_use(self) -> bool:
        """False while we generate a kernel, and wherever the user's code may patch the generator."""
        return not self._is_generating and not self._entries.may_be_patched()

    def _name(self, kernel: Pending, state: str) -> str:
        return f"program {state} {generation.describe(kernel[1])} {kernel[0].key.hex()}"

    def _load(self, kernel: Pending, state: str) -> Any:
        pickled = self._entries.get(self._name(kernel, state))
        return None if pickled is None else pickle.loads(pickled)

    def _make(self, kernel: Pending) -> bytes:
        """The entry for a kernel. This may run in a helper process."""
        return self._entries.entry(pickle.dumps(generation.with_binary(generation.generate(*kernel))))

    def _store(self, kernel: Pending, state: str, entry: bytes) -> Any:
        # The program comes from the entry even now, so that a pickle's bytes do not show whether it was cached.
        return pickle.loads(self._entries.put(self._name(kernel, state), entry))

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        limit, self._is_generating = sys.getrecursionlimit(), True
        sys.setrecursionlimit(max(limit, 20_000))  # the pickler recurses through a kernel's UOps
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            self._is_generating = False

    def _before_schedule(self, plain: Callable[..., Any], schedule: Any, /, *rest: Any, **keywords: Any) -> Any:
        self.get_ready(schedule)
        return plain(schedule, *rest, **keywords)

    def _prepare(self, schedule: Any) -> None:
        # A script's tree is not probed. After any failure tinygrad does the work itself, and reports a real fault.
        with contextlib.suppress(Exception):
            self.provide([each for each in generation.kernels_in(schedule) if not generation.is_searched(each[0])])

    def _program(self, plain: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 2 or keywords or not self._is_in_use():
            return plain(*arguments, **keywords)
        kernel = arguments[0], arguments[1]
        # In April 2026 some kernels reach the generator without passing `_before_schedule`.
        if generation.has_records() and kernel[0].op.name == "SINK" and not generation.is_searched(kernel[0]):
            with contextlib.suppress(Exception):
                self.provide([kernel])
        program = self.program_of(kernel) if self._programs else None
        return plain(*kernel) if program is None else program

    def _binary(self, plain: Callable[..., Any], compiler: Any, source: Any) -> Any:
        """Some compilers run only when a kernel is loaded: OpenCL's, and until March 2026 most others."""
        if not self._programs or not isinstance(source, str) or not self._is_in_use():
            return plain(compiler, source)
        options = {name: value for name, value in vars(compiler).items() if isinstance(value, str | int | list)}
        name = f"binary {self._entries.state()} {type(compiler).__qualname__} {options} {source}"
        if name not in self._binaries:
            binary = self._entries.get(name) or self._entries.put(name, self._entries.entry(plain(compiler, source)))
            self._binaries[name] = binary
        return self._binaries[name]

    def _open_device(self, plain: Callable[..., Any], devices: Any, name: Any) -> Any:
        if isinstance(name, str):
            start_forker_before(name)
        return plain(devices, name)


installed: KernelCache | None = None
_has_started_forker = False


def start_forker_before(device: str) -> None:
    """Start the process that forks helpers, if `device` is the first GPU that this process will open."""
    global _has_started_forker
    if not _has_started_forker and device.upper().partition(":")[0] not in HOST_DEVICES:
        _has_started_forker = True
        if context.may_fork and not generation.gpu_is_open():
            forks.forker = forks.Forker(_with_present_settings)


def _make_entry(kernel: Pending) -> bytes:
    """As a module-level function, it can be pickled for a helper process."""
    assert installed is not None
    with installed._generating():
        return installed._make(kernel)


def _release_free_memory() -> None:
    """Return freed memory to the system before clang starts."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _with_present_settings(function: forks.Work) -> forks.Work:
    assert installed is not None
    return functools.partial(_call_without_devices, installed._entries.state(), generation.settings(), function)


def _call_without_devices(state: str, settings: Mapping[str, Any], function: forks.Work, item: Any) -> bytes:
    from tinygrad import Context

    # The job does whatever a helper fails at.
    assert installed is not None and installed._entries.state() == state, "the job has changed since the helper forked"
    own = generation.settings()
    changed = {name: value for name, value in settings.items() if own.get(name, value) != value}
    with Context(**changed, ALLOW_DEVICE_USAGE=0):
        return function(item)
