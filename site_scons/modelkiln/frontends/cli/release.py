"""`modelkiln release build|install|check`."""

import argparse
import functools
import json
import sys
from pathlib import Path

from modelkiln.app.variables import as_built_with
from modelkiln.base.chunks import CHUNK_SUFFIX
from modelkiln.base.errors import KilnError, printable
from modelkiln.base.paths import absolute, display_path
from modelkiln.base.signing import SIGNING_KEY_VARIABLE, TRUSTED_KEYS_VARIABLE
from modelkiln.core.job import Json
from modelkiln.core.requirements import required_by
from modelkiln.frontends.cli import common
from modelkiln.shipping.release.bundle import Bundle, write_bundle
from modelkiln.shipping.release.check import ANY_TARGET, Expectations, Report, check_release
from modelkiln.shipping.release.extras import is_triton_repository
from modelkiln.shipping.release.install import check_bundle, install
from modelkiln.shipping.release.manifest import Manifest
from modelkiln.shipping.release.provenance import checked_target
from modelkiln.shipping.release.required_files import required_names
from modelkiln.shipping.release.survey import survey

JSON_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    builder = actions.add_parser("build", help="bundle artifacts that are up to date and passed their checks")
    builder.add_argument("bundle", type=absolute, metavar="OUT.tar")
    builder.add_argument("artifacts", nargs="+", type=common.artifact_path, metavar="ARTIFACT", help="or a folder")
    more = "another file, or a whole folder; repeat for each"
    builder.add_argument("--file", action="append", default=[], type=absolute, metavar="PATH", help=more)
    builder.add_argument("--sign", metavar="KEY", help=f"a private key (default: {SIGNING_KEY_VARIABLE})")
    builder.add_argument("--hub-folder", type=absolute, metavar="DIR", help="also write a Hub repository")
    builder.add_argument("--assume-fresh", action="store_true", help="do not compare them with their sources")
    common.add_chunk_argument(builder)
    common.add_share_argument(builder)

    installer = actions.add_parser("install", help="replace a folder with a bundle's contents, in one step")
    installer.add_argument("bundle", type=absolute, metavar="BUNDLE.tar")
    installer.add_argument("folder", type=absolute, metavar="DIR")
    installer.add_argument("--cpu", help="the CPU to install for, such as arm64 (default: MODELKILN_CPU, or this one)")
    for each in (builder, installer):
        common.add_force_argument(each)

    checker = actions.add_parser("check", help="check a shipped tree or a bundle, loading nothing")
    checker.add_argument("tree", type=absolute, metavar="TREE")

    for each, action in ((builder, _build), (installer, _install), (checker, _check)):
        each.set_defaults(action=action)
        common.add_json_argument(each)
        common.add_require_argument(each)
        each.add_argument(
            "--require-file",
            action="append",
            default=[],
            metavar="PATH",
            help="fail without this file, named from the top of the release; repeat for each",
        )
        each.add_argument(
            "--require-files-from",
            action="append",
            default=[],
            type=absolute,
            metavar="LIST",
            help="the same for each line of this file",
        )
        each.add_argument(
            "--target",
            "--device",
            action="append",
            default=[],
            type=checked_target,
            help="refuse artifacts for any other; repeat to allow several",
        )
    for each in (installer, checker):
        each.add_argument("--exclude", action="append", default=[], metavar="PATTERN", help="a path to pass over")
        each.add_argument(
            "--compiler-tree",
            action="append",
            default=[],
            metavar="[TARGET=]DIR",
            help="the folder that holds the tinygrad/ that will load them",
        )
        each.add_argument(
            "--trusted-keys", metavar="FILE", help=f"refuse other signers (default: {TRUSTED_KEYS_VARIABLE})"
        )


def run(args: argparse.Namespace) -> int:
    return int(args.action(args))


