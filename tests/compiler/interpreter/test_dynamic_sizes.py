"""Sizes that depend on values, and the operators that have both a C kernel and a tensor form."""

from pathlib import Path

import numpy as np
import pytest

import modelkiln
from modelkiln.core.receipt import read_receipt
from tests.onnx_models import assert_right, floats, save

NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "six": [6], "back": [-1], "huge": [2**63 - 1]}
NUMBERS |= {"first": 0, "none": np.float32(0)}
TENSOR_FORMS = "--flags=NATIVE=0"

# As Ultralytics exports it: filter by score, suppress with no limit, keep the best rows, and pad.
DETECTOR = """(float[70,5] x) => (float[6,5] padded, float[n,4] found) {
    corner = Slice(x, zero, two, one) size = Slice(x, two, four, one) wide = Exp(size) far = Add(corner, wide)
    boxes = Concat<axis=1>(corner, far) column = Gather<axis=1>(x, four) scores = Squeeze(column, one)
    sure = Greater(scores, none) nz = NonZero(sure) at = Transpose(nz) b = GatherND(boxes, at)
    s = Compress(scores, sure) b3 = Unsqueeze(b, zero) s2 = Unsqueeze(s, zero) s3 = Unsqueeze(s2, zero)
    triples = NonMaxSuppression(b3, s3, huge, overlap)
    picked = Gather<axis=1>(triples, two) all = Squeeze(picked, one) keep = Slice(all, zero, six) found = Gather(b, all)
    kb = Gather(b, keep) ks = Gather(s, keep) tall = Concat<axis=0>(back, one) kc = Reshape(ks, tall)
    rows = Concat<axis=1>(kb, kc) shape = Shape(rows) n = Gather(shape, zero) missing = Sub(six, n)
    pads = Concat<axis=0>(zero, zero, missing, zero) padded = Pad(rows, pads)
}"""

CHOSEN = """(float[5,3] x) => (float[5,3] assigned, float[1,3] mean, float[a] joined, float[b,3] soft, float[c] best,
                               float[d] turned, float[3,3] gram, float[e] values, int64[f] groups, int64[g] counts) {
    below = Less(x, none) nz = NonZero(below) at = Transpose(nz) old = GatherND(x, at) new = Exp(old)
    shape = Shape(at) n = Gather(shape, zero) cut = Slice(new, zero, n) assigned = ScatterND(x, at, cut)
    lead = Gather<axis=1>(below, first) rows = Compress<axis=0>(x, lead) soft = Softmax<axis=0>(rows)
    extra = Slice(x, zero, one) more = Concat<axis=0>(rows, extra) mean = ReduceMean<axes=[0]>(more)
    t = Transpose(more) turned = Reshape(t, back) gram = MatMul(t, more) tail = Slice(turned, back, zero, zero, back)
    joined = Concat<axis=0>(old, tail) size = Shape(joined) k = Min(size, four) best, where = TopK(joined, k)
    whole = Round(joined) values, firsts, groups, counts = Unique<sorted=0>(whole)
}"""


@pytest.mark.parametrize("flags", [[], pytest.param([TENSOR_FORMS], marks=pytest.mark.slow)])
def test_a_detector_with_suppression(cli, flags):
    save("m.onnx", DETECTOR, overlap=np.float32([0.2]), **NUMBERS)
    assert ", verified" in cli("model", "m.onnx", "m.pkl", *flags).out
    assert read_receipt(Path("m.pkl")).details["counts_of"] == {"found": {"count": "found_count", "axis": 0}}
    for shift in (9, -1.8, -9):  # every box, a few, and none
        assert_right("m.pkl", "m.onnx", {"x": floats(70, 5) + np.float32([0, 0, 0, 0, shift])})


@pytest.mark.slow
def test_a_count_is_carried_through_the_operators_that_follow(cli):
    save("m.onnx", CHOSEN, **NUMBERS)
    cli("model", "m.onnx", "m.pkl")
    for shift in (0, -9, 9):
        assert_right("m.pkl", "m.onnx", {"x": floats(5, 3) + shift})


def test_counts_as_exporters_compute_them(cli):
    # The limit is the number of boxes, tf2onnx clips its padding as a float, and mmdeploy writes min(k, n) as Where.
    text = """(float[1,7,4] boxes, float[7] x) => (int64[6] padded, float[n] best) {
        sure = Greater(x, none) s = Compress(x, sure) b = Compress<axis=1>(boxes, sure) size = Shape(s)
        s2 = Unsqueeze(s, zero) s3 = Unsqueeze(s2, zero) less = Sub(size, one) most = Min(less, six)
        triples = NonMaxSuppression(b, s3, most, overlap) picked = Gather<axis=1>(triples, two)
        kept = Squeeze(picked, one) n = Shape(kept) gap = Sub(six, n) real = Cast<to=1>(gap) clipped = Relu(real)
        after = Cast<to=7>(clipped) pads = Concat<axis=0>(zero, after) padded = Pad(kept, pads)
        fewer = Less(four, size) k = Where(fewer, four, size) best, where = TopK(s, k)
    }"""
    save("m.onnx", text, overlap=np.float32([0.9]), **NUMBERS)
    cli("model", "m.onnx", "m.pkl")
    for shift in (0, 4, -2, -9):
        assert_right("m.pkl", "m.onnx", {"boxes": floats(1, 7, 4), "x": np.float32([1, -3, 4, -2, 3, -1, 2]) + shift})


def test_noise_of_a_varying_size_is_refused(cli):
    save("m.onnx", "(float[6] x) => (float[n] y) { k = IsNaN(x) c = Compress(x, k) y = RandomNormalLike(c) }")
    assert '"noise_0" would have a size' in cli("model", "m.onnx", "m.pkl", "--random-inputs", fails=True).err


def test_an_operator_that_would_read_the_padding_is_refused(cli):
    text = "(float[8] x) => (float[a,b] y) { nz = NonZero(x) f = Cast<to=1>(nz) y = Trilu(f) }"
    save("m.onnx", text)
    assert "(Trilu) reads a value whose size" in cli("model", "m.onnx", "m.pkl", fails=True).err


@pytest.mark.parametrize("flags", [[], pytest.param([TENSOR_FORMS], marks=pytest.mark.slow)])
def test_a_scatter_with_too_many_pairs_to_compare(cli, flags):
    text = """(float[1100,2] points, int64[1100,1] at) => (float[1000,2] sums, float[1000,2] last) {
        sums = ScatterND<reduction="add">(grid, at, points) last = ScatterND(grid, at, points)
    }"""
    save("m.onnx", text, grid=(grid := floats(1000, 2)))
    cli("model", "m.onnx", "m.pkl", *flags)
    points, at = floats(1100, 2), np.random.default_rng(0).integers(-1000, 1000, 1100)
    at[:600] = 7
    outputs, sums, last = modelkiln.run("m.pkl", points=points, at=at[:, None]), grid.copy(), grid.copy()
    np.add.at(sums, at, points)
    last[at] = points
    np.testing.assert_allclose(outputs["sums"], sums, atol=1e-4)
    np.testing.assert_array_equal(outputs["last"], last)
