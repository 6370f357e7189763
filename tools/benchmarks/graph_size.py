"""How a cold build's CPU time grows with the graph.

    python -m tools.benchmarks.graph_size [--runs N] [--before CHECKOUT MODEL.onnx]

It builds and verifies chains of 500 and 5,000 nodes, each time with an empty cache, and gives the medians. With
`--before` it builds the model with this checkout of modelkiln and with that one, in turns.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from tools.benchmarks import subjects
from tools.benchmarks.sampling import run_sampled

NODES, WIDTH = (500, 5000), 16


def write_chain(path: Path, nodes: int) -> Path:
    layers = range(nodes // 4)
    layer = "a{0} = MatMul(x{0}, w{0}) b{0} = Tanh(a{0}) c{0} = Add(b{0}, x{0}) x{1} = Identity(c{0})"
    ports = f"(float[1,{WIDTH}] x0) => (float[1,{WIDTH}] x{len(layers)})"
    body = " ".join(layer.format(i, i + 1) for i in layers)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> chain {ports} {{ {body} }}')
    weights = np.random.default_rng(0).standard_normal((len(layers), WIDTH, WIDTH), np.float32) / np.float32(500)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(weights[i], f"w{i}") for i in layers)
    onnx.save(model, path)
    return path


def cold_seconds(checkout: Path, model: Path) -> float:
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        own = {"PYTHONPATH": str(checkout.absolute() / "site_scons"), "MODELKILN_CACHE": folder}
        command = [sys.executable, "-m", "modelkiln", "model", str(model.absolute()), "m.pkl"]
        return run_sampled(command, subjects.clean_environment() | own, Path(folder), 1).cpu_seconds


def compare(builds: dict[str, tuple[Path, Path]], runs: int) -> None:
    turns = [[cold_seconds(*build) for build in builds.values()] for _ in range(runs)]
    medians = [statistics.median(seconds) for seconds in zip(*turns, strict=True)]
    figures = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in zip(builds, medians, strict=True))
    print(f"{figures}: {medians[1] / medians[0]:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--before", type=Path, nargs=2, metavar=("CHECKOUT", "MODEL.onnx"))
    args = parser.parse_args()
    if args.before:
        checkout, model = args.before
        return compare({"before": (checkout, model), "now": (subjects.ROOT, model)}, args.runs)
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        chains = {f"{nodes} nodes": write_chain(Path(folder, f"{nodes}.onnx"), nodes) for nodes in NODES}
        compare({name: (subjects.ROOT, chain) for name, chain in chains.items()}, args.runs)


if __name__ == "__main__":
    main()
