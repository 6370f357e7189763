"""Write an artifact on any tinygrad tree, which pickles its own objects."""

import io
import itertools
import operator
import pickle
import struct
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np
from tinygrad import Device

from modelkiln.backends.tinygrad.internals.pickling import ValuePickler, arena_id
from modelkiln.backends.tinygrad.internals.portable import Reduced
from modelkiln.base.errors import KilnError

_LENGTH = struct.Struct("<q")
_ARENA_ALIGNMENT = 256
# A buffer is stored as runs of 4-byte words if they are this long on average.
_SHORTEST_RUN = 4096


def write(artifact: Any, path: Path, container: str) -> None:
    # Kernels keep their intermediate form here, and the pickler recurses through it.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 100_000))
    with open(path, "wb") as file:
        if container == "plain":
            _PlainPickler(file).dump(artifact)
        elif container == "frames":
            _write_frames(artifact, file)
        else:
            _write_arena(artifact, file)


class _PlainPickler(ValuePickler):
    """A capture that ran keeps its scratch buffers, and not every tree can load one without them.

    It ran on zeros, so they hold a few values over and over, and take no room as runs.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ != "Buffer" or value.device == "NPY":
            return super().reducer_override(value)
        make, arguments, *rest = value.__reduce_ex__(5)
        return make, tuple(map(_as_runs, arguments)), *rest


def _as_runs(data: Any) -> Any:
    """What unpickles as the same bytes."""
    if not isinstance(data, bytearray | pickle.PickleBuffer) or memoryview(data).nbytes % 4:
        return data
    words = np.frombuffer(memoryview(data), np.uint32)
    changes = words[1:] != words[:-1]
    if (np.count_nonzero(changes) + 1) * _SHORTEST_RUN > len(words):
        return data
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(words)]
    runs = [Reduced(operator.mul, words[start].tobytes(), end - start) for start, end in itertools.pairwise(edges)]
    return Reduced(bytearray.join, bytearray(), runs)


def _write_frames(artifact: Any, file: IO[bytes]) -> None:
    frames: list[pickle.PickleBuffer] = []
    ValuePickler(opcodes := io.BytesIO(), frames.append).dump(artifact)
    file.write(_LENGTH.pack(opcodes.tell()) + opcodes.getvalue())
    for frame in frames:
        file.write(_LENGTH.pack(frame.raw().nbytes))
        file.write(frame.raw())


def _write_arena(artifact: Any, file: IO[bytes]) -> None:
    (writer := _ArenaPickler(opcodes := io.BytesIO())).dump(artifact)
    if not writer.bases:
        raise KilnError("it has no weights, and on this tinygrad tree an arena needs some", 'Use container="plain".')
    file.write(_LENGTH.pack(opcodes.tell()) + opcodes.getvalue())
    start = file.tell()
    for offset, buffer in writer.bases.values():
        file.write(bytes(start + offset - file.tell()))
        file.write(buffer.as_memoryview() if hasattr(buffer, "as_memoryview") else buffer.as_buffer())


class _ArenaPickler(ValuePickler):
    """An arena's loader calls `Buffer.view` with each id, so this container cannot do without that class."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.bases: dict[int, tuple[int, Any]] = {}
        self._size = 0

    def persistent_id(self, value: Any) -> Any:
        if type(value).__name__ != "Buffer" or value.device != Device.DEFAULT or not value.base.is_allocated():
            return None
        if id(base := value.base) not in self.bases:
            self.bases[id(base)] = (start := self._size + -self._size % _ARENA_ALIGNMENT), base
            self._size = start + base.nbytes
        return arena_id(value, self.bases[id(base)][0] + value.offset)
