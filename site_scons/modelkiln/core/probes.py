"""What a user's script learns from the file system without opening a file. Each answer is a fact of the key.

A probe is named "<probe> <root's tag> <relative path>". The worker and the build get its value from `observe`.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from modelkiln.base.chunks import CHUNK_SUFFIX
from modelkiln.base.files import sha256_bytes, sha256_file

# Whether a path is a file, a folder or absent; the paths that match a pattern; where a path's links lead.
EXISTS, GLOB, RESOLVED = PROBES = ("exists", "glob", "resolved")
# Named "program <name>": which program PATH gives for a name.
PROGRAM = "program"
# The tag of data files in system folders, whose root is "/".
SYSTEM = "system"

# Bound now, as a script's worker later redirects `os.access` for the receipts of that script's outputs.
_access = os.access
_LEFT_BY_BUILDS = re.compile(r"(^|/)(__pycache__|\.sconsign[^/]*|\.[^/]*\.(kiln-)?tmp)(/|$)|\.receipt\.json$")


def observe(probe: str, root: str, relative: str) -> str | None:
    """A SHA-256 that stands for the answer, or None where there is no such path."""
    path = os.path.normpath(os.path.join(root, relative))
    if probe == EXISTS:
        answer = ["folder" if os.path.isdir(path) else "file"] if os.path.exists(path) else None
    elif probe == RESOLVED:
        answer = [os.path.relpath(os.path.realpath(path), root)]
    else:
        answer = _matches(root, relative)
    return None if answer is None else sha256_bytes(os.fsencode("\0".join(answer)))


def program_sha256(name: str, search_path: str, sha256: Callable[[str], str | None] = sha256_file) -> str | None:
    """The hash of the program that a name finds. The system's own all count as one, as they do on any machine."""
    import shutil

    if (path := shutil.which(name, path=search_path)) is None:
        return None
    is_the_systems = os.path.realpath(path).startswith(("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/usr/lib/"))
    return sha256_bytes(b"system") if is_the_systems else sha256(path)


def _matches(root: str, pattern: str) -> list[str]:
    """What a build writes is left out, or an artifact beside its script would make itself stale."""
    while pattern.startswith("../"):
        root, pattern = os.path.dirname(root), pattern[3:]
    pattern = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", pattern) + "/*" * (os.path.basename(pattern) == "**")
    try:
        paths = [] if pattern in (".", "..") else [os.fspath(path) for path in Path(root).glob(pattern)]
    except (OSError, ValueError):
        paths = []
    if not os.path.basename(pattern).strip("*?"):
        paths = [path for path in paths if not _access(CHUNK_SUFFIX.sub("", path) + ".receipt.json", os.F_OK)]
    names = (os.path.relpath(path, root) for path in paths)
    return sorted(name for name in names if not _LEFT_BY_BUILDS.search(name))
