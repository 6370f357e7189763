"""python -m tools.benchmarks.planted_faults: exits with 1 if a large fault is verified, or a right model refused."""

import argparse
import logging
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from modelkiln.app.variables import open_session
from tools.benchmarks.planted_faults import models
from tools.benchmarks.planted_faults.trial import RIGHT, Trial

_OUTCOMES = ("refused", "weak", "verified")


def main() -> int:
    subjects = models.SYNTHETIC | models.REAL
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=list(subjects), help="by default, all")
    parser.add_argument("--precision", action="append", choices=models.PRECISIONS, help="by default, all")
    parser.add_argument("--seed", type=int, default=0)
    args, counts, errors = parser.parse_args(), Counter[tuple[str, ...]](), 0
    logging.disable(logging.WARNING)  # the quantizer's advice
    with tempfile.TemporaryDirectory() as folder, open_session(os.environ, jobs=1) as session:
        for name in args.model or subjects:
            for precision in args.precision or models.PRECISIONS:
                models.write(subject := subjects[name](), precision, source := Path(folder, f"{name} {precision}.onnx"))
                for result in Trial(subject, source, session).results(args.seed):
                    kind = "right" if result.fault == RIGHT else "large" if result.is_large else "small"
                    counts[result.check, precision, kind, result.outcome] += 1
                    is_error = (kind, result.outcome) in (("right", "refused"), ("large", "verified"))
                    errors += is_error
                    if is_error or (kind, result.outcome) == ("right", "weak"):
                        print(name, precision, result, file=sys.stderr)
    print("| check | precision | large faults: refused, weak, verified | right models: refused, weak, verified |")
    print("|---|---|---|---|")
    for check in ("tinygrad", "plan"):
        for precision in args.precision or models.PRECISIONS:
            cells = [
                ", ".join(str(counts[check, precision, kind, o]) for o in _OUTCOMES) for kind in ("large", "right")
            ]
            print(f"| {check} | {precision} | {' | '.join(cells)} |")
    return int(errors > 0)


sys.exit(main())
