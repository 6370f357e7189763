"""`modelkiln release`. Each action is a module here with `configure(parser)` and `run(args)`."""

import argparse

from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.release import build, check, index, install, rollback, status

ACTIONS = {
    "build": (build, "bundle artifacts that are up to date and passed their checks"),
    "index": (index, "write the signed index of a catalog of bundles"),
    "install": (install, "replace a folder's release in one step, from a bundle or a catalog"),
    "status": (status, "say which release a folder holds, and whether it is whole"),
    "rollback": (rollback, "return to the release before the last install"),
    "check": (check, "check a shipped tree or a bundle, loading nothing"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, (module, purpose) in ACTIONS.items():
        action = actions.add_parser(name, help=purpose, description=purpose)
        action.set_defaults(action=module.run)
        module.configure(action)
        common.add_json_argument(action)


def run(args: argparse.Namespace) -> int:
    return int(args.action(args))
