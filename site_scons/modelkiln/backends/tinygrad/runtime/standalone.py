"""Load a tinygrad pickle: any container, whole or in chunks, checked against its receipt and under a deadline.

    artifact = load("models/driving_tinygrad.pkl", deadline=1.0)

It needs only tinygrad and numpy.
"""

import hashlib
import io
import json
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from modelkiln.backends.tinygrad.constants import nanoseconds
from modelkiln.backends.tinygrad.internals.arena import arena_reader, read_exactly
from modelkiln.backends.tinygrad.internals.buffer_numbers import skip_scripts_buffer_numbers
from modelkiln.backends.tinygrad.internals.calls import buffer_of
from modelkiln.backends.tinygrad.internals.retarget import compile_missing_binaries
from modelkiln.backends.tinygrad.runtime.runner import require_names
from modelkiln.backends.tinygrad.runtime.watchdog import watch
from modelkiln.base.chunks import open_joined
from modelkiln.base.errors import KilnError

_BUILD_AGAIN = "Copy or build it again."
# These need steps after loading that only modelkiln.load takes.
_NEEDS_MODELKILN = ("cpu-hcq", "qcom-ir3")


def load(path: str | os.PathLike[str], /, *, deadline: float | None = None, check: bool = True) -> Any:
    """What the pickle holds: a dict, or a bare TinyJit. Load only files that you trust.

    With `check`, the file must have the SHA-256 in `<path>.receipt.json`, and no failed check there. With a
    `deadline`, each call of a capture also waits for the device, and the process exits 73 if that takes more seconds.
    Any fault raises `KilnError`.
    """
    if deadline is not None:
        nanoseconds(deadline, "deadline")
    artifact, device = Path(path), None
    with open_joined(artifact) as stream:
        if check:
            device = _check_receipt(artifact, stream)
        try:
            loaded = {"artifact": _read_pickle(stream, device, str(artifact))}
        except KilnError:
            raise
        except Exception as error:
            cause = f"does not load ({type(error).__name__}: {str(error)[:300]})"
            raise KilnError(cause, "Check that it is whole, and that this tinygrad built it.", artifact) from error
    skip_scripts_buffer_numbers()
    compile_missing_binaries(loaded)
    if deadline is not None:
        watch(loaded, deadline, str(artifact))
    if isinstance(found := loaded["artifact"], dict) and "output_specs" in found and callable(found.get("run")):
        found["run"] = _OutputsByName(found["run"], list(found["output_specs"]), str(artifact))
    return found


class _OutputsByName:
    """Stands in for a model's `run`, which takes `output_buffers` by position and skips one with no memory yet."""

    def __init__(self, run: Any, outputs: list[str], name: str) -> None:
        self.unguarded, self._outputs, self._name = run, outputs, name

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        if (buffers := keywords.get("output_buffers")) is not None:
            require_names("output", self._outputs, buffers, self._name)
            keywords["output_buffers"] = {name: buffers[name] for name in self._outputs}
            for tensor in buffers.values():
                if buffer_of(tensor) is None and tensor.numel():
                    buffer_of(tensor.realize())
        return self.unguarded(*positional, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "unguarded"), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unguarded.__reduce_ex__(protocol)


def _check_receipt(artifact: Path, stream: BinaryIO) -> str | None:
    """Refuse a file that is not its receipt's, and return the device that it was built for."""
    path = artifact.with_name(f"{artifact.name}.receipt.json")
    try:
        receipt = json.loads(path.read_bytes())
        wanted, target, device = receipt["sha256"], receipt["details"].get("target"), receipt["details"].get("device")
        failures = [check["note"] for check in receipt["checks"] if check["status"] == "failed"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise KilnError("is missing or damaged", "Ship it with the artifact, or load with check=False.", path) from None
    if target in _NEEDS_MODELKILN:
        raise KilnError(f"was built for {target}", "Load it with modelkiln.load.", artifact)
    digest = hashlib.sha256()
    while block := stream.read(1 << 20):
        digest.update(block)
    if digest.hexdigest() != wanted:
        raise KilnError("does not have the SHA-256 in its receipt", _BUILD_AGAIN, artifact)
    if failures:
        raise KilnError(f"failed a later check ({failures[0]})", "Build it again.", artifact)
    return str(device) if device else None


def _read_pickle(stream: BinaryIO, device: str | None, name: str) -> Any:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    head = stream.read(9)
    # `frames` and `arena` start with the length of their opcodes, which never needs its top three bytes.
    if head[5:] != b"\0\0\0\x80":
        stream.seek(0)
        return pickle.load(stream)

    def sized_block() -> bytearray:
        if (length := int.from_bytes(read_exactly(stream, 8), "little")) > size - stream.tell():
            raise KilnError("is cut short", _BUILD_AGAIN, name)
        return read_exactly(stream, length)

    def frames() -> Iterator[pickle.PickleBuffer]:
        while True:
            yield pickle.PickleBuffer(sized_block())

    stream.seek(0)
    opcodes = io.BytesIO(sized_block())
    from_arena = arena_reader(stream, stream.tell(), size - stream.tell(), device, name)

    # The opcodes ask for frames or for parts of an arena, never both.
    class Reader(pickle.Unpickler):
        def persistent_load(self, identity: Any) -> Any:
            return from_arena(identity)

    return Reader(opcodes, buffers=frames()).load()
