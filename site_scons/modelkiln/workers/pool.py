"""The build's side of the workers: a warm server for each runtime, or with `spawn` a new interpreter for each job."""

import dataclasses
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from modelkiln.base.blob_cache import BlobCache
from modelkiln.core.job import MEGABYTE, Finished, Job, Result, Runtime
from modelkiln.workers.limits import Limits
from modelkiln.workers.spawn import start_interpreter, supervised
from modelkiln.workers.watch import Watcher

# A job that expects more starts cold and leaves no server behind. Idle servers would add about 150 MB to its build's
# peak, and save it a second or two.
LARGEST_WARM_JOB = 400 * MEGABYTE


class WorkerPool:
    def __init__(self, limits: Limits, blob_cache: BlobCache, timeout: float, debug: bool, spawn: bool = False) -> None:
        self._limits, self._blob_cache, self._timeout, self._debug = limits, blob_cache, timeout, debug
        self._spawn = spawn
        self._warm: dict[str, _Server] = {}
        self._retired: list[_Server] = []
        self._lock = threading.RLock()
        _keep_exit_statuses()

    def run(
        self, job: Job[Result], scratch: Path, tick: Callable[[str], None], installed: Mapping[str, str] | None = None
    ) -> Finished[Result]:
        if job.memory > LARGEST_WARM_JOB:
            job = dataclasses.replace(job, runtime=dataclasses.replace(job.runtime, preload=None))
        admitted = self._limits.admit(job.memory, job.device, tick, job.shares_device, job.is_timing)
        with (
            nullcontext() if job.reserved else admitted,
            open(job.log, "w+b") if job.log else tempfile.TemporaryFile(dir=scratch) as log,
        ):
            if self._spawn:
                return self._run_spawned(job, scratch, tick, log)
            channel, their_channel = socket.socketpair()
            lifeline, their_lifeline = socket.socketpair()
            with channel, lifeline:
                with their_channel, their_lifeline, self._lock:
                    server = self._server_for(job.runtime, installed or {}, log)
                    server.submit([their_channel.fileno(), their_lifeline.fileno(), log.fileno()])
                watcher = Watcher(job, channel, lifeline, log, self._limits, self._debug)
                try:
                    return watcher.follow(scratch, job.timeout or self._timeout, tick, server.process)
                except BaseException:
                    if not watcher.started:
                        server.kill()  # it hangs or has died in its preload
                    elif not watcher.has_answer:
                        self._retire(server)  # the cause may be code that it loaded, and that is mended next
                    raise
                finally:
                    if job.runtime.preload is None:
                        self._retire(server)

    def reserve(
        self, memory: int, device: str | None, tick: Callable[[str], None], is_timing: bool = False
    ) -> AbstractContextManager[None]:
        return self._limits.admit(memory, device, tick, is_timing=is_timing)

    def retire(self) -> None:
        for server in list(self._warm.values()):
            self._retire(server)

    def close(self) -> None:
        self.retire()
        while self._retired:
            self._retired.pop().wait()

    def _run_spawned(
        self, job: Job[Result], scratch: Path, tick: Callable[[str], None], log: IO[bytes]
    ) -> Finished[Result]:
        channel, their_channel = socket.socketpair()
        with channel:
            with their_channel:
                process = start_interpreter(job.runtime, self._blob_cache, their_channel, log, spawned=True)
            with supervised(process) as lifeline:
                watcher = Watcher(job, channel, lifeline, log, self._limits, self._debug)
                return watcher.follow(scratch, job.timeout or self._timeout, tick, process)

    def _retire(self, server: "_Server") -> None:
        with self._lock:
            self._warm = {name: other for name, other in self._warm.items() if other is not server}
            self._retired = [other for other in self._retired if other.process.poll() is None]
            self._retired += [] if server in self._retired else [server]
            server.stop_accepting()

    def _server_for(self, runtime: Runtime, installed: Mapping[str, str], log: IO[bytes]) -> "_Server":
        if runtime.preload is None:
            return _Server(runtime, self._blob_cache, log)
        name = repr(runtime)
        if (warm := self._warm.get(name)) is not None and not warm.serves(installed):
            self._retire(warm)
        if name not in self._warm:
            self._warm[name] = _Server(runtime, self._blob_cache, log)
        self._warm[name].installed.update(installed)
        return self._warm[name]


def _keep_exit_statuses() -> None:
    """Undo a parent's SIG_IGN for SIGCHLD, under which no child can be waited for. It works from any thread."""
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        import ctypes

        ctypes.CDLL(None).signal(signal.SIGCHLD, ctypes.c_void_p(signal.SIG_DFL))


class _Server:
    def __init__(self, runtime: Runtime, blob_cache: BlobCache, log: IO[bytes]) -> None:
        """Start a server. What it prints meanwhile goes to `log`, which is its first job's."""
        self.installed: dict[str, str] = {}
        self._control, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = start_interpreter(runtime, blob_cache, theirs, log, spawned=False)
            except BaseException:
                self._control.close()
                raise

    def serves(self, installed: Mapping[str, str]) -> bool:
        return self.process.poll() is None and all(self.installed.get(n, now) == now for n, now in installed.items())

    def submit(self, descriptors: list[int]) -> None:
        try:
            socket.send_fds(self._control, [b"j"], descriptors)
        except OSError:
            self.process.wait()  # it has died; the watcher says how

    def stop_accepting(self) -> None:
        """Let the server end once its running jobs have."""
        try:
            self._control.shutdown(socket.SHUT_WR)
        except OSError:
            self._control.close()

    def kill(self) -> None:
        self._control.close()  # its guard then kills its process group
        self.wait()

    def wait(self) -> None:
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._control.close()
