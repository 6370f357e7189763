"""Ends the process when a call outlasts its deadline, whatever the caller is stuck in.

A Python thread or signal handler needs the interpreter lock, which stuck native code may hold. So this is a POSIX
timer whose expiry runs libc's `_exit(73)` on a thread of libc's own: no Python runs between the deadline and the exit.
"""

import ctypes
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from modelkiln.backends.tinygrad.constants import EXIT_CLOCK_FAILED, EXIT_DEADLINE, nanoseconds
from modelkiln.backends.tinygrad.internals.captures import HIDDEN_CAPTURE, captures_in, hides_a_capture, open_devices
from modelkiln.base.errors import KilnError

_SIGEV_THREAD = 2
_Interval = ctypes.c_long * 4  # struct itimerspec: the period, then the first expiry, each seconds and nanoseconds
_DISARMED = _Interval()


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_long),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_byte * 40),
    )


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "timer_create") else ctypes.CDLL("librt.so.1")  # glibc before 2.34


class _Timer:
    """One thread's timer. It records its process, because a forked child inherits no timers."""

    def __init__(self) -> None:
        self.process, self.handle = os.getpid(), ctypes.c_void_p()
        exit_now = ctypes.cast(ctypes.CDLL(None)._exit, ctypes.c_void_p)
        event = _SignalEvent(value=EXIT_DEADLINE, notify=_SIGEV_THREAD, function=exit_now)
        if _libc().timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self.handle)):
            os._exit(EXIT_CLOCK_FAILED)
        weakref.finalize(self, _delete, self.process, self.handle)

    def set(self, interval: ctypes.Array[ctypes.c_long]) -> None:
        if _libc().timer_settime(self.handle, 0, interval, None):
            os._exit(EXIT_CLOCK_FAILED)


def _delete(process: int, handle: ctypes.c_void_p) -> None:
    if process == os.getpid():
        _libc().timer_delete(handle)


class Watched:
    """Stands in for a captured function. Each call, and the device work it starts, must end within `seconds`."""

    def __init__(self, function: Callable[..., Any], seconds: float, finish: Callable[[], None]) -> None:
        if not sys.platform.startswith("linux"):
            raise KilnError(f"deadline= needs Linux's timers, and this is {sys.platform}", "Load without it.")
        self.watched_function, self._finish = function, finish
        self._interval = _Interval(0, 0, *divmod(nanoseconds(seconds, "deadline"), 10**9))
        self._threads = threading.local()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        timer = getattr(self._threads, "timer", None)
        if timer is None or timer.process != os.getpid():
            timer = self._threads.timer = _Timer()
        timer.set(self._interval)
        try:
            result = self.watched_function(*args, **kwargs)
            # A launch returns at once. The wait that can hang comes later, so it is brought inside the deadline.
            self._finish()
            return result
        finally:
            timer.set(_DISARMED)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "function":  # a copy has none at first
            raise AttributeError(name)
        return getattr(self.watched_function, name)


def watch(artifact: dict[Any, Any], deadline: float, name: str) -> None:
    """Put each captured function of the artifact under the watchdog."""
    from tinygrad import Device

    if hides_a_capture(artifact):
        raise KilnError(f"cannot be given a deadline: {HIDDEN_CAPTURE}.", subject=name)

    def finish() -> None:
        for device in open_devices():
            Device[device].synchronize()

    def visit(value: Any) -> Any:
        if callable(value) and captures_in(value):
            return Watched(value, deadline, finish)
        if not captures_in(value):
            return value
        if isinstance(value, MutableMapping):
            value.update({key: visit(item) for key, item in value.items()})
            return value
        return getattr(value, "_make", type(value))(map(visit, value))  # a list, a tuple or a named tuple

    visit(artifact)
