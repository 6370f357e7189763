"""`modelkiln run`."""

import argparse

from modelkiln.app.run import run_once
from modelkiln.base.paths import absolute, display_path
from modelkiln.frontends.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", metavar="ARTIFACT", help="a pickle, a plan or an ONNX model")
    add("inputs", type=absolute, metavar="INPUTS.npz", help="an array for each input, by name")
    add("output", type=absolute, metavar="OUTPUTS.npz")
    add("--target", help="for a pickle with no receipt; by default, by platform")
    common.add_tool_arguments(parser)
    common.add_force_argument(parser)
    common.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    tree = args.compiler_tree and absolute(args.compiler_tree)
    outputs = run_once(
        common.artifact_or_model(args.artifact, args),
        args.inputs,
        args.output,
        common.target_from(args),
        tree,
        args.session,
    )
    lines = common.table(args.output, [("output", f"{name} {port}") for name, port in outputs.items()])
    common.show(args, {"file": display_path(args.output), "outputs": outputs}, lines)
    return 0
