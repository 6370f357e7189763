"""Which container a pickle is in, where its parts lie, and whether it is whole."""

from dataclasses import dataclass
from typing import BinaryIO, Literal

from modelkiln.base.errors import KilnError
from modelkiln.base.files import refuse_lfs_pointer
from modelkiln.pickles import opcodes
from modelkiln.pickles.graph import Graph, describe, item_size
from modelkiln.pickles.opcodes import damaged

LENGTH_BYTES = 8
PROTOCOL_HEADERS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class Layout:
    container: Literal["plain", "frames", "arena"]
    opcodes_start: int
    opcodes_end: int
    buffers: tuple[tuple[int, int], ...] = ()  # frames: (offset in the file, length) of each buffer
    blob_start: int = 0  # arena


def read_layout(stream: BinaryIO, size: int, name: str) -> Layout:
    """Find the container and its parts. `stream` is seekable, holds `size` bytes, and is left anywhere.

    A length-prefixed file with no buffer outside its opcodes is both `frames` and `arena`; it reads as `frames`.
    """
    start, end = _opcode_span(stream, size, name)
    out_of_band = persistent = 0
    for code, _ in opcodes.walk(stream, start, end, name, skim=True):
        out_of_band += code == opcodes.NEXT_BUFFER
        persistent += code == opcodes.BINPERSID
    if persistent:
        return read_graph(stream, size, name)[0]
    return _unblobbed(stream, start, end, size, out_of_band, name)


def read_graph(stream: BinaryIO, size: int, name: str) -> tuple[Layout, Graph]:
    """The layout and a description of the pickled objects, in one pass."""
    start, end = _opcode_span(stream, size, name)
    graph = describe(opcodes.walk(stream, start, end, name), name)
    if not graph.persistent_ids:
        return _unblobbed(stream, start, end, size, graph.out_of_band, name), graph
    if start == 0 or graph.out_of_band:
        raise damaged(name, "it refers to an arena but is not in the arena container")
    for persistent_id in graph.persistent_ids:
        match persistent_id:
            case (int(count), *dtype, int(offset)) if count >= 0 and offset >= 0 and len(dtype) < 2:
                missing = end + offset + count * ((item_size(*dtype) if dtype else 1) or 1) - size
                if missing > 0:
                    raise damaged(name, f"the buffer at arena offset {offset} lacks its last {missing} bytes")
            case _:
                raise damaged(name, "an arena reference is not (count, dtype, offset) or (nbytes, offset)")
    return Layout("arena", start, end, blob_start=end), graph


def _opcode_span(stream: BinaryIO, size: int, name: str) -> tuple[int, int]:
    stream.seek(0)
    head = stream.read(64)
    refuse_lfs_pointer(head, name)
    # A length can itself start like a pickle, so the prefixed form is tried first. No length needs the top three bytes.
    if head[5:8] == bytes(3) and head[8:10] in PROTOCOL_HEADERS:
        end = LENGTH_BYTES + int.from_bytes(head[:LENGTH_BYTES], "little")
        if end > size:
            raise damaged(name, f"its opcodes lack their last {end - size} bytes")
        return LENGTH_BYTES, end
    if head[:2] in PROTOCOL_HEADERS:
        return 0, size
    if size < LENGTH_BYTES + 2:
        raise damaged(name, f"it holds only {size} bytes")
    raise KilnError("this is not a pickle in the plain, frames or arena container", "Copy or build it again.", name)


def _unblobbed(stream: BinaryIO, start: int, end: int, size: int, count: int, name: str) -> Layout:
    buffers, at = [], end
    for number in range(1, count + 1):
        stream.seek(at)
        length = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        at += LENGTH_BYTES
        if at > size:
            raise damaged(name, f"buffer {number} of {count} is missing")
        if at + length > size:
            raise damaged(name, f"buffer {number} of {count} lacks its last {at + length - size} bytes")
        buffers.append((at, length))
        at += length
    if at != size:
        raise damaged(name, f"{size - at} stray bytes follow the last buffer")
    return Layout("frames" if start else "plain", start, end, tuple(buffers))
