"""The folder in which one artifact is made, beside its destination so that a rename can publish it."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.locks import locked
from modelkiln.base.paths import display_path
from modelkiln.core.job import Job, Json, Result
from modelkiln.core.session import Session

PROGRESS_SECONDS = 20


class SourcesChanged(Exception):
    """A source changed during the build, so it must start again."""


class Workspace:
    def __init__(self, output: Path, folder: Path, session: Session) -> None:
        self.output, self.folder, self.session = output, folder, session
        self.artifact = folder / "out" / output.name
        # For anything else. It is also the temporary folder of the workers.
        self.scratch = folder / "scratch"
        self.reads: dict[str, str | None] = {}
        # Figures for the receipt that vary from build to build, and so stay out of its details.
        self.cost: Json = {}
        # The software that the key describes, which warm workers must have loaded.
        self.installed: dict[str, str] = {}
        self.cpu_seconds, self.peak_memory = 0.0, 0
        self._started = self._reported = time.monotonic()
        self._interrupts = session.interrupts()

    def companion(self, suffix: str) -> Path:
        """Where to write a file that is published, and cached, as `<artifact><suffix>`."""
        return self.artifact.with_name(self.artifact.name + suffix)

    def run(self, job: Job[Result]) -> Result:
        finished = self.session.workers.run(job, self.scratch, self.tick, self.installed)
        self.cpu_seconds += finished.cpu_seconds
        self.peak_memory = max(self.peak_memory, finished.peak_memory)
        if any(self.reads.setdefault(name, seen) != seen for name, seen in finished.reads.items()):
            raise SourcesChanged
        return finished.result

    def tick(self, status: str) -> None:
        """Call this often while waiting: it gives progress on long steps, and stops on Ctrl-C."""
        if self.interrupted:
            raise KilnError("interrupted", "Run the build again to finish it.")
        if time.monotonic() - self._reported >= PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self.session.report(f"{display_path(self.output)}: {status} ({self.seconds:.0f} s)")

    @property
    def interrupted(self) -> bool:
        return self.session.interrupts() != self._interrupts

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def clear(self) -> None:
        self.reads.clear()
        self.cost.clear()
        for folder in (self.artifact.parent, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)


def staging_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.kiln-tmp")


@contextlib.contextmanager
def workspace(output: Path, session: Session, folder: Path | None = None) -> Iterator[Workspace]:
    """Lock and clear an artifact's staging folder. Its name is fixed, so builds of one target take turns."""
    work = Workspace(output, folder or staging_folder(output), session)

    def waiting(holder: str) -> None:
        work.tick(f"waiting for another build of this file, by {holder}")

    with locked(work.folder, folder=True, waiting=waiting, patience=session.patience):
        try:
            work.clear()
            yield work
        finally:
            shutil.rmtree(work.folder, ignore_errors=True)
