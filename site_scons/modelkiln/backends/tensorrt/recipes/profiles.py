"""Optimisation profiles, and the ways to write one."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from modelkiln.base.errors import KilnError

Sizes = tuple[int, ...]
POINTS = ("min", "opt", "max")
TRTEXEC_FLAGS = ("minShapes", "optShapes", "maxShapes", "shapes")
_LARGEST = 2**63 - 1


class Range(NamedTuple):
    """An input's min, opt and max: shapes for an ordinary input, and values for a shape input."""

    min: Sizes
    opt: Sizes
    max: Sizes

    def __str__(self) -> str:
        return ":".join(map(format_sizes, self))


Profile = dict[str, Range]


def format_sizes(sizes: Sizes) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def read_profiles(given: Any) -> list[Profile]:
    """One profile or a list of them. Each is a mapping from input names to ranges, or trtexec's flags as text."""
    profiles = []
    for profile in given if isinstance(given, list | tuple) else [given]:
        if isinstance(profile, str):
            profiles += from_arguments(_trtexec_arguments(profile))
        elif isinstance(profile, Mapping) and profile and all(isinstance(name, str) for name in profile):
            profiles.append({name: read_range(name, value) for name, value in profile.items()})
        else:
            raise KilnError(f"{profile!r} is not a profile", 'Write one as {"ids": ((1, 8), (1, 128), (8, 512))}')
    return profiles


def read_range(name: str, value: Any) -> Range:
    try:
        if isinstance(value, Mapping):
            points = [value[point] for point in POINTS] if len(value) == len(POINTS) else []
        elif isinstance(value, str):
            points = value.split(":")
        elif type(value) is int:
            points = [[value]]
        else:
            points = list(value) if any(not hasattr(item, "__index__") for item in value) else [value]
        span = Range(*map(_sizes, points * 3 if len(points) == 1 else points))
    except (KeyError, TypeError, ValueError):
        raise KilnError(
            f'input "{name}" has the range {value!r}',
            'Give min, opt and max in whole numbers, as ((1, 8), (1, 128), (8, 512)) or "1x8:1x128:8x512"',
        ) from None
    if len({len(point) for point in span}) > 1:
        raise KilnError(f'input "{name}" has the range {span}', "Give min, opt and max the same number of dimensions")
    for axis, (low, usual, high) in enumerate(zip(*span, strict=True)):
        if not low <= usual <= high:
            raise KilnError(f'input "{name}" has the range {span}', f"Keep min <= opt <= max in dimension {axis}")
    return span


def _sizes(value: Any) -> Sizes:
    if isinstance(value, str):
        text = value.strip().lower()
        value = [] if text == "scalar" else [int(size) for size in text.split("x")]
    sizes = tuple(operator.index(size) for size in value)
    if any(abs(size) > _LARGEST for size in sizes):
        raise ValueError
    return sizes


def from_arguments(arguments: Iterable[tuple[str, str]]) -> list[Profile]:
    """Profiles from (flag, text) pairs. A new one starts at "next-profile" or where something is given again."""
    groups: list[dict[str, dict[str, str]]] = [{}]
    for flag, text in arguments:
        entries = _entries(flag, text)
        if flag == "next-profile" or any(groups[-1].get(name, {}).keys() & points for name, points in entries):
            groups.append({})
        for name, points in entries:
            groups[-1].setdefault(name, {}).update(points)
    return [{name: _joined(name, points) for name, points in group.items()} for group in groups if group]


def _entries(flag: str, text: str) -> list[tuple[str, dict[str, str]]]:
    if flag == "next-profile":
        return []
    entries = []
    for entry in text.split(","):
        name, _, sizes = entry.strip().rpartition("=" if flag == "profile" else ":")
        if not name:
            example = "NAME=1x8:1x128:8x512" if flag == "profile" else "NAME:1x128"
            raise KilnError(f'--{flag} cannot read "{entry}"', f"Write {example}")
        if flag == "profile":
            entries.append((name, dict(zip(POINTS, map(format_sizes, read_range(name, sizes)), strict=True))))
        else:
            entries.append((name.strip("\\'\""), {"opt" if flag == "shapes" else flag[:3]: sizes}))
    return entries


def _joined(name: str, points: Mapping[str, str]) -> Range:
    if len(points) < len(POINTS) and set(points) != {"opt"}:
        absent = " and ".join(f"--{point}Shapes" for point in POINTS if point not in points)
        raise KilnError(f'input "{name}" lacks {absent}', "Give all three, or --optShapes alone for a fixed shape")
    return read_range(name, points if len(points) > 1 else points["opt"])


def _trtexec_arguments(text: str) -> list[tuple[str, str]]:
    before, *words = re.split(r"(?:^|\s)--(\w+)[=\s]", text.strip())
    if not words:
        return [("profile", text)]
    pairs = list(zip(words[::2], words[1::2], strict=True))
    if before or any(flag not in (*TRTEXEC_FLAGS, "profile") for flag, _ in pairs):
        raise KilnError(f'cannot read the profile "{text}"', "Use --minShapes=, --optShapes= and --maxShapes= only")
    # trtexec's --profile=N only separates one profile from the next.
    return [("next-profile" if flag == "profile" else flag, value.strip()) for flag, value in pairs]
