"""Follow one job to its end, and explain a failure."""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from modelkiln.base.errors import CheckFailed, Crashed, KilnError, error_text
from modelkiln.core.job import Finished, Job, Json, from_message, to_message
from modelkiln.workers.exits import kill_group
from modelkiln.workers.limits import Limits

_SIGNALS = {each.value: each.name for each in signal.Signals}


class Watcher:
    def __init__(
        self,
        job: Job[Any],
        channel: socket.socket,
        lifeline: socket.socket,
        log: IO[bytes],
        limits: Limits,
        debug: bool,
    ) -> None:
        self._job, self._channel, self._lifeline, self._log = job, channel, lifeline, log
        self._limits, self._debug = limits, debug
        # The messages of the child and of its server, merged.
        self._messages: Json = {}
        self._borrowed = 0

    @property
    def started(self) -> bool:
        return "pid" in self._messages

    @property
    def has_answer(self) -> bool:
        """Whether the job gave a result, or an error about its input."""
        return "result" in self._messages or self._messages.get("refusal", False)

    def follow(
        self, scratch: Path, timeout: float, tick: Callable[[str], None], server: "subprocess.Popen[bytes]"
    ) -> Finished[Any]:
        request = {
            "task": to_message(self._job.task),
            "import_roots": {tag: os.fspath(folder) for tag, folder in self._job.import_roots.items()},
            "scratch": os.fspath(scratch),
            "cwd": os.getcwd(),
            "environment": dict(self._job.runtime.job_environment),
            "arguments": self._job.arguments,
            "variables": self._job.variables,
            "variables_are_settings": self._job.variables_are_settings,
        }
        try:
            self._exchange_messages(json.dumps(request).encode() + b"\n", timeout, tick)
        finally:
            self._limits.repay(self._borrowed)
            if self.started and "exit" not in self._messages:
                kill_group(self._messages["pid"])
        if "result" in self._messages:
            told = self._messages
            return Finished(
                from_message(told["result"]), told["reads"], told.get("cpu_seconds", 0), told.get("peak_memory", 0)
            )
        if "error" in self._messages:
            error = (CheckFailed if self._messages["failed_check"] else KilnError)(**self._messages["error"])
            if self._debug:
                error = type(error)(
                    error.cause, f"{error.fix}\n{self._output()}{self._messages['traceback']}", error.subject
                )
            raise error
        raise self._exit_error(self._messages["exit"] if "exit" in self._messages else server.wait())

    def _exchange_messages(self, request: bytes, timeout: float, tick: Callable[[str], None]) -> None:
        deadline = time.monotonic() + timeout
        pending = {self._channel: b"", self._lifeline: b""}
        with selectors.DefaultSelector() as selector:
            for connection in pending:
                selector.register(connection, selectors.EVENT_READ)
            # Once the lifeline has closed, only what is already in the channel is left to read.
            while (events := selector.select(0.2 if self._lifeline in pending else 0)) or self._lifeline in pending:
                for event, _ in events:
                    connection = self._channel if event.fileobj is self._channel else self._lifeline
                    if data := _receive(connection):
                        *lines, pending[connection] = (pending[connection] + data).split(b"\n")
                        for line in lines:
                            self._handle(json.loads(line), request)
                    else:
                        selector.unregister(connection)
                        del pending[connection]
                tick(", ".join(filter(None, (self._job.task.doing, self._messages.get("progress")))))
                if time.monotonic() > deadline:
                    raise KilnError(
                        f"timed out after {timeout:g} s while {self._job.task.doing}, and was stopped",
                        "If it is only slow, raise MODELKILN_TIMEOUT.",
                    )

    def _handle(self, message: Json, request: bytes) -> None:
        self._messages.update(message)
        with contextlib.suppress(OSError):  # a child that has died is reported by its exit
            if "pid" in message:
                self._channel.sendall(request)
            elif "borrow" in message:
                self._borrowed += (granted := self._limits.borrow(message["borrow"]))
                self._channel.sendall(json.dumps({"cores": granted}).encode() + b"\n")
            elif "repay" in message:
                self._limits.repay(self._borrowed)
                self._borrowed = 0

    def _exit_error(self, code: int) -> KilnError:
        doing = self._job.task.doing
        if code == -signal.SIGKILL:
            return KilnError(
                f"the worker was killed (SIGKILL) while {doing}, most likely for lack of memory",
                "Close other programs, or lower MODELKILN_MEMORY so that fewer jobs run at once.",
            )
        how = f"crashed ({_SIGNALS.get(-code, f'signal {-code}')})" if code < 0 else f"exited with status {code}"
        output = self._output().strip()
        said = f": {output if self._debug else error_text(output)}" if output else ""
        kind = Crashed if -code in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE) else KilnError
        return kind(f"the worker {how} while {doing}{said}", "`modelkiln doctor` checks the toolchain.")

    def _output(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 20_000))
        return self._log.read().decode(errors="replace")


def _receive(connection: socket.socket) -> bytes:
    try:
        return connection.recv(1 << 16)
    except ConnectionResetError:
        return b""
