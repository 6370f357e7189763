"""Sizes and durations as people write and read them."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from modelkiln.base.errors import KilnError

OFF = ("off", "none", "no", "false", "0")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?")


def parse_size(text: str, what: str) -> int:
    """Parse a size such as 500M. Units are powers of 1024."""
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise KilnError(f"{text!r} is not a size", "Give one such as 500M or 10G.", what)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def parse_seconds(text: str, what: str) -> float:
    try:
        seconds = float(text.strip().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise KilnError(f"{text!r} is not a time", "Give a number of seconds, such as 600.", what)
    return seconds


def format_size(size: float) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} bytes"


def checked_tolerance(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise KilnError(f"{name} is {value!r}", "Give a finite number, 0 or more.")
    return None if value is None else float(value)


def is_on(variables: Mapping[str, str], name: str) -> bool:
    """Whether a variable is set, and not to a word that means no."""
    return variables.get(name, "").strip().lower() not in ("", *OFF)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
