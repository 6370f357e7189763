"""`modelkiln-release.json`: every file of a release with its hash, and the checks that were not run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.base import signing
from modelkiln.base.documents import canonical, parse_object, read_small
from modelkiln.base.errors import KilnError
from modelkiln.base.files import SHA256
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import SUFFIX, Blob, Receipt, weaknesses

# Version 2 adds empty folders and executable files.
VERSION = 2
NAME = "modelkiln-release.json"
SIGNATURE_NAME = f"{NAME}.sig"
PURPOSE = "release"
# In an installed folder, the release before it, as a bundle. Triton would take a folder there for a model.
PREVIOUS_NAME = ".modelkiln-previous.tar"
_RESERVED = (NAME, SIGNATURE_NAME, PREVIOUS_NAME)


class Listed(NamedTuple):
    kind: str
    target: str


class NotRun(NamedTuple):
    artifact: str
    check: str
    reason: str

    def __str__(self) -> str:
        return f"{self.artifact}: check NOT run: {self.check} ({self.reason})"


@dataclass(frozen=True)
class Manifest:
    artifacts: Mapping[str, Listed]
    files: Mapping[str, Blob]
    not_run: tuple[NotRun, ...]
    folders: tuple[str, ...] = ()
    executables: tuple[str, ...] = ()
    # By artifact, what its weak checks could have missed.
    weak: Mapping[str, str] = field(default_factory=dict)
    # The publisher's own. Both are optional, so an installer that knows neither still reads the manifest.
    name: str = ""
    version: str = ""

    @property
    def label(self) -> str:
        return f"{self.name or 'version'} {self.version}" if self.version else self.name

    def caveats(self) -> list[str]:
        """A line for each check that was not run, or was weak."""
        return [*map(str, self.not_run), *(f"{name}: weakly verified: {weak}" for name, weak in self.weak.items())]

    def to_bytes(self) -> bytes:
        return canonical(
            {
                "version": VERSION,
                "folders": self.folders,
                "executables": self.executables,
                "artifacts": {name: listed._asdict() for name, listed in self.artifacts.items()},
                "files": {name: vars(blob) for name, blob in self.files.items()},
                "not_run": [skipped._asdict() for skipped in self.not_run],
                **({"weak": self.weak} if self.weak else {}),
                **({"release": {"name": self.name, "version": self.version}} if self.label else {}),
            }
        )

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Manifest":
        try:
            match document := parse_object(data, name):
                case {"version": int(version)} if not 1 <= version <= VERSION:
                    raise KilnError(f"release format {version} is not 1 or {VERSION}", "Upgrade modelkiln.", name)
                case {"version": int(), "artifacts": dict(artifacts), "files": dict(files), "not_run": list(not_run)}:
                    manifest = cls(
                        {checked_name(path): Listed(*_texts(item, Listed._fields)) for path, item in artifacts.items()},
                        {checked_name(path): _blob(item) for path, item in files.items()},
                        tuple(NotRun(*_texts(item, NotRun._fields)) for item in not_run),
                        _names(document.get("folders", [])),
                        _names(document.get("executables", [])),
                        _weak(document.get("weak", {})),
                        *(_texts(document["release"], ("name", "version")) if "release" in document else ()),
                    )
                case _:
                    raise ValueError("a section is missing")
            if any(path + SUFFIX not in manifest.files for path in manifest.artifacts):
                raise ValueError("an artifact has no receipt")
            if not manifest.files.keys() >= set(manifest.executables):
                raise ValueError("an executable is not among the files")
        except ValueError as error:
            raise KilnError(f"the release manifest is damaged ({error})", "Copy or build it again.", name) from None
        return manifest


def not_run_in(receipts: Mapping[str, Receipt]) -> tuple[NotRun, ...]:
    return tuple(
        NotRun(name, c.name, c.note) for name, r in receipts.items() for c in r.checks if c.status == "not run"
    )


def weak_in(receipts: Mapping[str, Receipt]) -> dict[str, str]:
    return {name: weak for name, receipt in receipts.items() if (weak := weaknesses(receipt.checks))}


def checked_name(name: str) -> str:
    """A relative path that stays inside the release on every file system."""
    parts = name.split("/")
    leaves = any(part in ("", ".", "..") or len(part.encode(errors="replace")) > 255 for part in parts)
    if leaves or "\\" in name or not name.isprintable() or len(name) > 1024 or name in _RESERVED:
        raise ValueError(f"{name!r:.80} is no name for a file of a release")
    return name


def checked_label(what: str, given: object) -> str:
    """A release's name or version, or "" for none."""
    if given is not None and (isinstance(given, bool) or not isinstance(given, str | int)):
        raise KilnError(f"the {what} is {given!r:.60}", 'Give it as text, such as "1.10".')
    text = "" if given is None else str(given).strip()
    if not re.fullmatch(r"(\w[\w .+~-]{0,99})?", text):
        raise KilnError(f"the {what} is {text!r:.120}", "Use up to 100 letters, digits, spaces and . _ + ~ -")
    return text


def sign(manifest: bytes, key: Path) -> bytes:
    return canonical(signing.sign(manifest, signing.load_signing_key(key), PURPOSE))


def verify(manifest: bytes, signature: bytes | None, trusted_keys: Path, name: str) -> str:
    parsed = None if signature is None else parse_object(signature, f"{name} (signature)")
    return signing.verify(manifest, parsed, signing.load_trusted_keys(trusted_keys), PURPOSE, name)


def _texts(item: Any, fields: tuple[str, ...]) -> list[str]:
    if not (isinstance(item, dict) and all(isinstance(item.get(name), str) for name in fields)):
        raise ValueError(f"an entry lacks one of {', '.join(fields)}")
    return [item[name] for name in fields]


def _names(items: Any) -> tuple[str, ...]:
    if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        raise ValueError("a list of names is malformed")
    return tuple(map(checked_name, items))


def _weak(item: Any) -> dict[str, str]:
    if not (isinstance(item, dict) and all(isinstance(words, str) for words in item.values())):
        raise ValueError("the list of weak checks is malformed")
    return item


def _blob(item: Any) -> Blob:
    match item:
        case {"sha256": str(sha256), "size": int(size)} if SHA256.fullmatch(sha256) and size >= 0:
            return Blob(sha256, size)
    raise ValueError("a file lacks its hash or size")


def installed_in(folder: Path) -> Manifest | None:
    """The release that a folder holds now, if any."""
    if folder.exists() and not folder.is_dir():
        raise KilnError("is a file", "Name a folder for the release.", folder)
    path = folder / NAME
    return Manifest.from_bytes(read_small(path), display_path(path)) if path.exists() else None
