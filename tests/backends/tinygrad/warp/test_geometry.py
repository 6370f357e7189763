from dataclasses import astuple, replace

import pytest

from modelkiln import KilnError, Nv12
from modelkiln.backends.tinygrad.recipes.geometry import Warp

FRAME = Nv12.for_camera(64, 48)


@pytest.mark.parametrize(
    ("camera", "layout", "planes"),
    [((1928, 1208), (2048, 1216, 608, 4804608), 3735552), ((1344, 760), (1408, 768, 384, 2428928), 1622016)],
)
def test_camera_buffers_are_those_of_the_device(camera, layout, planes):
    assert astuple(Nv12.for_camera(*camera)) == (*camera, *layout)
    assert Nv12.for_camera(*camera).planes_only().size == planes


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"size": (31, 16)}, "output width 31 is odd"),
        ({"frame": replace(FRAME, height=47)}, "frame height 47 is odd"),
        ({"frame": replace(FRAME, stride=60)}, "stride 60 is under the width 64"),
        ({"frame": replace(FRAME, y_height=40)}, "y_height 40 is under the height 48"),
        ({"frame": replace(FRAME, uv_height=8)}, "uv_height 8 is under half the height"),
        ({"frame": replace(FRAME, size=100)}, "buffer size 100 is too small"),
        ({"frame": (64, 48)}, "Nv12.for_camera"),
        ({"size": (0, 16)}, "output width is 0"),
        ({"size": (32.0, 16)}, "output width is 32.0"),
        ({"size": (16384, 16384)}, "over 67108864 pixels"),
        ({"size": "32x16"}, r"Give \(width, height\)"),
        ({"layout": "rgb"}, "Choose from luma, yuv420"),
        ({"border_fill": 256}, "border_fill is 256"),
        ({"frames": 0}, "frames is 0"),
    ],
)
def test_impossible_geometry_is_refused_by_name(changes, error):
    with pytest.raises(KilnError, match=error):
        Warp(**{"frame": FRAME, "size": (32, 16), "layout": "yuv420", **changes})