def _build(args: argparse.Namespace) -> int:
    artifacts: set[Path] = set()
    for path in args.artifacts:
        artifacts |= survey(path).artifacts if path.is_dir() else {path.with_name(CHUNK_SUFFIX.sub("", path.name))}
    bundle = Bundle(
        output=args.bundle,
        artifacts=tuple(sorted(artifacts)),
        targets=tuple(args.target),
        chunk_size=args.chunks,
        signing_key=common.file_from(args.sign, SIGNING_KEY_VARIABLE, args),
        hub_folder=args.hub_folder,
        files=(*args.file, *filter(is_triton_repository, args.artifacts)),
        required_files=_required_files(args),
    )
    session_with = None if args.assume_fresh else functools.partial(as_built_with, args.session)
    release, lines = write_bundle(bundle, args.session, session_with)
    common.show(args, _contents(release), lines)
    return 0


def _contents(release: Manifest) -> Json:
    files = {name: vars(blob) for name, blob in release.files.items()}
    return {
        "artifacts": [*release.artifacts],
        "files": files,
        "not_run": [*map(str, release.not_run)],
        "weak": release.weak,
    }


def _install(args: argparse.Namespace) -> int:
    keys = common.file_from(args.trusted_keys, TRUSTED_KEYS_VARIABLE, args)
    required = required_by(args.session.variables)
    expected = Expectations(
        _targets(args), _trees(args), keys, args.exclude, required=required, required_files=_required_files(args)
    )
    cpu = args.cpu or args.session.variables.get("MODELKILN_CPU")
    release = install(args.bundle, args.folder, expected, args.session, cpu)
    trust = "signature verified" if expected.trusted_keys else "signature not checked"
    line = f"{display_path(args.folder)}: installed {_count(len(release.artifacts), 'artifact')}, {trust}"
    document = {**_contents(release), "signature_verified": bool(expected.trusted_keys)}
    common.show(args, document, [line, *map(printable, release.caveats())])
    return 0


def _check(args: argparse.Namespace) -> int:
    expected = Expectations(
        targets=_targets(args),
        compiler_trees=_trees(args),
        trusted_keys=common.file_from(args.trusted_keys, TRUSTED_KEYS_VARIABLE, args),
        exclude=args.exclude,
        required=required_by(args.session.variables),
        required_files=_required_files(args),
        fallback_tree=common.file_from(None, "MODELKILN_COMPILER_TREE", args),
    )
    report = (check_bundle if args.tree.is_file() else check_release)(args.tree, expected)
    if args.json:
        artifacts = [{**vars(finding), "path": display_path(finding.path)} for finding in report.artifacts]
        document = {"version": JSON_VERSION, "ok": not report.all_faults, "faults": report.all_faults}
        print(json.dumps({**document, "artifacts": artifacts}, indent=1))
    else:
        _print(args.tree, report)
    return bool(report.all_faults)


def _print(tree: Path, report: Report) -> None:
    for finding in report.artifacts:
        if not finding.faults:
            devices = f" for {' and '.join(finding.devices)}" if finding.devices else ""
            skipped = "".join(f"; NOT run: {check}" for check in finding.not_run)
            skipped += f"; weakly verified: {finding.weak}" if finding.weak else ""
            skipped += "; its checks are those of a later `modelkiln verify`, and unsigned" * finding.verified_since
            print(printable(f"{display_path(finding.path)}: ok, {finding.kind}{devices}{skipped}"))
    sys.stdout.flush()
    for fault in report.all_faults:
        print(fault, file=sys.stderr)
    print(
        f"{display_path(tree)}: {_count(len(report.artifacts), 'artifact')}, {_count(len(report.all_faults), 'fault')}"
    )


def _targets(args: argparse.Namespace) -> list[str]:
    usual = args.session.variables.get("MODELKILN_TARGET")
    return args.target or ([checked_target(usual)] if usual else [])


def _required_files(args: argparse.Namespace) -> tuple[str, ...]:
    return required_names(args.require_file, args.require_files_from)


def _trees(args: argparse.Namespace) -> dict[str, Path]:
    trees: dict[str, Path] = {}
    for text in args.compiler_tree:
        name, sign, folder = text.partition("=")
        target, folder = (checked_target(name), folder) if sign and not Path(text).is_dir() else (ANY_TARGET, text)
        if trees.setdefault(target, absolute(folder)) != absolute(folder):
            raise KilnError("--compiler-tree names two trees for one target", "Give each as TARGET=DIR.")
    return trees


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
