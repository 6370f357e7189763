"""What a job's function can ask of the build that started it."""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.base.blob_cache import BlobCache
from modelkiln.core.job import Json
from modelkiln.workers.process.tracer import Tracer

if TYPE_CHECKING:
    from modelkiln.workers.process.activity import Activity
    from modelkiln.workers.process.variables import Variables

# The server sets these. Outside a worker the calls below do nothing.
blob_cache = BlobCache(None)
tracer: Tracer | None = None
channel: socket.socket | None = None
# Set in a job that runs the user's code.
activity: "Activity | None" = None
variables: "Variables | None" = None
# A folder that the jobs of one artifact share.
scratch = Path()
# False in a spawned job.
may_fork = True
# Closed when the job's function ends.
cleanup = contextlib.ExitStack()


def send(message: Json) -> None:
    if channel is not None:
        channel.sendall(json.dumps(message).encode() + b"\n")


def receive() -> Json:
    assert channel is not None
    with channel.makefile("rb") as lines:  # the build sends one message and then waits, so none is lost
        message: Json = json.loads(lines.readline())
    return message


def progress(status: str) -> None:
    """Say how far the job is, such as "kernel 12 of 58". The build shows it on long jobs."""
    send({"progress": status})


@contextlib.contextmanager
def spare_cores() -> Iterator[Callable[[int], int]]:
    """Gives `borrow(wanted)`, which returns how many idle cores this job may add until the block ends."""

    def borrow(wanted: int) -> int:
        if channel is None or wanted < 1:
            return 0
        send({"borrow": wanted})
        return int(receive()["cores"])

    try:
        yield borrow
    finally:
        send({"repay": True})


def noting_installed_imports() -> contextlib.AbstractContextManager[None]:
    """For a block that runs the user's code; see the tracer's method."""
    return tracer.noting_installed_imports() if tracer else contextlib.nullcontext()
