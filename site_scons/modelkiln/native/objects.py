"""Edits 64-bit ELF object files, and writes them as a static archive."""

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

MAGIC = b"\x7fELF"
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_SYMBOL_TABLE, _HIDDEN = 2, 2
# On x86-64, linkers put such a section last, so that the program's own data stays within 2 GB of its code.
_LARGE_SECTION, _LARGE_FLAG = ".lrodata", 0x10000000


class Contents(NamedTuple):
    """A section's bytes, in pieces, so that a model's weights are never in memory twice."""

    size: int
    pieces: Iterable[bytes | memoryview]


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


@dataclass
class Object:
    """An object file. A section that is replaced moves to the file's end, so that nothing else has to move."""

    data: bytearray
    _appended: list[Contents] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.data) + sum(contents.size for contents in self._appended)

    def pieces(self) -> Iterator[bytes | bytearray | memoryview]:
        return itertools.chain([self.data], *(contents.pieces for contents in self._appended))

    def fill(self, name: str, contents: Contents) -> None:
        """Replace the contents of the section with that name."""
        sections = self._sections()
        names = sections[struct.unpack_from("<H", self.data, 62)[0]]
        (index,) = (index for index, each in enumerate(sections) if self._text(names, each.name) == name)
        flags = sections[index].flags | _LARGE_FLAG * (name == _LARGE_SECTION)
        self._move(index, sections[index]._replace(flags=flags), contents)

    def exports(self) -> list[str]:
        """The global symbols that it defines."""
        index = self._symbol_table().link
        return [self._text(self._sections()[index], symbol[0]) for _, symbol in self._globals()]

    def rename_export(self, name: str) -> "Object":
        """A copy whose one global symbol has that name, and is hidden from other shared libraries."""
        index, ((at, (_, info, _, *place)),) = self._symbol_table().link, self._globals()
        names, renamed = self._sections()[index], Object(self.data.copy())
        _SYMBOL.pack_into(renamed.data, at, names.size, info, _HIDDEN, *place)
        text = bytes(self.data[names.offset : names.offset + names.size]) + name.encode() + b"\0"
        renamed._move(index, names, Contents(len(text), [text]))
        return Object(bytearray().join(renamed.pieces()))

    def _move(self, index: int, section: _Section, contents: Contents) -> None:
        padding = bytes(-self.size % max(section.alignment, 1))
        moved = section._replace(offset=self.size + len(padding), size=contents.size)
        _SECTION.pack_into(self.data, struct.unpack_from("<Q", self.data, 40)[0] + index * _SECTION.size, *moved)
        self._appended += (Contents(len(padding), [padding]), contents)

    def _sections(self) -> list[_Section]:
        (start,), (count,) = struct.unpack_from("<Q", self.data, 40), struct.unpack_from("<H", self.data, 60)
        return [_Section(*row) for row in _SECTION.iter_unpack(self.data[start : start + count * _SECTION.size])]

    def _symbol_table(self) -> _Section:
        return next(section for section in self._sections() if section.kind == _SYMBOL_TABLE)

    def _globals(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each defined global symbol, after its place in the file. The table has the local symbols first."""
        table = self._symbol_table()
        places = range(table.offset + table.info * _SYMBOL.size, table.offset + table.size, _SYMBOL.size)
        return [(at, symbol) for at in places if (symbol := _SYMBOL.unpack_from(self.data, at))[3]]

    def _text(self, table: _Section, offset: int) -> str:
        start = table.offset + offset
        return self.data[start : self.data.index(0, start)].decode()


def write_archive(file: BinaryIO, members: Mapping[str, Object]) -> None:
    """Write what `ar rcsD` would. The index has 32-bit offsets, so the largest member must come last."""
    exports = [(name, symbol.encode() + b"\0") for name, member in members.items() for symbol in member.exports()]
    text = b"".join(symbol for _, symbol in exports)
    text += bytes(len(text) % 2)
    index_size = 4 * (1 + len(exports)) + len(text)
    sizes = (60 + member.size + member.size % 2 for member in members.values())
    starts = dict(zip(members, itertools.accumulate(sizes, initial=8 + 60 + index_size), strict=False))
    file.write(b"!<arch>\n" + _member_header("", index_size))
    file.write(struct.pack(f">{1 + len(exports)}I", len(exports), *(starts[name] for name, _ in exports)) + text)
    for name, member in members.items():
        file.write(_member_header(name, member.size))
        file.writelines(member.pieces())
        file.write(b"\n" * (member.size % 2))


def _member_header(name: str, size: int) -> bytes:
    return f"{name + '/':16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n".encode()
