"""`modelkiln diff` of two built ResNet-18s, beside a cold build of one.

    python -m tools.benchmarks.diff [--repeats 3]

The second model has other weights in its last layer, so both are loaded, run and timed. The build starts with an empty
cache, and the diff has the cache that the builds left. Each time is that of a whole process. Run it on a quiet machine.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import onnx
from onnx import numpy_helper

from tools.benchmarks import subjects
from tools.benchmarks.sampling import run_sampled


def write_models(folder: Path) -> None:
    subjects.write_resnet18(folder / "a.onnx")
    model = onnx.load(folder / "a.onnx")
    last = model.graph.initializer[-1]
    last.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(last) * 2, last.name))
    onnx.save(model, folder / "b.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    repeats = range(parser.parse_args().repeats)
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as name:
        write_models(folder := Path(name))

        def seconds(cache: int, *words: str) -> float:
            environment = subjects.clean_environment() | {"MODELKILN_CACHE": str(folder / f"cache-{cache}")}
            return run_sampled([sys.executable, "-m", "modelkiln", *words], environment, folder, every=60).wall_seconds

        builds, diffs = [], []
        for repeat in repeats:
            builds.append(seconds(repeat, "model", "a.onnx", f"a{repeat}.pkl"))
            if not repeat:
                seconds(repeat, "model", "b.onnx", "b.pkl")
            diffs.append(seconds(0, "diff", "a0.pkl", "b.pkl"))
    build, diff = statistics.median(builds), statistics.median(diffs)
    print("| ResNet-18 | seconds | of a cold build |\n|---|---|---|")
    print(f"| a cold build | {build:.1f} | 1 |\n| `modelkiln diff` | {diff:.1f} | {diff / build:.2f} |")


if __name__ == "__main__":
    main()
