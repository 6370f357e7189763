"""`modelkiln runtime`."""

import argparse

from modelkiln.app.vendoring import runtime_source
from modelkiln.base.paths import display_path
from modelkiln.core.overwriting import write_generated
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output", nargs="?", default="modelkiln_runtime.py", type=common.absolute, metavar="OUT.py", help="the module"
    )
    common.add_force_argument(parser)


def run(args: argparse.Namespace) -> int:
    write_generated(args.output, runtime_source(), args.session)
    args.session.report(f"{display_path(args.output)}: written")
    return 0
