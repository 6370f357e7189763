"""Offsets, lengths and settings that stay inputs, and inputs that the check must choose with care."""

import numpy as np
import pytest

import modelkiln
from tests.onnx_models import assert_right, floats, save

NUMBERS = {"first": 0, "step": 1, "four": 4, "zero": [0], "one": [1], "none": np.float32(0)}

STREAMING = """(float[2,6] x, int64 offset, int64[2] lengths) => (float[4,3] rows, float[2,6] masked) {
    end = Add(offset, four) positions = Range(offset, end, step) rows = Gather(table, positions)
    longest = ReduceMax<keepdims=0>(lengths) times = Range(first, longest, step) column = Unsqueeze(lengths, one)
    is_real = Less(times, column) masked = Where(is_real, x, none)
}"""

KEYPOINTS = """(float[1,3,5,5] map, float[8,2] points) => (float[1,3,1,n] y) {
    across = Gather<axis=1>(points, first) is_kept = Greater(across, none) kept = Compress<axis=0>(points, is_kept)
    grid = Unsqueeze(kept, both) sampled = GridSample(map, grid) y = LpNormalization<axis=1>(sampled)
}"""


def test_ranges_from_a_live_offset_and_to_the_longest_length(cli):
    assert ", verified" in cli("model", save("m.onnx", STREAMING, table=floats(20, 3), **NUMBERS), "m.pkl").out
    inputs = {"x": floats(2, 6), "offset": np.array(16), "lengths": np.array([2, 6])}
    assert_right("m.pkl", "m.onnx", inputs)
    # onnxruntime fails on both.
    for wrong in ({"offset": np.array(17)}, {"lengths": np.array([2, 4])}):
        with pytest.raises(modelkiln.KilnError, match=r"Gather|Range|Where"):
            modelkiln.run("m.pkl", **inputs | wrong)


def test_sampling_at_a_varying_number_of_points(cli):
    assert ", verified" in cli("model", save("m.onnx", KEYPOINTS, both=[0, 1], **NUMBERS), "m.pkl").out
    for shift in (0, 9):
        assert_right(
            "m.pkl", "m.onnx", {"map": floats(1, 3, 5, 5), "points": floats(8, 2) / 3 + np.float32([shift / 12, 0])}
        )


def test_axes_that_the_declared_shape_decides(cli):
    text = "(float[2,3,4] x, int64[1] axes) => (float[2,4] y) { y = ReduceSum<keepdims=0>(x, axes) }"
    np.savez("sample.npz", x=floats(2, 3, 4), axes=np.array([1]))
    assert ", verified" in cli("model", save("m.onnx", text), "m.pkl", "--sample=sample.npz").out
    assert_right("m.pkl", "m.onnx", {"x": floats(2, 3, 4), "axes": np.array([-2])})
    with pytest.raises(modelkiln.KilnError, match="ReduceSum"):
        modelkiln.run("m.pkl", x=floats(2, 3, 4), axes=np.array([0]))


def test_limits_that_are_compared_with_constants_need_no_sample(cli):
    text = """(float[3,16] x, float low, float high) => (float[3] pitch) {
        above = GreaterOrEqual(bins, low) below = LessOrEqual(bins, high) within = And(above, below)
        scores = Where(within, x, never) shares = Softmax(scores) pitch = MatMul(shares, bins)
    }"""
    save("m.onnx", text, bins=np.geomspace(50, 2000, 16, dtype=np.float32), never=np.float32("-inf"))
    assert ", verified" in cli("model", "m.onnx", "m.pkl").out
