"""On the device: run a package's artifacts before and after an edit to the runtime, and add the evidence to it."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.host import find_host
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base.documents import canonical
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import Job, Json
from modelkiln.core.pipeline import naming
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace, workspace
from modelkiln.shipping.archive import MANIFEST, Refused, open_package
from modelkiln.shipping.packages import evidence, match, starpilot
from modelkiln.shipping.packages.check import SIGNATURE_SUFFIX, check_package
from modelkiln.shipping.packages.manifest import ARTIFACTS, STARPILOT, Manifest, manifest_from
from modelkiln.shipping.packages.record import signed
from modelkiln.shipping.packages.refusal import refusing
from modelkiln.shipping.packages.writer import staged_package


def attest(
    package: Path, before: Path, tools: Target, trusted_keys: Path | None, key: Path | None, session: Session
) -> str:
    """Add evidence to a package. `before` is the tree that built it, and `tools` has the edited one."""
    checked = check_package(package, trusted_keys)
    manifest = manifest_from(checked.manifest)
    old_tools = dataclasses.replace(tools, compiler_tree=before)
    if differing := _edits(manifest, old_tools, session):
        raise KilnError(f"did not build this package ({min(differing)} differs)", "Name the tree that did.", before)
    if not (edits := _edits(manifest, tools, session)):
        raise KilnError("already matches the compiler tree, so it needs no evidence.", subject=package)
    with (
        refusing(package),
        open_package(package) as entries,
        tempfile.TemporaryDirectory(prefix="modelkiln-") as folder,
    ):
        if compiler_files := [path for path in edits if not match.is_runtime(path)]:
            raise Refused(f"{compiler_files[0]} is no runtime file, so equal outputs would prove nothing")
        if MANIFEST + SIGNATURE_SUFFIX in entries and key is None:
            raise KilnError("is signed, so its evidence must be too", "Give --sign KEY.", package)
        hashes: tuple[Json, Json] = ({}, {})
        for name in manifest.artifacts:
            with naming(package), workspace(Path(folder, name), session) as work:
                with entries[ARTIFACTS + name].open() as source, open(work.artifact, "wb") as copy:
                    shutil.copyfileobj(source, copy)
                for found, each in zip(hashes, (old_tools, tools), strict=True):
                    found[name] = _run(work, _target(manifest, name, each))
        stored = evidence.evidence_document(checked.manifest_sha256, edits, *hashes)
        evidence.accepted_edits(stored, manifest, checked.manifest_sha256)
        kept = [entry for name, entry in entries.items() if name.startswith((MANIFEST, ARTIFACTS))]
        with staged_package(package, [*kept, *signed(evidence.NAME, canonical(stored), key)], key, session) as staged:
            if check_package(staged, trusted_keys).manifest_sha256 != checked.manifest_sha256:
                raise Refused("it changed while its artifacts ran")
    return (
        f"{display_path(package)}: outputs on inputs A, B, A are the same before and after the edit to "
        f"{', '.join(edits)}"
    )


def _edits(manifest: Manifest, tools: Target, session: Session) -> match.Edits:
    tree = match.tree_of(tools, session)
    if manifest.version == STARPILOT:
        return starpilot.tree_edits(manifest, tree.folder, session)
    each = (match.tree_edits(receipt, tree, session) for receipt in manifest.receipts.values())
    return {path: pair for edits in each for path, pair in edits.items()}


def _target(manifest: Manifest, name: str, tools: Target) -> Target:
    """The settings that the artifact was built with."""
    is_own = manifest.version != STARPILOT
    facts = manifest.receipts[name].key.facts if is_own else starpilot.parse_command(manifest.commands[name])
    settings = {fact.removeprefix("setting "): value for fact, value in facts.items() if fact.startswith("setting ")}
    target = "qcom-ir3" if "IR3" in settings.get("DEV", "") else "qcom"
    return Target(target, settings=settings, compiler_tree=tools.compiler_tree, python=tools.python)


def _run(work: Workspace, target: Target) -> list[str]:
    work.reads.clear()  # the two trees differ on purpose
    task = jobs.HashOutputs(work.artifact, evidence.INPUTS)
    return work.run(Job(find_host(target, work.session).runtime, task, device=target.device))
