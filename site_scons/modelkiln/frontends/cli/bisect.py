"""`modelkiln bisect`."""

import argparse
import json
from pathlib import Path

from modelkiln.app.bisect import bisect
from modelkiln.app.diff.side import open_side
from modelkiln.app.options import BUDGET
from modelkiln.base.errors import KilnError, printable
from modelkiln.base.paths import absolute
from modelkiln.core.budget import checked_budget
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", type=common.artifact_path, metavar="ARTIFACT", help="its receipt gives the recipe and the budget")
    add("--good", required=True, metavar="COMMIT", help="an older tinygrad commit on which it is fine")
    add("--bad", required=True, metavar="COMMIT", help="a newer one on which it fails")
    add("--repository", type=absolute, metavar="DIR", help="tinygrad's clone; by default the artifact's tree")
    add("--budget", metavar=BUDGET.metavar, help="a limit, over the artifact's own; repeat for each", **BUDGET.parser)
    add("--python", metavar="PATH", help="this interpreter, in place of the build's")
    add("--json", action="store_true", help="print the result and each step as JSON")


def run(args: argparse.Namespace) -> int:
    limits, side = checked_budget(BUDGET.read(args.budget)), open_side(args.artifact, args.session)
    if not (repository := args.repository or (side.target and side.target.compiler_tree)):
        raise KilnError("was not built from a clone of tinygrad", "Name one with --repository.", args.artifact)
    found = bisect(side, Path(repository), args.good, args.bad, limits, common.python_from(args), args.session)
    if args.json:
        print(json.dumps(found, indent=1))
        return 0
    which = "this commit" if len(found["first_bad"]) == 1 else "one of these, as some could not be judged"
    print(
        f"{side.label}: its {found['stage']} broke at {which} ({found['commits']} commits, {len(found['steps'])} tried)"
    )
    for each in found["first_bad"]:
        print(printable(f"  {each['commit']:.10} {each['subject']}"))
    print(printable(f"  {found['error']}"))
    return 0
