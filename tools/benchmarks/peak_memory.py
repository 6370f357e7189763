"""The peak memory of a cold build and its check, beside the plain script's compile of the same file.

    python -m tools.benchmarks.peak_memory [--target cpu qcom-cl] [--megabytes 100] [--layers 16]

The model is a stack of matrix products with its weights in the file, in float16 for the comma device's settings.
Memory is the peak of the sum over all processes, with shared pages counted once. It exits with 1 if ours is larger.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.core.job import MEGABYTE
from tools.benchmarks import subjects
from tools.benchmarks.sampling import run_sampled

SAMPLE_SECONDS = 0.02


def write_model(path: Path, megabytes: float, layers: int, dtype: str) -> None:
    width = math.isqrt(int(megabytes * MEGABYTE) // np.dtype(dtype).itemsize // layers) // 64 * 64 + 64
    random, weights = np.random.default_rng(0), []
    for layer in range(layers):
        values = (random.random((width, width), np.float32) - 0.5) * math.sqrt(12 / width)
        weights.append(numpy_helper.from_array(values.astype(dtype), f"w{layer}"))
    nodes = [helper.make_node("Gemm", [f"x{i}", f"w{i}"], [f"x{i + 1}"], transB=1) for i in range(layers)]
    first, last = (helper.make_tensor_value_info(f"x{i}", weights[0].data_type, [1, width]) for i in (0, layers))
    graph = helper.make_graph(nodes, "stack", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def peaks(target: Target, model: Path, container: str) -> tuple[int, int]:
    """The plain script's, then ours."""
    folder = model.parent
    environment = {**subjects.clean_environment(), "XDG_CACHE_HOME": str(folder / "cache")}
    settings = {**subjects.plain_settings("cpu"), **({} if target.name == "cpu" else target.all_settings)}
    # Compiling in one process is the plain script's smallest form.
    settings["PARALLEL"] = "0"
    script = [str(subjects.PLAIN / "compile_onnx.py"), *([] if container == "plain" else ["--out-of-band"])]
    command = ["-m", "modelkiln", "model", "--target", target.name, "--container", container]
    plain, ours = (
        run_sampled([sys.executable, *words, model, output], variables, folder, SAMPLE_SECONDS).host_bytes
        for words, output, variables in ((script, "plain.pkl", environment | settings), (command, "m.pkl", environment))
    )
    return plain, ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", nargs="+", default=["cpu", "qcom-cl"])
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--container", choices=("plain", "frames", "arena"), default="frames")
    args = parser.parse_args()
    print("| target | file, MiB | plain script, MiB | modelkiln, MiB | ratio |\n" + "|---" * 5 + "|")
    within = True
    for target in map(Target, args.target):
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            model = Path(folder, "m.onnx")
            write_model(model, args.megabytes, args.layers, "float16" if target.is_for_comma else "float32")
            sizes = (model.stat().st_size, *peaks(target, model, args.container))
        within &= sizes[2] <= sizes[1]
        cells = " | ".join(f"{size / MEGABYTE:.0f}" for size in sizes)
        print(f"| `{target.name}` | {cells} | {sizes[2] / sizes[1]:.2f} |", flush=True)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
