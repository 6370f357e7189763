"""Keep jobs within the machine's memory and cores, and to one a GPU."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from modelkiln.base.locks import LONGEST_WAIT
from modelkiln.workers.turns import Turns


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def core_quota() -> int | None:
    """The cores' worth of time that this container may use, if it is limited."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, int(quota) // int(period))
    return None


def total_memory() -> int:
    """The machine's memory, or the container's limit if that is less."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total


def available_memory() -> int:
    """Bytes that can be taken now without swapping."""
    with contextlib.suppress(OSError):
        if match := re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text()):
            return min(int(match[1]) * 1024, total_memory())
    return total_memory() * 2 // 3


@dataclass(eq=False)
class _Request:
    device: str | None
    is_timing: bool

    def excludes(self, other: "_Request") -> bool:
        """Whether this job's timing would suffer from the other. Timing on "CPU" needs the whole machine."""
        return self.is_timing and self.device in ("CPU", other.device)


class Limits:
    """Admits the jobs of one build."""

    def __init__(self, cores: int, memory: int, patience: float = LONGEST_WAIT) -> None:
        self._cores, self._memory, self._turns = cores, memory, Turns(patience)
        self._cores_taken = self._memory_taken = 0
        self._change = threading.Condition()
        # In order of arrival, running or not.
        self._requests: list[_Request] = []

    @contextlib.contextmanager
    def admit(
        self,
        memory: int,
        device: str | None,
        tick: Callable[[str], None],
        shares_device: bool = False,
        is_timing: bool = False,
    ) -> Iterator[None]:
        with (
            self._apart_from_timing(_Request(device, is_timing), tick),
            self._turns.take(device, tick, shares_device, is_timing),
        ):
            with self._change:
                # A job too large for the budget still runs, but alone.
                while self._memory_taken and self._memory_taken + memory > self._memory:
                    tick("waiting for memory, which this build's other jobs hold")
                    self._change.wait(0.2)
                self._memory_taken += memory
                self._cores_taken += 1
            try:
                yield
            finally:
                with self._change:
                    self._memory_taken -= memory
                    self._cores_taken -= 1
                    self._change.notify_all()

    @contextlib.contextmanager
    def _apart_from_timing(self, request: _Request, tick: Callable[[str], None]) -> Iterator[None]:
        """Wait for the earlier jobs of this build that would disturb this one's timing, or whose timing it would."""
        with self._change:
            earlier = [other for other in self._requests if other.excludes(request) or request.excludes(other)]
            self._requests.append(request)
        try:
            with self._change:
                while any(other in self._requests for other in earlier):
                    tick(
                        "waiting for this build's " + ("other jobs" if request.is_timing else "job that times kernels")
                    )
                    self._change.wait(0.2)
            yield
        finally:
            with self._change:
                self._requests.remove(request)
                self._change.notify_all()

    def borrow(self, wanted: int) -> int:
        with self._change:
            granted = max(0, min(wanted, self._cores - self._cores_taken))
            self._cores_taken += granted
            return granted

    def repay(self, cores: int) -> None:
        with self._change:
            self._cores_taken -= cores
