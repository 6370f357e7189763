"""`manifest.json`. Version 1 is StarPilot's; version 2 holds each artifact's receipt."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modelkiln.base.errors import KilnError
from modelkiln.base.files import SHA256, sha256_bytes
from modelkiln.core.job import Json
from modelkiln.core.receipt import Blob, Receipt
from modelkiln.shipping.archive import Refused
from modelkiln.shipping.packages.match import require_inside

STARPILOT, OWN = 1, 2
ARTIFACTS = "artifacts/"


@dataclass(frozen=True)
class Manifest:
    version: int
    artifacts: Mapping[str, Blob]
    # Version 2: the receipts, and where each artifact lay in the checkout.
    receipts: Mapping[str, Receipt] = field(default_factory=dict)
    places: Mapping[str, str] = field(default_factory=dict)
    # Version 1: hashes by path in the checkout, and each artifact's command as tokens.
    sources: Mapping[str, str] = field(default_factory=dict)
    commands: Mapping[str, list[str]] = field(default_factory=dict)

    def files_of(self, name: str) -> dict[str, Blob]:
        """An artifact, under the empty suffix, and its companions."""
        return self.receipts[name].files if self.receipts else {"": self.artifacts[name]}

    def to_json(self) -> Json:
        if self.version == OWN:
            receipts = {name: receipt.to_json() for name, receipt in self.receipts.items()}
            return {"version": OWN, "artifacts": receipts, "places": self.places}
        return {
            "version": STARPILOT,
            "source_sha256": source_digest(self.sources, self.commands),
            "source": {"sources": self.sources, "commands": self.commands},
            "artifacts": {name: vars(blob) for name, blob in self.artifacts.items()},
        }


def source_digest(sources: Mapping[str, str], commands: Mapping[str, list[str]]) -> str:
    source = {"sources": sources, "commands": commands}
    return sha256_bytes(json.dumps(source, sort_keys=True, separators=(",", ":")).encode())


def parse_document(data: bytes, name: str) -> Json:
    from modelkiln.base.documents import parse_object

    try:
        return parse_object(data, name)
    except KilnError as error:
        raise Refused(error.problem) from None


def is_sha256(value: object) -> bool:
    return isinstance(value, str) and SHA256.fullmatch(value) is not None


def manifest_from(stored: Json) -> Manifest:
    version = stored.get("version")
    if type(version) is not int or version not in (STARPILOT, OWN):
        raise Refused(f"manifest.json has version {version!r:.40}, and this modelkiln reads {STARPILOT} and {OWN}")
    listed = _table(stored, "artifacts")
    if not listed:
        raise Refused("manifest.json lists no artifact")
    artifacts = {}
    for name, entry in listed.items():
        if name in ("", ".", "..") or re.search(r"[/\\\0]", name):
            raise Refused(f"artifact name {name!r:.200} in manifest.json escapes its folder")
        if not (isinstance(entry, dict) and is_sha256(entry.get("sha256")) and type(entry.get("size")) is int):
            raise Refused(f"manifest.json gives {name} no valid sha256 and size")
        artifacts[name] = Blob(entry["sha256"], entry["size"])
    if version == OWN:
        places = {name: str(place) for name, place in _table(stored, "places").items()}
        for place in places.values():
            require_inside(place)
        return Manifest(OWN, artifacts, {name: _receipt(name, entry) for name, entry in listed.items()}, places)

    source = _table(stored, "source")
    sources, commands = _table(source, "sources"), _table(source, "commands")
    for path, digest in sources.items():
        require_inside(path)
        if not is_sha256(digest):
            raise Refused(f"manifest.json gives source {path} no valid sha256")
    for name in sorted(artifacts.keys() | commands.keys()):
        tokens = commands.get(name)
        if name not in artifacts or not (isinstance(tokens, list) and all(type(token) is str for token in tokens)):
            raise Refused(f"manifest.json does not have both an artifact and a command for {name}")
    if stored.get("source_sha256") != source_digest(sources, commands):
        raise Refused("source_sha256 in manifest.json is not the hash of its source")
    return Manifest(STARPILOT, artifacts, sources=sources, commands=commands)


def _table(stored: Json, name: str) -> dict[str, Any]:
    if not isinstance(table := stored.get(name), dict):
        raise Refused(f'manifest.json has no "{name}" table')
    return table


def _receipt(name: str, stored: Json) -> Receipt:
    try:
        return Receipt.from_bytes(json.dumps(stored).encode(), f"{name} in manifest.json")
    except KilnError as error:
        raise Refused(error.problem) from None
