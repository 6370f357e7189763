"""Time a case's contenders in short turns, so that a slow spell of the machine counts against all of them."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from modelkiln.backends.tinygrad.worker.latency import summary
from modelkiln.core.job import Json
from tools.benchmarks import subjects
from tools.benchmarks.run_time.cases import Case, Entrant
from tools.benchmarks.sampling import Failed, gpu_bytes

# Warps may take the other pixel at a tie.
LEAST_AGREEMENT = 0.99


class Contender:
    """A process that has warmed up, and takes a turn whenever it is asked.

    The process is stopped between turns. A thread pool spins for a while after a call, on the next contender's cores.
    """

    def __init__(self, name: str, process: subprocess.Popen[str], log: Path) -> None:
        self._name, self._process, self._log = name, process, log
        self.times: list[float] = []
        self.figures: Json = {"host_bytes": 0, "gpu_bytes": None}

    def take_turn(self) -> list[float]:
        assert self._process.stdin and self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise Failed(
                f"{self._name} ended with status {self._process.wait()}: {self._log.read_text().strip()[-600:]}"
            )
        self._process.send_signal(signal.SIGSTOP)
        resident = psutil.Process(self._process.pid).memory_info().rss
        self.figures["host_bytes"] = max(self.figures["host_bytes"], resident)
        return list(json.loads(line))


@contextlib.contextmanager
def _started(name: str, entrant: Entrant, case: Case, inputs: Path, result: Path) -> Iterator[Contender]:
    command = [sys.executable, "-m", "tools.benchmarks.run_time.contenders", entrant.kind, entrant.subject]
    command += [str(case.threads), inputs, result, *["early"] * case.starts_early]
    environment, pipe = subjects.clean_environment() | entrant.settings, subprocess.PIPE
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=log, text=True)
        try:
            yield Contender(name, process, Path(log.name))
        finally:
            process.kill()
            process.wait()


class Contest(contextlib.ExitStack):
    """A case's contenders. They start at once, so that the imports of several cases can overlap."""

    def __init__(self, case: Case, folder: Path) -> None:
        super().__init__()
        own = Path(self.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        self._case, self._result = case, own / "result.npy"
        # Why each optional entrant was left out.
        self.left_out: dict[str, str] = {}
        np.savez(inputs := own / "inputs.npz", **case.inputs)
        self._contenders = {
            name: self.enter_context(_started(name, entrant, case, inputs, self._result))
            for name, entrant in case.entrants.items()
        }

    def wait_for_imports(self) -> None:
        for contender in self._contenders.values():
            contender.take_turn()

    def measure(self, rounds: int, on_gpu: bool) -> Json:
        expected = None
        for name, contender in list(self._contenders.items()):
            before = gpu_bytes() if on_gpu else None
            try:
                contender.take_turn()
            except Failed as failure:
                if not self._case.entrants[name].optional:
                    raise
                self.left_out[name] = " ".join(str(failure).split())
                del self._contenders[name]
                continue
            if before is not None:
                contender.figures["gpu_bytes"] = (gpu_bytes() or 0) - before
            output = np.load(self._result).ravel()
            expected = output if expected is None else expected
            contender.figures |= self._compare(name, output, expected)
        for contender in [*self._contenders.values()] * rounds:
            contender.times += contender.take_turn()
        return {name: summary(each.times) | each.figures for name, each in self._contenders.items()}

    def _compare(self, name: str, output: np.ndarray, expected: np.ndarray) -> Json:
        if self._case.noise is not None:
            difference = float(np.linalg.norm(output - expected) / np.linalg.norm(expected))
            if not difference <= self._case.noise:
                raise Failed(f"{name} differs from modelkiln by {difference:.1%} of its output's norm")
            return {"difference": difference}
        agreement = float(np.isclose(output, expected, self._case.tolerance, self._case.tolerance).mean())
        if agreement < LEAST_AGREEMENT:
            raise Failed(f"{name} agrees with modelkiln in only {agreement:.1%} of its output")
        return {"agreement": agreement}


def measure(case: Case, rounds: int, on_gpu: bool, folder: Path) -> Json:
    with Contest(case, folder) as contest:
        contest.wait_for_imports()
        return contest.measure(rounds, on_gpu)
