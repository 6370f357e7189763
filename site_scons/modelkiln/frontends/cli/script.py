"""`modelkiln script`."""

import argparse
from pathlib import Path
from typing import Any

from modelkiln.app.script import OPTIONS, script_recipe
from modelkiln.backends.tinygrad.recipes.script import ScriptRecipe
from modelkiln.base.paths import absolute
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # the script's own flags may start like ours
    paths: dict[str, Any] = {"action": "append", "type": common.artifact_path, "metavar": "FILE"}
    parser.add_argument(
        "--output", dest="outputs", required=True, help="a file that it writes; repeat for each", **paths
    )
    parser.add_argument(
        "--source",
        dest="files",
        default=[],
        help="a file that it reads; in ${SOURCES} these follow the script",
        **paths,
    )
    common.add_options(parser, OPTIONS)
    common.add_environment_argument(parser)
    common.add_target_arguments(parser)
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    parser.add_argument("script", metavar="SCRIPT", help="a Python file; put our own flags before it")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="ARGUMENT", help="the script's arguments")


def run(args: argparse.Namespace) -> int:
    def make(output: Path, **values: Any) -> ScriptRecipe:
        values |= {"module": args.script} if args.module else {"module": None, "script": absolute(args.script)}
        values |= {"files": tuple(args.files), "arguments": tuple(args.words)}
        return script_recipe(outputs=args.outputs, folder=Path.cwd(), **values)

    args.output = args.outputs[0]
    return common.build_and_report(args, OPTIONS, make, target=common.target_from)
