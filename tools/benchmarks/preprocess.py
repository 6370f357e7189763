"""Time `preprocess=` against OpenCV on one thread: YUYV 1280x720 to a letterboxed, normalized 640x640.

    python -m tools.benchmarks.preprocess [--rounds 30] [--json FILE]

Ours is the whole call of a built model, which makes all of its input and returns a sparse grid of it for comparison.
OpenCV gets several routes, and the fastest counts. Each side reads a frame that is already in memory, and writes into
buffers that already exist.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx

import modelkiln
from modelkiln.backends.tinygrad.internals.buffers import to_array
from modelkiln.backends.tinygrad.internals.calls import repeatable
from modelkiln.backends.tinygrad.worker.timing import keywords_for
from modelkiln.core.job import Json
from tools.benchmarks import subjects

WIDTH, HEIGHT, SIDE, PAD = 1280, 720, 640, 114
LINES = HEIGHT * SIDE // WIDTH
TOP = (SIDE - LINES) // 2
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
# A wide lens, of about 90 degrees.
CAMERA = np.array([[700.0, 0, 645.5], [0, 702.0, 355.2], [0, 0, 1]])
DISTORTION = np.array([[-0.29, 0.08, 0.0006, -0.0004, 0.0]])
PROJECTION = np.array([[570.0, 0, 646.0, 0], [0, 640.0, 354.0, 0], [0, 0, 1, 0]])
CALLS_IN_A_TURN = 20
# The distance between the pixels that are compared.
GRID = 23
OURS = ("modelkiln, as planes", "modelkiln, padded for a convolution")

# A call, and a function that reads what it wrote.
Route = tuple[Callable[[], Any], Callable[[], Any]]


def smooth_frame() -> Any:
    """A frame with colours that RGB can hold, as a camera's has."""
    coarse = np.random.default_rng(0).integers(20, 236, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    return cv2.cvtColor(cv2.resize(coarse, (WIDTH, HEIGHT)), cv2.COLOR_RGB2YUV_YUY2)


def write_grid_model(path: Path, is_convolution: bool) -> None:
    """A model that picks every GRID-th pixel. For a convolution, the kernel writes padded pixels and not planes."""
    count, centres = len(range(0, SIDE, GRID)), np.zeros((3, 3, 3, 3), np.float32)
    centres[:, :, 1, 1] = np.eye(3)
    lists = {"starts": [0, 0], "ends": [SIDE, SIDE], "axes": [2, 3], "steps": [GRID, GRID]}
    weights = {"w": centres} if is_convolution else {name: np.array(each) for name, each in lists.items()}
    node = f"Conv<strides=[{GRID}, {GRID}], pads=[1, 1, 1, 1]>" if is_convolution else "Slice"
    ports = f"(float[1,3,{SIDE},{SIDE}] x) => (float[1,3,{count},{count}] y)"
    body = f"y = {node}(x, {', '.join(weights)})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> grid {ports} {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)


def ours(frame: Any, undistorts: bool, is_convolution: bool, folder: Path) -> Route:
    write_grid_model(folder / "grid.onnx", is_convolution)
    artifact = folder / f"{'undistorted' if undistorts else 'plain'}{'_convolution' * is_convolution}.pkl"
    matrices = {"camera_matrix": CAMERA, "distortion_coefficients": DISTORTION, "projection_matrix": PROJECTION}
    listed = {name: {"data": m.ravel().tolist()} for name, m in {**matrices, "rectification_matrix": np.eye(3)}.items()}
    (folder / "camera.yaml").write_text(json.dumps({"image_width": WIDTH, "image_height": HEIGHT, **listed}))
    steps = f"x={WIDTH}x{HEIGHT} yuyv fit=letterbox pad={PAD} mean={MEAN} std={STD}"
    steps += " camera_info=camera.yaml" * undistorts
    command = [sys.executable, "-m", "modelkiln", "model", "grid.onnx", str(artifact), "--preprocess", steps]
    subprocess.run(command, cwd=folder, env=subjects.clean_environment(), check=True, stdout=sys.stderr)
    loaded = modelkiln.load(artifact)
    run, keywords = loaded["run"].unguarded, keywords_for(loaded, {"x": frame})
    run(**keywords)
    return repeatable(run, keywords), lambda: to_array(keywords["output_buffers"]["y"])


def opencv(frame: Any, undistorts: bool) -> dict[str, Route]:
    """Each way to sample the picture, with each way to normalize it. The padding is written once, beforehand."""
    rgb, padded = np.empty((HEIGHT, WIDTH, 3), np.uint8), np.full((SIDE, SIDE, 3), PAD, np.uint8)
    small, planes = padded[TOP : TOP + LINES], [np.empty((LINES, SIDE), np.uint8) for _ in range(3)]
    tables = [((np.arange(256) - mean) / std).astype(np.float32) for mean, std in zip(MEAN, STD, strict=True)]
    blob = np.stack([np.full((SIDE, SIDE), table[PAD]) for table in tables])[None]
    inner, settings = list(blob[0, :, TOP : TOP + LINES]), cv2.dnn.Image2BlobParams()
    settings.mean, settings.scalefactor = MEAN, [1 / std for std in STD]

    def split_and_scale() -> None:
        for plane, out, mean, std in zip(cv2.split(small, planes), inner, MEAN, STD, strict=True):
            cv2.addWeighted(plane, 1 / std, plane, 0, -mean / std, out, cv2.CV_32F)

    def split_and_look_up() -> None:
        for plane, table, out in zip(cv2.split(small, planes), tables, inner, strict=True):
            cv2.LUT(plane, table, out)

    def remap(kind: int) -> Callable[[], Any]:
        """One remap undistorts and scales."""
        scale = SIDE / WIDTH
        scaled = np.array([[scale, 0, (scale - 1) / 2], [0, scale, (scale - 1) / 2], [0, 0, 1]]) @ PROJECTION[:, :3]
        maps = cv2.initUndistortRectifyMap(CAMERA, DISTORTION, None, scaled, (SIDE, LINES), kind)
        return lambda: cv2.remap(rgb, *maps, cv2.INTER_LINEAR, small, cv2.BORDER_CONSTANT, (PAD,) * 3)

    def route(sample: Callable[[], Any], finish: Callable[[], Any]) -> Route:
        def call() -> Any:
            return cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_YUY2, rgb), sample(), finish()

        def result() -> Any:
            # Another route's pixels must not pass for this one's.
            blob[0, :, TOP : TOP + LINES] = small[:] = 0
            call()
            return blob[..., ::GRID, ::GRID].copy()

        return call, result

    samplers: dict[str, Callable[[], Any]] = {"resize": lambda: cv2.resize(rgb, (SIDE, LINES), small)}
    if undistorts:
        samplers = {"fixed-point remap": remap(cv2.CV_16SC2), "float remap": remap(cv2.CV_32FC1)}
    finishers: dict[str, Callable[[], Any]] = {
        "split, addWeighted": split_and_scale,
        "split, LUT": split_and_look_up,
        "blobFromImageWithParams": lambda: cv2.dnn.blobFromImageWithParams(padded, blob, settings),
    }
    return {f"cvtColor, {a}, {b}": route(samplers[a], finishers[b]) for a in samplers for b in finishers}


