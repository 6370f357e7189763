"""`modelkiln release build`."""

import argparse
import functools
from pathlib import Path

from modelkiln.app.options import REPEATED
from modelkiln.app.variables import as_built_with
from modelkiln.base.chunks import CHUNK_SUFFIX
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.release import flags
from modelkiln.frontends.cli.release.describe import manifest_json
from modelkiln.shipping.release import triton
from modelkiln.shipping.release.bundle import Bundle, write_bundle
from modelkiln.shipping.release.survey import survey


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", type=absolute, metavar="OUT.tar")
    add("artifacts", nargs="+", type=common.artifact_path, metavar="ARTIFACT", help="or a folder")
    add("--name", help="its name in a catalog; by default, the file's")
    add("--version", help="such as 1.4.0; a catalog's latest is installed by default")
    add("--file", **REPEATED, type=absolute, metavar="PATH", help="another file, or a whole folder; repeat for each")
    add("--root", type=absolute, metavar="DIR", help="where names start; by default, the deepest common folder")
    flags.add_signing_key(parser)
    add("--hub-folder", type=absolute, metavar="DIR", help="also write a Hub repository")
    add("--assume-fresh", action="store_true", help="do not compare them with their sources")
    common.add_chunk_argument(parser)
    common.add_share_argument(parser)
    common.add_force_argument(parser)
    flags.add_requirements(parser)


def run(args: argparse.Namespace) -> int:
    artifacts: set[Path] = set()
    for path in args.artifacts:
        artifacts |= survey(path).artifacts if path.is_dir() else {path.with_name(CHUNK_SUFFIX.sub("", path.name))}
    bundle = Bundle(
        output=args.bundle,
        artifacts=tuple(sorted(artifacts)),
        targets=tuple(args.target),
        chunk_size=args.chunks,
        signing_key=flags.signing_key(args),
        hub_folder=args.hub_folder,
        files=(*args.file, *filter(triton.is_repository, args.artifacts)),
        required_files=flags.required_files(args),
        name=args.name,
        version=args.version,
        gpus=tuple(args.gpu),
        top=args.root,
    )
    session_with = None if args.assume_fresh else functools.partial(as_built_with, args.session)
    release, lines = write_bundle(bundle, args.session, session_with)
    common.show(args, manifest_json(release), lines)
    return 0
