"""Generate each kernel once, keep it for later builds, and use idle cores for the rest."""

import ctypes
import functools
import io
import os
import pickle
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tinygrad import Context, Device, codegen
from tinygrad.engine import realize
from tinygrad.helpers import ansistrip
from tinygrad.uop.ops import Ops

from modelkiln.backends.tinygrad.constants import HOST_DEVICES, uses_hcq2
from modelkiln.backends.tinygrad.internals import group_sizes, launch, patches
from modelkiln.backends.tinygrad.internals.choices import DEFAULT, ChoiceDoesNotFit, Pending, identity, program_for
from modelkiln.backends.tinygrad.internals.pickling import CanonicalPickler
from modelkiln.backends.tinygrad.loader import open_devices
from modelkiln.base.files import sha256_bytes
from modelkiln.core.code_digest import code_digest, known_digest
from modelkiln.core.job import OWN_CODE
from modelkiln.workers.process import context, forks


class KernelCache:
    """The cache of compiled kernels. Each entry lists the compiler files that had been read when it was made.

    It is used only while their code is the same, and then counts as having read them: a build that generates no
    kernel still depends on the code generator.
    """

    def __init__(self, scope: str, choices: Mapping[str, str], names: Mapping[str, str]) -> None:
        self._scope, self._choices, self._names = scope, choices, names
        self._captured: list[Pending] = []
        self._programs: dict[Any, Any] = {}
        # The identities of kernels that could not take their choice.
        self.unfit: set[str] = set()
        # A kernel's UOps are most of its pickle, and running it needs none but its parameters.
        self.keep_uops = False
        self.generated = self.reused = 0
        self._unchanged: dict[tuple[str, str | None], bool] = {}

    def provide(self, linear: Any) -> None:
        """Put the kernels of a schedule in tinygrad's in-memory cache, where its own lowering then finds them."""
        wanted: dict[Any, Pending] = {}
        scheduled: list[Pending] = []
        for call in linear.src:
            # A beam search times candidates on the device, which is tinygrad's business.
            body = call.src[0] if call.op is Ops.CALL else call
            if launch.kernel_in(body) or (body.op is Ops.SINK and not getattr(body.arg, "beam", 0)):
                scheduled.append(kernel := realize._get_call_to_compile(call))
                if (key := codegen.to_program_key(*kernel)) not in codegen.to_program_cache:
                    wanted[key] = kernel
        self._captured = scheduled  # a capture is lowered last, after the constants that it needs
        missing = [
            key
            for key in wanted
            if not self._adopt(wanted[key], context.blob_cache.get("kernels", self._name(wanted[key])))
        ]
        self.reused += len(wanted) - len(missing)
        if missing:
            _release_free_memory()
        entries = forks.map_in_forks(
            _generate_with_installed, [wanted[key] for key in missing], _progress(len(missing))
        )
        for key, entry in zip(missing, entries, strict=True):
            context.blob_cache.put("kernels", self._name(wanted[key]), entry)
            self._adopt(wanted[key], entry, trusted=True)
            self.generated += 1
        for kernel in dict.fromkeys(scheduled):
            group_sizes.choose(codegen.to_program_cache[codegen.to_program_key(*kernel)], self._scope)

    def live(self) -> list[tuple[Pending, Any, int]]:
        """Each kernel that a call of the last capture launches, with its program and how often."""
        return [(kernel, self._programs[kernel[0]], calls) for kernel, calls in Counter(self._captured).items()]

    def replay_outcome(self) -> dict[str, Any]:
        live = {identity(kernel) for kernel in self._captured}
        unlisted = sorted({identity(kernel) for kernel in self._captured if not self._lines(kernel)})
        fit = [kernel for kernel in dict.fromkeys(self._captured) if identity(kernel) not in self.unfit]
        stale = sorted(self._choices.keys() - {line for kernel in fit for line in self._lines(kernel)})
        tuned = len({identity(kernel) for kernel in fit if self.choice(kernel) != DEFAULT})
        return {"kernels": len(live), "tuned": tuned, "stale": stale, "unlisted": unlisted}

    def name_of(self, ast: Any) -> str | None:
        """The name of the program that was compiled from an AST, if this cache compiled it."""
        return str(ansistrip(self._programs[ast].arg.name)) if ast in self._programs else None

    def choice(self, kernel: Pending) -> str:
        """The tuning file's choice for a kernel. If several lines match by name, the first tuned one is taken."""
        return next((self._choices[line] for line in self._lines(kernel) if self._choices[line] != DEFAULT), DEFAULT)

    def lines_in_use(self) -> set[str]:
        """The hashes of the tuning file's lines that match a kernel of the last capture."""
        return {line for kernel in self._captured for line in self._lines(kernel)}

    def _lines(self, kernel: Pending) -> list[str]:
        """The hashes of the lines that match a kernel. Our kernels also match by name, which outlasts a new hash."""
        if identity(kernel) in self._choices:
            return [identity(kernel)]
        ours = launch.kernel_in(kernel[0])
        return [line for line, name in self._names.items() if ours and name == ours.name]

    def _name(self, kernel: Pending) -> str:
        return f"3 {self._scope} {self.keep_uops} {self.choice(kernel)} {codegen.to_program_key(*kernel)!r}"

    def _generate(self, kernel: Pending) -> bytes:
        try:
            program, fits = program_for(kernel, self.choice(kernel)), True
        except ChoiceDoesNotFit:
            program, fits = program_for(kernel, DEFAULT), False
        CanonicalPickler(pickled := io.BytesIO()).dump(program if self.keep_uops else stripped(program))
        assert context.tracer is not None
        prefixes = _kernel_code()
        reads = {name: seen for name, seen in context.tracer.reads.items() if name.startswith(prefixes)}
        return pickle.dumps((reads, pickled.getvalue(), fits))

    def _adopt(self, kernel: Pending, entry: bytes | None, trusted: bool = False) -> bool:
        if entry is None:
            return False
        reads, pickled, fits = pickle.loads(entry)
        if not trusted and not all(self._is_unchanged(name, then) for name, then in reads.items()):
            return False
        assert context.tracer is not None
        for name in reads.keys() - context.tracer.reads.keys():
            context.tracer.note(context.tracer.path_of(name))
        codegen.to_program_cache[codegen.to_program_key(*kernel)] = self._programs[kernel[0]] = pickle.loads(pickled)
        if not fits:
            self.unfit.add(identity(kernel))
        return True

    def _is_unchanged(self, name: str, then: str | None) -> bool:
        """Whether this process runs the code that a file held when its hash was `then`."""
        assert context.tracer is not None
        if context.tracer.reads.get(name, "") == then:
            return True
        if (name, then) not in self._unchanged:
            source = context.tracer.peek(name)
            now = None if source is None else sha256_bytes(source)
            is_same = now == then
            if not is_same and source is not None and then is not None and name.endswith(".py"):
                is_same = known_digest(then, context.blob_cache) == code_digest(source, context.blob_cache)
            # If it differs from what was read, this process runs older code.
            self._unchanged[name, then] = is_same and context.tracer.reads.get(name, now) == now
        return self._unchanged[name, then]


