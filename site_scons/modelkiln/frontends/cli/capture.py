"""`modelkiln capture`."""

import argparse

from modelkiln.app.capture import OPTIONS, capture_recipe
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SCRIPT.py")
    parser.add_argument("output", type=absolute, metavar="OUT.pkl")
    common.add_options(parser, OPTIONS)
    common.add_environment_argument(parser)
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return common.build_and_report(args, OPTIONS, capture_recipe, target=common.target_from)
