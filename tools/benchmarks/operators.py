"""Scatters, TopK, STFT and recurrent layers, at a realistic size and at ten times that, against onnxruntime.

    python -m tools.benchmarks.operators [--target cpu|cuda] [--flags TEXT] [CASE ...]

The peer is onnxruntime on one CPU thread. The two take turns, and their outputs must agree. On the CPU both go from
arrays to arrays; on a GPU ours stay on the device. Growth is the time at ten times the size over the time at the
first: 10 is linear, and 100 quadratic.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tools.benchmarks import subjects
from tools.benchmarks.run_time import contenders
from tools.benchmarks.sampling import Failed

Arrays = dict[str, Any]
# A graph's body in onnx's text syntax, which writes y; its weights; and its inputs.
Subject = tuple[str, Arrays, Arrays]

SCALES = (1, 10)
TOLERANCE = 1e-3


def _floats(*shape: int, gain: float = 1) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(gain)


def pillars(scale: int) -> Subject:
    """PointPillars on KITTI: 12,000 pillars of 64 channels, each on a cell of its own among 496 x 432."""
    points, cells = 12_000 * scale, 496 * 432 * scale
    inputs = {"at": np.random.default_rng(0).permutation(cells)[:points, None], "x": _floats(points, 64)}
    return "grid = ConstantOfShape(shape) y = ScatterND(grid, at, x)", {"shape": [cells, 64]}, inputs


def bev_pool(scale: int) -> Subject:
    """Lift-splat pooling: 43,296 points of 64 channels are added to 200 x 200 cells."""
    points, cells = 43_296 * scale, 200 * 200 * scale
    inputs = {"at": np.random.default_rng(0).integers(0, cells, (points, 1)), "x": _floats(points, 64)}
    return 'grid = ConstantOfShape(shape) y = ScatterND<reduction="add">(grid, at, x)', {"shape": [cells, 64]}, inputs


def top_k(rows: int, size: int, k: int, scale: int) -> Subject:
    return "y, where = TopK(x, k)", {"k": [k]}, {"x": _floats(rows, size * scale)}


def stft(samples: int, length: int, step: int, scale: int) -> Subject:
    weights = {"step": step, "window": np.hanning(length).astype(np.float32)}
    return "y = STFT(x, step, window)", weights, {"x": _floats(1, samples * scale, 1, gain=0.1)}


def recurrent(operator: str, gates: int, scale: int) -> Subject:
    """50 steps of 128 inputs and 256 hidden units."""
    width = gates * 256
    weights = {"w": (1, width, 128), "r": (1, width, 256), "b": (1, 2 * width)}
    inputs = {"x": _floats(50 * scale, 1, 128)}
    return f"y = {operator}(x, w, r, b)", {name: _floats(*shape, gain=0.04) for name, shape in weights.items()}, inputs


CASES: dict[str, Callable[[int], Subject]] = {
    "pillars": pillars,
    "bev_pool": bev_pool,
    "top_300": functools.partial(top_k, 1, 24_000, 300),
    "top_20_by_row": functools.partial(top_k, 256, 1024, 20),
    "stft_400": functools.partial(stft, 48_000, 400, 160),
    "stft_1024": functools.partial(stft, 66_150, 1024, 256),
    "lstm": functools.partial(recurrent, "LSTM<hidden_size=256>", 4),
    "gru": functools.partial(recurrent, "GRU<hidden_size=256, linear_before_reset=1>", 3),
    "rnn": functools.partial(recurrent, "RNN<hidden_size=256>", 1),
}


def build(name: str, scale: int, folder: Path, options: list[str]) -> tuple[Path, Path, Arrays]:
    """The ONNX file, its artifact, and the inputs."""
    (body, weights, inputs), source = CASES[name](scale), folder / f"{name}_{scale}.onnx"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> graph () => () {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), key) for key, array in weights.items())
    for port, array in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(port, kind, array.shape))
    model.graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    onnx.save(model, source)
    command = [sys.executable, "-m", "modelkiln", "model", str(source), str(source.with_suffix(".pkl")), *options]
    # The GPU's lock lies in the temporary folder. These builds time nothing, so they may share the card.
    with tempfile.TemporaryDirectory() as own:
        environment = subjects.clean_environment() | {"TMPDIR": own}
        done = subprocess.run([*command, "--no-verify"], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr.strip()[-600:])
    return source, source.with_suffix(".pkl"), inputs


def measure(source: Path, artifact: Path, inputs: Arrays, on_gpu: bool, rounds: int) -> tuple[float, float]:
    """Our median time and onnxruntime's, in milliseconds."""
    ours, our_output = (contenders.pickled if on_gpu else contenders.session)(str(artifact), inputs)
    peer, peer_output = contenders.onnx_runtime(str(source), inputs)
    actual, expected = our_output(), peer_output()
    if actual.shape != expected.shape or not np.abs(actual - expected).max() <= TOLERANCE:
        raise Failed("its output differs from onnxruntime's")
    turns = [(contenders.turn(ours), contenders.turn(peer)) for _ in range(rounds)]
    our_times, peer_times = ([time for turn in side for time in turn] for side in zip(*turns, strict=True))
    return 1e3 * statistics.median(our_times), 1e3 * statistics.median(peer_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--flags", help="for the builds; NATIVE=0 times the tensor forms on the CPU")
    parser.add_argument("--rounds", type=int, default=10, help="turns for each contender")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="builds at once")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CASES)}")
    names, failed = args.cases or list(CASES), False
    options = [f"--target={args.target}", *([f"--flags={args.flags}"] if args.flags else [])]
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        with ThreadPoolExecutor(args.jobs) as pool:
            builds = {
                (n, s): pool.submit(build, n, s, Path(folder), options) for s in SCALES[::-1] for n in names[::-1]
            }
        os.environ |= {**subjects.plain_settings(args.target), "NUM_CPU_THREADS": "1"}
        print("| case | ms | × onnxruntime | ms at ten times | × onnxruntime | growth | onnxruntime's |")  # noqa: RUF001
        print("|---" * 7 + "|")
        for name in names:
            try:
                (small, small_peer), (large, large_peer) = (
                    measure(*builds.pop((name, scale)).result(), args.target == "cuda", args.rounds) for scale in SCALES
                )
            except Failed as failure:
                failed = True
                print(f"{name} failed: {failure}", file=sys.stderr)
            else:
                times = f"{small:.3g} | {small / small_peer:.2f} | {large:.3g} | {large / large_peer:.2f}"
                print(f"| `{name}` | {times} | {large / small:.1f} | {large_peer / small_peer:.1f} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
