"""`modelkiln release rollback`."""

import argparse

from modelkiln.base.errors import printable
from modelkiln.base.paths import absolute, display_path
from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.release import flags
from modelkiln.frontends.cli.release.describe import manifest_json
from modelkiln.shipping.release.check import ANY_TARGET, Expectations
from modelkiln.shipping.release.install import roll_back


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=absolute, metavar="DIR")
    flags.add_gate(parser)
    common.add_force_argument(parser)


def run(args: argparse.Namespace) -> int:
    usual = common.file_from(None, "MODELKILN_COMPILER_TREE", args)
    trees = flags.trees(args) or ({ANY_TARGET: usual} if usual else {})
    expected = Expectations(compiler_trees=trees, trusted_keys=flags.trusted_keys(args), exclude=args.exclude)
    contents = roll_back(args.folder, expected, args.session)
    lines = [f"{display_path(args.folder)}: rolled back to {contents.label}", *contents.as_verified.caveats()]
    common.show(args, manifest_json(contents.as_verified), map(printable, lines))
    return 0
