"""What is installed, which GPU there is, and the user's own preflight checks."""

import os
import subprocess
import sys

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.runtime.api import Api
from modelkiln.backends.tensorrt.runtime.cuda import present_gpu
from modelkiln.backends.tensorrt.runtime.plugins import module_places
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.workers.process import context

_LOAD_LIBRARY = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"


def installation(task: jobs.FindTensorRT) -> jobs.Installation:
    api = Api(task.package, task.loads_only)
    libraries = {os.fspath(path): path.stat().st_size for path in api.libraries()}
    return jobs.Installation(api.package, api.version, str(api.trt.__file__), libraries)


def module(task: jobs.FindModule) -> list[str]:
    return module_places(task.name)


def gpu(task: jobs.FindGpu) -> tuple[Json | None, str | None]:
    return present_gpu()


def preflight(task: jobs.RunPreflight) -> None:
    """Runs every check, so that one error lists all that is wrong with the machine."""
    failures = []
    for check in task.checks:
        words = list(check.words)
        context.progress(" ".join(words))
        command = [sys.executable, "-I", "-S", "-c", _LOAD_LIBRARY, *words] if check.library else words
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        if cause := _failure(command, {**os.environ, "PATH": path, **check.environment}):
            failures.append(f"{'library' if check.library else 'command'} {' '.join(words)}: {cause}")
    if failures:
        raise KilnError("\n  ".join(["a preflight check failed. Fix the machine or the check:", *failures]))


def _failure(command: list[str], environment: dict[str, str]) -> str | None:
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        return f"does not start ({error.strerror})"
    if not done.returncode:
        return None
    last_words = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace").rpartition("\n")[2]
    return last_words.removeprefix("OSError: ")[:300] or f"exit status {done.returncode}"
