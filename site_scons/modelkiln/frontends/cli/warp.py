"""`modelkiln warp`."""

import argparse

from modelkiln.app.warp import OPTIONS, warp_recipe
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", nargs="?", type=absolute, metavar="OUT.pkl")
    parser.add_argument("--output", type=absolute, metavar="OUT.pkl", help="the same, as in tinygrad's compile_warp.py")
    common.add_options(parser, OPTIONS)
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if bool(args.out) == bool(args.output):
        raise KilnError("it writes one file", "Name it once: modelkiln warp OUT.pkl --frame ...", "modelkiln warp")
    args.output = args.out or args.output
    return common.build_and_report(args, OPTIONS, warp_recipe, target=common.target_from)
