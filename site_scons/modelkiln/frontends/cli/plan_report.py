"""`modelkiln plan-report`."""

import argparse

from modelkiln.backends.tensorrt.recipes.report import write_report
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=absolute, metavar="OUT.json")
    parser.add_argument("plans", nargs="+", type=common.artifact_path, metavar="PLAN")
    common.add_force_argument(parser)


def run(args: argparse.Namespace) -> int:
    args.session.report(write_report(args.output, args.plans, args.session))
    return 0
