"""What a command shows while it works: a progress bar on a terminal, and with --verbose a line for each job."""

import contextlib
import dataclasses
import importlib.util
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from modelkiln.base.errors import printable
from modelkiln.base.quantities import format_size
from modelkiln.core.job import Finished, Job, Result, Workers
from modelkiln.core.session import Session

# A job that ends sooner shows no bar.
BAR_DELAY_SECONDS = 1
_COUNTED, _UNCOUNTED = "{desc} |{bar}| {elapsed}", "{desc} ... {elapsed}"
_COUNT = re.compile(r"(\d+) of (\d+)")


def with_progress(session: Session, verbose: bool, quiet: bool, as_json: bool) -> Session:
    """The session as the flags want it. With JSON on standard output, all other lines go to standard error."""
    has_bar = not quiet and sys.stderr.isatty() and importlib.util.find_spec("tqdm") is not None

    def report(line: str) -> None:
        with _without_bars() if has_bar else contextlib.nullcontext():
            _note(line) if as_json else session.report(line)

    workers = _Shown(session.workers, verbose, has_bar) if verbose or has_bar else session.workers
    return dataclasses.replace(session, workers=workers, report=(lambda line: None) if quiet else report)


def _note(line: str) -> None:
    sys.stderr.write(line + "\n")


def _without_bars() -> Any:
    from tqdm import tqdm

    return tqdm.external_write_mode()


@dataclasses.dataclass
class _Shown:
    """Workers whose jobs the user can follow."""

    inner: Workers
    verbose: bool
    has_bar: bool

    def run(
        self, job: Job[Result], scratch: Path, tick: Callable[[str], None], installed: Mapping[str, str] | None = None
    ) -> Finished[Result]:
        started, artifact = time.monotonic(), getattr(job.task, "artifact", None)
        prefix = printable(f"{artifact.name}: ") if isinstance(artifact, Path) else ""
        with _bar(prefix, tick) if self.has_bar else contextlib.nullcontext(tick) as shown:
            finished = self.inner.run(job, scratch, shown, installed)
        if self.verbose:
            with _without_bars() if self.has_bar else contextlib.nullcontext():
                _note(
                    f"{prefix}{job.task.doing} took {time.monotonic() - started:.1f} s, "
                    f"{finished.cpu_seconds:.1f} s of CPU and {format_size(finished.peak_memory)}"
                )
        return finished

    @contextlib.contextmanager
    def reserve(
        self, memory: int, device: str | None, tick: Callable[[str], None], is_timing: bool = False
    ) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            with _bar("", tick) if self.has_bar else contextlib.nullcontext(tick) as shown:
                held.enter_context(self.inner.reserve(memory, device, shown, is_timing))
            yield

    def retire(self) -> None:
        self.inner.retire()

    def close(self) -> None:
        self.inner.close()


@contextlib.contextmanager
def _bar(prefix: str, tick: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """Gives `tick` with a bar that follows its status, such as "compiling, kernel 12 of 58"."""
    from tqdm import tqdm

    with tqdm(delay=BAR_DELAY_SECONDS, leave=False, miniters=0, dynamic_ncols=True, bar_format=_UNCOUNTED) as bar:

        def shown(status: str) -> None:
            count = _COUNT.search(status)
            bar.n, bar.total = (int(count[1]), max(map(int, count.groups()))) if count else (0, None)
            bar.desc, bar.bar_format = prefix + printable(status), _COUNTED if count else _UNCOUNTED
            bar.update(0)
            tick(status)

        yield shown
