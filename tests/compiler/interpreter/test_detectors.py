"""The last steps of YOLO with NMS, YOLOv10 and RT-DETR, in both precisions, on the CPU and on CUDA.

Scores are distinct in float16, and only exact operators rank them, so the rows must come in onnxruntime's order.
"""

import os
import shutil
import sys

import numpy as np
import onnx
import pytest

import modelkiln
from tests.onnx_models import assert_same, oracle, save
from tests.support import Project

NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "back": [-1], "end": [2**63 - 1], "first": 0}
ANCHORS, CLASSES, ROWS = 336, 8, 50

# As Ultralytics exports it: filter by score, move each class's boxes apart, suppress, and pad to a fixed size.
YOLO_NMS = """(REAL[1,12,336] x) => (REAL[50,6] padded, REAL[n,6] found) {
    image = Gather(x, first) t = Transpose(image) middle = Slice(t, zero, two, one) size = Slice(t, two, four, one)
    reach = Mul(size, half) near = Sub(middle, reach) far = Add(middle, reach) boxes = Concat<axis=1>(near, far)
    scores = Slice(t, four, end, one) best = ReduceMax<axes=[1]>(scores) label = ArgMax<axis=1>(scores)
    kind = Cast<to=TYPE>(label) table = Concat<axis=1>(boxes, best, kind)
    flat = Squeeze(best, one) sure = Greater(flat, half) nz = NonZero(sure) at = Transpose(nz)
    rows = GatherND(table, at) wide = Cast<to=1>(rows)
    b, s, c = Split<axis=1>(wide, columns) shift = Mul(c, apart) moved = Add(b, shift)
    b3 = Unsqueeze(moved, zero) s2 = Transpose(s) s3 = Unsqueeze(s2, zero)
    triples = NonMaxSuppression(b3, s3, k, overlap) picked = Gather<axis=1>(triples, two) keep = Squeeze(picked, one)
    found = Gather(rows, keep) shape = Shape(found) n = Gather(shape, zero) missing = Sub(k, n)
    pads = Concat<axis=0>(zero, zero, missing, zero) padded = Pad(found, pads)
}"""

# The best anchors, and then the best pairs of an anchor and a class.
YOLO_V10 = """(REAL[1,12,336] x) => (REAL[1,50,6] y) {
    t = Transpose<perm=[0,2,1]>(x) boxes = Slice(t, zero, four, two) scores = Slice(t, four, end, two)
    best = ReduceMax<axes=[2], keepdims=0>(scores) unused, top = TopK(best, k) at = Unsqueeze(top, back)
    at4 = Tile(at, by4) b = GatherElements<axis=1>(boxes, at4) at8 = Tile(at, by8)
    s = GatherElements<axis=1>(scores, at8) flat = Flatten(s) score, place = TopK(flat, k)
    where = Unsqueeze(place, back) row = Div(where, classes) row4 = Tile(row, by4) box = GatherElements<axis=1>(b, row4)
    label = Mod(where, classes) kind = Cast<to=TYPE>(label) column = Unsqueeze(score, back)
    y = Concat<axis=2>(box, column, kind)
}"""

RT_DETR = """(REAL[1,12,336] x, int64[1,2] sizes) => (int64[1,50] labels, REAL[1,50,4] boxes, REAL[1,50] scores) {
    t = Transpose<perm=[0,2,1]>(x) middle = Slice(t, zero, two, two) size = Slice(t, two, four, two)
    reach = Mul(size, half) near = Sub(middle, reach) far = Add(middle, reach) corners = Concat<axis=2>(near, far)
    twice = Tile(sizes, by2) real = Cast<to=TYPE>(twice) pixels = Mul(corners, real)
    logits = Slice(t, four, end, two) flat = Flatten(logits) top, place = TopK(flat, k) scores = Sigmoid(top)
    row = Div(place, classes) whole = Mul(row, classes) labels = Sub(place, whole)
    at = Unsqueeze(row, back) at4 = Tile(at, by4) boxes = GatherElements<axis=1>(pixels, at4)
}"""
HEADS = {"yolo_nms": YOLO_NMS, "yolo_v10": YOLO_V10, "rt_detr": RT_DETR}

on_cuda = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
TARGETS = [
    pytest.param("--target=cpu", id="cpu"),
    pytest.param("--flags=PORTABLE=1", id="portable", marks=pytest.mark.slow),
    pytest.param("--target=cuda", id="cuda", marks=on_cuda),
]
# A process has one default device, so each artifact is called in its own.
CALL = """
import sys, numpy, modelkiln
for name in sys.argv[1:]:
    numpy.savez(f"{name} out.npz", **modelkiln.run("m.pkl", **numpy.load(f"{name}.npz")))
"""


def predictions(seed, sure, dtype):
    """Boxes on a coarse grid, which float16 holds exactly, and scores of which `sure` are over a half."""
    random = np.random.default_rng(seed)
    boxes = np.concatenate([random.integers(8, 40, (2, ANCHORS)), random.integers(4, 16, (2, ANCHORS)) * 2]) / 64
    codes = np.float16(0.5).view(np.uint16) + sure - random.permutation(CLASSES * ANCHORS)
    scores = codes.astype(np.uint16).view(np.float16).reshape(CLASSES, ANCHORS)
    return np.concatenate([boxes, scores])[None].astype(dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("head", HEADS)
def test_a_detector_is_right(cli, tmp_path, head, dtype, target):
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = HEADS[head].replace("REAL", dtype.removesuffix("32")).replace("TYPE", str(number))
    weights = {"k": [ROWS], "classes": CLASSES, "columns": [4, 1, 1], "half": np.array(0.5, dtype)}
    weights |= {"apart": np.float32(4), "overlap": np.float32([0.2871]), "by2": [1, 2], "by4": [1, 1, 4]}
    source = save(tmp_path / "m.onnx", text, by8=[1, 1, CLASSES], **weights, **NUMBERS)
    assert ", verified" in cli("model", source, "m.pkl", target).out
    sizes = {"sizes": np.array([[640, 480]])} if head == "rt_detr" else {}
    calls = {f"{sure} sure": {"x": predictions(sure, sure, dtype), **sizes} for sure in (1000, 40, 0)}
    for name, inputs in calls.items():
        np.savez(f"{name}.npz", **inputs)
    variables = {"DEV": "CUDA" if "cuda" in target else "CPU", "PYTHONPATH": os.pathsep.join(sys.path)}
    Project(tmp_path, "off").python("-c", CALL, *calls, env=variables)
    for name, inputs in calls.items():
        assert_same(dict(np.load(f"{name} out.npz")), oracle(source, inputs), 2e-3 if dtype == "float16" else 1e-5)


def test_off_the_cpu_no_kernel_takes_a_slice_of_an_input(cli, tmp_path):
    """A GPU's graph follows an input to its new buffer, but not a slice of one."""
    text = "(float[4,8] x, int64[3] at) => (float[3,8] y) { half = Slice(x, two, four, zero) y = Gather(half, at) }"
    source = save(tmp_path / "m.onnx", text, **NUMBERS)
    assert ", verified" in cli("model", source, "m.pkl", "--flags=DEV=PYTHON").out
    arguments = [each for call in modelkiln.load("m.pkl")["run"].captured.linear.src for each in call.src[1:]]
    inputs = [each for each in arguments if any(part.op.name == "PARAM" for part in each.toposort())]
    assert {each.op.name for each in inputs} == {"PARAM"}
