"""`modelkiln runtime`."""

import argparse

from modelkiln.app.vendoring import HEADER, runtime_source
from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing
from modelkiln.base.paths import display_path
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output", nargs="?", default="modelkiln_runtime.py", type=common.absolute, metavar="OUT.py", help="the module"
    )


def run(args: argparse.Namespace) -> int:
    if args.output.exists() and HEADER.partition(",")[0].encode() not in args.output.read_bytes()[:1000]:
        raise KilnError("exists, and this command did not write it", "Name another file.", args.output)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(args.output) as file:
        file.write(runtime_source().encode())
    args.session.report(f"{display_path(args.output)}: written")
    return 0
