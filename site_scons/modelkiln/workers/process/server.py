"""Do the imports once, then fork a child for each job.

The server runs no job itself, so no state passes from one job to the next. It has a session of its own, so that it
survives a kill of the build just long enough to kill every child's process group.
"""

import contextlib
import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.errors import KilnError
from modelkiln.core.job import OWN_CODE, Json, from_message
from modelkiln.workers.exits import exit_message, kill_group
from modelkiln.workers.process import child, context
from modelkiln.workers.process.tracer import Tracer

PR_SET_PDEATHSIG = 1
# Kills its process group once the build has gone. A thread could not, as hung native code may hold the GIL.
_GUARD = "import os; os.read(0, 1); os.killpg(0, 9)"


def serve(descriptor: int, config: Json) -> None:
    """Run a server on the control socket `descriptor`, or a spawned job on that channel."""
    os.set_inheritable(descriptor, False)
    if config["spawned"]:
        context.may_fork = False
        os.posix_spawn(sys.executable, [sys.executable, "-I", "-S", "-c", _GUARD], os.environ)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    failure = _pin(config["affinity"])
    context.blob_cache = BlobCache(config["blob_cache"] and Path(config["blob_cache"]))
    roots = {**config["roots"], "modelkiln": str(OWN_CODE)}
    context.tracer = Tracer(roots, config["packages"], context.blob_cache, config["home"])
    context.tracer.install()
    if config["spawned"]:
        child.run_job(descriptor, sys.stderr.fileno(), failure)
    control = socket.socket(fileno=descriptor)
    if config["preload"] and failure is None:
        failure = _preload(config["preload"], control)
    _Server(control, failure).run()
    os._exit(0)


def _pin(cores: list[int]) -> Json | None:
    try:
        if cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cores)
    except (OSError, OverflowError):
        usable = sorted(os.sched_getaffinity(0))
        return child.describe(
            KilnError(f"the affinity {cores} names no core that is usable here", f"Choose from {usable}.")
        )
    return None


def _preload(task: Json, control: socket.socket) -> Json | None:
    # A hung preload cannot notice that the build has gone, so another process watches for it.
    finished, finishing = os.pipe()
    if (guard := os.fork()) == 0:
        os.close(finishing)
        hangup = select.poll()
        hangup.register(control, select.POLLHUP)
        hangup.register(finished, select.POLLIN)
        if control.fileno() in dict(hangup.poll()):
            os.killpg(0, signal.SIGKILL)
        os._exit(0)
    gc.disable()
    try:
        from_message(task).run()
        return None
    except BaseException as error:
        return {**child.describe(error), "refusal": False}
    finally:
        os.close(finishing)
        os.close(finished)
        os.waitpid(guard, 0)
        gc.freeze()  # children then neither scan nor copy the preloaded objects
        gc.enable()


class _Server:
    def __init__(self, control: socket.socket, preload_failure: Json | None) -> None:
        self._control, self._preload_failure = control, preload_failure
        # For each child, the socket on which its fate is reported. The build closes it to have the child killed.
        self._lifelines: dict[int, socket.socket] = {}
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._prctl = getattr(ctypes.CDLL(None), "prctl", None)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        accepting = True
        while accepting or self._lifelines:
            watched = [self._wakeup, *self._lifelines.values(), *([self._control] if accepting else [])]
            ready = select.select(watched, [], [])[0]
            if self._wakeup in ready:
                self._wakeup.recv(4096)
            for pid, lifeline in list(self._lifelines.items()):
                if lifeline in ready:
                    kill_group(pid)
                self._reap(pid, wait=lifeline in ready)
            if self._control in ready:
                accepting = self._accept()

    def _accept(self) -> bool:
        _, descriptors, _, _ = socket.recv_fds(self._control, 1, 3)
        if not descriptors:
            return False
        channel, lifeline, log = descriptors
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            self._die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for other in (self._control, self._wakeup, self._waker, *self._lifelines.values()):
                other.close()
            os.close(lifeline)
            os.set_inheritable(channel, False)
            child.run_job(channel, log, self._preload_failure)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        os.close(channel)
        os.close(log)
        self._lifelines[pid] = socket.socket(fileno=lifeline)
        self._tell(pid, {"pid": pid})
        return True

    def _die_with_parent(self) -> None:
        """Have the child killed with its server, or it could write into the next build's folder."""
        if self._prctl is not None:
            self._prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def _reap(self, pid: int, wait: bool) -> None:
        ended, status, usage = os.wait4(pid, 0 if wait else os.WNOHANG)
        if ended:
            kill_group(pid)  # whatever it started
            self._tell(pid, exit_message(status, usage))
            self._lifelines.pop(pid).close()

    def _tell(self, pid: int, message: Json) -> None:
        with contextlib.suppress(OSError):
            self._lifelines[pid].sendall(json.dumps(message).encode() + b"\n")
