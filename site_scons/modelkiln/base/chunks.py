"""Files split for hosts that cap file sizes: `<file>.chunk01of03` and `<file>.chunkmanifest`."""

import bisect
import contextlib
import io
import itertools
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from modelkiln.base.errors import KilnError
from modelkiln.base.files import BLOCK, sha256_stream

CHUNK_SIZE = 47_185_920
MOST_CHUNKS = 9999
CHUNK_SUFFIX = re.compile(r"\.(chunkmanifest|chunk\d+of\d+)$")


def check_chunk_size(path: Path, size: int | None) -> None:
    if size is not None and (type(size) is not int or size < 1024):
        raise KilnError(f"the chunk size is {size!r}", "Give a number of bytes, 1024 or more.", path)


def manifest_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.chunkmanifest")


def chunk_paths(path: Path, count: int) -> list[Path]:
    return [path.with_name(f"{path.name}.chunk{number:02d}of{count:02d}") for number in range(1, count + 1)]


def chunk_count(size: int, chunk_size: int) -> int:
    return max(1, -(-size // chunk_size))


def is_chunk_of(name: str, path: Path) -> bool:
    return name.startswith(path.name) and re.fullmatch(r"\.chunk\d+of\d+", name[len(path.name) :]) is not None


def chunks_beside(path: Path) -> list[Path]:
    """Every chunk of the file in its folder, whatever the manifest says."""
    names = os.listdir(path.parent) if path.parent.is_dir() else []
    return [path.with_name(name) for name in sorted(names) if is_chunk_of(name, path)]


def chunks_by_file(folder: Path) -> dict[str, list[Path]]:
    """`chunks_beside` for every file of a folder, by its name, from one listing."""
    found: dict[str, list[Path]] = {}
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():
        if is_chunk_of(name, Path(whole := name.rpartition(".")[0])):
            found.setdefault(whole, []).append(folder / name)
    return found


def exists(path: Path) -> bool:
    return manifest_path(path).is_file() or path.is_file()


def parts(path: Path) -> list[Path]:
    """The files that hold the bytes of `path`. As in users' readers, a manifest wins over a whole file."""
    manifest = manifest_path(path)
    if not manifest.is_file():
        if not path.is_file():
            raise KilnError(f"{'is not a file' if path.exists() else 'no such file'}", "Check the path.", path)
        return [path]
    with open(manifest, "rb") as file:
        text = file.read(64).removeprefix(b"\xef\xbb\xbf").strip()
    if not text.isdigit() or not 1 <= int(text) <= MOST_CHUNKS:
        raise KilnError(f"holds no chunk count from 1 to {MOST_CHUNKS}", "Copy or build it again.", manifest)
    chunks = chunk_paths(path, int(text))
    for chunk in chunks:
        if not chunk.is_file():
            raise KilnError("this chunk is missing", "Copy or build the file again.", chunk)
    return chunks


def joined_size(path: Path) -> int:
    return sum(part.stat().st_size for part in parts(path))


def open_joined(path: Path) -> BinaryIO:
    """A seekable reader over a file, chunked or not."""
    files = parts(path)
    return open(files[0], "rb") if len(files) == 1 else io.BufferedReader(_Joined(files))


def joined_sha256(path: Path, copy_to: Path | None = None) -> str:
    """The hash of a file, chunked or not. With `copy_to`, it is also written there whole."""
    with open_joined(path) as source, open(copy_to, "wb") if copy_to else contextlib.nullcontext() as copy:
        return sha256_stream(source, copy)


def split(whole: Path, chunk_size: int) -> list[Path]:
    """Write the chunks and the manifest beside `whole`, and return the chunks."""
    count = chunk_count(whole.stat().st_size, chunk_size)
    if count > MOST_CHUNKS:
        raise KilnError(f"would need {count} chunks, over {MOST_CHUNKS}", "Give a larger chunk size.", whole.name)
    chunks = chunk_paths(whole, count)
    with open(whole, "rb") as source:
        for chunk in chunks:
            with open(chunk, "wb") as file:
                while block := source.read(min(BLOCK, chunk_size - file.tell())):
                    file.write(block)
    manifest_path(whole).write_text(str(count))
    return chunks


class _Joined(io.RawIOBase):
    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._starts = [0, *itertools.accumulate(file.stat().st_size for file in files)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._starts[-1]:
            return 0
        index = bisect.bisect_right(self._starts, self._position) - 1
        with open(self._files[index], "rb", buffering=0) as file:
            file.seek(self._position - self._starts[index])
            count = file.readinto(buffer) or 0
        self._position += count
        return count
