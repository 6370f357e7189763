"""The lock file: for each repository and revision, the commit, what each pattern matched, and each file's hash."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.base.documents import canonical, parse_object, read_small
from modelkiln.base.errors import KilnError
from modelkiln.base.files import SHA256, replacing
from modelkiln.base.locks import locked
from modelkiln.base.paths import display_path, is_inside
from modelkiln.base.quantities import is_on

LOCK_NAME = "hub.lock.json"
LOCKED_VARIABLE = "MODELKILN_HUB_LOCKED"
VERSION = 1


@dataclass(frozen=True)
class LockedFile:
    sha256: str
    size: int
    external_data: list[str] = field(default_factory=list)


@dataclass
class Entry:
    commit: str
    patterns: dict[str, list[str]] = field(default_factory=dict)
    files: dict[str, LockedFile] = field(default_factory=dict)


def default_lock(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("MODELKILN_HUB_LOCK") or LOCK_NAME).expanduser().absolute()


def is_frozen(variables: Mapping[str, str]) -> bool:
    """Whether a build must fail rather than add to the lock file."""
    return is_on(variables, LOCKED_VARIABLE)


def read_lock(path: Path) -> dict[str, Entry]:
    """Entries by "owner/name@revision"."""
    if not path.exists():
        return {}
    advice = "Repair it, or delete it to pin the revisions afresh"
    try:
        document = parse_object(read_small(path), display_path(path))
    except KilnError as error:
        raise KilnError(error.cause, f"{advice}.", path) from None
    if type(version := document.get("version")) is int and version > VERSION:
        raise KilnError(f"lock file version {version} is not supported", "Upgrade modelkiln", path)
    try:
        if version != VERSION:
            raise ValueError
        return {name: _entry(entry) for name, entry in document["repositories"].items()}
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise KilnError("this lock file is damaged", advice, path) from None


def _entry(stored: Any) -> Entry:
    files = {
        name: LockedFile(file["sha256"].lower(), int(file["size"]), list(file["external_data"]))
        for name, file in stored["files"].items()
    }
    patterns = {pattern: list(names) for pattern, names in stored["patterns"].items()}
    named = [*patterns.values(), *(file.external_data for file in files.values())]
    if not (
        re.fullmatch("[0-9a-f]{40}", stored["commit"])
        and all(is_inside(name) and SHA256.fullmatch(file.sha256) for name, file in files.items())
        and all(patterns.values())
        and all(name in files for names in named for name in names)
    ):
        raise ValueError
    return Entry(stored["commit"], patterns, files)


def add_to_lock(path: Path, name: str, entry: Entry) -> None:
    """Add an entry to the lock file, merged with what other builds have written."""
    # On the folder, as the file is replaced and a side file would litter the project.
    with locked(path.parent, folder=True):
        entries = read_lock(path)
        known = entries.setdefault(name, entry)
        if known.commit != entry.commit:
            raise KilnError(f"another build has just pinned {name} to another commit", "Build again", path)
        known.patterns |= entry.patterns
        known.files |= entry.files
        repositories = {name: asdict(entry) for name, entry in entries.items()}
        with replacing(path) as file:
            file.write(canonical({"version": VERSION, "repositories": repositories}))
