"""`modelkiln harden`."""

import argparse
from pathlib import Path

from modelkiln.backends.tinygrad.constants import DEFAULT_SECONDS
from modelkiln.backends.tinygrad.recipes.bounded_wait import summary
from modelkiln.backends.tinygrad.recipes.harden import HardenRecipe
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute, display_path
from modelkiln.core.pipeline import build, naming
from modelkiln.core.receipt import read_receipt
from modelkiln.frontends.cli import common
from modelkiln.shipping.packages.stored_recipes import decode_recipe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=common.artifact_path, metavar="IN", help="a pickle that you trust: it is loaded")
    parser.add_argument("output", type=absolute, metavar="OUT")
    parser.add_argument(
        "--timeout", type=float, default=DEFAULT_SECONDS, metavar="SECONDS", help="of each wait (default: %(default)g)"
    )
    parser.add_argument("--device", type=str.upper, help="refuse a file that is not for this device, such as QCOM")
    parser.add_argument("--captures", type=int, metavar="N", help="refuse a file with another number of captures")
    common.add_chunk_argument(parser)
    common.add_force_argument(parser)
    common.add_require_argument(parser)
    common.add_tool_arguments(parser)
    common.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    tools = common.target_from(args)
    tree = (None if args.compiler_tree else _tree_that_built(args.source)) or tools.compiler_tree
    with naming(args.output):
        recipe = HardenRecipe(
            output=args.output,
            source=args.source,
            timeout=args.timeout,
            expected_device=args.device,
            expected_captures=args.captures,
            compiler_tree=absolute(tree) if tree else None,
            python=tools.python,
            chunk_size=args.chunks,
        )
    outcome = build(recipe, args.session)
    common.show_outcome(
        args, outcome, f"{display_path(args.output)}: {summary(outcome.receipt.details['bounded_wait'])}"
    )
    return 0


def _tree_that_built(artifact: Path) -> Path | None:
    """The compiler tree that the artifact's receipt names, if there is a receipt and that tree is on this machine."""
    try:
        recipe = decode_recipe(read_receipt(artifact).recipe, artifact)
    except KilnError:
        return None
    tree = getattr(getattr(recipe, "target", recipe), "compiler_tree", None)
    return Path(tree) if tree and Path(tree, "tinygrad").is_dir() else None
