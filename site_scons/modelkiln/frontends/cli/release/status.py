"""`modelkiln release status`."""

import argparse

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.release import flags
from modelkiln.frontends.cli.release.describe import contents_json, rows
from modelkiln.shipping.release.contents import faults_in, read_bundle, read_folder
from modelkiln.shipping.release.manifest import PREVIOUS_NAME


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=absolute, metavar="DIR")
    flags.add_trusted_keys(parser)


def run(args: argparse.Namespace) -> int:
    folder, keys = args.folder, flags.trusted_keys(args)
    contents = read_folder(folder, keys)
    faults, previous, rollback = faults_in(folder, contents), None, "no earlier release is kept"
    try:
        if (folder / PREVIOUS_NAME).exists():
            previous = read_bundle(folder / PREVIOUS_NAME, keys, was_installed=True)
            rollback = f"to {previous.label}"
    except KilnError as error:
        rollback = f"NOT possible: {error.problem}"
    states = [("fault", fault) for fault in faults] or [("state", "whole")]
    document = {"ok": not faults, "faults": faults, "previous": previous and contents_json(previous)}
    document |= {**contents_json(contents), "signature_verified": bool(keys)}
    common.show(args, document, common.table(folder, [*rows(contents, bool(keys)), *states, ("rollback", rollback)]))
    return bool(faults)
