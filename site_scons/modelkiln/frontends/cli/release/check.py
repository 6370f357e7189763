"""`modelkiln release check`."""

import argparse
import json
import sys
from pathlib import Path

from modelkiln.base.errors import printable
from modelkiln.base.paths import absolute, display_path
from modelkiln.base.quantities import counted
from modelkiln.frontends.cli.common import JSON_VERSION
from modelkiln.frontends.cli.release import flags
from modelkiln.shipping.release.check import Report, check_bundle, check_release


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tree", type=absolute, metavar="TREE")
    flags.add_requirements(parser)
    flags.add_gate(parser)


def run(args: argparse.Namespace) -> int:
    report = (check_bundle if args.tree.is_file() else check_release)(args.tree, flags.expectations(args))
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
    totals = f"{counted(len(report.artifacts), 'artifact')}, {counted(len(report.all_faults), 'fault')}"
    print(f"{display_path(tree)}: {totals}")
