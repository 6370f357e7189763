"""Keep loaded artifacts right across `fork`. A CPU's go on in each process, with state of their own."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from modelkiln.backends.tinygrad.constants import uses_hcq2
from modelkiln.backends.tinygrad.internals import private_memory
from modelkiln.backends.tinygrad.runtime import threads
from modelkiln.base.errors import KilnError

# Locks are taken in this order: LOADING, an artifact's own, TINYGRAD.
LOADING = threading.RLock()
# tinygrad's graph, its caches and its device queues are global, and have no locks.
TINYGRAD = threading.RLock()

_artifacts: "weakref.WeakSet[Turns]" = weakref.WeakSet()
# The locks of the fork in progress. Only the thread that holds LOADING touches it.
_held: list[contextlib.ExitStack] = []


class Turns:
    """The lock by which an artifact's calls take turns. A fork waits for the call in progress."""

    def __init__(self, artifact: Mapping[Any, Any]) -> None:
        specs = [*artifact["input_specs"].values(), *artifact.get("output_specs", {}).values()]
        self._others = sorted({str(spec[-1]) for spec in specs} - {"CPU", "NPY"}) or ["CPU with HCQ2"] * uses_hcq2()
        self.lock, self.is_inherited = threading.RLock(), False
        with TINYGRAD:
            _artifacts.add(self)

    def refuse_if_lost(self) -> None:
        """A GPU's queues and memory do not survive a fork."""
        if self.is_inherited and self._others:
            raise KilnError(
                f"was loaded on {self._others[0]} before a fork, and that device stays with the parent",
                'Load it only after the fork, or start processes with multiprocessing\'s "spawn".',
            )

    def allocating(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._others else private_memory.allocating_privately()


@functools.cache
def watch_forks() -> None:
    os.register_at_fork(before=_before, after_in_parent=lambda: _held.pop().close(), after_in_child=_after_in_child)


def _before() -> None:
    (held := contextlib.ExitStack()).enter_context(LOADING)
    _held.append(held)
    with TINYGRAD:
        locks = [turns.lock for turns in _artifacts]
    for lock in (*locks, TINYGRAD):
        held.enter_context(lock)
    threads.stop_all()
    private_memory.before_fork()


def _after_in_child() -> None:
    with _held.pop():
        for turns in _artifacts:
            turns.is_inherited = True
        private_memory.after_fork_in_child()
