"""The flags that several of the release actions take."""

import argparse
from pathlib import Path

from modelkiln.app.options import REPEATED
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute
from modelkiln.base.signing import SIGNING_KEY_VARIABLE, TRUSTED_KEYS_VARIABLE
from modelkiln.core.requirements import required_by
from modelkiln.frontends.cli import common
from modelkiln.shipping.release.check import ANY_TARGET, Expectations
from modelkiln.shipping.release.needs import checked_gpu
from modelkiln.shipping.release.provenance import checked_target
from modelkiln.shipping.release.required_files import required_names


def add_requirements(parser: argparse.ArgumentParser) -> None:
    common.add_require_argument(parser)
    add = parser.add_argument
    without = "fail without this file, named from the top of the release; repeat for each"
    add("--require-file", **REPEATED, metavar="PATH", help=without)
    add("--require-files-from", **REPEATED, type=absolute, metavar="LIST", help="the same for each line of this file")
    others = "refuse artifacts for any other; repeat to allow several"
    add("--target", "--device", **REPEATED, type=checked_target, help=others)
    add("--gpu", **REPEATED, type=checked_gpu, metavar="8.9", help="the same for NVIDIA's compute capabilities")


def add_signing_key(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sign", metavar="KEY", help=f"a private key (default: {SIGNING_KEY_VARIABLE})")


def add_trusted_keys(parser: argparse.ArgumentParser) -> None:
    help = f"refuse other signers (default: {TRUSTED_KEYS_VARIABLE})"
    parser.add_argument("--trusted-keys", metavar="FILE", help=help)


def add_gate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exclude", **REPEATED, metavar="PATTERN", help="a path to pass over")
    help = "the folder that holds the tinygrad/ that will load them"
    parser.add_argument("--compiler-tree", **REPEATED, metavar="[TARGET=]DIR", help=help)
    add_trusted_keys(parser)


def signing_key(args: argparse.Namespace) -> Path | None:
    return common.file_from(args.sign, SIGNING_KEY_VARIABLE, args)


def trusted_keys(args: argparse.Namespace) -> Path | None:
    return common.file_from(args.trusted_keys, TRUSTED_KEYS_VARIABLE, args)


def required_files(args: argparse.Namespace) -> tuple[str, ...]:
    return required_names(args.require_file, args.require_files_from)


def expectations(args: argparse.Namespace) -> Expectations:
    """From the flags of `add_requirements` and `add_gate`."""
    variables = args.session.variables
    usual = variables.get("MODELKILN_TARGET")
    return Expectations(
        targets=args.target or ([checked_target(usual)] if usual else []),
        compiler_trees=trees(args),
        trusted_keys=trusted_keys(args),
        exclude=args.exclude,
        fallback_tree=common.file_from(None, "MODELKILN_COMPILER_TREE", args),
        required=required_by(variables),
        required_files=required_files(args),
        gpus=args.gpu,
    )


def trees(args: argparse.Namespace) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for text in args.compiler_tree:
        name, sign, folder = text.partition("=")
        target, folder = (checked_target(name), folder) if sign and not Path(text).is_dir() else (ANY_TARGET, text)
        if found.setdefault(target, absolute(folder)) != absolute(folder):
            raise KilnError("--compiler-tree names two trees for one target", "Give each as TARGET=DIR.")
    return found
