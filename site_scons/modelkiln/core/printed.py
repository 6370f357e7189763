"""What a user's script printed. It stays in this machine's cache, as it may hold anything."""

import os
import re
from pathlib import Path

from modelkiln.base.errors import printable
from modelkiln.base.files import sha256_file
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import Receipt
from modelkiln.core.session import Session

# Of a longer text, the end is kept.
MOST_BYTES = 1 << 20
_SECTION = "printed"
_COLOUR = re.compile(r"\x1b\[[\d;]*[a-zA-Z]")


def keep(log: Path, artifact: Path, session: Session) -> None:
    session.blob_cache.put(session.blob_cache.private(_SECTION), sha256_file(artifact), _end_of(log))


def kept(receipt: Receipt, session: Session) -> list[str]:
    """The lines that were printed when this machine made the artifact."""
    return _lines(session.blob_cache.get(session.blob_cache.private(_SECTION), receipt.artifact.sha256) or b"")


def show(log: Path, output: Path, session: Session) -> None:
    if session.verbose and log.exists() and (lines := _lines(_end_of(log))):
        session.report("\n  | ".join([f"{display_path(output)}: the script printed", *lines]))


def _end_of(log: Path) -> bytes:
    with open(log, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - MOST_BYTES))
        return file.read()


def _lines(data: bytes) -> list[str]:
    return [printable(line) for line in _COLOUR.sub("", data.decode(errors="replace")).expandtabs().splitlines()]
