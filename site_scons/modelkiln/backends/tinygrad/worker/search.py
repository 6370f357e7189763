"""Spend a budget on a model's kernels, most of it on those that take the most time."""

import functools
import io
import pickle
import random
import signal
import statistics
import time
from typing import Any

from modelkiln.backends.tinygrad.internals import exact, launch, tuned_kernels, unaligned
from modelkiln.backends.tinygrad.internals.choices import DEFAULT, identity, program_for
from modelkiln.backends.tinygrad.internals.generation import Pending
from modelkiln.backends.tinygrad.internals.pickling import CanonicalPickler
from modelkiln.backends.tinygrad.internals.proposals import OptProposals, TunableProposals
from modelkiln.backends.tinygrad.internals.trial import Trial
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.tuning import Tuning
from modelkiln.backends.tinygrad.recipes.tuning_file import Section, save_section
from modelkiln.backends.tinygrad.worker.model import compile
from modelkiln.workers.limits import usable_cores
from modelkiln.workers.process import context
from modelkiln.workers.process.forks import map_in_forks

# A smaller gain than this is noise.
GAIN = 0.98
COMPILE_SECONDS = 5


class KernelSearch:
    def __init__(self, kernel: Pending, calls: int, program: Any, choice: str, tolerance: float) -> None:
        self.kernel, self.calls, self.choice, self._program = kernel, calls, choice, program
        self._default = default = program if choice == DEFAULT else program_for(kernel, DEFAULT)
        self._trial = Trial(kernel, default, tolerance)
        self.name = self._trial.name
        ours = launch.kernel_in(kernel[0])
        self._proposals = TunableProposals(ours.options) if ours else OptProposals(kernel, default)
        self.untuned = self._trial.seconds(default, 5)
        self.seconds = self.untuned if choice == DEFAULT else self._trial.seconds(program, 5)
        self._times, self._tried = {DEFAULT: self.untuned, choice: self.seconds}, {DEFAULT, choice}
        self._idle_rounds = 0

    @property
    def promise(self) -> float:
        stale = self._idle_rounds >= self._proposals.patience
        return 0 if stale else self.seconds * self.calls / (1 + self._idle_rounds)

    def try_more(self, count: int, draw: random.Random, deadline: float) -> None:
        ranked = sorted(self._times, key=self._times.__getitem__)
        fresh: list[str] = []
        for _ in range(4 * count):
            if len(fresh) < count and (choice := self._proposals.propose(ranked, draw)) and choice not in self._tried:
                self._tried.add(choice)
                fresh.append(choice)
        # All compiling ends before any timing starts, so that they do not disturb each other.
        compiled = map_in_forks(functools.partial(_compile, self.kernel, deadline=deadline), fresh, lambda _: None)
        self._idle_rounds += 1
        for choice, pickled in zip(fresh, compiled, strict=True):
            if pickled:
                self._judge(choice, pickle.loads(pickled))

    def _judge(self, choice: str, program: Any) -> None:
        try:
            seconds = self._trial.seconds(program, 5, give_up=2 * self.seconds + 1e-4)
        except RuntimeError:  # the device refuses this launch
            return
        if seconds < 1.5 * self.seconds and not self._trial.agrees(program):
            return
        self._times[choice] = seconds
        if seconds < self.seconds * GAIN:
            old, new = self._in_turns(self._program, program, 5)
            if new < old * GAIN:
                self.choice, self._program, self._idle_rounds = choice, program, 0
            self._times[choice] = new
            self.seconds = self._times[self.choice] = new if self.choice == choice else old

    def confirm(self) -> None:
        """Time the winner against the default once more, in case it won by luck."""
        if self.choice != DEFAULT:
            self.untuned, self.seconds = self._in_turns(self._default, self._program, 15)
            if self.seconds >= self.untuned * GAIN:
                self.choice = DEFAULT
        if self.choice == DEFAULT:
            self.seconds = self.untuned = min(self.seconds, self.untuned)

    def _in_turns(self, first: Any, second: Any, turns: int) -> tuple[float, float]:
        """Time two programs in alternating turns, so that a slow moment affects both."""
        pairs = [(self._trial.seconds(first, 2), self._trial.seconds(second, 2)) for _ in range(turns)]
        least = min(one for one, _ in pairs)
        return least, least * statistics.median(other / one for one, other in pairs)


def search(task: jobs.Search) -> str:
    """Tune a model's kernels. It saves after every round, so a stopped search can go on."""
    tuning, started = task.tuning, time.monotonic()
    budget, searched = tuning.budget or 0, tuning.section.searched
    exact.install()
    unaligned.install()
    cache = tuned_kernels.install(task.kernel_scope, tuning.section.choices, tuning.section.names)
    compile.make(task.model)
    if not tuning.is_unfinished:
        if not cache.replay_outcome()["unlisted"]:
            return ""
        searched = 0  # the model has new kernels, which get the whole budget
    deadline, replaced = started + budget - searched, cache.lines_in_use()
    draw, count = random.Random(searched), min(max(4 * usable_cores(), 8), 64)
    tolerance = 1e-3 if task.model.precision == "float32" else 2e-2
    with compile.device_settings(task.model.arithmetic):
        searches = [
            KernelSearch(
                kernel, calls, program, DEFAULT if identity(kernel) in cache.unfit else cache.choice(kernel), tolerance
            )
            for kernel, program, calls in cache.live()
        ]
        while (now := time.monotonic()) < deadline and any(each.promise for each in searches):
            _save(tuning, searched + now - started, searches, replaced)
            context.progress(f"{_total(searches)}, {deadline - now:.0f} s left")
            max(searches, key=lambda each: each.promise).try_more(count, draw, deadline)
        for each in searches:
            each.confirm()
    _save(tuning, budget, searches, replaced)
    return _total(searches)


def _total(searches: list[KernelSearch]) -> str:
    before, now = (sum(getattr(each, field) * each.calls for each in searches) for field in ("untuned", "seconds"))
    return f"kernels take {now * 1e3:.3g} ms, from {before * 1e3:.3g} ms"


def _save(tuning: Tuning, searched: float, searches: list[KernelSearch], replaced: set[str]) -> None:
    section = Section(searched)
    for each in searches:
        section.choices[name := identity(each.kernel)] = each.choice
        gain = "" if each.choice == DEFAULT else f", from {each.untuned * 1e6:.0f}"
        section.comments[name] = f"{each.name}: {each.seconds * 1e6:.0f} us{gain}"
    save_section(tuning.file, tuning.device, section, replaced)


def _compile(kernel: Pending, choice: str, deadline: float) -> bytes:
    """The pickled program, or no bytes if the choice fails or is too slow to compile."""

    def too_slow(*_: Any) -> None:
        raise TimeoutError

    if time.monotonic() > deadline:
        return b""
    signal.signal(signal.SIGVTALRM, too_slow)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, COMPILE_SECONDS)
        CanonicalPickler(pickled := io.BytesIO()).dump(tuned_kernels.stripped(program_for(kernel, choice)))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except Exception:  # tinygrad and each vendor's compiler fail in their own ways
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        return b""
    return pickled.getvalue()
