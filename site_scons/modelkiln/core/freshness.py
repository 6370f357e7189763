"""Decide whether an artifact is up to date, and record why not."""

import inspect
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import LFS_POINTER
from modelkiln.base.paths import display_path, stored_start
from modelkiln.core import hidden, probes
from modelkiln.core.code_digest import code_digest, counts_by_code
from modelkiln.core.job import OWN_CODE
from modelkiln.core.key import ABSENT, UNREAD, Key
from modelkiln.core.receipt import Receipt, read_receipt
from modelkiln.core.recipe import Recipe, Resolved, encode_recipe
from modelkiln.core.session import Session
from modelkiln.core.trust import is_trusted


@dataclass(frozen=True)
class Assessment:
    resolved: Resolved
    # The facts known before compiling.
    base: Key
    receipt: Receipt | None
    # Why the artifact must be obtained again; none when it is up to date.
    reasons: list[str]


def assess(recipe: Recipe[Any], session: Session) -> Assessment:
    resolved = recipe.resolve(session)
    for source in resolved.sources.values():
        if is_hidden(source, session):  # only the user knows which is meant
            raise KilnError(
                f"this chunk manifest hides {source.name}, which differs from the chunks",
                f"Delete the manifest and its chunks, or {source.name} if the chunks are newer.",
                chunks.manifest_path(source),
            )
    base = base_key(recipe, resolved, session)
    try:
        receipt = read_receipt(recipe.output)
    except KilnError:
        return Assessment(resolved, base, None, ["no valid receipt" if chunks.exists(recipe.output) else "new"])
    reasons = [*filter(None, [resolved.unfinished]), *changes_since(receipt, base, resolved, session)]
    if fault := fault_in_files(recipe.output, receipt, session):
        reasons.append(fault)
    elif receipt.chunk_size != recipe.chunk_size:
        reasons.append("the chunk size changed")
    reasons += _faults_in_others(recipe, receipt, session)
    if any(check.status == "failed" for check in receipt.checks):
        reasons.append("it failed a later check")
    if not is_trusted(receipt.signer, session):
        reasons.append("it is a download that no trusted key signed")
    return Assessment(resolved, base, receipt, reasons)


def _faults_in_others(recipe: Recipe[Any], receipt: Receipt, session: Session) -> list[str]:
    """The other outputs must be the very files that were made with the first."""
    faults = []
    for path, sha256 in zip(recipe.other_outputs, receipt.details.get("other_outputs", ()), strict=False):
        try:
            other = read_receipt(path)
            is_same_run = (other.artifact.sha256, other.base_key) == (sha256, receipt.base_key)
            fault = fault_in_files(path, other, session) if is_same_run else "it comes from another run"
        except KilnError:
            fault = "no valid receipt"
        faults += [f"{path.name}: {fault}"] if fault else []
    return faults


def is_hidden(source: Path, session: Session) -> bool:
    """Whether a source lies beside chunks of something else."""
    if not (chunks.manifest_path(source).is_file() and source.is_file()):
        return False
    with open(source, "rb") as file:
        is_pointer = file.read(len(LFS_POINTER)) == LFS_POINTER
    return not is_pointer and session.memo.sha256(source) != session.sha256(source)


def base_key(recipe: Recipe[Any], resolved: Resolved, session: Session) -> Key:
    sources = {f"source {role}": session.sha256(path) for role, path in resolved.sources.items()}
    return Key({"recipe kind": recipe.kind, **resolved.facts, **sources})


def with_locations(receipt: Receipt, recipe: Recipe[Any], session: Session) -> Receipt:
    """The receipt with today's paths. The key ignores them, but `why` and `verify` need them."""
    return replace(receipt, recipe=encode_recipe(recipe), variables=session.chosen)


def has_moved(recipe: Recipe[Any], receipt: Receipt, session: Session) -> bool:
    return receipt.variables != session.chosen or json.dumps(receipt.recipe) != json.dumps(encode_recipe(recipe))


def installed(resolved: Resolved) -> dict[str, str]:
    """Toolchain and library versions. A worker restarts when one changes, as file tracing misses them."""
    tools = {name: value for name, value in resolved.facts.items() if name.startswith(("toolchain ", "library "))}
    names = [name for name, value in resolved.facts.items() if value == UNREAD]
    return {**tools, "names": "\n".join(names)} if names else tools


