"""Latency over families of models, as ratios to a peer in the same run, with their geometric mean and the worst.

    python -m tools.benchmarks.families [--target cpu|cuda] [--threads N]... [--form FORM]... [MODEL ...]

A model is an ONNX file (CPU only; open sizes become 1), `bert`, `minilm`, `policy`, `decoder`, `lstm`, or a name in
timm. Exporting needs torch and timm. On a CPU the peer is the faster of onnxruntime and OpenVINO, on as many threads.
Install OpenVINO with `pip install --no-deps openvino`, which leaves out its telemetry. `NAME@8` has a batch of 8.

On a GPU the peer is `torch.compile` in a CUDA graph, with no TF32, and a quantized model's peer is our float16 form.
`modelkiln` is `Session` from and to PyTorch's tensors. In float16, `numpy` and the `pickle`'s own run are timed too.

`qdq`, `qoperator` and `dynamic` have int8 weights, whose products the peers
saturate on an x86 with no VNNI; with a `7` after the name the weights have 7 bits. `int4` is MatMulNBits.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import onnx
import psutil

from modelkiln.core.job import Json
from tools.benchmarks import subjects
from tools.benchmarks.families.graphs import GRAPHS
from tools.benchmarks.families.quantized import FORMS, random_inputs
from tools.benchmarks.run_time.cases import Case, Entrant
from tools.benchmarks.run_time.turns import Contest
from tools.benchmarks.sampling import Failed

_BOTH = ["efficientnet_b0", "fastvit_t12", "resnet50", "convnext_tiny", "bert", "minilm"]
_SMALL = ["mobilenetv3_small_100", "regnety_004", "deit_tiny_patch16_224", "policy"]
_VIT = "vit_base_patch16_224"
_BATCHES = ["resnet50@32", "efficientnet_b0@32", "convnext_tiny@16", f"{_VIT}@16", "bert@16"]
# The models that are timed by default, for each target and form.
MODELS = {
    "cpu": {
        "float32": [*_BOTH, "resnet18", "mobilenetv2_100", *_SMALL],
        "qdq": ["resnet18", "resnet50", "mobilenetv2_100", "efficientnet_b0", "regnety_004"],
        "qoperator": ["resnet18"],
        "dynamic": ["bert", "minilm", "lstm"],
        "int4": ["minilm", "decoder"],
    },
    "cuda": {
        "float16": [*_BOTH, "mobilenetv2_100", "swin_tiny_patch4_window7_224", _VIT, *_BATCHES],
        "float32": ["resnet50", "convnext_tiny", "bert"],
        "qdq": ["resnet50", "mobilenetv2_100", "efficientnet_b0", "minilm", *_BATCHES[:2]],
        "dynamic": ["minilm"],
    },
}
CPU_PEERS = ("onnxruntime", "openvino")
# Right results differ by up to 4% of their norm in deep quantized models. Saturation adds up to 14% in the peers.
NOISE, SATURATED_NOISE = 0.06, 0.2
# The host's memory for one case's processes, while `torch.compile` works.
GPU_CASE_BYTES = 4 << 30


@dataclasses.dataclass(frozen=True)
class Variant:
    """One model in one form, on some number of threads."""

    model: str
    form: str
    threads: int

    @property
    def name(self) -> str:
        return f"{Path(self.model).stem} {self.form}{self._suffix}"

    @property
    def group(self) -> str:
        """The variants that are summarized together."""
        return ("quantized" if self.form in FORMS else self.form) + ", batches" * ("@" in self.model) + self._suffix

    @property
    def _suffix(self) -> str:
        return f", {self.threads} threads" if self.threads > 1 else ""


def chosen(args: argparse.Namespace) -> list[tuple[str, str]]:
    """Each model and form. With no `--form`, a model comes in its usual forms, and an unlisted one in floats."""
    usual = MODELS[args.target]
    if not args.models:
        return [(model, form) for form in args.form or usual for model in usual[form.removesuffix("7")]]
    floats = [form for form in usual if form not in FORMS]
    return [
        (model, form)
        for model in args.models
        for form in args.form or [form for form in usual if model in usual[form]] or floats
    ]


def run_python(*arguments: str | Path, **variables: str) -> None:
    environment = subjects.clean_environment() | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr.strip()[-600:])


def exported(model: str, form: str, args: argparse.Namespace) -> Path:
    source = Path(args.folder, form, f"{Path(model).stem}.onnx")
    if source.exists() and not model.endswith(".onnx"):
        return source
    source.parent.mkdir(parents=True, exist_ok=True)
    if form in FORMS:
        run_python("-m", "tools.benchmarks.families.quantized", form, exported(model, "float32", args), source)
    elif model.endswith(".onnx"):
        proto = onnx.load(model)
        for size in (size for port in proto.graph.input for size in port.type.tensor_type.shape.dim):
            size.dim_value = size.dim_value or 1
        onnx.save(proto, source)
    elif model in GRAPHS:
        onnx.save(GRAPHS[model](), source)
    else:
        run_python("-m", "tools.benchmarks.families.models", model, form, args.target, source, OMP_NUM_THREADS="1")
    return source


def built(source: Path, name: str, checkout: Path, tree: Path | None, target: str) -> Entrant:
    artifact, code = source.with_name(f"{source.stem}_{name}.pkl"), checkout.absolute() / "site_scons"
    start = f"import runpy, sys; sys.path.insert(0, {str(code)!r}); runpy.run_module('modelkiln', None, '__main__')"
    command: list[str | Path] = [
        "model",
        "--target",
        target,
        source,
        artifact,
        *([f"--compiler-tree={tree}"] if tree else []),
    ]
    # The GPU's lock lies in the temporary folder. These builds time nothing, so they may share the card.
    # The contest compares their results. Oracles for so many batches would keep the GPU waiting.
    with tempfile.TemporaryDirectory() as own:
        run_python("-c", start, *command, *["--no-verify"] * (target == "cuda"), TMPDIR=own)
    settings = {**subjects.plain_settings(target, tree), "NUM_CPU_THREADS": "1"}
    return Entrant("session-on-gpu" if target == "cuda" else "session", artifact, settings)


def prepare(model: str, form: str, lock: threading.Lock, args: argparse.Namespace) -> Case:
    with lock:  # A model's forms share exports.
        source = exported(model, form, args)
        halves = exported(model, "float16", args) if args.target == "cuda" and form in FORMS else None
        inputs = random_inputs(onnx.load(source))
    builds = {"modelkiln": (subjects.ROOT, None), "before": (args.before, None)}
    builds |= {tree.name: (subjects.ROOT, tree) for tree in args.tree}
    entrants = {name: built(source, name, root, tree, args.target) for name, (root, tree) in builds.items() if root}
    if args.target == "cpu":
        entrants |= {name: Entrant(name, source, optional=True) for name in CPU_PEERS}
    else:
        entrants["peer"] = built(halves, form, subjects.ROOT, None, "cuda") if halves else Entrant("compiled", model)
        ways = {"numpy": "session", "pickle": "pickle"} if form == "float16" else {}
        entrants |= {name: dataclasses.replace(entrants["modelkiln"], kind=kind) for name, kind in ways.items()}
    noise = None if form not in FORMS else SATURATED_NOISE if f"{form}7" in FORMS else NOISE
    return Case(inputs, entrants, 2e-2 if form == "float16" else 1e-3, noise, starts_early=args.target == "cuda")


def ratio(figures: Json, who: str = "modelkiln", to: str = "peer") -> float:
    return float(figures[who]["median_ms"] / figures[to]["median_ms"])


def with_peer(figures: Json, left_out: dict[str, str]) -> Json:
    """The figures with the fastest of the CPU's peers as "peer"."""
    if "peer" in figures:
        return figures
    if not (peers := [name for name in CPU_PEERS if name in figures]):
        raise Failed(f"no peer runs it: {'; '.join(left_out.values())}")
    fastest = min(peers, key=lambda name: figures[name]["median_ms"])
    return {**figures, "peer": {"name": fastest, **figures[fastest]}}


