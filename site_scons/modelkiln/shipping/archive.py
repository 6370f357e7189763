"""Read and write the folders, zip files and tar files of packages and releases.

Nothing is extracted and no link is followed. The same files always give the same bytes.
"""

import contextlib
import functools
import gzip
import hashlib
import io
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

from modelkiln.base import chunks
from modelkiln.base.documents import LARGEST_DOCUMENT
from modelkiln.base.files import BLOCK
from modelkiln.base.paths import is_inside

MANIFEST = "manifest.json"
LARGEST_PACKAGE = 8 << 30
MOST_ENTRIES = 1024
DAMAGE = (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile, NotImplementedError, UnicodeError)


class Refused(Exception):
    """A fault in a package or an archive. The caller adds the file's name and the fix."""


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    open: Callable[[], BinaryIO]

    def read(self) -> bytes:
        """The whole of a small document."""
        if self.size > LARGEST_DOCUMENT:
            raise Refused(f"{self.name} is over the limit of {LARGEST_DOCUMENT >> 20} MiB")
        with self.open() as stream:
            return stream.read(self.size)

    def blocks(self) -> Iterator[bytes]:
        with self.open() as stream:
            for done in range(0, self.size, BLOCK):
                yield stream.read(min(BLOCK, self.size - done))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block)
        return digest.hexdigest()


@contextlib.contextmanager
def open_package(path: Path, watch: Callable[[Path], None] = lambda _: None) -> Iterator[dict[str, Entry]]:
    """The package's files by name. `watch` is told of each path before it is read."""
    watch(path)
    if not (path.is_dir() or path.is_file()):
        raise Refused("there is no package here")
    try:
        with contextlib.ExitStack() as stack:
            found = _in_folder(path, "", watch) if path.is_dir() else _in_archive(path, stack)
            yield _index(found)
    except DAMAGE as error:
        if isinstance(error, OSError) and error.errno and not str(error.filename).startswith(str(path)):
            raise  # the caller's own trouble, such as a full disk
        raise Refused(f"it cannot be read ({error})") from None


def _index(found: Iterator[Entry | None]) -> dict[str, Entry]:
    """Index the entries by name, within the limits. None is a folder, which only counts towards them."""
    entries: dict[str, Entry] = {}
    total = 0
    for count, entry in enumerate(found, 1):
        if count > MOST_ENTRIES:
            raise Refused(f"it has more than the limit of {MOST_ENTRIES} entries")
        if entry is None:
            continue
        if (total := total + entry.size) > LARGEST_PACKAGE:
            raise Refused(f"{entry.name} takes it over the limit of {LARGEST_PACKAGE >> 30} GiB")
        if entries.setdefault(entry.name, entry) is not entry:
            raise Refused(f"entry {entry.name} appears twice")
    if MANIFEST in entries:
        return entries
    # `tar cf package.tar package` puts everything in one more folder.
    tops = [name.removesuffix(MANIFEST) for name in entries if name.partition("/")[2] == MANIFEST]
    if len(tops) != 1:
        raise Refused(f"it has no {MANIFEST}")
    inner = [
        replace(entry, name=name.removeprefix(tops[0])) for name, entry in entries.items() if name.startswith(tops[0])
    ]
    return {entry.name: entry for entry in inner}


def inside_name(name: str) -> str:
    """A relative path with no way out of its folder."""
    if not is_inside(name) or "\\" in name:
        raise Refused(f"entry {name!r:.200} escapes its folder")
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _in_folder(folder: Path, prefix: str, watch: Callable[[Path], None]) -> Iterator[Entry | None]:
    for path in sorted(folder.iterdir()):
        watch(path)
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            yield None
            yield from _in_folder(path, f"{prefix}{path.name}/", watch)
        else:
            _require_regular(prefix + path.name, status.st_mode)
            yield Entry(prefix + path.name, status.st_size, functools.partial(_open_regular, path))


def _open_regular(path: Path) -> BinaryIO:
    """Open a regular file. It may have become a link or a pipe since the folder was listed."""
    stream = open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")  # noqa: SIM115
    _require_regular(path.name, os.fstat(stream.fileno()).st_mode)
    return stream


