"""Read paths from users, show them in messages, and store them so that they stay in their folder and name no user."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any


def absolute(path: str | Path) -> Path:
    """An absolute path with symbolic links kept, as sandboxes and the Hub's cache need."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def display_path(path: Path) -> str:
    """The path as a message gives it: relative to the working directory where it lies inside."""
    relative = os.path.relpath(path)
    return os.fspath(path) if relative.partition(os.sep)[0] == ".." else relative


def is_inside(name: str) -> bool:
    """Whether a relative path stays in its folder on any system. It goes by spelling, as sandboxes are symlinks."""
    spellings = (PurePosixPath(name), PureWindowsPath(name))
    return "\0" not in name and not any(path.anchor or ".." in path.parts for path in spellings)


def stored_path(path: Path | str, start: Path | str, home: str | None = None) -> str:
    """A path as receipts keep it: from `start`, or from "~" where it would otherwise name the user's home folder."""
    inside_home = os.path.join(home or os.path.expanduser("~"), "")
    path, start = os.path.abspath(path), os.path.abspath(start)
    if f"{path}/".startswith(inside_home) and not f"{start}/".startswith(inside_home):
        return f"~/{path[len(inside_home) :] or '.'}"
    relative = os.path.relpath(path, start)
    return f"./{relative}" if relative.startswith("~/") else relative


def stored_start(stored: str, start: Path | str, home: str | None = None) -> tuple[str, str]:
    """The folder at which a `stored_path` starts, and the rest of it."""
    return (home or os.path.expanduser("~"), stored[2:]) if stored.startswith("~/") else (os.fspath(start), stored)


def from_stored_path(stored: str, start: Path | str) -> Path:
    """The reverse of `stored_path`."""
    return Path(os.path.normpath(os.path.join(*stored_start(stored, start))))


def without_home(value: Any) -> Any:
    """Text or JSON data, with "~" for the user's home folder."""
    if isinstance(value, str):
        home = os.path.expanduser("~").rstrip("/")
        return re.sub(rf"(?<![\w./~-]){re.escape(home)}(?![\w.-])", "~", value) if home and home in value else value
    if isinstance(value, Mapping):
        return {name: without_home(item) for name, item in value.items()}
    return list(map(without_home, value)) if isinstance(value, list | tuple) else value
