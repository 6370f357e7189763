"""The state that the builds of one process share."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from modelkiln.base import chunks
from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.locks import LONGEST_WAIT
from modelkiln.core.job import Job, Result, Workers
from modelkiln.core.memo import Memo, Watch
from modelkiln.core.receipt import Environment, Receipt

T = TypeVar("T")
# The seconds for which a wait goes unreported.
QUIET_WAIT = 2


class Store(Protocol):
    """A cache of artifacts. No method raises: a store that fails is a store that misses."""

    name: str

    def candidates(self, base_key: str) -> Iterable[Receipt]:
        """The receipts filed under a base key. They differ in the compiler files that were read."""

    def fetch(self, sha256: str, destination: Path) -> bool:
        """Write the blob, and say whether it was there and had that hash."""

    def put(self, base_key: str, receipt: Receipt, files: Mapping[str, Path]) -> None:
        """File a receipt and its blobs, which `files` gives by SHA-256."""

    def close(self) -> None: ...


def print_line(line: str) -> None:
    try:
        line.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except UnicodeEncodeError:  # a file's name that is in another encoding
        line = line.encode("ascii", "backslashreplace").decode()
    sys.stdout.write(line + "\n")  # one write, so that threads do not mix their lines
    sys.stdout.flush()


@dataclass
class Session:
    # The host's environment variables and every MODELKILN_ setting. Workers never inherit it.
    variables: Mapping[str, str]
    workers: Workers
    blob_cache: BlobCache
    memo: Memo
    # Nearest first.
    stores: Sequence[Store]
    # Held while a base key is compiled, so that another build waits for the result.
    # It takes the key, a function that gets the holder's name during a wait, and `patience`.
    claim: Callable[[str, Callable[[str], None], float], AbstractContextManager[None]]
    # The seconds for which to wait for another process.
    patience: float = LONGEST_WAIT
    # Those of the variables that choose tools and come from build files. PATH is what precedes the shell's.
    chosen: Mapping[str, str] = field(default_factory=dict)
    # The variables for the user's own code: SCons's env["ENV"], or those of --env.
    environment: Environment = field(default_factory=dict)
    report: Callable[[str], None] = print_line
    # Whether to show what users' scripts print.
    verbose: bool = False
    # How often the user has asked to stop, for front ends whose builds run outside the main thread.
    interrupts: Callable[[], int] = field(default=lambda: 0)
    # Whether the build tool's own records show a file to be a target that it built, with any builder.
    was_built: Callable[[Path], bool] = field(default=lambda path: False)

    def remember(self, name: str, compute: Callable[[Watch], T]) -> T:
        return self.memo.remember(name, compute)

    def run(self, job: Job[Result]) -> Result:
        """Run a job that belongs to no artifact."""
        import tempfile

        with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
            return self.workers.run(job, Path(scratch), self.reporting_waits()).result

    def reporting_waits(self) -> Callable[[str], None]:
        """A `tick` for work that belongs to no artifact. It says once what each long wait is for."""
        started, said = time.monotonic(), set[str]()

        def tick(status: str) -> None:
            if status.startswith("waiting") and status not in said and time.monotonic() - started > QUIET_WAIT:
                said.add(status)
                self.report(f"modelkiln: {status}")

        return tick

    def sha256(self, path: Path) -> str:
        """The hash of a source or an artifact, chunked or not."""
        files = chunks.parts(path)

        def compute(watch: Watch) -> str:
            for file in files:
                watch(file)
            return chunks.joined_sha256(path)

        return self.remember(f"joined {len(files)} {os.fspath(files[0].absolute())}", compute)

    def close(self) -> None:
        self.workers.close()
        self.memo.save()
        for store in self.stores:
            store.close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
