"""Call a library with numpy arrays, through a C program that includes its header and links it."""

import contextlib
import itertools
import signal
import struct
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from modelkiln.backends.c.interface import Interface, Port
from modelkiln.backends.c.worker import linkers
from modelkiln.backends.tinygrad.internals.buffers import numpy_dtype
from modelkiln.backends.tinygrad.runtime.ports import trimmed
from modelkiln.backends.tinygrad.runtime.runner import conform
from modelkiln.base.errors import CheckFailed, KilnError, error_text
from modelkiln.oracles.calls import Arrays

# Offsets of the arrays in their pages. At 8 the kernels get them, and at 1 a copy. AT_END is as in caller.c.
AT_START, AT_END = 0, 0xFF
_PLACEMENTS = (AT_END, 8, AT_START, 1)
_LACKS_INSTRUCTIONS = 3
_ANSWER = struct.Struct("<qd")


class ProgramEnded(Exception):
    """The program has crashed. That is no KilnError, which a check would take for a call that the model refuses."""


class Caller:
    """One instance in a running program. Each call puts the arrays at the next of `placements`."""

    def __init__(self, process: "subprocess.Popen[bytes]", interface: Interface, placements: Sequence[int]) -> None:
        assert process.stdin and process.stdout
        self._requests, self._answers, self._interface = process.stdin, process.stdout, interface
        self._placements = itertools.cycle(placements)
        # The time that the last call took inside the program.
        self.seconds = 0.0

    def call(self, inputs: Arrays) -> Arrays:
        """One call, with the state that `inputs` gives. A call that the model refuses raises a KilnError."""
        status, outputs = self._call(inputs)
        if status:
            raise KilnError(self._interface.errors[status], "Correct the inputs.")
        return self._trimmed(outputs)

    def call_in_sequence(self, calls: Sequence[Arrays], state: Collection[str]) -> list[Arrays]:
        """Calls in which `state` stays inside the instance, after the first call has set it."""
        carried = {port.name for port in self._interface.having("state") if port.name in state}
        later = ({name: array for name, array in inputs.items() if name not in carried} for inputs in calls[1:])
        return [self._trimmed(self._call(inputs)[1]) for inputs in [*calls[:1], *later]]

    def _call(self, inputs: Arrays) -> tuple[int, Arrays]:
        def given(port: Port) -> bytes:
            return conform(port.name, inputs[port.name], tuple(port.shape), port.dtype).tobytes()

        request = [bytes([next(self._placements)]), *map(given, self._interface.having("input"))]
        request += [b"\1" + given(port) if port.name in inputs else b"\0" for port in self._interface.having("state")]
        with contextlib.suppress(BrokenPipeError):  # the answer is then missing too
            self._requests.writelines(request)
            self._requests.flush()
        status, self.seconds = _ANSWER.unpack(self._read(_ANSWER.size))
        return status, {
            port.output if port.role == "state" else port.name: np.frombuffer(
                self._read(port.size), numpy_dtype(port.dtype)
            ).reshape(port.shape)
            for port in self._interface.having("output", "count", "state")
        }

    def _read(self, size: int) -> bytearray:
        if len(data := self._answers.read(size)) < size:
            raise ProgramEnded
        return bytearray(data)

    def _trimmed(self, outputs: Arrays) -> Arrays:
        counts = self._interface.having("count")
        return trimmed(dict(outputs), {port.output: {"count": port.name, "axis": port.axis} for port in counts})


@contextlib.contextmanager
def calling(
    library: Path,
    header: Path,
    interface: Interface,
    machine: str,
    threads: int = 2,
    placements: Sequence[int] = _PLACEMENTS,
) -> Iterator[Caller]:
    """Link and start the program. `linkers.launcher_for(machine)` must be able to run it."""
    with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryFile() as errors:
        folder = Path(temporary)
        (folder / "library.h").symlink_to(header.absolute())
        (folder / "library.a").symlink_to(library.absolute())
        (folder / "ports.c").write_text(_ports_text(interface))
        # A copy, because the key holds only the files that Python reads.
        (folder / "caller.c").write_text(Path(__file__).with_name("caller.c").read_text())
        linkers.link([folder / name for name in ("caller.c", "ports.c", "library.a")], folder / "caller", machine)
        command = [*(linkers.launcher_for(machine) or ()), str(folder / "caller"), str(threads)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, cwd=folder)
        try:
            yield Caller(process, interface, placements)
        except ProgramEnded:
            assert process.wait()
        finally:
            process.communicate()
        errors.seek(0)
        _raise_for(process.returncode, error_text(errors.read().decode(errors="replace")))


def _raise_for(status: int, printed: str) -> None:
    if status == _LACKS_INSTRUCTIONS:
        raise KilnError("this CPU lacks instructions that the library uses", "Check it on the CPU that it is for.")
    if status < 0:
        raise CheckFailed(f"the library crashed with {signal.Signals(-status).name}", "Nothing was published.")
    if status:
        raise CheckFailed(f"the library failed: {printed}", "Nothing was published.")


def _ports_text(interface: Interface) -> str:
    """What caller.c declares. No other header is included here, so none of libc's names can collide."""
    name, state, variant = interface.name, interface.having("state"), f", {interface.number}" * bool(interface.variant)
    counts = len(interface.having("input")), len(interface.having("output", "count")), len(state)
    sizes = "".join(f"{port.size}, " for port in [*interface.parameters, *state])
    arrays = "".join(f", (void *)kiln_arrays[{index}]" for index, _ in enumerate(interface.parameters))
    places = "".join(
        f"  if (kiln_new) kiln_places[{index}] = (char *){name}_state_{port.identifier}(kiln_new{variant});\n"
        for index, port in enumerate(state)
    )
    return f"""#include "library.h"
const unsigned long kiln_inputs = {counts[0]}, kiln_outputs = {counts[1]}, kiln_states = {counts[2]};
const unsigned long kiln_sizes[] = {{{sizes}0}};
void *kiln_start(int kiln_threads, char **kiln_places) {{
  {name} *kiln_new = {name}_create(kiln_threads);
{places}  return kiln_new;
}}
int kiln_call(void *kiln_instance, char **kiln_arrays) {{ return {name}_run(kiln_instance{variant}{arrays}); }}
void kiln_stop(void *kiln_instance) {{ {name}_destroy(kiln_instance); }}
"""
