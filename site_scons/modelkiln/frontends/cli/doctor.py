"""`modelkiln doctor`: name the tools that a build would use, and prove them on a small warp."""

import argparse

from modelkiln.app.doctor import findings
from modelkiln.base.errors import KilnError
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_target_arguments(parser)
    common.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    target = common.target_from(args)
    found, problem = list[dict[str, str]](), None
    try:
        for name, value in findings(target, args.session):
            found.append({"name": name, "value": value})
            if not args.json:
                print(f"{name:<12} {value}", flush=True)
    except KilnError as error:
        if args.quiet and not args.json:
            raise
        problem = str(error)
    if args.json or problem:
        common.show(args, {"findings": found, "problem": problem}, [f"{'PROBLEM':<12} {problem}"])
    return int(problem is not None)
