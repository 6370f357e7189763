"""Show paths in messages, and keep stored paths inside their folder."""

import os
from pathlib import Path, PurePosixPath, PureWindowsPath


def display_path(path: Path) -> str:
    """The path as a message gives it: relative to the working directory where it lies inside."""
    relative = os.path.relpath(path)
    return os.fspath(path) if relative.partition(os.sep)[0] == ".." else relative


def is_inside(name: str) -> bool:
    """Whether a relative path stays in its folder on any system. It goes by spelling, as sandboxes are symlinks."""
    spellings = (PurePosixPath(name), PureWindowsPath(name))
    return "\0" not in name and not any(path.anchor or ".." in path.parts for path in spellings)
