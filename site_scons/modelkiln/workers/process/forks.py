"""Share independent pieces of work with forks, on the cores that the job limit leaves idle.

A process with an open GPU never forks: the driver's threads, locks and pinned pages do not survive it. Such a job gets
its forks from a `Forker`, a copy of itself made before the GPU opened.
"""

import contextlib
import functools
import os
import pickle
import socket
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from modelkiln.workers.process import context

T = TypeVar("T")
Work = Callable[[Any], bytes]

_WORK_FILE = "work.pickle"


class Forker:
    """A process that forks helpers on the job's behalf. Their work reaches them as a pickle.

    `with_settings(function)` returns a function that runs it under the settings that the job has at that moment.
    """

    def __init__(self, with_settings: Callable[[Work], Work]) -> None:
        self._with_settings = with_settings
        self._socket, theirs = socket.socketpair()
        with theirs:
            if (pid := os.fork()) == 0:
                self._socket.close()
                _exit_after(functools.partial(_serve, theirs))
        context.cleanup.callback(os.waitpid, pid, 0)  # so that the job's CPU time includes its helpers'
        context.cleanup.callback(self._socket.close)

    def start(self, function: Work, items: Sequence[Any], folder: Path) -> None:
        # Work that cannot be sent is left unclaimed, and the job does it.
        with contextlib.suppress(pickle.PicklingError, AttributeError, RecursionError, ConnectionError):
            if not (folder / _WORK_FILE).exists():
                (folder / _WORK_FILE).write_bytes(pickle.dumps((self._with_settings(function), items)))
            self._socket.sendall(os.fsencode(folder).hex().encode() + b"\n")

    def wait(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(b"\n")
            self._socket.recv(1)


class _OwnForks:
    def __init__(self) -> None:
        self._pids: list[int] = []

    def start(self, function: Work, items: Sequence[Any], folder: Path) -> None:
        self.fork(functools.partial(_help, function, items, folder))

    def fork(self, action: Callable[[], None]) -> None:
        self._pids.append(os.fork() or _exit_after(action))

    def wait(self) -> None:
        while self._pids:
            os.waitpid(self._pids.pop(), 0)


# A backend that can open a GPU sets these.
gpu_is_open: Callable[[], bool] = lambda: False  # noqa: E731
forker: Forker | None = None


def map_in_forks(function: Callable[[T], bytes], items: Sequence[T], progress: Callable[[int], None]) -> list[bytes]:
    """A map that uses idle cores through forks. What a fork fails at is done again here."""
    results: dict[int, bytes] = {}
    helpers = forker if gpu_is_open() else _OwnForks()
    if len(items) < 3 or not context.may_fork or helpers is None:
        for index, item in enumerate(items):
            progress(index + 1)
            results[index] = function(item)
        return list(results.values())
    started = 0
    with tempfile.TemporaryDirectory() as name, context.spare_cores() as borrow:
        folder = Path(name)
        for index, item in enumerate(items):
            if not _claim(folder, index):
                continue
            progress(index + 1)
            # The first item warms tinygrad's lazily built tables, which forks then inherit.
            for _ in range(borrow((len(items) - index) // 2 - started) if results else 0):
                helpers.start(function, items, folder)
                started += 1
            results[index] = function(item)
        helpers.wait()
        for done in folder.glob("*.done"):
            results[int(done.stem)] = done.read_bytes()
    return [results[index] if index in results else function(item) for index, item in enumerate(items)]


def _claim(folder: Path, index: int) -> bool:
    try:
        (folder / str(index)).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _help(function: Work, items: Sequence[Any], folder: Path) -> None:
    for index, item in enumerate(items):
        if _claim(folder, index):
            (folder / f"{index}.part").write_bytes(function(item))
            (folder / f"{index}.part").rename(folder / f"{index}.done")


def _help_with_pickled(folder: Path) -> None:
    function, items = pickle.loads((folder / _WORK_FILE).read_bytes())
    _help(function, items, folder)


def _serve(job: socket.socket) -> None:
    """Serve the job: a line with a folder starts a helper, and an empty line waits for all of them."""
    helpers = _OwnForks()
    for line in job.makefile("r"):
        if folder := os.fsdecode(bytes.fromhex(line)):
            helpers.fork(functools.partial(_help_with_pickled, Path(folder)))
        else:
            helpers.wait()
            job.sendall(b"\n")


def _exit_after(action: Callable[[], None]) -> NoReturn:
    try:
        context.channel = None
        action()
    finally:
        os._exit(0)
