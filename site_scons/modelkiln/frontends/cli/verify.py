"""`modelkiln verify`."""

import argparse
import dataclasses
from pathlib import Path

from modelkiln.backends.tinygrad.recipes.arguments import ARGUMENTS_VARIABLE
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json
from modelkiln.core.receipt import weaknesses
from modelkiln.core.recheck import recheck
from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.inspect import describe_check


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifacts", nargs="+", type=common.artifact_path, metavar="ARTIFACT")
    arguments = "those of its script, if this machine did not build it (default: MODELKILN_ARGUMENTS)"
    parser.add_argument("--arguments", metavar="JSON", help=arguments)
    common.add_tool_arguments(parser)
    common.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    given = {ARGUMENTS_VARIABLE: args.arguments} if args.arguments else {}
    session = dataclasses.replace(args.session, variables={**args.session.variables, **given})

    def verify(artifact: Path) -> tuple[bool, Json, list[str]]:
        checks = recheck(
            artifact,
            session,
            lambda receipt: common.recipe_in(receipt, artifact, args, common.python_from(args)),
        )
        passed = all(check.status == "passed" for check in checks)
        weak = weaknesses(checks)
        state = "NOT verified" if not passed else f"weakly verified: {weak}" if weak else "verified"
        lines = [f"{display_path(artifact)}: whole, {state}", *(f"  {describe_check(check)}" for check in checks)]
        return passed, {"verified": passed and not weak, "checks": [*map(vars, checks)]}, lines

    return common.for_each_artifact(args, verify)
