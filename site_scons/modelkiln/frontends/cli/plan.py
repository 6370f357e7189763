"""`modelkiln plan`."""

import argparse
from typing import Any

from modelkiln.app.plan import OPTIONS, plan_recipe
from modelkiln.backends.tensorrt.recipes.profiles import TRTEXEC_FLAGS
from modelkiln.frontends.cli import common


class _InOrder(argparse.Action):
    """Collects the profile flags in one list, as their order says which profile each belongs to."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.profiles = [*namespace.profiles, (self.option_strings[0].removeprefix("--"), values)]


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_source_and_output(parser, "OUT.plan")
    common.add_options(parser, OPTIONS)
    parser.add_argument("--fp16", action="store_const", const="fp16", dest="precision", help="--precision fp16")
    # Every building command takes these two, so that one script can drive them all.
    parser.add_argument("--target", type=str.lower, choices=["cuda"], help="plans are always for cuda")
    parser.add_argument("--compiler-tree", metavar="DIR", help="not used: a plan needs no tinygrad")

    add = parser.add_argument_group("profiles", "Naming an input again starts the next profile.").add_argument
    ordered: dict[str, Any] = {"action": _InOrder, "dest": "profiles", "default": []}
    add("--profile", **ordered, metavar="NAME=MIN:OPT:MAX", help="such as ids=1x8:1x128:8x512")
    for flag in TRTEXEC_FLAGS:
        add(f"--{flag}", **ordered, metavar="NAME:SHAPE,...", help="as in trtexec")
    add("--next-profile", **ordered, nargs=0, help="start the next profile")


def run(args: argparse.Namespace) -> int:
    return common.build_and_report(args, OPTIONS, plan_recipe, python=common.python_from)
