"""The kernel cache of our own compiler. It also compiles our kernels, and applies a tuning file's choices."""

import io
import pickle
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tinygrad import Device

from modelkiln.backends.tinygrad.constants import uses_hcq2
from modelkiln.backends.tinygrad.internals import generation, group_sizes, kernel_cache, launch
from modelkiln.backends.tinygrad.internals.choices import DEFAULT, ChoiceDoesNotFit, identity, program_for, settings_in
from modelkiln.backends.tinygrad.internals.contract import CAPTURE, uses
from modelkiln.backends.tinygrad.internals.generation import Pending
from modelkiln.backends.tinygrad.internals.pickling import CanonicalPickler
from modelkiln.native import compilers


class TunedKernels(kernel_cache.KernelCache):
    def __init__(self, scope: str, choices: Mapping[str, str], names: Mapping[str, str]) -> None:
        super().__init__(scope)
        self._choices, self._names = choices, names
        # The kernels of the last schedule. A capture is lowered last, after the constants that it needs.
        self._captured: list[Pending] = []
        self._by_ast: dict[Any, Any] = {}
        # The identities of kernels that could not take their choice.
        self.unfit: set[str] = set()
        # A kernel's UOps are most of its pickle, and running it needs none but its parameters.
        self.keep_uops = not uses(CAPTURE)

    def live(self) -> list[tuple[Pending, Any, int]]:
        """Each kernel that a call of the last capture launches, with its program and how often."""
        return [(kernel, self._by_ast[kernel[0]], calls) for kernel, calls in Counter(self._captured).items()]

    def replay_outcome(self) -> dict[str, Any]:
        live = {identity(kernel) for kernel in self._captured}
        unlisted = sorted({identity(kernel) for kernel in self._captured if not self._lines(kernel)})
        fit = [kernel for kernel in dict.fromkeys(self._captured) if identity(kernel) not in self.unfit]
        stale = sorted(self._choices.keys() - {line for kernel in fit for line in self._lines(kernel)})
        tuned = len({identity(kernel) for kernel in fit if self.choice(kernel) != DEFAULT})
        return {"kernels": len(live), "tuned": tuned, "stale": stale, "unlisted": unlisted}

    def name_of(self, ast: Any) -> str | None:
        """The name of the program that was compiled from an AST, if this cache compiled it."""
        return generation.name_of(self._by_ast[ast]) if ast in self._by_ast else None

    def choice(self, kernel: Pending) -> str:
        """The tuning file's choice for a kernel. If several lines match by name, the first tuned one is taken."""
        return next((self._choices[line] for line in self._lines(kernel) if self._choices[line] != DEFAULT), DEFAULT)

    def lines_in_use(self) -> set[str]:
        """The hashes of the tuning file's lines that match a kernel of the last capture."""
        return {line for kernel in self._captured for line in self._lines(kernel)}

    def _lines(self, kernel: Pending) -> list[str]:
        """The hashes of the lines that match a kernel. Our kernels also match by name, which outlasts a new hash."""
        if self._choices and identity(kernel) in self._choices:
            return [identity(kernel)]
        ours = launch.kernel_in(kernel[0])
        return [line for line, name in self._names.items() if ours and name == ours.name]

    def _is_in_use(self) -> bool:
        return not self._is_generating  # our own kernels have no other way to be compiled

    def _prepare(self, schedule: Any) -> None:
        pending = generation.kernels_in(schedule)
        self._captured = [kernel for kernel in pending if not generation.is_searched(kernel[0])]
        self.provide(self._captured)
        for kernel in dict.fromkeys(self._captured):
            self._by_ast[kernel[0]] = program = self.program_of(kernel)
            if uses(CAPTURE):
                group_sizes.choose(program)

    def _name(self, kernel: Pending, state: str) -> str:
        return f"{super()._name(kernel, state)} {self.keep_uops} {self.choice(kernel)}"

    def _load(self, kernel: Pending, state: str) -> Any:
        if not launch.kernel_in(kernel[0]):
            return self._noting_fit(kernel, super()._load(kernel, state))
        binary = compilers.cached(*self._text_of(kernel))
        return binary and self._store(kernel, state, binary)

    def _make(self, kernel: Pending) -> bytes:
        if launch.kernel_in(kernel[0]):
            return compilers.compiled(*self._text_of(kernel))
        try:
            program, fits = program_for(kernel, self.choice(kernel)), True
        except ChoiceDoesNotFit:
            program, fits = program_for(kernel, DEFAULT), False
        program = generation.with_binary(program)
        if not uses(CAPTURE):
            return self._entries.entry(pickle.dumps((program, fits)))
        CanonicalPickler(pickled := io.BytesIO()).dump((program if self.keep_uops else stripped(program), fits))
        return self._entries.entry(pickled.getvalue())

    def _store(self, kernel: Pending, state: str, entry: bytes) -> Any:
        if launch.kernel_in(kernel[0]):
            return launch.lowered(*kernel, self._text_of(kernel)[0], entry)
        return self._noting_fit(kernel, super()._store(kernel, state, entry))

    def _noting_fit(self, kernel: Pending, stored: tuple[Any, bool] | None) -> Any:
        if stored and not stored[1]:
            self.unfit.add(identity(kernel))
        return stored and stored[0]

    def _text_of(self, kernel: Pending) -> tuple[str, str]:
        """The text of one of our kernels, as it is tuned, and the architecture to compile it for."""
        ours = launch.kernel_in(kernel[0])
        assert ours
        try:
            tuned = settings_in(self.choice(kernel), ours.options)
        except ChoiceDoesNotFit:
            self.unfit.add(identity(kernel))
            tuned = {}
        return ours.source(tuned), launch.architecture_of(kernel[1])


def install(
    scope: str, choices: Mapping[str, str] | None = None, names: Mapping[str, str] | None = None
) -> TunedKernels:
    """Make tinygrad use the cache. `scope` is a digest of the settings, toolchain and hardware."""
    (cache := TunedKernels(scope, choices or {}, names or {})).install()
    launch.compile_later = uses(CAPTURE)
    kernel_cache.start_forker_before(Device.DEFAULT)  # now, while this process is small
    return cache


def stripped(program: Any) -> Any:
    sink, linear, source, *binary = program.src
    parameters = tuple(uop for uop in linear.src if uop.op.name == "PARAM")
    # LLVM's text is many times the size of its binary. Other devices may load from source.
    if binary and program.arg.target.device == "CPU" and not uses_hcq2():
        source = source.replace(arg="")
    return program.replace(src=(sink.replace(src=()), linear.replace(src=parameters), source, *binary))
