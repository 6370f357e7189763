"""The hashes that an exporter wrote in its manifest."""

import re
from pathlib import Path
from typing import Any

from modelkiln.base.documents import parse_object, read_text
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path

KEYS = ("onnx_sha256", "checkpoint_sha256")
_LINE = re.compile(
    rf"""
    ^(?:[^\S\n]|-[ ])* ["']? ({"|".join(KEYS)}) ["']? [^\S\n]* [:=] [^\S\n]*
    (?:(?:[>|][+-]?)? \n [ ]+ (?=\S+$))?  # YAML may put a long value on the next line
    ["']? ([\w:~]*)
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)


def stated_hashes(path: Path) -> list[tuple[str, str]]:
    """Each role ("onnx" or "checkpoint") and its hash, from a JSON object's own keys or from YAML or TOML lines."""
    pairs: list[tuple[str, Any]]
    if (text := read_text(path)).lstrip().startswith("{"):
        pairs = list(parse_object(text.encode(), display_path(path)).items())
    elif path.suffix.lower() == ".json" and any(key in text.lower() for key in KEYS):
        raise KilnError("is not a JSON object, so its hashes cannot be compared", "Give one object a model.", path)
    else:
        pairs = _LINE.findall(text)
    return [
        (key.lower().removesuffix("_sha256"), str(value).strip().lower().removeprefix("sha256:"))
        for key, value in pairs
        if key.lower() in KEYS and value not in (None, "null", "Null", "NULL", "~")
    ]