def compare(routes: dict[str, Route], rounds: int) -> Json:
    """Each route's milliseconds, taken in turns, and how many levels its pixels differ from the first route's."""
    times: dict[str, list[float]] = {name: [] for name in routes}
    for name, (call, _) in [*routes.items()] * rounds:
        for _ in range(CALLS_IN_A_TURN):
            started = time.perf_counter()
            call()
            times[name].append((time.perf_counter() - started) * 1e3)
    results = {name: result() * np.reshape(STD, (3, 1, 1)) for name, (_, result) in routes.items()}
    found = {}
    for name, taken in times.items():
        levels = np.abs(results[name] - results[OURS[0]])
        if (close := float((levels < 2.5).mean())) < 0.99:
            raise SystemExit(f"{name} is within two levels of modelkiln in only {close:.1%} of its output")
        found[name] = {"median_ms": statistics.median(taken), "best_ms": min(taken), "levels": float(levels.mean())}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30, help=f"turns of {CALLS_IN_A_TURN} calls for each route")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args, frame, figures = parser.parse_args(), smooth_frame(), {}
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        for case, undistorts in (("plain", False), ("undistorted", True)):
            own = {name: ours(frame, undistorts, name == OURS[1], Path(folder)) for name in OURS}
            figures[case] = found = compare({**own, **opencv(frame, undistorts)}, args.rounds)
            fastest = min(each["median_ms"] for name, each in found.items() if name not in OURS)
            print(f"{case}: median (best) ms, share of OpenCV {cv2.__version__}'s fastest, mean difference in levels")
            for name, each in found.items():
                times = f"{each['median_ms']:.3f} ({each['best_ms']:.3f})"
                print(f"  {name:55}{times}  {each['median_ms'] / fastest:.2f}  {each['levels']:.2f}")
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
