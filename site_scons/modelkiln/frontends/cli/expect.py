"""`modelkiln expect`."""

import argparse

from modelkiln.app.model import INPUT_OPTIONS
from modelkiln.backends.tinygrad.recipes.expected import ExpectedRecipe
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_source_and_output(parser, "OUT.npz")
    common.add_options(parser, INPUT_OPTIONS)
    parser.add_argument("--python", metavar="PATH", help="the interpreter that has onnxruntime")


def run(args: argparse.Namespace) -> int:
    return common.build_and_report(args, INPUT_OPTIONS, ExpectedRecipe, python=common.python_from)
