"""Evidence that an edit to the compiler tree's runtime leaves a package's outputs as they were."""

from collections.abc import Mapping
from typing import Any

from modelkiln.core.job import Json
from modelkiln.shipping.archive import Entry, Refused
from modelkiln.shipping.packages.manifest import Manifest, is_sha256
from modelkiln.shipping.packages.match import Edits, is_runtime

NAME = "evidence.json"
STARPILOT_NAME = "compatibility.json"
VERSION = 1
# B shows that the outputs follow the inputs. The second A shows that nothing of B is left behind.
INPUTS = ("A", "B", "A")


def evidence_document(manifest_sha256: str, edits: Edits, before: Json, after: Json) -> Json:
    """The evidence as JSON data. `before` and `after` give each artifact's three output hashes."""
    outputs = {
        name: [
            {"input": label, "before": old, "after": new}
            for label, old, new in zip(INPUTS, hashes, after[name], strict=True)
        ]
        for name, hashes in before.items()
    }
    return {"version": VERSION, "manifest_sha256": manifest_sha256, "edits": edits, "outputs": outputs}


def accepted_edits(stored: Json, manifest: Manifest, manifest_sha256: str) -> Edits:
    match stored:
        case {"version": 1, "manifest_sha256": bound, "edits": dict(edits), "outputs": dict(outputs)}:
            _require_bound(NAME, bound, manifest_sha256)
            _require_equal_outputs(NAME, outputs, manifest, "before", "after")
            return _runtime_edits(NAME, edits)
    raise Refused(f"{NAME} is not in format {VERSION}")


def starpilot_edits(stored: Json, manifest: Manifest, manifest_sha256: str, entries: Mapping[str, Entry]) -> Edits:
    """StarPilot's own evidence, which covers one file."""
    match stored:
        case {
            "version": 1,
            "method": "paired-qcom-output-sha256",
            "build_manifest_sha256": bound,
            "changed_source": {"path": str(path), "build_sha256": before, "runtime_sha256": after},
            "paired_outputs": dict(outputs),
            "evidence_files": dict(logs),
        }:
            _require_bound(STARPILOT_NAME, bound, manifest_sha256)
            _require_equal_outputs(STARPILOT_NAME, outputs, manifest, "build_sha256", "runtime_sha256")
            for name, digest in logs.items():
                if (log := entries.get(f"compatibility/{name}")) is None or log.sha256() != digest:
                    raise Refused(f"compatibility/{name} is missing or is not the file that {STARPILOT_NAME} lists")
            return _runtime_edits(STARPILOT_NAME, {path.removeprefix("tinygrad_repo/"): [before, after]})
    raise Refused(f"{STARPILOT_NAME} is not in format 1")


def _require_bound(document: str, bound: object, manifest_sha256: str) -> None:
    if bound != manifest_sha256:
        raise Refused(f"{document} was made for another manifest")


def _require_equal_outputs(document: str, outputs: Json, manifest: Manifest, before: str, after: str) -> None:
    for name in manifest.artifacts:
        rows: Any = outputs.get(name)
        if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
            raise Refused(f"{document} has no outputs for {name}")
        if tuple(row.get("input") for row in rows) != INPUTS or not all(is_sha256(row.get(before)) for row in rows):
            raise Refused(f"{document} has no outputs on inputs A, B, A for {name}")
        for row in rows:
            if row[before] != row.get(after):
                raise Refused(f"the edit changes the output of {name} on input {row['input']}")
        first, other, again = (row[before] for row in rows)
        if first != again or first == other:
            what = "differs between two runs on input A" if first != again else "is the same on inputs A and B"
            raise Refused(f"the output of {name} {what}, so it is no evidence")


def _runtime_edits(document: str, edits: Json) -> Edits:
    for path, digests in edits.items():
        if not is_runtime(path):
            raise Refused(f"{document} covers {path}, which is not a runtime file")
        if not (isinstance(digests, list) and len(digests) == 2):
            raise Refused(f"{document} gives {path} no pair of hashes")
    return edits
