"""`modelkiln warp`."""

import argparse

from modelkiln.app.warp import OPTIONS, warp_recipe
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("out", nargs="?", type=absolute, metavar="OUT.pkl")
    either.add_argument("--output", type=absolute, metavar="OUT.pkl", help="the same, as in tinygrad's compile_warp.py")
    common.add_options(parser, OPTIONS)
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    args.output = args.out or args.output
    return common.build_and_report(args, OPTIONS, warp_recipe, target=common.target_from)
