"""`modelkiln library`."""

import argparse

from modelkiln.app.library import OPTIONS, library_recipe
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_source_and_output(parser, "FOLDER/NAME")
    common.add_options(parser, OPTIONS)
    common.add_target_arguments(parser, is_for_any_device=False)


def run(args: argparse.Namespace) -> int:
    return common.build_and_report(args, OPTIONS, library_recipe, target=common.target_from)
