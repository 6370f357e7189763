"""Take turns on the machine and its GPUs with this user's other builds, in any project."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from modelkiln.base.locks import POLL_SECONDS, WaitedTooLong, locked, remove_unlocked

# In seconds: how long a build pauses in all for others' timing, and how long a timing waits for a quiet machine.
PAUSE_FOR_TIMING = 3.0
WAIT_FOR_QUIET = 10.0
MACHINE = "CPU"
# Only one process can open comma's USB GPU.
_NEVER_SHARED = ("AMD",)

Tick = Callable[[str], None]


class Turns:
    """The locks through which builds share a machine.

    An ordinary job holds the machine's lock, shared, and its GPU's. A timing job waits for those to be free, and
    then holds only a "timing" lock. Other builds pause briefly for that lock, and then ignore it.
    """

    def __init__(self, patience: float) -> None:
        self._patience, self._pause_left = patience, PAUSE_FOR_TIMING

    @contextlib.contextmanager
    def take(self, device: str | None, tick: Tick, shares_device: bool, is_timing: bool) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            if is_timing and device is not None and device not in _NEVER_SHARED:
                self._wait_for_quiet(device, held, tick)
            else:
                for name in dict.fromkeys((MACHINE, device or MACHINE)):
                    self._pause_for_timing(name, tick)
                if device not in (None, MACHINE):
                    # Whoever waits holds a gate, so that later jobs which share cannot keep it waiting for ever.
                    with _lock(f"gate-{device}", f"{device}, behind", tick, self._patience):
                        held.enter_context(
                            _lock(f"device-{device}", f"{device}, in use by", tick, self._patience, shares_device)
                        )
                held.enter_context(
                    _lock(f"device-{MACHINE}", "the machine, in use by", tick, self._patience, shared=True)
                )
            yield

    def _wait_for_quiet(self, device: str, held: contextlib.ExitStack, tick: Tick) -> None:
        """Wait for a GPU's jobs, which may need its memory. For the rest wait briefly, and then time all the same."""
        deadline = time.monotonic() + WAIT_FOR_QUIET

        def briefly(status: str) -> None:
            if time.monotonic() > deadline:
                raise WaitedTooLong
            tick(status)

        is_machine = device == MACHINE
        with (
            contextlib.suppress(WaitedTooLong) if is_machine else contextlib.nullcontext(),
            _lock(f"device-{device}", f"{device}, in use by", briefly if is_machine else tick, self._patience),
        ):
            pass
        with contextlib.suppress(WaitedTooLong):
            held.enter_context(_lock(f"timing-{device}", "a timing by", briefly, self._patience))

    def _pause_for_timing(self, device: str, tick: Tick) -> None:
        def pausing(status: str) -> None:
            self._pause_left -= POLL_SECONDS
            if self._pause_left < 0:
                raise WaitedTooLong
            tick(status)

        with (
            contextlib.suppress(WaitedTooLong),
            _lock(f"timing-{device}", "a timing by", pausing, self._patience, shared=True),
        ):
            pass


@contextlib.contextmanager
def _lock(name: str, what: str, tick: Tick, patience: float, shared: bool = False) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # with no temporary folder, builds simply do not wait for each other
            path = Path(tempfile.gettempdir(), f"modelkiln-{os.getuid()}-{re.sub(r'[^a-zA-Z0-9]', '-', name)}.lock")
            held.callback(remove_unlocked, path)
            held.enter_context(
                locked(path, shared=shared, waiting=lambda by: tick(f"waiting for {what} {by}"), patience=patience)
            )
        yield
