"""The oracle, which the kernel and the builds are held to exactly, against OpenCV."""

import itertools

import cv2
import numpy as np
import pytest

from modelkiln.cameras.options import FORMATS
from modelkiln.oracles.camera import picture_of
from tests.cameras import support

WIDTH, HEIGHT = 96, 54
DECODERS = {
    "yuyv": cv2.COLOR_YUV2RGB_YUY2,
    "uyvy": cv2.COLOR_YUV2RGB_UYVY,
    "nv12": cv2.COLOR_YUV2RGB_NV12,
    "i420": cv2.COLOR_YUV2RGB_I420,
    "rgb8": None,
    "bgr8": cv2.COLOR_BGR2RGB,
    "mono8": cv2.COLOR_GRAY2RGB,
}


def scene(format):
    """A frame as OpenCV holds one, and in RGB. It is noise, in colours that RGB can hold."""
    shapes = {"yuyv": (HEIGHT, WIDTH, 2), "nv12": (HEIGHT * 3 // 2, WIDTH), "rgb8": (HEIGHT, WIDTH, 3)}
    shapes |= {"uyvy": shapes["yuyv"], "i420": shapes["nv12"], "bgr8": shapes["rgb8"], "mono8": (HEIGHT, WIDTH)}
    image = np.random.default_rng(0).integers(88, 166, shapes[format], np.uint8)
    return image, image if format == "rgb8" else cv2.cvtColor(image, DECODERS[format])


def strided(image, format, extra):
    """The image's bytes, with `extra` more after each row. I420's chroma rows get half as many."""
    rows = image.reshape(len(image), -1)
    planes = [(rows[:HEIGHT], extra), (rows[HEIGHT:].reshape(HEIGHT, -1), extra // 2)] if format == "i420" else []
    padded = (np.pad(plane, ((0, 0), (0, more)), constant_values=255) for plane, more in planes or [(rows, extra)])
    return np.concatenate([plane.ravel() for plane in padded])


def ours(folder, image, format, size, extra=0, colours=(), depth=3, **steps):
    frame = (WIDTH, HEIGHT, format, WIDTH * FORMATS[format] + extra, *colours)
    camera = support.camera(folder, frame, (size[1], size[0], depth), **steps)
    return picture_of(camera, strided(image, format, extra))


def assert_near(found, wanted, levels=1):
    assert found.shape == wanted.shape
    differences = found - wanted.astype(float)
    assert np.abs(differences).max() <= levels and abs(differences.mean()) < 0.2


@pytest.mark.parametrize(("format", "extra"), list(itertools.product(FORMATS, (0, 10))))
def test_formats_strides_and_samplings(tmp_path, format, extra):
    image, rgb = scene(format)
    for size in ((WIDTH, HEIGHT), (41, 29), (131, 77)):
        assert_near(ours(tmp_path, image, format, size, extra), cv2.resize(rgb, size), levels=2)
        nearest = ours(tmp_path, image, format, size, extra, interpolation="nearest", channels="bgr")
        # At a tie, OpenCV may take either pixel.
        off_ties = np.ix_(
            *(((2 * np.arange(n) + 1) * m) % (2 * n) > 0 for n, m in zip(size[::-1], rgb.shape, strict=False))
        )
        assert_near(
            nearest[off_ties], cv2.resize(rgb, size, interpolation=cv2.INTER_NEAREST_EXACT)[..., ::-1][off_ties]
        )
    grey = ours(tmp_path, image, format, (WIDTH, HEIGHT), extra, depth=1)
    assert_near(grey[..., 0], cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY))


def test_colours_that_rgb_cannot_hold_are_clamped(tmp_path):
    image = np.random.default_rng(0).integers(16, 256, (HEIGHT, WIDTH, 2), np.uint8)
    assert_near(ours(tmp_path, image, "yuyv", (WIDTH, HEIGHT)), cv2.cvtColor(image, cv2.COLOR_YUV2RGB_YUY2))


@pytest.mark.parametrize(
    ("colours", "luma", "chroma"),
    [
        # The coefficients as the standards' readers print them. OpenCV itself has BT.601 alone.
        (("bt709", "limited"), (1.1644, 16), [[0, 1.7927], [-0.2132, -0.5329], [2.1124, 0]]),
        (("bt709", "full"), (1, 0), [[0, 1.5748], [-0.1873, -0.4681], [1.8556, 0]]),
        (("bt601", "full"), None, None),
    ],
)
def test_matrices_and_ranges(tmp_path, colours, luma, chroma):
    image = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 2), np.uint8)
    yuv = np.dstack([image[..., 0], image[..., 1].reshape(HEIGHT, -1, 2).repeat(2, 1)])
    if luma:
        matrix = np.array([[luma[0], *row, -luma[0] * luma[1] - 128 * sum(row)] for row in chroma])
        wanted = cv2.transform(yuv, matrix)
    else:
        wanted = cv2.cvtColor(np.ascontiguousarray(yuv[..., [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)
    assert_near(ours(tmp_path, image, "yuyv", (WIDTH, HEIGHT), colours=colours), wanted)


@pytest.mark.parametrize(
    ("fit", "size", "scaled", "margins"),
    [
        ("letterbox", (41, 40), (41, 23), (8, 9, 0, 0)),
        ("letterbox", (120, 30), (53, 30), (0, 0, 33, 34)),
        ("crop", (40, 40), (71, 40), (0, 0, -15, -16)),
        ("crop", (120, 31), (120, 68), (-18, -19, 0, 0)),
    ],
)
def test_fits_and_normalizing(tmp_path, fit, size, scaled, margins):
    (image, rgb), pad, mean, std = scene("yuyv"), (114, 20, 250), (100, 110, 120), (50, -60, 70)
    bordered = cv2.copyMakeBorder(
        cv2.resize(rgb, scaled)[..., ::-1], *np.maximum(margins, 0), cv2.BORDER_CONSTANT, value=pad
    )
    wanted = bordered[max(-margins[0], 0) :, max(-margins[2], 0) :][: size[1], : size[0]]
    found = ours(tmp_path, image, "yuyv", size, fit=fit, pad=pad, mean=mean, std=std, channels="bgr")
    assert_near(found * std + mean, wanted, levels=2.001)


@pytest.mark.parametrize("model", support.COEFFICIENTS)
@pytest.mark.parametrize("size", [(WIDTH, HEIGHT), (50, 33)])
def test_undistortion(tmp_path, model, size):
    (image, rgb), (camera, distortion, turn, projection) = scene("nv12"), support.lens(WIDTH, HEIGHT, model)
    x, y = size[0] / WIDTH, size[1] / HEIGHT
    scaled = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]]) @ projection[:, :3]
    make_maps = (cv2.fisheye if model == "equidistant" else cv2).initUndistortRectifyMap
    columns, rows = make_maps(camera, distortion, turn, scaled, size, cv2.CV_32FC1)
    wanted = cv2.remap(rgb, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    wanted[is_outside := (columns < -0.5) | (columns > WIDTH - 0.5) | (rows < -0.5) | (rows > HEIGHT - 0.5)] = 7
    assert 0 < is_outside.mean() < 0.5
    assert_near(ours(tmp_path, image, "nv12", size, model=model, pad=7), wanted, levels=3)
