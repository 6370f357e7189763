"""Ask an installed program about itself."""

import errno
import os
import signal
from collections.abc import Mapping, Sequence

from modelkiln.base.errors import KilnError, error_text
from modelkiln.core.memo import Watch

PROBE_SECONDS = 60


class ProbeStopped(KilnError):
    """A probe was killed or timed out. That says nothing about the program, so no fallback is chosen."""


def find_program(name: str, search_path: str, watch: Watch) -> str | None:
    """Like `which`, watching every place that could come to hold the program."""
    folders = [""] if os.sep in name else [folder for folder in search_path.split(os.pathsep) if folder]
    for folder in folders:
        path = os.path.abspath(os.path.join(folder, name))
        watch(path)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            if is_wrapper(path):
                watch(None)
            return path
    return None


def is_wrapper(path: str) -> bool:
    """Whether a program is a script or ccache, whose behaviour can change while the file does not."""
    with open(path, "rb") as file:
        return file.read(2) == b"#!" or "ccache" in os.path.basename(os.path.realpath(path))


def output_of(command: Sequence[str], environment: Mapping[str, str], stdin: str = "") -> str:
    """Run a program and return its output. A failure raises with the program's own error text."""
    import subprocess

    try:
        done = subprocess.run(
            command, env=environment, input=stdin.encode(), capture_output=True, timeout=PROBE_SECONDS
        )
    except OSError as error:
        fault = ProbeStopped if error.errno in (errno.ENOMEM, errno.EAGAIN, errno.EMFILE) else KilnError
        raise fault(f"{command[0]} does not start ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise ProbeStopped(f"{command[0]} gave no answer in {PROBE_SECONDS} s", "Check it, and run again.") from None
    if -done.returncode in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        raise ProbeStopped(f"{command[0]} was stopped by {signal.Signals(-done.returncode).name}", "Run again.")
    if done.returncode:
        text = error_text((done.stderr.strip() or done.stdout.partition(b"\0")[0]).decode(errors="replace"))
        raise KilnError(f"{command[0]} failed ({text or f'status {done.returncode}'})")
    return done.stdout.decode(errors="replace")