def install(
    scope: str, choices: Mapping[str, str] | None = None, names: Mapping[str, str] | None = None
) -> KernelCache:
    """Make tinygrad use a kernel cache. `scope` is a digest of the settings, toolchain and hardware."""
    global installed
    installed = cache = KernelCache(scope, choices or {}, names or {})
    launch.compile_later = True
    lower_and_compile = realize.lower_and_compile

    def cached(linear: Any) -> Any:
        cache.provide(linear)
        return lower_and_compile(linear)

    patches.install("tinygrad.engine.realize:lower_and_compile", cached)
    forks.gpu_is_open = _gpu_is_open
    if context.may_fork and Device.DEFAULT not in HOST_DEVICES and not _gpu_is_open():
        forks.forker = forks.Forker(_with_present_settings)
    return cache


installed: KernelCache | None = None


def _generate_with_installed(kernel: Pending) -> bytes:
    """Generate a kernel. As a module-level function, it can be pickled for a helper process."""
    assert installed is not None
    return installed._generate(kernel)


def _kernel_code() -> tuple[str, ...]:
    """Prefixes of the reads that can change a kernel: tinygrad, the folders that patch it, and `Kernel.source`."""
    folders = {Path(__file__).absolute().parent, *patches.patching_folders}
    patching = (f"modelkiln {os.path.relpath(folder, OWN_CODE)}/" for folder in folders)
    return "compiler ", "modelkiln kernels/kernel.py", *patching


def _release_free_memory() -> None:
    """Return freed memory to the system before clang starts."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _gpu_is_open() -> bool:
    """Whether a real GPU is open. The Adreno stand-in does not count."""
    names = [name for name in open_devices() if name.partition(":")[0] not in HOST_DEVICES]
    return any(not type(Device[name]).__module__.startswith("modelkiln.") for name in names)


def _with_present_settings(function: forks.Work) -> forks.Work:
    settings = {variable.key: variable.value for variable in codegen.to_program_context}
    return functools.partial(_call_without_devices, settings, function)


def _call_without_devices(settings: Mapping[str, Any], function: forks.Work, item: Any) -> bytes:
    with Context(**settings, ALLOW_DEVICE_USAGE=0):
        return function(item)


def stripped(program: Any) -> Any:
    sink, linear, source, *binary = program.src
    parameters = tuple(uop for uop in linear.src if uop.op is Ops.PARAM)
    # LLVM's text is many times the size of its binary. Other devices may load from source.
    if binary and program.arg.target.device == "CPU" and not uses_hcq2():
        source = source.replace(arg="")
    return program.replace(src=(sink.replace(src=()), linear.replace(src=parameters), source, *binary))


def _progress(total: int) -> Callable[[int], None]:
    return lambda done: context.progress(f"kernel {done} of {total}")
