"""Compile a kernel with a tuning choice, which is a few words of text.

For a generated kernel the words are tinygrad's optimisations, such as "UPCAST:0:4 LOCAL:1:16", or "none". For one
of ours they set its tunables, such as "ROWS=5".
"""

import itertools
import os
from dataclasses import replace
from typing import Any

from tinygrad.codegen.opt import KernelOptError, Opt, OptOps
from tinygrad.helpers import IMAGE, Context
from tinygrad.uop.ops import KernelInfo, Ops

from modelkiln.backends.tinygrad.internals import launch, nvrtc, patches
from modelkiln.backends.tinygrad.internals.generation import Pending, generate
from modelkiln.backends.tinygrad.internals.occupancy import spread
from modelkiln.backends.tinygrad.internals.scheduling import unoptimised
from modelkiln.base.files import sha256_bytes

DEFAULT, NONE = "default", "none"


class ChoiceDoesNotFit(Exception):
    """The tuning choice cannot be applied to this kernel."""


def identity(kernel: Pending) -> str:
    """A short hash of the kernel's computation and shapes. Weights are no part of it."""
    return sha256_bytes(kernel[0].key)[:12]


def program_for(kernel: Pending, choice: str) -> Any:
    with patches.temporary("tinygrad.uop.ops:UOp.unique_num", itertools.count(1 << 20)):
        return _program(*kernel, choice)


def _program(ast: Any, renderer: Any, choice: str) -> Any:
    if ours := launch.kernel_in(ast):
        return launch.compiled(ast, renderer, settings_in(choice, ours.options))
    nvrtc.adjust(renderer)
    try:
        if (opts := _our_default(ast, renderer) if choice == DEFAULT else opts_in(choice)) is not None:
            return generate(ast.replace(arg=replace(ast.arg or KernelInfo(), opts_to_apply=opts)), renderer)
    except (KernelOptError, LookupError, ValueError, TypeError, AttributeError, AssertionError, RuntimeError) as error:
        if choice != DEFAULT:
            raise ChoiceDoesNotFit from error
    try:
        return generate(ast, renderer)
    except RuntimeError:
        if not IMAGE:
            raise
    # tinygrad mistypes some padded reads of a float16 image. The same memory can be read as a plain buffer.
    with Context(IMAGE=0):
        return generate(ast, renderer)


def _our_default(ast: Any, renderer: Any) -> tuple[Any, ...] | None:
    """Our default optimizations for a kernel, or None to use tinygrad's."""
    if ast.op is not Ops.SINK or getattr(ast.arg, "opts_to_apply", None) is not None or os.environ.get("NATIVE") == "0":
        return None
    if any(uop.op is Ops.REDUCE for uop in ast.toposort()):
        return spread(unoptimised((ast, renderer))) if type(renderer).__name__ == "CUDARenderer" else None
    # LLVM vectorises a plain elementwise loop at the CPU's full width. tinygrad would unroll it by four first.
    return () if launch.machine().runs_c else None


def settings_in(choice: str, tunables: dict[str, list[int]]) -> dict[str, int]:
    allowed = {f"{name}={value}": (name, value) for name, values in tunables.items() for value in values}
    words = [] if choice == DEFAULT else choice.split()
    if not all(word in allowed for word in words):
        raise ChoiceDoesNotFit
    return dict(allowed[word] for word in words)


def format_opts(opts: Any) -> str:
    """The text of a choice. NOLOCALS is left out, because its timed group size cannot be replayed."""
    words = [
        f"{opt.op.name}:{opt.axis}:{','.join(map(str, opt.arg)) if isinstance(opt.arg, tuple) else opt.arg}"
        for opt in opts
        if opt.op is not OptOps.NOLOCALS
    ]
    return " ".join(words) or NONE


def opts_in(choice: str) -> tuple[Any, ...]:
    return () if choice in (DEFAULT, NONE) else tuple(map(_opt, choice.split()))


def _opt(word: str) -> Any:
    name, axis, argument = word.split(":")
    numbers = tuple(map(int, argument.split(",")))
    return Opt(OptOps[name], int(axis), numbers if len(numbers) > 1 else numbers[0])
