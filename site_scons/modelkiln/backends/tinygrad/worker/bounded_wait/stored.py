"""Rewrite an artifact's file. Its buffers stay bytes, so no device is opened and no weight is touched."""

import hashlib
import io
import mmap
import pickle
import shutil
import struct
from pathlib import Path
from typing import Any

from tinygrad.device import Buffer
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops, UOp

from modelkiln.backends.tinygrad.constants import REWRITTEN
from modelkiln.backends.tinygrad.internals.bare import storable
from modelkiln.backends.tinygrad.internals.unpickle import layout_of, load_failure
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.worker.bounded_wait.rewrite import harden
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.workers.process import context

_LENGTH = struct.Struct("<q")
# Later trees need no such table: a buffer hangs on its UOp's argument, and is pickled with that.
_BUFFERS = getattr(ops, "buffers", {})


def harden_file(task: jobs.Harden) -> Json:
    """Replace the file with its rewritten form, if that differs, and return the report."""
    path = task.artifact
    stored = _Stored(path, task.display_name, task.arena_device)
    expected: Json = {"device": task.expected_device, "captures": task.expected_captures}
    report = harden(stored.artifact, timeout=task.timeout, **expected, name=task.display_name)
    if report["status"] == REWRITTEN:
        stored.write(rewritten := context.scratch / "rewritten")
        shutil.move(rewritten, path)
    return {**report, "weights_sha256": stored.weights_sha256()}


class _Bytes:
    """A substitute for `Buffer` that only keeps its constructor's arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.device, self.size, self.dtype = arguments[:3]
        self.arena_identity: Any = None

    def ref(self, count: int) -> "_Bytes":
        return self

    def is_allocated(self) -> bool:
        return True  # so that a UOp pickles it again


class _Stored:
    def __init__(self, path: Path, name: str, arena_device: str) -> None:
        self._layout = layout = layout_of(path)
        self._buffers: list[_Bytes] = []
        with open(path, "rb") as file:
            self._data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        outer = self

        class Reader(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return (
                    outer._buffer
                    if (module, name) == ("tinygrad.device", "Buffer")
                    else super().find_class(module, name)
                )

            def persistent_load(self, identity: Any) -> Any:
                buffer = _Bytes(arena_device, *identity[:2])
                buffer.arena_identity = identity
                return buffer

        frames = (pickle.PickleBuffer(self._data[start : start + length]) for start, length in layout.buffers)
        try:
            self.artifact = Reader(
                io.BytesIO(self._data[layout.opcodes_start : layout.opcodes_end]), buffers=frames
            ).load()
        except Exception as error:
            failure = load_failure(path, error)
            raise KilnError(failure.cause, failure.fix, name) from None

    def _buffer(self, *arguments: Any) -> _Bytes:
        self._buffers.append(buffer := _Bytes(*arguments))
        return buffer

    def weights_sha256(self) -> str:
        """One hash of every stored buffer, in any order."""
        kinds = (bytes, bytearray, memoryview, pickle.PickleBuffer)
        contents = [value for buffer in self._buffers for value in buffer.arguments if isinstance(value, kinds)]
        if self._layout.container == "arena":
            contents.append(self._data[self._layout.blob_start :])
        return hashlib.sha256(b"".join(sorted(hashlib.sha256(part).digest() for part in contents))).hexdigest()

    def write(self, path: Path) -> None:
        container, frames = self._layout.container, list[pickle.PickleBuffer]()
        with open(path, "wb") as file:
            if container == "plain":
                _Writer(file, 5).dump(storable(self.artifact))
                return
            opcodes = io.BytesIO()
            _Writer(opcodes, 5, buffer_callback=frames.append if container == "frames" else None).dump(
                storable(self.artifact)
            )
            file.write(_LENGTH.pack(opcodes.tell()) + opcodes.getvalue())
            for frame in frames:
                file.write(_LENGTH.pack(frame.raw().nbytes))
                file.write(frame.raw())
            if container == "arena":
                file.write(self._data[self._layout.blob_start :])


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return value.arena_identity if type(value) is _Bytes else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Bytes:
            return Buffer, value.arguments
        if (
            type(value) is UOp
            and value.op is Ops.BUFFER
            and value in _BUFFERS
            and value.arg.slot == -id(_BUFFERS[value])
        ):
            return UOp.from_buffer, (_BUFFERS[value],)  # as it was read: the slot comes from the loading process
        return NotImplemented
