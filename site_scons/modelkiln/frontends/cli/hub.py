"""`modelkiln hub`."""

import argparse

from modelkiln.base.paths import absolute, display_path
from modelkiln.frontends.cli import common
from modelkiln.hub.files import HubFiles
from modelkiln.hub.lock import LOCK_NAME, default_lock, is_frozen
from modelkiln.hub.request import Request


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo", metavar="[datasets/]OWNER/NAME")
    parser.add_argument("patterns", nargs="+", metavar="PATTERN", help="a file, or a pattern such as 'onnx/*.onnx'")
    parser.add_argument("--revision", default="main", help="a branch, a tag or a commit")
    parser.add_argument("--sha256", action="append", default=[], metavar="FILE=HEX", help="a pin; code needs one")
    parser.add_argument("--lock", type=absolute, metavar="FILE", help=f"by default, {LOCK_NAME}")
    parser.add_argument("--locked", action="store_true", help="fail rather than add to the lock file")
    parser.add_argument("--folder", type=absolute, metavar="DIR", help="copy the files out of the Hub's cache")
    common.add_force_argument(parser)
    common.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    pins = {name: digest.lower() for name, _, digest in (pin.rpartition("=") for pin in args.sha256)}
    request = Request(args.repo, tuple(args.patterns), args.revision, pins)
    files = HubFiles(request, args.lock or default_lock(args.session.variables), args.session)
    if args.locked or is_frozen(args.session.variables):
        files.require_locked()
    paths = {}
    for name in files.names():
        if args.folder:
            files.place(name, args.folder)
        paths[name] = display_path(args.folder / name if args.folder else files.cached(name))
    common.show(args, {"files": paths}, paths.values())
    return 0
