"""What the bounded wait and the watchdog add to a call, as ratios to the original artifact in the same process.

    python -m tools.benchmarks.bounded_wait [--seconds 20] [--case driving tiny]

The artifacts are real cpu-hcq captures. Each round times every variant, in a shuffled order, and a ratio is the
median over rounds. "control" is a second load of the original, so its distance from 1 is the noise.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import modelkiln
from modelkiln.core.job import OWN_CODE

CASES = {
    "driving": "--frame 1928,1208,2048,1216,608,3735552 --warp-to 512x256 --layout yuv420 --frames 2",
    # Next to no work on the device, so any cost of the host programs shows most.
    "tiny": "--frame 64x48 --warp-to 32x16",
}
CALLS_A_ROUND = 4
FEWEST_ROUNDS = 5


def build(folder: Path, case: str) -> tuple[Path, Path]:
    original, hardened = folder / f"{case}.pkl", folder / f"{case}-hardened.pkl"
    environment = {**os.environ, "PYTHONPATH": str(OWN_CODE.parent)}
    compile_it = ["warp", *CASES[case].split(), "--target", "cpu-hcq", "--output", str(original)]
    for arguments in (compile_it, ["harden", str(original), str(hardened)]):
        command = [sys.executable, "-m", "modelkiln", *arguments]
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return original, hardened


def timers(original: Path, hardened: Path) -> dict[str, Callable[[bool], float]]:
    """Each takes whether to wait for the device after every call, and returns the seconds a call."""
    artifacts = {
        "original": modelkiln.load(original),
        "control": modelkiln.load(original),
        "hardened": modelkiln.load(hardened),
        "watchdog": modelkiln.load(original, deadline=30),
    }
    # The first load chooses tinygrad's settings, so it is imported only now.
    import numpy as np
    from tinygrad import Device

    from modelkiln.backends.tinygrad.runtime.runner import input_tensors

    specs = artifacts["original"]["input_specs"]
    frame = np.random.default_rng(0).integers(0, 256, specs["input_frame"][0], np.uint8)
    matrix = np.broadcast_to(np.diag([2.0, 2.0, 1.0]), specs["M_inv"][0])
    inputs, device = input_tensors(specs, {"input_frame": frame, "M_inv": matrix}), Device["CPU"]
    if len({artifact["run"](**inputs).numpy().tobytes() for artifact in artifacts.values()}) != 1:
        raise SystemExit("the variants give different outputs")

    def timer(run: Any) -> Callable[[bool], float]:
        def measure(wait_each: bool) -> float:
            began = time.perf_counter()
            for call in range(1, CALLS_A_ROUND + 1):
                run(**inputs)
                if wait_each or call == CALLS_A_ROUND:
                    device.synchronize()
            return (time.perf_counter() - began) / CALLS_A_ROUND

        return measure

    return {name: timer(artifact["run"]) for name, artifact in artifacts.items()}


def compare(variants: dict[str, Callable[[bool], float]], wait_each: bool, seconds: float) -> str:
    # The watchdog always waits for the device, so it has no back-to-back form.
    names = [name for name in variants if wait_each or name != "watchdog"]
    rounds: list[dict[str, float]] = []
    order, end = random.Random(0), time.monotonic() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < end:
        rounds.append({name: variants[name](wait_each) for name in order.sample(names, len(names))})
    cells = [str(len(rounds)), f"{statistics.median(each['original'] for each in rounds) * 1e3:.3f} ms"]
    for name in ("control", "hardened", "watchdog"):
        ratios = [each[name] / each["original"] for each in rounds if name in each]
        cells.append(f"{statistics.median(ratios):.3f}" if ratios else "")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="for each row")
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    print("| warp | calls | rounds | original | control | hardened | watchdog |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for case in args.case:
            variants = timers(*build(Path(folder), case))
            for calls, wait_each in (("one at a time", True), ("back to back", False)):
                print(f"| {case} | {calls} | {compare(variants, wait_each, args.seconds)} |", flush=True)


if __name__ == "__main__":
    main()