def time_cases(cases: dict[str, Case], args: argparse.Namespace, report: Json) -> None:
    """Time each case in new processes, which all start at once, and save the report as it grows."""
    with contextlib.ExitStack() as running:
        contests = {name: running.enter_context(Contest(case, args.folder)) for name, case in cases.items()}
        for name, contest in list(contests.items()):
            try:
                contest.wait_for_imports()
            except Failed as failure:
                report["failed"][name] = str(failure)
                contests.pop(name).close()
        for name, contest in contests.items():
            try:
                with contest:
                    measured = contest.measure(args.rounds, on_gpu=False)
                figures = with_peer(measured, contest.left_out)
            except Failed as failure:
                report["failed"][name] = str(failure)
            else:
                report["cases"].setdefault(name, []).append(figures)
                times = "".join(f"  {who} {each['median_ms']:.3f} ms" for who, each in measured.items())
                times += "".join(f"  {who} cannot run it" for who in contest.left_out)
                print(f"{name:44}{ratio(figures):6.2f}{times}", flush=True)
            if contest.left_out:
                report["left_out"][name] = contest.left_out
            save(args.report, report)


def batches(cases: dict[str, Case], target: str) -> list[dict[str, Case]]:
    """Groups of cases that start together. A GPU's peers are slow to compile, so its groups fill the memory."""
    room = psutil.virtual_memory().available // GPU_CASE_BYTES if target == "cuda" else 1
    count = -(-len(cases) // max(room, 1))
    return [dict([*cases.items()][first::count]) for first in range(count)]


def save(path: Path, report: Json) -> None:
    path.write_text(json.dumps(report, indent=1) + "\n")


def summarize(report: Json, variants: list[Variant], who: str, to: str) -> None:
    for group in dict.fromkeys(variant.group for variant in variants):
        names = [variant.name for variant in variants if variant.group == group]
        runs = {name: each for name in names if (each := report["cases"].get(name)) and who in each[0]}
        if ratios := {name: statistics.median(ratio(run, who, to) for run in each) for name, each in runs.items()}:
            mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
            title, count = f"{group}: {who} over {to}", f"{len(ratios)} of {len(names)} cases"
            report["summaries"][title] = {"geometric_mean": mean, "worst": ratios[worst], "ratios": ratios}
            print(f"{title}: geometric mean {mean:.2f}, worst {ratios[worst]:.2f} ({worst}), {count}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--target", choices=MODELS, default="cpu")
    parser.add_argument("--threads", type=int, action="append", metavar="N", help="on a CPU; by default, 1")
    parser.add_argument("--form", choices=["float32", "float16", *FORMS], action="append", help="only these forms")
    parser.add_argument("--before", type=Path, help="another checkout of modelkiln, to time as well")
    parser.add_argument("--tree", type=Path, action="append", default=[], help="another tinygrad, to time as well")
    parser.add_argument("--folder", type=Path, help="where to keep the models and artifacts")
    parser.add_argument("--report", type=Path, default=Path("families.json"))
    parser.add_argument("--rounds", type=int, default=20, help="turns for each contender")
    parser.add_argument("--runs", type=int, default=3, help="a model's ratio is the median of this many runs")
    args = parser.parse_args()
    if wrong := [form for form in args.form or () if form.removesuffix("7") not in MODELS[args.target]]:
        parser.error(f"{wrong[0]} is not timed on {args.target}")
    if args.threads and (args.target != "cpu" or min(args.threads) < 1):
        parser.error("--threads is for the CPU, and is at least 1")
    if args.target == "cpu" and not importlib.util.find_spec("openvino"):
        parser.error("a peer is missing: pip install --no-deps openvino")
    return args


def main() -> None:
    args = parse_arguments()
    variants = [Variant(*pair, threads) for threads in dict.fromkeys(args.threads or [1]) for pair in chosen(args)]
    report: Json = {"version": 3, "target": args.target, "provenance": subjects.provenance()}
    report |= {"summaries": {}, "cases": {}, "left_out": {}, "failed": {}}
    if args.target == "cpu":
        report["provenance"]["libraries"]["openvino"] = metadata.version("openvino")
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
        args.folder = args.folder or Path(scratch)
        locks = {variant.model: threading.Lock() for variant in variants}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = {pair: pool.submit(prepare, *pair, locks[pair[0]], args) for pair in chosen(args)}
        cases = {}
        for variant in variants:
            if failure := (build := builds[variant.model, variant.form]).exception():
                report["failed"][variant.name] = str(failure)
            else:
                cases[variant.name] = dataclasses.replace(build.result(), threads=variant.threads)
        for batch in batches(cases, args.target) * args.runs:
            time_cases(batch, args, report)
    for name, cause in report["failed"].items():
        print(f"{name} failed: {cause}")
    for who in ("modelkiln", "numpy", "pickle"):
        summarize(report, variants, who, "peer")
    for tree, to in itertools.product(args.tree, ("peer", "modelkiln")):
        summarize(report, variants, tree.name, to)
    save(args.report, report)
    sys.exit(bool(report["failed"]))


if __name__ == "__main__":
    main()
