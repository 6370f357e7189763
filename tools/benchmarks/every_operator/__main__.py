"""Each operator alone, at a realistic size, beside onnxruntime on one thread.

    python -m tools.benchmarks.every_operator [--match REGEX] [--all]

Both go from arrays to arrays and take turns, and their outputs must agree. The table has the cases that take more than
twice onnxruntime's time and over 20 microseconds more, or with --all every case. The exit status is 1 if any does.
"""

import argparse
import contextlib
import io
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from modelkiln.app.variables import open_session
from modelkiln.core.session import Session
from modelkiln.frontends.cli.main import main as modelkiln_main
from tools.benchmarks.every_operator.cases import CASES, Case
from tools.benchmarks.run_time import contenders
from tools.benchmarks.sampling import Failed

MOST_RATIO, SPARE_MICROSECONDS = 2, 20


def measure(case: Case, folder: Path, session: Session, rounds: int) -> tuple[float, float]:
    """Our median time and onnxruntime's, in microseconds."""
    source, artifact = folder / "case.onnx", folder / "case.pkl"
    onnx.save(case.model(), source)
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
        if modelkiln_main(["model", str(source), str(artifact), "--no-verify"], session):
            raise Failed(printed.getvalue().strip()[-300:])
    ours, peer = contenders.session(str(artifact), case.inputs)[0], contenders.onnx_runtime(str(source), case.inputs)[0]
    if not all(map(_agrees, ours().values(), peer())):
        raise Failed("its output differs from onnxruntime's")
    turns = [(contenders.turn(ours), contenders.turn(peer)) for _ in range(rounds)]
    our_times, peer_times = ([time for turn in side for time in turn] for side in zip(*turns, strict=True))
    return 1e6 * statistics.median(our_times), 1e6 * statistics.median(peer_times)


def _agrees(actual: Any, expected: Any) -> bool:
    """Roughly: the builds' own checks judge accuracy. A quantized result may be one step off."""
    wanted, step = expected.astype(np.float64), float(expected.dtype == np.uint8)
    allowed = step + 0.01 * np.abs(wanted).max(initial=0) * (expected.dtype.kind == "f")
    return actual.shape == expected.shape and bool((np.abs(actual - wanted) <= allowed).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases with such a name")
    parser.add_argument("--all", action="store_true", help="list the fast cases too")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    args = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    ratios, faults = list[float](), 0
    print("| case | µs | onnxruntime, µs | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder, open_session(os.environ, jobs=1) as session:
        for name in filter(re.compile(args.match).search, CASES):
            try:
                ours, peer = measure(CASES[name], Path(folder), session, args.rounds)
            except Exception as failure:  # onnxruntime has exception types of its own
                faults += 1
                print(f"{name} failed: {failure}", file=sys.stderr, flush=True)
                continue
            ratios.append(ours / peer)
            faults += (is_slow := ours > max(MOST_RATIO * peer, peer + SPARE_MICROSECONDS))
            if is_slow or args.all:
                print(f"| `{name}` | {ours:.0f} | {peer:.0f} | {ours / peer:.2f} |", flush=True)
    mean = statistics.geometric_mean(ratios or [1])
    print(f"\n{len(ratios)} cases timed, with a geometric mean of {mean:.2f}; {faults} slow or failed.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
