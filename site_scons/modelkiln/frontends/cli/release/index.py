"""`modelkiln release index`."""

import argparse

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.release import flags
from modelkiln.shipping.release import index


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("index", type=absolute, metavar="INDEX", help=f"a .json file, or a folder for {index.NAME}")
    help = "or a folder of them; by default, all in the index's folder and below it"
    parser.add_argument("bundles", nargs="*", type=absolute, metavar="BUNDLE.tar", help=help)
    flags.add_signing_key(parser)
    common.add_force_argument(parser)


def run(args: argparse.Namespace) -> int:
    output, key = args.index / index.NAME if args.index.is_dir() else args.index, flags.signing_key(args)
    if output.suffix.lower() != ".json":
        raise KilnError("is neither a folder nor a .json file", "Name the catalog's folder or its index first.", output)
    given = args.bundles or [output.parent]
    bundles = [bundle for path in given for bundle in (index.bundles_in(path) if path.is_dir() else [path])]
    written, summary = index.write_index(output, bundles, key, args.session)
    listed = {"bundles": [each.to_json() for each in written.bundles], "signed": bool(key)}
    common.show(args, listed, [summary, *(f"  {each}: {each.file}" for each in written.bundles)])
    return 0
