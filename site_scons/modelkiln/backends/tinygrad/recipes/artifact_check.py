"""The recipe of a user's test of several artifacts. Its output is a record of the files that passed."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.common import TinygradResolved
from modelkiln.backends.tinygrad.recipes.user_code import UserCodeRecipe
from modelkiln.base import chunks
from modelkiln.base.documents import canonical, parse_object, read_small
from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json
from modelkiln.core.receipt import Check, Receipt, receipt_path
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace

FORMAT, VERSION = "modelkiln artifact check", 1


@dataclass(frozen=True, kw_only=True)
class CheckRecipe(UserCodeRecipe):
    kind = "check"
    made = "checked"

    artifacts: tuple[Path, ...]
    test: tuple[Path, str]

    def __post_init__(self) -> None:
        # A test compiles nothing that could be bounded, and it runs under the settings of any target.
        object.__setattr__(self, "target", replace(self.target, bounded_wait=None))
        super().__post_init__()
        if not self.artifacts:
            raise KilnError("has no artifact to test", "Give those that the builders returned.", self.output)
        if self.output in (*self.artifacts, self.test[0]):
            raise KilnError("is also one of the files that it tests", "Give the check a name of its own.", self.output)

    def options(self) -> Mapping[str, Any]:
        return {"test": f"{self.test[0].name}:{self.test[1]}", "artifacts": list(self._names())}

    def sources(self, session: Session) -> Mapping[str, Path]:
        chunks.parts(self.test[0])
        return {f"artifact {number}": path for number, path in enumerate(self.artifacts, 1)}

    def import_roots(self) -> Mapping[str, Path]:
        return {"script": self.test[0].parent, "project": self.folder}

    def compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        with self._keeping_output(work) as log:
            try:
                self._run_user_job(resolved, work, jobs.CheckTogether(self.folder, self.artifacts, self.test), log)
            except CheckFailed:
                self._withdraw_earlier_pass()
                raise
            hashes = {name: work.session.sha256(path) for name, path in self._names().items()}
            record = {"format": FORMAT, "version": VERSION, "test": self.options()["test"], "artifacts": hashes}
            work.artifact.write_bytes(canonical(record))
        return {"target": self.target.name, "device": self.target.device}

    def verify(self, resolved: TinygradResolved, work: Workspace, details: Json) -> Sequence[Check]:
        names = ", ".join(path.name for path in self.artifacts)
        return [Check("test", "passed", f"the project's own {self.options()['test']}, on {names}")]

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        checks = super().recheck(receipt, work)
        self._run_user_job(self.resolve(work.session), work, jobs.CheckTogether(self.folder, self.artifacts, self.test))
        return checks

    def _withdraw_earlier_pass(self) -> None:
        """Remove a record that vouches for these very files. One of other files stays, as a release refuses it."""
        with contextlib.suppress(KilnError):
            if not untested_files(self.output):
                self.output.unlink()
                receipt_path(self.output).unlink(missing_ok=True)

    def _names(self) -> dict[str, Path]:
        return {os.path.relpath(path, self.output.parent): path for path in self.artifacts}


def untested_files(record: Path) -> list[KilnError]:
    """An error for each file that a check's record names, and that is missing or is not the one that passed."""
    name = display_path(record)
    stored = parse_object(read_small(record), name)
    if (stored.get("format"), stored.get("version")) != (FORMAT, VERSION) or not isinstance(
        stored.get("artifacts"), dict
    ):
        raise KilnError(f"is no record of a check in version {VERSION}", "Upgrade modelkiln, or build it again.", name)
    faults = []
    for relative, sha256 in stored["artifacts"].items():
        path = Path(os.path.normpath(record.parent / relative))
        if not chunks.exists(path):
            faults.append(KilnError(f"tested {display_path(path)}, which is missing", "Ship that file too.", name))
        elif chunks.joined_sha256(path) != sha256:
            faults.append(KilnError(f"tested another {display_path(path)}", "Build the check again.", name))
    return faults