def changes_since(receipt: Receipt, base: Key, resolved: Resolved, session: Session) -> list[str]:
    """How the present key differs from the receipt's. With no difference, the compile would be the same."""
    now = full_key(base, resolved, receipt.reads, session, known=receipt)
    if now.facts == receipt.key.facts:
        return []
    return receipt.key.changes_to(
        now, {f"source {role}": display_path(path) for role, path in resolved.sources.items()}
    )


def full_key(
    base: Key, resolved: Resolved, reads: Mapping[str, str | None], session: Session, known: Receipt | None = None
) -> Key:
    """The base facts, and the present contents of the files in `reads`."""
    facts = dict(base.facts)
    for name, then in reads.items():
        path = locate(name, resolved)
        now = session.memo.sha256(path) if path else present(name, resolved, session)
        if path is None or now is None:
            facts[name] = now or ABSENT
        elif known is not None and now == then:
            facts[name] = known.key.facts.get(name, now)  # spares parsing the file
        else:
            facts[name] = code_digest(Path(path).read_bytes(), session.blob_cache) if counts_by_code(name) else now
    return Key(facts)


def present(read: str, resolved: Resolved, session: Session) -> str | None:
    """What a worker would record for this read now: a file's hash, a probe's answer, a variable's hash, or None."""
    probe, _, rest = read.partition(" ")
    if probe in probes.PROBES:
        tag, _, relative = rest.partition(" ")
        return None if (root := _root(tag, resolved)) is None else probes.observe(probe, *stored_start(relative, root))
    if probe == probes.PROGRAM:
        return probes.program_sha256(rest, session.variables.get("PATH") or os.defpath, session.memo.sha256)
    if probe == hidden.VARIABLE:
        return hidden.variable_sha256(rest, session.environment)
    return None if (path := locate(read, resolved)) is None else session.memo.sha256(path)


def locate(read: str, resolved: Resolved) -> str | None:
    """The file that a read names. None for a probe."""
    tag, _, relative = read.partition(" ")
    if (root := _root(tag, resolved)) is None:
        return None
    root, relative = stored_start(relative, root)
    # Workers work out ".." from the text, where the system would first follow a link.
    return os.path.normpath(f"{root}/{relative}") if relative.startswith("..") else f"{root}/{relative}"


def _root(tag: str, resolved: Resolved) -> Path | str | None:
    return OWN_CODE if tag == "modelkiln" else os.sep if tag == probes.SYSTEM else resolved.roots.get(tag)


def recipe_code(recipe: Recipe[Any], session: Session) -> dict[str, str | None]:
    """The recipe's own source files, as reads. Workers report theirs."""
    files = {Path(inspect.getfile(cls)) for cls in type(recipe).__mro__[:-1]}
    own = [file.absolute() for file in files if file.absolute().is_relative_to(OWN_CODE)]
    return {f"modelkiln {os.path.relpath(file, OWN_CODE)}": session.memo.sha256(file) for file in own}


def fault_in_files(output: Path, receipt: Receipt, session: Session) -> str | None:
    """How the files on disk differ from the receipt, or None."""
    if not chunks.exists(output):
        return "the file is missing"
    if receipt.chunk_size is None and chunks.manifest_path(output).exists():
        return "a stale chunk manifest hides the file"
    if receipt.chunk_size is not None and output.exists():
        return "a whole file lies beside the chunks"
    for suffix, blob in receipt.files.items():
        path = output.with_name(output.name + suffix)
        which = path.name if suffix else "the file"
        try:
            if session.sha256(path) != blob.sha256:
                return f"{which} was {'cut short' if chunks.joined_size(path) < blob.size else 'edited'}"
        except KilnError:
            return f"{which} is missing" if suffix else "a chunk is missing or the manifest is damaged"
    if receipt.chunk_size is not None and set(chunks.chunks_beside(output)) != set(chunks.parts(output)):
        return "stale chunks lie beside it"
    return None


def require_intact(output: Path, receipt: Receipt, session: Session) -> None:
    if fault := fault_in_files(output, receipt, session):
        raise KilnError(f"does not match its receipt: {fault}", "Build or copy it again.", output)
