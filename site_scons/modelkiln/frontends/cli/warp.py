"""`modelkiln warp`."""

import argparse

from modelkiln.app.warp import OPTIONS, warp_recipe
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, type=absolute, metavar="OUT.pkl")
    common.add_options(parser, OPTIONS)
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return common.build_and_report(args, OPTIONS, warp_recipe, target=common.target_from)
