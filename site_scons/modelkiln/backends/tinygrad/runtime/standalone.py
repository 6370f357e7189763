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
from modelkiln.backends.tinygrad.internals.retarget import compile_missing_binaries
from modelkiln.backends.tinygrad.runtime.watchdog import watch
from modelkiln.base.chunks import open_joined
from modelkiln.base.errors import KilnError

_BUILD_AGAIN = "Copy or build it again."
# These need steps after loading that only modelkiln.load takes.
_NEEDS_MODELKILN = ("cpu-hcq", "qcom-ir3")


def load(path: str | os.PathLike[str], /, *, deadline: float | None = None, check: bool = True) -> Any:
    """What the pickle holds: a dict, or a bare TinyJit. Load only files that you trust.

    With `check`, the file must have the SHA-256 in `<path>.receipt.json`. With a `deadline`, each call of a capture
    also waits for the device, and the process exits 73 if that takes more seconds. Any fault raises `KilnError`.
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
    return loaded["artifact"]


def _check_receipt(artifact: Path, stream: BinaryIO) -> str | None:
    """Refuse a file that is not its receipt's, and return the device that it was built for."""
    path = artifact.with_name(f"{artifact.name}.receipt.json")
    try:
        receipt = json.loads(path.read_bytes())
        wanted, target, device = receipt["sha256"], receipt["details"].get("target"), receipt["details"].get("device")
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise KilnError("is missing or damaged", "Ship it with the artifact, or load with check=False.", path) from None
    if target in _NEEDS_MODELKILN:
        raise KilnError(f"was built for {target}", "Load it with modelkiln.load.", artifact)
    digest = hashlib.sha256()
    while block := stream.read(1 << 20):
        digest.update(block)
    if digest.hexdigest() != wanted:
        raise KilnError("does not have the SHA-256 in its receipt", _BUILD_AGAIN, artifact)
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
