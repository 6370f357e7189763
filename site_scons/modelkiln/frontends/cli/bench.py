"""`modelkiln bench`."""

import argparse
import json

from modelkiln.app.bench import bench
from modelkiln.app.plan_tools import bench_plan
from modelkiln.backends.tensorrt.recipes.plan import PlanRecipe
from modelkiln.base.paths import absolute
from modelkiln.core.job import MEGABYTE, Json
from modelkiln.core.pipeline import naming
from modelkiln.core.receipt import read_receipt, receipt_path
from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.inspect import describe_declined, describe_kernel

SHOWN_KERNELS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", type=common.artifact_path, metavar="ARTIFACT")
    parser.add_argument("--seconds", type=float, default=2, help="how long to keep calling it; 2 by default")
    parser.add_argument("--sample", type=absolute, metavar="INPUTS.npz", help="real inputs, by name")
    parser.add_argument("--threads", type=int, metavar="N", help="for a CPU's model; by default, the usable cores")
    parser.add_argument("--json", action="store_true", help="every figure and every kernel, as JSON")
    parser.add_argument("--target", help="for an artifact with no receipt; by default, by platform")
    common.add_tool_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with naming(args.artifact):
        has_receipt = receipt_path(args.artifact).exists()
        python = common.python_from(args)
        recipe = common.recipe_in(read_receipt(args.artifact), args.artifact, args, python) if has_receipt else None
        if isinstance(recipe, PlanRecipe):
            report = bench_plan(recipe, args.seconds, args.sample, args.session)
        else:
            target = getattr(getattr(recipe, "first", recipe), "target", None) or common.target_from(args)
            report = bench(args.artifact, target, args.seconds, args.sample, args.threads, args.session)
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report, args.verbose)))
    return 0


def _lines(report: Json, verbose: bool) -> list[str]:
    host, device = (report["memory"][name] / MEGABYTE for name in ("host_peak_bytes", "device_bytes"))
    lines = [
        f"{report['artifact']} on {report['device']}: loads in {report['load_ms']:.0f} ms; "
        f"{device:.1f} MiB of buffers, {host:.0f} MiB at the process's peak"
    ]
    for name, capture in report["captures"].items():
        spread = ", ".join(f"{which} {capture[f'{which}_ms']:.3f}" for which in ("p90", "p99", "max"))
        threads = f" on {capture['threads']} threads" if capture.get("threads", 1) > 1 else ""
        lines.append(
            f"{name}: median {capture['median_ms']:.3f} ms ({spread}) over {capture['calls']} calls{threads}; "
            f"the first took {capture['first_call_ms']:.0f} ms"
        )
        kernels = capture["kernels"]
        shown = len(kernels) if verbose else SHOWN_KERNELS
        lines += [f"  {each['ms']:9.3f} ms {describe_kernel(each, verbose)}" for each in kernels[:shown]]
        if rest := kernels[shown:]:
            lines.append(f"  {sum(each['ms'] for each in rest):9.3f} ms in {len(rest)} other kernels")
    return lines + [describe_declined(each, verbose) for each in report.get("declined", ())]
