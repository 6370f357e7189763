"""The build's side of a spawned job: a new interpreter that inherits its socket, and forks no workers or helpers.

This is how macOS runs every job. A forked child is reported unable to reach Metal's compiler there, and the kernel
may drop a socket that is closed while it is being passed to another process.
"""

import contextlib
import json
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from typing import IO

from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.errors import KilnError
from modelkiln.core.job import OWN_CODE, Json, Runtime, to_message
from modelkiln.workers.exits import exit_message, kill_group
from modelkiln.workers.process import bootstrap


def start_interpreter(
    runtime: Runtime, blob_cache: BlobCache, connection: socket.socket, log: IO[bytes], spawned: bool
) -> "subprocess.Popen[bytes]":
    """Start a server with its control socket, or a spawned job with its channel."""
    config = {
        "roots": {tag: os.fspath(folder) for tag, folder in runtime.roots.items()},
        "packages": dict(runtime.packages),
        "preload": to_message(runtime.preload),
        "affinity": runtime.affinity,
        "blob_cache": blob_cache.folder and os.fspath(blob_cache.folder),
        "spawned": spawned,
        "home": os.path.expanduser("~"),
        "package": os.fspath(OWN_CODE),
    }
    try:
        return subprocess.Popen(
            [runtime.python, "-B", bootstrap.__file__, str(connection.fileno()), json.dumps(config)],
            env=dict(runtime.environment),
            # A spawned job ends when this pipe closes, as it does when the build is killed.
            stdin=subprocess.PIPE if spawned else subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[connection.fileno()],
            start_new_session=True,
        )
    except OSError as error:
        raise KilnError(f"cannot run {runtime.python}: {error.strerror}", "Check MODELKILN_PYTHON.") from None


@contextlib.contextmanager
def supervised(process: "subprocess.Popen[bytes]") -> Iterator[socket.socket]:
    """Gives a socket that reports the job's start and end as a server would. The job ends with the block."""
    lifeline, reporting = socket.socketpair()

    def tell(message: Json) -> None:
        reporting.sendall(json.dumps(message).encode() + b"\n")

    def reap() -> None:
        with reporting:
            tell({"pid": process.pid})
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            kill_group(process.pid)  # whatever it started
            tell(exit_message(status, usage))

    assert process.stdin is not None
    with lifeline, process.stdin:
        (reaper := threading.Thread(target=reap, daemon=True)).start()
        try:
            yield lifeline
        finally:
            if process.returncode is None:
                kill_group(process.pid)
            reaper.join()
