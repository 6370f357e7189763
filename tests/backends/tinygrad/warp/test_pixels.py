import sys

import numpy as np
import pytest

import modelkiln
from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.backends.tinygrad.worker.checks.warp import check_warp
from tools.benchmarks import subjects

FRAME = Nv12(70, 46, 80, 48, 24, 6000)
# Every product and sum is exact in float32, so that ties are ties.
MATRIX = np.array([[1.5, 0.25, -6.5], [-0.25, 2.5, -3], [0, 0, 1]], np.float32)
# Its middle lines never leave the picture.
PARTLY_INSIDE = np.array([[0.75, 0.5, -2], [0.0625, 2, -3], [0, 0, 1]], np.float32)
# Sixteen samples of a line lie in one row or two, and span just under or over 32 columns.
RISING = np.array([[2.09375, 0.125, -2], [-0.03125, 1.5, 2], [0, 0, 1]], np.float32)
MIRRORED = np.array([[-1, 0, 66], [0.03125, 1.5, 0], [0, 0, 1]], np.float32)


def pixel(picture, x, y, fill):
    column, row = round(x), round(y)
    height, width = picture.shape
    if fill is not None and not (0 <= column < width and 0 <= row < height):
        return fill
    return picture[min(max(row, 0), height - 1), min(max(column, 0), width - 1)]


def by_hand(warp, frame, matrix):
    def plane(picture, width, height, shift):
        (a, b, c), (d, e, f) = matrix[:2].tolist()
        points = [[(a * x + b * y + c * shift, d * x + e * y + f * shift) for x in range(width)] for y in range(height)]
        return np.array([[pixel(picture, *point, warp.border_fill) for point in row] for row in points], np.uint8)

    rows, (width, height) = frame.reshape(-1, FRAME.stride)[:, : FRAME.width], warp.size
    luma = plane(rows[: FRAME.height], width, height, 1)
    if warp.layout == "luma":
        return luma.reshape(1, -1)
    chroma = [plane(rows[48 : 48 + 23, first::2], width // 2, height // 2, 0.5) for first in (0, 1)]
    return np.stack([luma[0::2, 0::2], luma[1::2, 0::2], luma[0::2, 1::2], luma[1::2, 1::2], *chroma])


def inputs_for(warp, matrix=MATRIX):
    frames = np.random.default_rng(0).integers(0, 256, (*warp.batch, FRAME.size), np.uint8)
    return {"input_frame": frames, "M_inv": np.tile(matrix, (*warp.batch, 1, 1))}


# With NATIVE=0 the CPU runs the kernels that every GPU gets.
@pytest.mark.parametrize("flags", ["NATIVE=1", "NATIVE=0"])
@pytest.mark.parametrize(
    "warp",
    [
        Warp(FRAME, (67, 25), "luma", 16, transform_device="NPY"),
        Warp(FRAME, (76, 26), "yuv420", frames=2),
        Warp(FRAME, (76, 26), "yuv420", 0),
    ],
    ids=["luma filled", "yuv420 twice", "yuv420 filled"],
)
def test_every_pixel_is_the_nearest(cli, warp, flags):
    assert ", verified" in cli("warp", *subjects.warp_arguments(warp), "--flags", flags, "--output", "warp.pkl").out
    for matrix in (MATRIX, PARTLY_INSIDE, RISING, MIRRORED):
        inputs = inputs_for(warp, matrix)
        expected = [by_hand(warp, frame, matrix) for frame in inputs["input_frame"].reshape(warp.frames, -1)]
        actual = modelkiln.run("warp.pkl", **inputs)["output"]
        assert (actual.shape, actual.dtype) == (warp.output_shape, np.uint8)
        np.testing.assert_array_equal(actual.ravel(), np.ravel(expected))
    # A calibration gone wrong must not read outside the frame.
    for value in (0, np.nan, np.inf, 1e30):
        inputs = inputs_for(warp, np.full((3, 3), value, np.float32))
        inputs["input_frame"][:] = 7
        assert set(np.unique(modelkiln.run("warp.pkl", **inputs)["output"])) <= {7, warp.border_fill}


@pytest.mark.slow
def test_it_is_called_as_the_plain_scripts_warp_is_and_gives_its_pixels(cli, project):
    arguments = subjects.warp_arguments(warp := Warp(FRAME, (32, 16), "yuv420", transform_device="NPY"))
    cli("warp", *arguments, "--output", "ours.pkl")
    project.run(sys.executable, subjects.PLAIN / "compile_warp.py", *arguments, "--output", "plain.pkl")
    paths = ("ours.pkl", project / "plain.pkl")
    ours, plain = ({**modelkiln.load(path, verify=False), "run": None} for path in paths)
    assert ours == plain
    np.testing.assert_array_equal(*(modelkiln.run(path, verify=False, **inputs_for(warp))["output"] for path in paths))


def test_the_check_fails_a_warp_that_ignores_its_fill(cli):
    cli("warp", *subjects.warp_arguments(Warp(FRAME, (76, 26), "yuv420")), "--output", "warp.pkl")
    with pytest.raises(modelkiln.KilnError, match="samples differ from numpy's"):
        check_warp(modelkiln.load("warp.pkl"), Warp(FRAME, (76, 26), "yuv420", 16), "pixels")
