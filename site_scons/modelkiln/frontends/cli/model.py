"""`modelkiln model`."""

import argparse

from modelkiln.app.model import OPTIONS, model_recipe
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_source_and_output(parser, "OUT.pkl")
    common.add_options(parser, OPTIONS)
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return common.build_and_report(args, OPTIONS, model_recipe, target=common.target_from)
