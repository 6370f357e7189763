"""Write an artifact as `plain`, `frames` or `arena`, one buffer in memory at a time."""

import io
import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tinygrad import Device, dtypes
from tinygrad.device import Buffer

from modelkiln.backends.tinygrad.internals.pickling import CanonicalPickler, arena_id
from modelkiln.base.errors import KilnError

ARENA_ALIGNMENT = 256
_LENGTH = struct.Struct("<q")


def write(artifact: Any, path: Path, container: str) -> None:
    with open(path, "wb") as file:
        if container == "plain":
            _Writer(file, container).dump(artifact)
            return
        writer = _Writer(opcodes := io.BytesIO(), container)
        writer.dump(artifact)
        file.write(_LENGTH.pack(opcodes.tell()) + opcodes.getvalue())
        start = file.tell()
        for buffer in writer.outside:
            arena_padding = bytes((start - file.tell()) % ARENA_ALIGNMENT)
            file.write(_LENGTH.pack(buffer.nbytes) if container == "frames" else arena_padding)
            file.write(_contents(buffer))


@dataclass
class _Data:
    """A placeholder for a buffer's bytes, so that they are written without a copy."""

    buffer: Any


class _Writer(CanonicalPickler):
    def __init__(self, file: IO[bytes], container: str) -> None:
        super().__init__(file)
        self._container = container
        # The buffers whose bytes follow the opcodes, in order.
        self.outside: list[Any] = []
        self._offsets: dict[int, int] = {}
        self._arena_size = 0

    def dump(self, artifact: Any) -> None:
        self._artifact = artifact
        super().dump(artifact)

    def persistent_id(self, value: Any) -> Any:
        if self._container != "arena" or type(value) is not Buffer or value.device != Device.DEFAULT:
            return None
        if not value.is_allocated():
            return None  # scratch space, which the loaded graph allocates
        if id(value.base) not in self._offsets:
            self._offsets[id(value.base)] = self._arena_size + -self._arena_size % ARENA_ALIGNMENT
            self._arena_size = self._offsets[id(value.base)] + value.base.nbytes
            self.outside.append(value.base)
        return arena_id(value, self._offsets[id(value.base)] + value.offset)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Buffer:
            return super().reducer_override(value)
        if value.device.startswith("DISK"):
            raise KilnError(f"the capture reads {value.device} at each call", "Move that tensor to the device first.")
        if value.base is not value:
            return NotImplemented
        # Buffer(device, size, dtype, opaque, options, initial_value, use count), as tinygrad itself writes it.
        opaque = data = None
        if value.is_allocated():
            opaque, data = (value._buf.copy(), None) if value.device == "NPY" else (None, _Data(value))
        return Buffer, (value.device, value.size, value.dtype, opaque, value.options, data, 0)

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        writer: Any = self
        if type(value) is not _Data:
            super().save(value, save_persistent_id)
            if value is self._artifact and self._container == "arena" and not self.outside:
                # Loaders cannot allocate an empty blob, and only a reference into it tells an arena from frames.
                super().save(Buffer(Device.DEFAULT, 1, dtypes.uint8, initial_value=bytes(1)))
                writer.write(pickle.POP)
        elif self._container == "frames":
            self.outside.append(value.buffer)
            writer.write(pickle.NEXT_BUFFER)
        else:
            writer._write_large_bytes(pickle.BYTEARRAY8 + _LENGTH.pack(value.buffer.nbytes), _contents(value.buffer))


def _contents(buffer: Any) -> memoryview:
    contents: memoryview = buffer.ensure_allocated().as_memoryview(allow_zero_copy=buffer.device == "CPU")
    return contents[: buffer.nbytes]
