"""`modelkiln package record|verify|attest`."""

import argparse
import json
from pathlib import Path

from modelkiln.base.paths import absolute, display_path
from modelkiln.base.signing import SIGNING_KEY_VARIABLE, TRUSTED_KEYS_VARIABLE
from modelkiln.core import requirements
from modelkiln.frontends.cli import common
from modelkiln.shipping.packages.attest import attest
from modelkiln.shipping.packages.check import check_package
from modelkiln.shipping.packages.checkout import require_current
from modelkiln.shipping.packages.manifest import OWN, STARPILOT, manifest_from
from modelkiln.shipping.packages.record import record
from modelkiln.shipping.packages.refusal import refusing


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    recorder = actions.add_parser("record", help="on the device: package built artifacts")
    verifier = actions.add_parser("verify", help="check a package, loading nothing")
    attester = actions.add_parser("attest", help="on the device: show that a runtime edit changes no output")
    for each, action in ((recorder, _record), (verifier, _verify), (attester, _attest)):
        each.add_argument("package", type=absolute, metavar="PACKAGE", help="a folder, .zip, .tar or .tar.gz")
        each.set_defaults(action=action)
    recorder.add_argument("artifacts", nargs="+", type=common.artifact_path, metavar="ARTIFACT")
    recorder.add_argument("--version", type=int, choices=(STARPILOT, OWN), default=OWN, help="1 is StarPilot's format")
    recorder.add_argument("--checkout", type=absolute, default=".", metavar="DIR", help="the project's top folder")
    verifier.add_argument("--checkout", type=absolute, metavar="DIR", help="also compare with its sources")
    attester.add_argument(
        "--before", required=True, type=absolute, metavar="DIR", help="the compiler tree that built the package"
    )
    common.add_force_argument(recorder)
    common.add_share_argument(recorder)
    for each in (recorder, verifier):
        common.add_require_argument(each)
    for each in (recorder, attester):
        each.add_argument("--sign", metavar="KEY", help=f"a private key (default: {SIGNING_KEY_VARIABLE})")
    for each in (verifier, attester):
        each.add_argument(
            "--trusted-keys", metavar="FILE", help=f"refuse other signers (default: {TRUSTED_KEYS_VARIABLE})"
        )
        common.add_tool_arguments(each)
    common.add_json_argument(verifier)


def run(args: argparse.Namespace) -> int:
    (print if args.json else args.session.report)(args.action(args))
    return 0


def _record(args: argparse.Namespace) -> str:
    key = common.file_from(args.sign, SIGNING_KEY_VARIABLE, args)
    return record(args.package, args.artifacts, args.checkout, args.session, args.version, key)


def _verify(args: argparse.Namespace) -> str:
    checked = check_package(args.package, common.file_from(args.trusted_keys, TRUSTED_KEYS_VARIABLE, args))
    manifest = manifest_from(checked.manifest)
    for name in manifest.artifacts:
        required, subject = requirements.required_by(args.session.variables), f"{display_path(args.package)}: {name}"
        requirements.enforce(required, manifest.receipts.get(name), subject)
    findings = [
        f"version {manifest.version}",
        f"signed by {checked.signer}" if checked.signer else "signature not checked",
    ]
    if checkout := args.checkout or (args.compiler_tree and Path.cwd()):
        with refusing(args.package, manifest.version):
            require_current(checked, checkout, common.target_from(args), args.session)
    findings.append("matches the checkout" if checkout else "not compared with a checkout")
    if args.json:
        artifacts = {
            name: {**vars(blob), "checks": [*map(vars, manifest.receipts[name].checks if manifest.receipts else ())]}
            for name, blob in manifest.artifacts.items()
        }
        about = {
            "package_version": manifest.version,
            "signer": checked.signer,
            "matches_checkout": bool(checkout) or None,
        }
        document = {"version": common.JSON_VERSION, **about, "artifacts": artifacts, "attested_edits": [*checked.edits]}
        return json.dumps(document, indent=1)
    lines = [f"{display_path(args.package)}: whole, {', '.join(findings)}"]
    for name, blob in manifest.artifacts.items():
        checks = manifest.receipts[name].checks if manifest.receipts else ()
        states = (
            ", ".join(f"{check.name} {check.status}{' weakly' * bool(check.weak)}" for check in checks)
            or "no check recorded"
        )
        lines.append(f"  {name}: {blob.size} bytes; {states}")
    return "\n".join([*lines, *(f"  evidence covers {path}" for path in checked.edits)])


def _attest(args: argparse.Namespace) -> str:
    trusted, key = (
        common.file_from(args.trusted_keys, TRUSTED_KEYS_VARIABLE, args),
        common.file_from(args.sign, SIGNING_KEY_VARIABLE, args),
    )
    return attest(args.package, args.before, common.target_from(args), trusted, key, args.session)
