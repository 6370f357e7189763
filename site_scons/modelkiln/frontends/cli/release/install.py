"""`modelkiln release install`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from modelkiln.app.options import REPEATED
from modelkiln.app.variables import stored_recipe
from modelkiln.base.errors import KilnError, printable
from modelkiln.base.paths import absolute, display_path
from modelkiln.base.quantities import counted
from modelkiln.base.signing import TRUSTED_KEYS_VARIABLE
from modelkiln.core.receipt import Check, read_receipt
from modelkiln.core.recheck import recheck
from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.release import flags
from modelkiln.frontends.cli.release.describe import manifest_json
from modelkiln.shipping.release.catalog import is_url, open_catalog
from modelkiln.shipping.release.check import Expectations
from modelkiln.shipping.release.choosing import Wanted, choose
from modelkiln.shipping.release.install import Installed, already_installed, install
from modelkiln.shipping.release.provenance import target_of
from modelkiln.shipping.release.verifying import Verify


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="BUNDLE.tar|INDEX", help="a bundle; or a catalog's index or folder, as a path or a URL")
    # NAME and DIR are one list, as argparse takes an optional NAME to be absent once it meets a flag.
    add("rest", nargs="+", metavar="[NAME] DIR", help="with a catalog, the bundle's name; then the folder")
    add("--verify", action="store_true", help="first run the checks that waited for this hardware")
    add("--cpu", help="the CPU to install for, such as arm64 (default: MODELKILN_CPU, or this one)")
    add("--python", metavar="PATH", help="the interpreter with tinygrad or TensorRT (default: MODELKILN_PYTHON)")
    common.add_force_argument(parser)
    flags.add_requirements(parser)
    flags.add_gate(parser)
    add = parser.add_argument_group("with a catalog").add_argument
    add("--version", default="", help="by default, the latest that fits")
    add(
        "--compiler-id",
        **REPEATED,
        metavar="ID",
        help="a tinygrad's id or a TensorRT version, in place of this machine's",
    )
    add("--unsigned", action="store_true", help="download with no trusted keys, though bundles hold code")


def run(args: argparse.Namespace) -> int:
    *names, given_folder = args.rest
    cpu = args.cpu or args.session.variables.get("MODELKILN_CPU")
    folder = absolute(given_folder)
    expected = replace(flags.expectations(args), cpu=cpu, python=common.python_from(args))
    verify = _verifier(args, expected) if args.verify else None
    if _is_catalog(args, names):
        done, is_new = _from_catalog(args, names[0], folder, expected, verify)
    else:
        done, is_new = install(absolute(args.source), folder, expected, args.session, verify), True
    release = done.contents.as_verified
    trust = "signature verified" if expected.trusted_keys else "signature not checked"
    parts = [release.label, counted(len(release.artifacts), "artifact"), trust]
    parts += [f"{done.verified} verified here" if done.verified else "no check was waiting"] * args.verify
    lines = [f"{display_path(folder)}: {'installed' if is_new else 'already has'} {', '.join(filter(None, parts))}"]
    lines += [f"the release that it replaced is not kept for a rollback: {done.not_kept}"] * bool(done.not_kept)
    document = {"signature_verified": bool(expected.trusted_keys), "changed": is_new, "verified_here": done.verified}
    common.show(args, manifest_json(release) | document, map(printable, [*lines, *release.caveats()]))
    return 0


def _is_catalog(args: argparse.Namespace, names: list[str]) -> bool:
    """Whether the arguments are INDEX NAME DIR, and not BUNDLE.tar DIR."""
    source, forms = args.source, "Give BUNDLE.tar DIR, or INDEX NAME DIR."
    if is_url(source) and source.lower().endswith(".tar"):
        raise KilnError("a bundle is downloaded only through an index", "Give the catalog's URL and the bundle's name.")
    if not is_url(source) and not absolute(source).exists():
        raise KilnError("no such file or folder", "Check the path. A URL starts with https://.", absolute(source))
    is_catalog = is_url(source) or absolute(source).is_dir() or source.lower().endswith(".json")
    if len(names) != is_catalog:
        raise KilnError(f"a {'catalog takes a name and' if is_catalog else 'bundle takes only'} a folder", forms)
    if not is_catalog and (args.version or args.compiler_id):
        raise KilnError("--version and --compiler-id choose among a catalog's bundles", "Leave them out.")
    return is_catalog


def _from_catalog(
    args: argparse.Namespace, name: str, folder: Path, expected: Expectations, verify: Verify | None
) -> tuple[Installed, bool]:
    """Install the catalog's best bundle of this name. Also returns whether the folder changed."""
    catalog = open_catalog(args.source, args.session)
    if is_url(args.source) and not (expected.trusted_keys or args.unsigned):
        fix = f"Give --trusted-keys or set {TRUSTED_KEYS_VARIABLE}. --unsigned trusts the server and the network."
        raise KilnError("is not downloaded, as bundles hold code and no key is trusted", fix, catalog.name)
    index = catalog.read(expected.trusted_keys)
    wanted = Wanted(name, args.version.strip(), args.compiler_id)
    try:
        listing, remarks = choose(index, wanted, expected, args.session)
    except KilnError as error:
        raise error.about(catalog.name) from None
    for line in remarks:
        args.session.report(f"{catalog.name}: {line}")
    if current := already_installed(folder, listing.manifest, expected, args.verify):
        return Installed(current), False
    with catalog.bundle(listing, folder) as bundle:
        return install(bundle, folder, expected, args.session, verify), True


def _verifier(args: argparse.Namespace, expected: Expectations) -> Verify:
    def verify(artifact: Path) -> Sequence[Check]:
        tree = expected.tree_for(target_of(read_receipt(artifact)))
        return recheck(artifact, args.session, lambda receipt: stored_recipe(receipt, artifact, tree, expected.python))

    return verify
