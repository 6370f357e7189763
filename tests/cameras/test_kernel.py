"""Our kernel gives the oracle's pixels exactly, and reads nothing but the frame."""

import numpy as np
import pytest

from modelkiln.kernels.cpu.camera import preprocess
from modelkiln.oracles.camera import picture_of
from modelkiln.toolchain.cpu import X86_LEVELS, choose_cpu, this_machine
from tests.cameras import support

NORMALIZED = {"mean": (123.7, 116.3, 103.5), "std": (58.4, 57.1, 57.4), "pad": (114, 0, 255)}
CASES = [
    (("yuyv", None), (1, 3, 32, 40), "float32", {"fit": "letterbox", **NORMALIZED}),
    (("yuyv", None, "bt709", "full"), (1, 61, 83, 3), "uint8", {"model": "plumb_bob", "pad": 9}),
    (("uyvy", 143, "bt709"), (3, 21, 5), "float16", {"fit": "crop", "channels": "bgr", **NORMALIZED}),
    (("uyvy", None), (1, 1, 50, 75), "float32", {"interpolation": "nearest", "std": 255}),
    (("nv12", None), (1, 3, 97, 150), "float32", {"channels": "bgr"}),
    (("nv12", 77, "bt601", "full"), (20, 51, 3), "float32", {"fit": "letterbox", "model": "equidistant", **NORMALIZED}),
    (("i420", None, "bt709"), (1, 3, 46, 70), "uint8", {"model": "rational_polynomial", "interpolation": "nearest"}),
    (("i420", 82), (1, 90, 90, 3), "float16", {"fit": "crop"}),
    (("rgb8", None), (1, 3, 99, 141), "uint8", {"channels": "bgr"}),
    (("bgr8", 215), (1, 30, 30, 1), "float32", {"fit": "letterbox", "model": "plumb_bob", "pad": 7, "mean": 3}),
    (("mono8", None), (1, 3, 60, 71), "float32", NORMALIZED),
]


def levels(number):
    """Each case runs on the best x86 level that this machine has, and every third on the level without AVX2."""
    if this_machine() != "x86_64":
        return ["armv8-a"]
    best = choose_cpu("native").name.partition("+")[0]
    return {best if best in X86_LEVELS else "x86-64-v2", *["x86-64-v2"] * (number % 3 == 0)}


@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{case[0][0]} to {case[1]}" for case in CASES])
def test_every_pixel_is_the_oracles_and_no_byte_outside_the_frame_is_read(tmp_path, number):
    frame, shape, dtype, steps = CASES[number]
    camera = support.camera(tmp_path, (70, 46, *frame), shape, dtype, **steps)
    wanted = picture_of(camera, data := support.noise(camera.steps.frame))
    for level in levels(number):
        stored = "float32" if (level, dtype) == ("x86-64-v2", "float16") else dtype
        run = support.compiled(tmp_path, preprocess(camera, stored, camera.is_channels_last), camera, level)
        for at_the_end, parts in ((True, 1), (False, 7)):
            found = run(support.between_guard_pages(data, at_the_end), parts)
            np.testing.assert_array_equal(found.reshape(shape).astype(dtype), wanted)


def test_it_writes_a_convolutions_padding_from_the_smallest_frame_at_an_odd_address(tmp_path):
    camera = support.camera(tmp_path, (4, 4, "i420"), (1, 3, 13, 22), fit="letterbox", **NORMALIZED)
    data, pads = support.noise(camera.steps.frame), ((1, 2), (3, 9))
    run = support.compiled(tmp_path, preprocess(camera, "float32", True, pads), camera, *levels(1))
    wanted = np.pad(picture_of(camera, data).transpose(0, 2, 3, 1), ((0, 0), *pads, (0, 0)))
    for frame in (support.between_guard_pages(data, True), np.append(np.uint8(0), data)[1:]):
        np.testing.assert_array_equal(run(frame, 3), wanted)
