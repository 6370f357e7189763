"""The recipe of `modelkiln harden`: an artifact from anywhere, with its host waits bounded."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modelkiln.backends.tinygrad.constants import DEFAULT_SECONDS, HOST_DEVICES, nanoseconds
from modelkiln.backends.tinygrad.recipes import bounded_wait, jobs
from modelkiln.backends.tinygrad.recipes.host import Host, find_host
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json, Runtime
from modelkiln.core.key import option_facts
from modelkiln.core.receipt import Check, Receipt, read_receipt
from modelkiln.core.recipe import Recipe, Resolved
from modelkiln.core.requirements import BOUNDED_WAIT
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace


def rewriting_host(compiler_tree: Path | str | None, python: Path | str | None, session: Session) -> Host:
    """The tools for the rewrite: the artifact's tinygrad and clang. It needs no GPU."""
    target = Target("cpu", settings={"DEV": "CPU:CLANG"}, compiler_tree=compiler_tree, python=python)
    return find_host(target, session)


@dataclass(frozen=True, kw_only=True)
class HardenRecipe(Recipe[Resolved]):
    kind = "hardened"
    backend = "tinygrad"
    made = "written"
    cacheable = False  # its receipt draws on the original's, which is in no key

    source: Path
    timeout: float = DEFAULT_SECONDS
    expected_device: str | None = None
    expected_captures: int | None = None
    compiler_tree: Path | None = None
    python: Path | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        nanoseconds(self.timeout, "--timeout")

    def resolve(self, session: Session) -> Resolved:
        host = rewriting_host(self.compiler_tree, self.python, session)
        options = {"timeout": self.timeout, "device": self.expected_device, "captures": self.expected_captures}
        facts = option_facts(options)
        facts |= {"toolchain clang": host.facts["toolchain clang"], **host.interpreter.facts(), **host.tree.facts}
        return Resolved(facts, {"artifact": self.source}, host.runtime.roots)

    def compile(self, resolved: Resolved, work: Workspace) -> Json:
        from modelkiln.pickles.scan import scan_file

        found = scan_file(self.source)
        chunks.joined_sha256(self.source, copy_to=work.artifact)
        original = self._original(work.session)
        details = dict(original.details) if original else {"container": found.layout.container}
        device = details.get("device") or min(found.devices - HOST_DEVICES, default="CPU")
        expected = (self.expected_device, self.expected_captures)
        task = jobs.Harden(work.artifact, display_path(self.source), device, self.timeout, *expected)
        report = bounded_wait.harden_staged(work, self._runtime(work), task)
        return {**details, "device": device, "bounded_wait": report}

    def verify(self, resolved: Resolved, work: Workspace, details: Json) -> Sequence[Check]:
        original = self._original(work.session)
        earlier = [check for check in (original.checks if original else ()) if check.name != BOUNDED_WAIT]
        inherited = [replace(check, note=f"before the rewrite: {check.note}") for check in earlier]
        return [bounded_wait.check_staged(work, self._runtime(work), details["bounded_wait"]), *inherited]

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        return [bounded_wait.check_staged(work, self._runtime(work), receipt.details["bounded_wait"])]

    def _runtime(self, work: Workspace) -> Runtime:
        return rewriting_host(self.compiler_tree, self.python, work.session).runtime

    def _original(self, session: Session) -> Receipt | None:
        """The source's receipt, if it has one that is about these bytes."""
        receipt = None
        with contextlib.suppress(KilnError):
            receipt = read_receipt(self.source)
        if receipt is None or receipt.artifact.sha256 != session.sha256(self.source):
            return None
        if failed := [check.name for check in receipt.checks if check.status == "failed"]:
            raise KilnError(f"failed its {failed[0]} check", "Build it again.", self.source)
        return receipt
