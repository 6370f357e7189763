"""`modelkiln why`: the difference between the key in an artifact's receipt and the key that it would have now."""

import argparse
from pathlib import Path

from modelkiln.app.variables import as_built_with, choose_python
from modelkiln.base.paths import absolute, display_path
from modelkiln.core.freshness import assess
from modelkiln.core.job import Json
from modelkiln.core.pipeline import naming
from modelkiln.core.receipt import read_receipt
from modelkiln.frontends.cli import common

SHOWN_REASONS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifacts", nargs="+", type=common.artifact_path, metavar="ARTIFACT")
    common.add_tool_arguments(parser)
    common.add_json_argument(parser)
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if anything would be rebuilt")


def run(args: argparse.Namespace) -> int:
    def explain(artifact: Path) -> tuple[bool, Json, list[str]]:
        receipt = read_receipt(artifact)
        with naming(artifact):
            recipe = common.recipe_in(receipt, artifact, args, choose_python(args.python, absolute))
            reasons = assess(recipe, as_built_with(args.session, receipt)).reasons
        shown = reasons if args.verbose else reasons[:SHOWN_REASONS]
        lines = [f"{display_path(artifact)}: {'would be rebuilt' if reasons else 'up to date'}"]
        lines += [f"  {reason}" for reason in shown]
        lines += [f"  and {len(reasons) - len(shown)} more; --verbose lists them"] if shown != reasons else []
        return not (reasons and args.exit_code), {"up_to_date": not reasons, "reasons": reasons}, lines

    return common.for_each_artifact(args, explain)
