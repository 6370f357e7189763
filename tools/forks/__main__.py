"""Take openpilot checkouts through a build, a cross build and a release, and print a table.

    python -m tools.forks CHECKOUT... [--target cpu] [--python DEVICE_PYTHON] [--keep FOLDER]

A checkout needs its tinygrad_repo. It is only read, and nothing is fetched.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelkiln.base.errors import KilnError
from tools.forks.checkout import Checkout, find_checkout, prepared
from tools.forks.table import table
from tools.forks.trial import Outcome, Trial

TARGETS = ("cpu", "qcom-cl")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tools.forks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkouts", nargs="+", type=Path, metavar="CHECKOUT")
    parser.add_argument("--target", action="append", choices=TARGETS, help="repeatable; by default both")
    parser.add_argument("--python", default=sys.executable, help="the device's Python, for qcom-cl")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work in this new folder, and keep it")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="how many rows to work on at once")
    parser.add_argument("--timings", type=int, default=3, metavar="N", help="how many pairs of builds to time")
    return parser.parse_args()


def try_all(checkouts: list[Checkout], work: Path, options: argparse.Namespace) -> dict[tuple[str, str], Outcome]:
    copies = {checkout.top.name: prepared(checkout, work / checkout.top.name / "prepared") for checkout in checkouts}

    def attempt(row: tuple[str, str]) -> Outcome:
        def report(line: str) -> None:
            print(f"{name}, {target}: {line}", file=sys.stderr, flush=True)

        name, target = row
        outcome = Trial(copies[name], target, work / name / target, options.python, options.timings).run(report)
        if outcome.failure:
            report(outcome.failure)
        return outcome

    rows = [(name, target) for name in copies for target in dict.fromkeys(options.target or TARGETS)]
    with ThreadPoolExecutor(max(1, options.jobs)) as pool:
        return dict(zip(rows, pool.map(attempt, rows), strict=True))


def main() -> int:
    options = parse_arguments()
    checkouts = [find_checkout(top) for top in options.checkouts]
    if len({checkout.top.name for checkout in checkouts}) < len(checkouts):
        raise KilnError("two checkouts have one name", "Rename a folder, as the table goes by their names.")
    if (python := shutil.which(options.python)) is None:
        raise KilnError("is no program", "Give --python an interpreter.", options.python)
    options.python = Path(os.path.abspath(python))
    with contextlib.ExitStack() as stack:
        work = (options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()), "work")).resolve()
        if work.exists() or any(work.is_relative_to(checkout.top) for checkout in checkouts):
            raise KilnError("exists, or lies in a checkout", "Give --keep a new folder elsewhere.", work)
        outcomes = try_all(checkouts, work, options)
    print(table(outcomes))
    return int(any(outcome.failure for outcome in outcomes.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (KilnError, OSError) as error:
        sys.exit(str(error))
