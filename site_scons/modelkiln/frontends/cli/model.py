"""`modelkiln model`."""

import argparse

from modelkiln.app.model import OPTIONS, model_recipe
from modelkiln.core.pipeline import naming
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_source_and_output(parser, "OUT.pkl")
    common.add_options(parser, OPTIONS)
    help = "build nothing, and print the model's graph after each of the compiler's passes"
    parser.add_argument("--print-passes", action="store_true", help=help)
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.print_passes:
        return common.build_and_report(args, OPTIONS, model_recipe, target=common.target_from)
    recipe = common.recipe_from(args, OPTIONS, model_recipe, target=common.target_from)
    with naming(args.output):
        print(recipe.passes(args.session))
    return 0
