"""`modelkiln runtime`."""

import argparse

from modelkiln.base.paths import absolute, display_path
from modelkiln.base.seal import SEAL
from modelkiln.core.job import OWN_CODE
from modelkiln.core.overwriting import write_generated
from modelkiln.frontends.cli import common

_HEADER = f"# Written by `modelkiln runtime`, format 1. Run that again rather than editing this file.\n# {SEAL}\n"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output", nargs="?", default="modelkiln_runtime.py", type=absolute, metavar="OUT.py", help="the module"
    )
    common.add_force_argument(parser)


def run(args: argparse.Namespace) -> int:
    source = (OWN_CODE / "backends/tinygrad/loader.py").read_text(encoding="utf-8")
    write_generated(args.output, _HEADER + source, args.session)
    args.session.report(f"{display_path(args.output)}: written")
    return 0
