"""Real models with loops: the CPU time of a checked build from an empty cache, and a call's time beside onnxruntime.

    python -m tools.benchmarks.loops

Both run on one thread, from arrays to arrays, and take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import modelkiln
from modelkiln.core.receipt import read_receipt
from tools.benchmarks.run_time import contenders
from tools.real_models import WITH_LOOPS, Subject, download

_ROUNDS = 20


def inputs_for(artifact: Path) -> dict[str, Any]:
    """A sequence has small token numbers and its full length."""
    ports, random = modelkiln.Session(artifact).inputs, np.random.default_rng(0)
    steps = max(shape[-1] for shape, _ in ports.values())

    def drawn(shape: tuple[int, ...]) -> Any:
        if len(shape) == 1:
            return np.full(shape, steps)
        return random.integers(1, 10, shape) if len(shape) == 2 else random.standard_normal(shape)

    return {name: drawn(shape).astype(dtype) for name, (shape, dtype) in ports.items()}


def row(subject: Subject, folder: Path) -> str:
    source, artifact = download(subject, folder), folder / "model.pkl"
    command = [sys.executable, "-m", "modelkiln", "model", str(source), str(artifact)]
    command += [f"--shape={shape}" for shape in subject.shapes.split()]
    before = os.times()
    subprocess.run(command, check=True, capture_output=True, env={**os.environ, "MODELKILN_CACHE": str(folder / "c")})
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    inputs, check = inputs_for(artifact), read_receipt(artifact).checks[0]
    calls = contenders.session(str(artifact), inputs)[0], contenders.onnx_runtime(str(source), inputs)[0]
    turns = [[contenders.turn(call) for call in calls] for _ in range(_ROUNDS)]
    ours, peer = (statistics.median(time for turn in side for time in turn) for side in zip(*turns, strict=True))
    title = f"{subject.title} ({subject.origin.replace('==', ' ')}) | `{subject.shapes}`"
    size, result = artifact.stat().st_size / source.stat().st_size, "weak" if check.weak else check.status
    return f"| {title} | {seconds:.1f} | {result} | {size:.2f} | {ours * 1e3:.1f} | {ours / peer:.2f} |"


def main() -> None:
    print("| model | `--shape` | build, CPU s | check | size, of the ONNX file | call, ms | of onnxruntime |")
    print("|---|---|---|---|---|---|---|")
    for subject in WITH_LOOPS:
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            print(row(subject, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
