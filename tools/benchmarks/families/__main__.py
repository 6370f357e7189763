"""Latency over families of models, as ratios to a peer in the same run, with their geometric mean and the worst.

    python -m tools.benchmarks.families [--target cpu|cuda] [--before CHECKOUT] [--tree FOLDER]... [MODEL ...]

A model is an ONNX file (CPU only; open sizes become 1), `bert`, `minilm`, `policy`, or a name in timm. The peer is
onnxruntime on one CPU thread in float32, and PyTorch's CUDA graph on a GPU, in float16 and in float32 with no TF32.
It needs torch and timm. Each `--tree` is another tinygrad to build with.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from modelkiln.core.job import Json
from tools.benchmarks import subjects
from tools.benchmarks.run_time.cases import Case, Entrant
from tools.benchmarks.run_time.turns import Contest
from tools.benchmarks.sampling import Failed

_BOTH = ["efficientnet_b0", "fastvit_t12", "resnet50", "convnext_tiny", "bert", "minilm"]
MODELS = {
    "cpu": [
        *_BOTH,
        "resnet18",
        "mobilenetv2_100",
        "mobilenetv3_small_100",
        "regnety_004",
        "deit_tiny_patch16_224",
        "policy",
    ],
    "cuda": _BOTH,
}
DTYPES = {"cpu": ["float32"], "cuda": ["float16", "float32"]}


def run_python(*arguments: str | Path, **variables: str) -> None:
    environment = subjects.clean_environment() | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr.strip()[-600:])


def random_inputs(source: Path) -> dict[str, np.ndarray]:
    graph, random = onnx.load(source).graph, np.random.default_rng(0)
    weights = {weight.name for weight in graph.initializer}
    types = {port.name: port.type.tensor_type for port in graph.input if port.name not in weights}
    return {
        name: random.random([size.dim_value for size in kind.shape.dim]).astype(
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
        for name, kind in types.items()
    }


def exported(model: str, dtype: str, args: argparse.Namespace) -> Path:
    source = Path(args.folder, dtype, f"{Path(model).stem}.onnx")
    source.parent.mkdir(parents=True, exist_ok=True)
    if model.endswith(".onnx"):
        proto = onnx.load(model)
        for size in (size for port in proto.graph.input for size in port.type.tensor_type.shape.dim):
            size.dim_value = size.dim_value or 1
        onnx.save(proto, source)
    elif not source.exists():
        run_python("-m", "tools.benchmarks.families.models", model, dtype, args.target, source, OMP_NUM_THREADS="1")
    return source


def prepare(model: str, dtype: str, args: argparse.Namespace) -> Case:
    on_gpu, source = args.target == "cuda", exported(model, dtype, args)
    entrants = {}
    builds = {"modelkiln": (subjects.ROOT, None), "before": (args.before, None)}
    for name, (checkout, tree) in (builds | {tree.name: (subjects.ROOT, tree) for tree in args.tree}).items():
        if checkout:
            artifact, code = source.with_name(f"{source.stem}_{name}.pkl"), checkout.absolute() / "site_scons"
            start = (
                f"import runpy, sys; sys.path.insert(0, {str(code)!r}); runpy.run_module('modelkiln', None, '__main__')"
            )
            command = ["model", "--target", args.target, source, artifact, *(["--compiler-tree", tree] if tree else [])]
            # The GPU's lock lies in the temporary folder. These builds time nothing, so they may share the card.
            with tempfile.TemporaryDirectory() as own:
                run_python("-c", start, *command, TMPDIR=own)
            settings = {**subjects.plain_settings(args.target, tree), "NUM_CPU_THREADS": "1"}
            entrants[name] = Entrant("pickle" if on_gpu else "session", artifact, settings)
    entrants["peer"] = Entrant("family-graph", model) if on_gpu else Entrant("onnxruntime", source)
    return Case(random_inputs(source), entrants, tolerance=2e-2 if dtype == "float16" else 1e-3)


def ratio(figures: Json, who: str = "modelkiln", to: str = "peer") -> float:
    return float(figures[who]["median_ms"] / figures[to]["median_ms"])


def one_run(cases: dict[str, Case], args: argparse.Namespace, report: Json) -> None:
    """Time each case in new processes, and save the report as it grows."""
    with contextlib.ExitStack() as running:
        contests = {name: running.enter_context(Contest(case, args.folder)) for name, case in cases.items()}
        for contest in contests.values():
            contest.wait_for_imports()
        for name, contest in contests.items():
            try:
                with contest:
                    figures = contest.measure(args.rounds, args.target == "cuda")
            except Failed as failure:
                report["failed"][name] = str(failure)
            else:
                report["cases"].setdefault(name, []).append(figures)
                times = "".join(f"  {who} {each['median_ms']:.3f} ms" for who, each in figures.items())
                print(f"{name:36}{ratio(figures):6.2f}{times}", flush=True)
            args.report.write_text(json.dumps(report, indent=1) + "\n")


def summarize(cases: Json, dtype: str, who: str, to: str) -> None:
    runs = {name: each for name, each in cases.items() if name.endswith(dtype)}
    if ratios := {name: statistics.median(ratio(run, who, to) for run in each) for name, each in runs.items()}:
        mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
        print(f"{who} over {to}: geometric mean {mean:.2f}, worst {ratios[worst]:.2f} ({worst})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--target", choices=MODELS, default="cpu")
    parser.add_argument("--before", type=Path, help="another checkout of modelkiln, to time as well")
    parser.add_argument("--tree", type=Path, action="append", default=[], help="another tinygrad, to time as well")
    parser.add_argument("--folder", type=Path, help="where to keep the models and artifacts")
    parser.add_argument("--report", type=Path, default=Path("families.json"))
    parser.add_argument("--rounds", type=int, default=20, help="turns for each contender")
    parser.add_argument("--runs", type=int, default=3, help="a model's ratio is the median of this many runs")
    args = parser.parse_args()
    report: Json = {"version": 2, "target": args.target, "provenance": subjects.provenance(), "cases": {}, "failed": {}}
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
        args.folder = args.folder or Path(scratch)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = {
                f"{Path(model).stem} {dtype}": pool.submit(prepare, model, dtype, args)
                for dtype in DTYPES[args.target]
                for model in args.models or MODELS[args.target]
            }
        report["failed"] |= {name: str(failure) for name, build in builds.items() if (failure := build.exception())}
        for _ in range(args.runs):
            one_run({name: build.result() for name, build in builds.items() if not build.exception()}, args, report)
    for name, failure in report["failed"].items():
        print(f"{name} failed: {failure}")
    for dtype in DTYPES[args.target]:
        summarize(report["cases"], dtype, "modelkiln", "peer")
        for tree, to in itertools.product(args.tree, ("peer", "modelkiln")):
            summarize(report["cases"], dtype, tree.name, to)
    sys.exit(bool(report["failed"]))


if __name__ == "__main__":
    main()
