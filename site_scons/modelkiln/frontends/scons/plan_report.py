"""`env.TensorRTReport`."""

from pathlib import Path
from typing import Any

from modelkiln.backends.tensorrt.recipes.report import write_report
from modelkiln.core.receipt import receipt_path
from modelkiln.frontends.scons import environment
from modelkiln.frontends.scons.actions import BuildAction, add_action, in_dry_runs


def tensorrt_report(env: Any, target: Any, plans: Any) -> Any:
    nodes = [environment.one_file(env, plan, "a plan") for plan in env.Flatten([plans])]
    paths = [Path(node.get_abspath().removesuffix(".chunkmanifest")) for node in nodes]
    receipts = [env.fs.File(str(receipt_path(path))) for path in paths]
    node = environment.one_file(env, target, "the target")
    output, variables = Path(node.get_abspath()), environment.variables_of(env)

    def write() -> None:
        session = environment.session_for(variables)
        session.report(write_report(output, paths, session))

    return add_action(
        env, [node], [*nodes, *receipts], BuildAction(write, in_dry_runs(f"{node}: would be written"), None, output)
    )