def _require_regular(name: str, mode: int) -> None:
    if not stat.S_ISREG(mode):
        raise Refused(f"{name} is {'a symlink' if stat.S_ISLNK(mode) else 'not a regular file'}")


def _in_archive(path: Path, stack: contextlib.ExitStack) -> Iterator[Entry | None]:
    if path.stat().st_size > LARGEST_PACKAGE:
        raise Refused(f"it is over the limit of {LARGEST_PACKAGE >> 30} GiB")
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    head = file.read(512)
    file.seek(0)
    if head.startswith(b"PK"):
        return _in_zip(stack.enter_context(zipfile.ZipFile(_SmallReads(file))))
    if head.startswith(b"\x1f\x8b") or head[257:262] == b"ustar":
        plain = stack.enter_context(gzip.GzipFile(fileobj=file)) if head.startswith(b"\x1f\x8b") else file
        return in_tar(plain)
    raise Refused("it is not a folder, a zip or a tar")


def _in_zip(archive: zipfile.ZipFile) -> Iterator[Entry | None]:
    for member in archive.infolist():
        name = inside_name(member.filename)
        if member.is_dir():
            yield None
            continue
        _require_regular(name, stat.S_IFMT(member.external_attr >> 16) or stat.S_IFREG)
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Refused(f"{name} is encrypted, or compressed by a method other than deflate")
        yield Entry(name, member.file_size, cast(Any, functools.partial(archive.open, member)))


def in_tar(
    file: Any, headers: type[tarfile.TarInfo] = tarfile.TarInfo, name_of: Callable[[str], str] = inside_name
) -> Iterator[Entry | None]:
    for member in (archive := tarfile.TarFile(fileobj=_SmallReads(file), tarinfo=headers)):
        name = name_of(member.name)
        if member.isdir():
            yield None
            continue
        _require_regular(
            name, stat.S_IFREG if member.isfile() and not member.issparse() else stat.S_IFLNK if member.issym() else 0
        )
        yield Entry(name, member.size, cast(Any, functools.partial(archive.extractfile, member)))


class _SmallReads(io.RawIOBase):
    """A file that refuses large reads. Archive libraries read a header at whatever size it claims."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        if size > 2 * LARGEST_DOCUMENT:
            raise Refused(f"it has an index or a header of over {2 * LARGEST_DOCUMENT >> 20} MiB")
        return cast(bytes, self._file.read(size))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return cast(int, self._file.seek(offset, whence))

    def seekable(self) -> bool:
        return True


def document(name: str, data: bytes) -> Entry:
    return Entry(name, len(data), lambda: io.BytesIO(data))


def file_entry(name: str, path: Path, start: int, size: int) -> Entry:
    """Part or all of a file on disk, chunked or not."""

    def open_at_start() -> BinaryIO:
        (stream := chunks.open_joined(path)).seek(start)
        return stream

    return Entry(name, size, open_at_start)


def tar_blocks(entries: Iterable[Entry]) -> Iterator[bytes]:
    for entry in entries:
        header = tarfile.TarInfo(entry.name)  # Time, owner and group are zero, and the mode is 644.
        header.size = entry.size
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
        yield from entry.blocks()
        yield bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def write_folder(folder: Path, entries: Iterable[Entry]) -> None:
    for entry in entries:
        (path := folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            file.writelines(entry.blocks())


def write_archive(path: Path, entries: Iterable[Entry]) -> None:
    """Write a zip, a tar or a compressed tar, by the ending of the name."""
    with open(path, "wb") as file:
        if not path.name.lower().endswith(".zip"):
            with file if path.name.lower().endswith(".tar") else gzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
                stream.writelines(tar_blocks(entries))
            return
        with zipfile.ZipFile(file, "w") as archive:
            for entry in entries:
                member = zipfile.ZipInfo(entry.name)
                member.file_size, member.external_attr = entry.size, 0o100644 << 16
                with archive.open(member, "w") as destination:
                    destination.writelines(entry.blocks())


def holds(path: Path, blocks: Iterable[bytes]) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return all(file.read(len(block)) == block for block in blocks) and not file.read(1)
