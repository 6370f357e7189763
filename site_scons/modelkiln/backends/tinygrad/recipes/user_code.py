"""The base class of the recipes that run only the user's own code: scripts, and tests of artifacts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes.common import TinygradRecipe, TinygradResolved
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.core import printed
from modelkiln.core.job import MEGABYTE, Job, Result, Task
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class UserCodeRecipe(TinygradRecipe):
    libraries = ("numpy", "onnx", "onnxruntime")

    # The top of the project, where the code runs.
    folder: Path

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target.name in ("cpu-hcq", "qcom-ir3"):
            cause = f"a {self.kind} cannot run on the {self.target.name} target"
            raise KilnError(cause, "Use another.", self.output)
        object.__setattr__(self, "target", replace(self.target, driver="scripts"))

    def spec(self, session: Session) -> Any:
        return None

    def memory(self, session: Session) -> int:
        return 400 * MEGABYTE + 5 * sum(chunks.joined_size(path) for path in self.sources(session).values())

    def _run_user_job(
        self, resolved: TinygradResolved, work: Workspace, task: Task[Result], log: Path | None = None
    ) -> Result:
        # No warm server: scripts set variables before they import tinygrad.
        roots = {**self.import_roots(), "compiler": resolved.host.tree.folder}
        runtime = replace(resolved.host.runtime, preload=None)
        job = Job(runtime, task, resolved.memory, self.device, roots, log=log, variables_are_settings=True)
        return work.run(self._for_users_code(job, resolved.host, work.session))

    @contextlib.contextmanager
    def _keeping_output(self, work: Workspace) -> Iterator[Path]:
        """Gives the log for the job that writes the artifact. It is shown on request, even after a failure."""
        log = work.folder / "printed"
        try:
            yield log
            printed.keep(log, work.artifact, work.session)
        finally:
            printed.show(log, self.output, work.session)
