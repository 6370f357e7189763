"""The helper threads of a loaded model. They live in the model's own driver, and sleep between calls."""

import atexit
import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from modelkiln.base.errors import KilnError
from modelkiln.native import driver
from modelkiln.workers.limits import core_quota, usable_cores

if TYPE_CHECKING:
    from modelkiln.backends.tinygrad.internals.calls import DirectCall

_FUNCTIONS = {"lock": "mutex_lock", "unlock": "mutex_unlock", "wait": "cond_wait", "wake": "cond_broadcast"}
_STACK_BYTES = 8 << 20

_STARTING = threading.Lock()
_teams: "weakref.WeakSet[Team]" = weakref.WeakSet()
# Every helper thread. A dropped team's helpers may still be running, and `stop_all` must wait for them too.
_all_helpers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or threads.__index__() < 1:
        raise KilnError(f"threads is {threads!r:.40}", "Give a whole number from 1, or None for all usable cores.")
    return int(threads.__index__())


class Team:
    """Runs a model's direct call on several threads. Calls must take turns."""

    def __init__(self, call: "DirectCall") -> None:
        self._call, self._quota = call, core_quota() or driver.MOST_THREADS
        self._setting: tuple[Any, ...] | None = None
        self._shared: driver.Pool | None = None
        self._helpers: list[threading.Thread] = []
        self._close: Callable[[], Any] = lambda: None
        _teams.add(self)

    @property
    def size(self) -> int:
        """The number of threads in the last call, the caller included."""
        return 1 + len(self._helpers)

    def run(self, threads: int | None) -> Any:
        # A helper inherits its cores and its priority, so it is replaced when the caller's have changed.
        if (setting := (threads, *_scheduling())) != self._setting:
            self.stop()
            self._start(min(threads or min(usable_cores(), self._quota), self._call.most_threads))
            self._setting = setting
        if (pool := self._shared) is None:
            return self._call()
        pool.is_calling = True
        try:
            return self._call.with_pool(ctypes.byref(pool))
        finally:
            pool.is_calling = False

    def stop(self) -> None:
        helpers, self._helpers, self._setting, self._shared = self._helpers, [], None, None
        self._close()
        for helper in helpers:
            helper.join()

    def _start(self, threads: int) -> None:
        if threads < 2:
            return
        self._shared = pool = _new_pool(threads)
        self._close = weakref.finalize(self, _close, pool)
        with _with_a_large_stack(), contextlib.suppress(RuntimeError):  # at a limit on threads, fewer do the work
            for number in range(1, threads):
                arguments = (ctypes.byref(pool), ctypes.c_long(number))
                helper = threading.Thread(target=self._call.serve, args=arguments, name="modelkiln", daemon=True)
                helper.start()
                self._helpers.append(helper)
                _all_helpers.add(helper)


@atexit.register
def stop_all() -> None:
    """End all helpers. A fork would leave them behind, and an exit would unmap their code. A call starts new ones."""
    helpers = list(_all_helpers)  # first, because a daemon thread may still make calls
    for team in list(_teams):
        team.stop()
    for helper in helpers:
        helper.join()


@contextlib.contextmanager
def _with_a_large_stack() -> Iterator[None]:
    """Give threads started here a stack that fits our kernels. Python has only one setting, for all new threads."""
    with _STARTING:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(usual)


def _scheduling() -> tuple[Any, ...]:
    if not hasattr(os, "sched_getaffinity"):
        return ()
    return os.sched_getaffinity(0), os.sched_getscheduler(0), os.sched_getparam(0), os.getpriority(os.PRIO_PROCESS, 0)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _address(pool: driver.Pool, field: str) -> Any:
    return ctypes.byref(pool, getattr(driver.Pool, field).offset)


def _new_pool(threads: int) -> driver.Pool:
    memory = ctypes.create_string_buffer(ctypes.sizeof(driver.Pool) + 64)
    pool = driver.Pool.from_buffer(memory, -ctypes.addressof(memory) % 64)
    pool.threads = threads
    for field, name in _FUNCTIONS.items():
        setattr(pool, field, ctypes.cast(getattr(_libc(), f"pthread_{name}"), ctypes.c_void_p))
    _libc().pthread_mutex_init(_address(pool, "mutex"), None)
    for condition in ("has_work", "is_done"):
        _libc().pthread_cond_init(_address(pool, condition), None)
    return pool


def _close(pool: driver.Pool) -> None:
    pool.is_closed = True
    _libc().pthread_mutex_lock(_address(pool, "mutex"))
    _libc().pthread_mutex_unlock(_address(pool, "mutex"))
    _libc().pthread_cond_broadcast(_address(pool, "has_work"))
