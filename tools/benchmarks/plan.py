"""What `modelkiln plan` costs beside a bare TensorRT builder script, and what a second build costs.

    python -m tools.benchmarks.plan [--rounds 5] [--package tensorrt-rtx]

Each round runs the bare script and then modelkiln with an empty cache, in new processes. Times are medians of wall
time. It exits with 1 if a cold build takes over 1.2 times the bare script plus 1 s, or a later build compiles.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from modelkiln.backends.tensorrt.recipes.settings import PACKAGES, RTX
from modelkiln.core.job import OWN_CODE
from tools import fetch
from tools.benchmarks.subjects import clean_environment, write_resnet18

FACTOR, EXTRA_SECONDS = 1.2, 1.0
TOKEN_RANGE = [[1, 8], [1, 128], [8, 512]]

_BARE = """
import importlib, json, sys
package, onnx, output, points = sys.argv[1:]
trt = importlib.import_module(package.replace("-", "_"))
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(onnx)
config = builder.create_builder_config()
if config.get_flag(trt.BuilderFlag.TF32):
    config.clear_flag(trt.BuilderFlag.TF32)
if points := json.loads(points):
    profile = builder.create_optimization_profile()
    for index in range(network.num_inputs):
        profile.set_shape(network.get_input(index).name, *points)
    config.add_optimization_profile(profile)
with open(output, "wb") as file:
    file.write(builder.build_serialized_network(network, config))
"""


def timed(arguments: list[str], folder: Path, says: str = "") -> float:
    environment = {**clean_environment(), "MODELKILN_CACHE": str(folder / "cache")}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode or says not in done.stdout:
        sys.exit(f'a build failed or did not say "{says}": {done.stdout}{done.stderr}')
    return seconds


def one_round(package: str, onnx: Path, points: list[list[int]]) -> list[float]:
    """The seconds of the bare script, a cold build, a second build, and a build from the cache."""
    command = ["-m", "modelkiln", "plan", str(onnx), "m.plan", "--tensorrt-package", package]
    if points:
        command += ["--profile", "*=" + ":".join("x".join(map(str, point)) for point in points)]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        bare = timed(["-c", _BARE, package, str(onnx), "bare.plan", json.dumps(points)], folder)
        cold, second = timed(command, folder, ": compiled"), timed(command, folder, ": up to date")
        (folder / "m.plan").unlink()
        return [bare, cold, second, timed(command, folder, ": from the cache")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--package", choices=PACKAGES, default=RTX)
    args = parser.parse_args()
    compileall.compile_dir(OWN_CODE, quiet=1)  # as pip leaves it, and as the bare script's imports are
    print("| model | bare script, s | cold build, s | cold / bare | limit, s | second build, s | from the cache, s |")
    print("|---" * 7 + "|")
    within = True
    with tempfile.TemporaryDirectory() as temporary:
        write_resnet18(resnet := Path(temporary, "resnet18.onnx"))
        subjects = [("all-MiniLM-L6-v2", fetch.fetch("minilm") / "model.onnx", TOKEN_RANGE), ("ResNet-18", resnet, [])]
        for name, onnx, points in subjects:
            rounds = [one_round(args.package, onnx, points) for _ in range(args.rounds)]
            bare, cold, second, cached = map(statistics.median, zip(*rounds, strict=True))
            limit = FACTOR * bare + EXTRA_SECONDS
            within &= cold <= limit
            print(
                "| "
                + " | ".join([name, *(f"{n:.2f}" for n in (bare, cold, cold / bare, limit, second, cached))])
                + " |"
            )
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
