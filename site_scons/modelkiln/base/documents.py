"""Reads JSON that came from elsewhere: manifests, signatures, cache entries."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.base.files import refuse_lfs_pointer

LARGEST_DOCUMENT = 8 << 20


def canonical(document: object) -> bytes:
    """JSON with sorted keys, so that the same content gives the same bytes."""
    return (json.dumps(document, indent=1, sort_keys=True) + "\n").encode()


def read_small(path: Path) -> bytes:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise KilnError("no such file", "Check the path.", path)
        with path.open("rb") as stream:
            data = stream.read(LARGEST_DOCUMENT + 1)
    except OSError as error:
        raise KilnError(f"cannot be read: {error.strerror}", "Check the path and its permissions.", path) from None
    if len(data) > LARGEST_DOCUMENT:
        raise KilnError(f"larger than {LARGEST_DOCUMENT >> 20} MiB, the most that is read", "Check the path.", path)
    return data


def read_text(path: Path) -> str:
    return decode_text(read_small(path))


def decode_text(data: bytes) -> str:
    """A file that a person may have saved, in UTF-8 or UTF-16 and with any line ending."""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return "\n".join(data.decode(encoding, errors="replace").splitlines()) + "\n"


def parse_object(data: bytes, name: str) -> dict[str, Any]:
    """A JSON object in which no key is repeated, so that every reader sees the same thing."""
    refuse_lfs_pointer(data[:64], name)
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"not valid JSON ({error})", "Copy or build it again.", name) from None
    if not isinstance(document, dict):
        raise KilnError("not a JSON object", "Copy or build it again.", name)
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) != len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} is repeated")
    return document
