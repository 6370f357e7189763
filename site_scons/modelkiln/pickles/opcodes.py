"""Walks pickle opcodes in a seekable stream. Payloads are skipped, so the cost does not grow with the weights.

`pickletools.genops` reads every payload into memory and trusts each length, which suits no large or damaged file.
"""

import pickle
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from modelkiln.base.errors import KilnError

WINDOW = 1 << 16
LONGEST_TEXT = 1024  # Longer strings are kernel source, which no check reads.
LOOKAHEAD = 2 * LONGEST_TEXT + 16

NO_ARGUMENT = frozenset(b"(012NRabdelstuQ)]}\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x94\x97\x98")
NUMBER_WIDTH = {**dict.fromkeys(b"Khq\x80", 1), ord("M"): 2, **dict.fromkeys(b"Jjr", 4), **dict.fromkeys(b"G\x95", 8)}
TEXT_LENGTH_WIDTH = {0x8C: 1, ord("X"): 4, 0x8D: 8}
LENGTH_WIDTH = {**TEXT_LENGTH_WIDTH, **dict.fromkeys(b"CU\x8a", 1), **dict.fromkeys(b"BT\x8b", 4), 0x8E: 8, 0x96: 8}
STOP, GLOBAL, BININT, LONG1 = pickle.STOP[0], pickle.GLOBAL[0], pickle.BININT[0], pickle.LONG1[0]
NEXT_BUFFER, BINPERSID = pickle.NEXT_BUFFER[0], pickle.BINPERSID[0]


def _run_of_ordinary_opcodes() -> re.Pattern[bytes]:
    by_width: dict[int, bytes] = {0: bytes(NO_ARGUMENT - {NEXT_BUFFER, BINPERSID})}
    for code, width in NUMBER_WIDTH.items():
        by_width[width] = by_width.get(width, b"") + bytes([code])
    choices = [b"[%s].{%d}" % (re.escape(codes), width) for width, codes in by_width.items()]
    return re.compile(b"(?:%s)*+" % b"|".join(choices), re.DOTALL)


ORDINARY_RUN = _run_of_ordinary_opcodes()


class Payload(NamedTuple):
    """Bytes or long text, left unread."""

    length: int


def damaged(name: str, cause: str) -> KilnError:
    return KilnError(cause, "The file is cut short or damaged: copy or build it again.", name)


def walk(stream: BinaryIO, start: int, end: int, name: str, *, skim: bool = False) -> Iterator[tuple[int, object]]:
    """Yields (opcode, argument) up to STOP, which must be the last byte before `end`.

    With `skim`, runs of fixed-size opcodes are passed over at C speed, except those that point outside the pickle.
    """
    base, at, refill_at, window = start, 0, 0, b""
    while True:
        if at >= refill_at:
            base, at = base + at, 0
            stream.seek(min(base, end))
            window = stream.read(max(0, min(WINDOW, end - base)))
            if not window:
                raise damaged(name, f"the pickle breaks off at byte {end}")
            refill_at = len(window) - LOOKAHEAD if len(window) == WINDOW else len(window)
        if skim and (run := ORDINARY_RUN.match(window, at)) and (at := run.end()) >= refill_at:
            continue
        code = window[at]
        at += 1
        if code in NO_ARGUMENT:
            yield code, None
        elif width := NUMBER_WIDTH.get(code):
            at += width
            if width == 1 and at <= refill_at:
                yield code, window[at - 1]
            else:
                yield code, int.from_bytes(window[at - width : at], "little", signed=code == BININT)
        elif width := LENGTH_WIDTH.get(code):
            length = int.from_bytes(window[at : at + width], "little")
            at += width + length
            if base + at > end:
                raise damaged(name, f"a value of {length} bytes runs past the end of the pickle")
            if code in TEXT_LENGTH_WIDTH and length <= LONGEST_TEXT:
                yield code, window[at - length : at].decode(errors="replace")
            elif code == LONG1:
                yield code, int.from_bytes(window[at - length : at], "little", signed=True)
            else:
                yield code, Payload(length)
        elif code == GLOBAL:
            lines = window[at : at + LONGEST_TEXT].split(b"\n", 2)
            if len(lines) < 3:
                raise damaged(name, f"the class name at byte {base + at} does not end")
            at += len(lines[0]) + len(lines[1]) + 2
            yield code, (lines[0].decode(errors="replace"), lines[1].decode(errors="replace"))
        elif code == STOP:
            if base + at != end:
                raise damaged(name, f"{end - base - at} stray bytes follow the pickle")
            return
        else:
            raise damaged(name, f"byte {base + at - 1} is no opcode of pickle protocols 2 to 5")
