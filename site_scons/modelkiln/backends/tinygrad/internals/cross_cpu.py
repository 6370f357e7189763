"""Compile a capture for another CPU than the one that builds it.

tinygrad's device stays the host's, so constants are computed by host code. Only the final schedule is compiled for
the other CPU. It is compiled for the host too, and the check runs those kernels in place of the artifact's own.
"""

import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tinygrad import Context, Device

from modelkiln.backends.tinygrad.internals import prepare
from modelkiln.backends.tinygrad.internals.inventory import cpu_kernels
from modelkiln.backends.tinygrad.loader import HIDDEN_CAPTURE, captures_in, hides_a_capture
from modelkiln.base.errors import KilnError

_FILE = "host kernels.pkl"

# As tinygrad's DEV spells it, such as "arm64,cortex-a75". None when the artifact is for this machine.
architecture: str | None = None
# By the key of the artifact's kernel.
_host_kernels: dict[bytes, Any] = {}


def lowered(lower: Callable[[], Any]) -> Any:
    """The schedule that `lower` compiles, with kernels for the artifact's CPU."""
    for_host = lower()
    if architecture is None:
        return for_host
    with _for_the_device():
        for_device = lower()
    pairs = zip(cpu_kernels(for_device), cpu_kernels(for_host), strict=True)
    _host_kernels.update({kernel.key: twin for kernel, twin in pairs})
    return for_device


def twin_of(program: Any) -> Any:
    return _host_kernels[program.key]


def with_twin(program: Callable[[bool], Any]) -> Any:
    """A finished program for the artifact's CPU. `program(True)` makes it, and `program(False)` the host's."""
    with _for_the_device():
        for_device = program(True)
    _host_kernels[for_device.key] = program(False)
    return for_device


def _for_the_device() -> Any:
    return Context(DEV=replace(Device["CPU"].renderer.target, arch=architecture))


def finish(artifact: object, scratch: Path) -> None:
    """Refuse an artifact that holds host code, and leave the host's kernels for the check."""
    if hides_a_capture(artifact):
        raise KilnError(f"cannot be built for {architecture}: {HIDDEN_CAPTURE}.")
    for name, capture in captures_in(artifact).items():
        if any(kernel.arg.target.arch != architecture for kernel in cpu_kernels(capture._linear)):
            raise KilnError(
                f"entry {name} is a bare TinyJit, which was compiled for this machine and not for {architecture}",
                "Make it a modelkiln.Capture, or build on the device.",
            )
    (scratch / _FILE).write_bytes(pickle.dumps(_host_kernels))


def use_host_kernels(scratch: Path) -> None:
    """Artifacts that this process loads from now on get the kernels that `finish` left."""
    prepare.host_kernels.update(pickle.loads((scratch / _FILE).read_bytes()))
