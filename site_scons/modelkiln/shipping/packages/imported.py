"""The recipe that copies an artifact out of a package, in place of compiling it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import bounded_wait, jobs
from modelkiln.backends.tinygrad.recipes.common import TinygradRecipe
from modelkiln.backends.tinygrad.recipes.harden import rewriting_host
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base.files import sha256_stream
from modelkiln.base.paths import display_path
from modelkiln.core import freshness
from modelkiln.core.hidden import VARIABLE
from modelkiln.core.job import Json, Runtime
from modelkiln.core.outputs import staged_others
from modelkiln.core.receipt import NEEDS_HARDWARE, Check, Receipt
from modelkiln.core.recipe import Recipe, Resolved
from modelkiln.core.requirements import BOUNDED_WAIT
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace
from modelkiln.shipping.archive import Refused
from modelkiln.shipping.packages import match, starpilot
from modelkiln.shipping.packages.check import Checked, checked_once, container_of
from modelkiln.shipping.packages.manifest import ARTIFACTS, STARPILOT, Manifest
from modelkiln.shipping.packages.refusal import refusing


def import_of(recipe: Recipe[Any], root: Path, package: Path, trusted_keys: Path | None) -> "ImportRecipe":
    assert isinstance(recipe, TinygradRecipe)
    return ImportRecipe(
        output=recipe.output,
        chunk_size=recipe.chunk_size,
        budget=recipe.budget,
        original=recipe,
        target=recipe.target,
        root=root,
        package=package,
        trusted_keys=trusted_keys,
    )


@dataclass(frozen=True, kw_only=True)
class _Matched(Resolved):
    checked: Checked
    manifest: Manifest
    wanted: match.Wanted
    # Where the waits are to be bounded, the worker that does it.
    runtime: Runtime | None


@dataclass(frozen=True, kw_only=True)
class ImportRecipe(Recipe[_Matched]):
    backend = "tinygrad"
    made = "imported"
    cacheable = False

    original: TinygradRecipe
    target: Target
    # The checkout, to which a version 1 package's paths are relative.
    root: Path
    package: Path
    trusted_keys: Path | None = None

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.original.kind

    @property
    def other_outputs(self) -> tuple[Path, ...]:
        return self.original.other_outputs

    def as_stored(self) -> "ImportRecipe":
        return dataclasses.replace(self, original=self.original.as_stored())

    def resolve(self, session: Session) -> _Matched:
        """Match the package against this checkout. Every run does so, even one with nothing to copy."""
        name, checked = self.output.name, checked_once(self.package, self.trusted_keys, session)
        self.original.keep_arguments(session)
        wanted = match.wanted_by(dataclasses.replace(self.original, target=self.target), session)
        with refusing(self.package, checked.manifest["version"]):
            manifest = checked.part(name)
            if manifest.version == STARPILOT:
                starpilot.require_match(name, manifest, wanted, self.root, checked.edits, session)
            else:
                match.require_match(name, manifest.receipts[name], wanted, checked.edits, session)
            # A version 1 command says "--out-of-band" for both frames and arena.
            if manifest.version == STARPILOT and checked.containers[name] != self.original.container:
                raise Refused(
                    f"{name} is in the {checked.containers[name]} container, not {self.original.container} "
                    f'(container="{checked.containers[name]}" would take it)'
                )
        facts = {**wanted.facts, **wanted.tree.facts, "package manifest": checked.manifest_sha256}
        facts |= {"package signer": checked.signer or "unchecked"}
        runtime = None
        if self.target.bounded_wait is not None:
            host = rewriting_host(self.target.compiler_tree, self.target.python, session)
            facts["toolchain clang"], runtime = host.facts["toolchain clang"], host.runtime
        roots = {**wanted.roots, **(runtime.roots if runtime else {})}
        return _Matched(
            facts, wanted.sources, roots, checked=checked, manifest=manifest, wanted=wanted, runtime=runtime
        )

    def compile(self, resolved: _Matched, work: Workspace) -> Json:
        checked, manifest, name = resolved.checked, resolved.manifest, self.output.name
        container = self._copy(manifest, name, work.artifact)
        for output, staged in zip(self.other_outputs, staged_others(self, work), strict=True):
            with refusing(self.package, manifest.version):
                other = checked.part(output.name)
                if other.artifacts[output.name].sha256 not in manifest.receipts[name].details.get("other_outputs", ()):
                    raise Refused(f"{output.name} and {name} come from two runs")
            self._copy(other, output.name, staged)
        details: Json = {"target": self.target.name, "device": self.target.device, "container": container}
        if receipt := manifest.receipts.get(name):
            details = dict(receipt.details)
            # What the device read ties the artifact to this tree, for `why` and for release checks.
            for read in receipt.reads:
                tag, _, path = read.partition(" ")
                if tag == VARIABLE or (tag in resolved.roots and not resolved.wanted.is_the_devices(tag, path)):
                    work.reads[read] = freshness.present(read, resolved, work.session)
        details["package"] = {
            "version": manifest.version,
            "manifest_sha256": checked.manifest_sha256,
            "original_sha256": manifest.artifacts[name].sha256,
            "device_key": receipt.key.digest if receipt else None,
            "signer": checked.signer,
            "attested_edits": sorted(checked.edits),
        }
        if resolved.runtime is not None and (timeout := self.target.bounded_wait):
            task = jobs.Harden(
                work.artifact, display_path(self.output), self.target.device, timeout, self.target.device
            )
            details["bounded_wait"] = bounded_wait.harden_staged(work, resolved.runtime, task)
        return details

    def verify(self, resolved: _Matched, work: Workspace, details: Json) -> Sequence[Check]:
        signer, receipt = details["package"]["signer"], resolved.manifest.receipts.get(self.output.name)
        trust = f"signed by {signer}" if signer else "no signature was asked for"
        checks = [
            Check("package", "passed", f"hashes, sources and options match {display_path(self.package)}; {trust}")
        ]
        if receipt is None:
            note = "a version 1 package records no check, and it has not run here"
            checks.append(Check("outputs", "not run", note, gap=NEEDS_HARDWARE))
        else:
            theirs = [check for check in receipt.checks if check.name not in (BOUNDED_WAIT, "package")]
            checks += [dataclasses.replace(check, note=f"{check.note} (as packaged)") for check in theirs]
        if resolved.runtime is not None:
            # First, so that the build's line says so if the waits that were to be bounded are not.
            checks.insert(0, bounded_wait.check_staged(work, resolved.runtime, details["bounded_wait"]))
        return checks

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        return dataclasses.replace(self.original, target=self.target).recheck(receipt, work)

    def _copy(self, manifest: Manifest, name: str, place: Path) -> str:
        """Copy the artifact and check the copy, as the package may have changed since its check."""
        from modelkiln.shipping.archive import open_package

        with refusing(self.package, manifest.version):
            with open_package(self.package) as entries:
                for suffix, blob in manifest.files_of(name).items():
                    entry, digest = entries.get(ARTIFACTS + name + suffix), None
                    if entry is not None and entry.size == blob.size:
                        with entry.open() as source, open(f"{place}{suffix}", "wb") as copy:
                            digest = sha256_stream(source, copy)
                    if digest != blob.sha256:
                        raise Refused(f"{ARTIFACTS}{name}{suffix} was swapped between its check and its copy")
            with open(place, "rb") as staged:
                return container_of(staged, manifest, name)
