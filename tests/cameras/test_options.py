"""Wrong settings and calibration files get one error that names the cause."""

import codecs
import sys

import numpy as np
import pytest
import yaml

from modelkiln import Frame, KilnError, Preprocess
from modelkiln.app.model import OPTIONS
from modelkiln.cameras.camera_info import read_camera_info
from modelkiln.cameras.inputs import camera_input
from modelkiln.compiler.camera import positions
from tests.cameras import support

FRAME = Frame(64, 48, "yuyv")
read_flags = next(option.read for option in OPTIONS if option.name == "preprocess")


def test_the_flag_spells_every_setting():
    text = "a=b:0 = 64X48 NV12 stride=80 matrix=BT709 range=full fit=crop pad=1,2,3 interpolation=nearest"
    text += " channels=bgr mean=(1.5, -2, 3e1) std=255 camera_info='my camera.yaml'"
    steps = ("crop", np.arange(1, 4), "nearest", "bgr", [1.5, -2, 30], (255, 255, 255), "my camera.yaml")
    wanted = {"a=b:0": Preprocess(Frame(64, 48, "nv12", 80, "bt709", "full"), *steps), "x": Preprocess(FRAME)}
    assert read_flags([text, "x=64x48 yuyv"]) == wanted


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("x=64x48", "Give 'NAME=1280x720 yuyv"),
        ("x=64x48 yuyv letterbox", "The settings are stride, "),
        ("x=64x48 yuyv scale=2", "The settings are stride, "),
        ("x=64x48 yuyv fit=crop std=1/255", 'has "std=1/255"'),
        ("x=64x48 yuyv camera_info=", 'has "camera_info="'),
        ("x=64x48 yuyv std=1 std=2", "twice"),
        ("x=64x48 mjpeg", 'no format "mjpeg". Choose from yuyv'),
        ("x=63x48 yuyv", "the width 63 is odd"),
        ("x=64x47 nv12", "the height 47 is odd"),
        ("x=64x48 i420 stride=65", "the stride 65 is odd"),
        ("x=64x48 yuyv stride=64", "the stride in bytes is 64. Give a whole number from 128"),
        ("x=64x48 yuyv pad=0.5", "pad is 0.5"),
        ("x=64x48 yuyv std=1,0,1", "other than 0"),
        ("x=64x48 yuyv mean=nan", "mean is nan"),
        ("x=64x48 yuyv mean=1,2", "mean has 2 numbers"),
    ],
)
def test_a_wrong_setting(text, error):
    with pytest.raises(KilnError, match=error):
        read_flags([text])


@pytest.mark.parametrize(
    ("shape", "dtype", "steps", "error"),
    [
        ((2, 3, 8, 8), "float32", {}, "It makes one picture"),
        ((1, 6, 8, 8), "float32", {}, "It makes one picture"),
        ((1, 3, 8, 8), "int8", {}, "It makes float32, float16, uint8"),
        ((1, 3, 8, 8), "uint8", {"std": 255}, "Leave out mean and std"),
        ((1, 1, 8, 8), "float32", {"mean": (1, 2, 3)}, "has one channel"),
    ],
)
def test_an_input_that_cannot_be_made(shape, dtype, steps, error):
    with pytest.raises(KilnError, match=error):
        camera_input("x", Preprocess(FRAME, **steps), shape, dtype)


def as_a_message(text):
    saved = yaml.safe_load(text)
    names = {
        "d": "distortion_coefficients",
        "k": "camera_matrix",
        "r": "rectification_matrix",
        "p": "projection_matrix",
    }
    message = {"width": 64, "height": 48, "distortion_model": saved["distortion_model"]}
    return 2 * f"{yaml.dump(message | {short: saved[name]['data'] for short, name in names.items()})}---\n"


def test_a_fisheye_is_never_taken_for_a_plumb_bob(tmp_path):
    text = (file := support.write_camera_info(tmp_path / "camera.yaml", 64, 48, "equidistant")).read_text()
    file.write_text(text.replace("distortion_model", "camera_model"))
    assert read_camera_info(file, 64, 48).distortion_model == "equidistant"
    file.write_text(text.replace("distortion_model", "lens"))
    with pytest.raises(KilnError, match="4 coefficients, and no distortion_model"):
        read_camera_info(file, 64, 48)


def test_a_calibration_that_shows_none_of_the_frame_is_refused(file):
    file.write_text(file.read_text().replace(" 32.0,", " 32000.0,"))
    with pytest.raises(KilnError, match=r"camera\.yaml: .*no pixel of the frame"):
        positions(camera_input("x", Preprocess(FRAME, camera_info=file), (1, 3, 8, 8), "float32"))


@pytest.fixture
def file(tmp_path):
    return support.write_camera_info(tmp_path / "camera.yaml", 64, 48)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"%YAML:1.0\n---\n{text}---\n".encode(),
        lambda text: as_a_message(text).encode(),
        lambda text: text.upper().encode(),
        lambda text: f"# left\n---\n{text}".replace("distortion_model: plumb_bob\n", "").encode(),
        lambda text: text.replace("1e-05]", "0.00001, 0, 0,\n    0]").encode(),
    ],
)
def test_other_spellings_of_a_file_give_the_same_numbers(file, saved):
    plain = read_camera_info(file, 64, 48)
    assert list(plain.distortion_coefficients) == support.COEFFICIENTS["plumb_bob"]
    file.write_bytes(saved(file.read_text()))
    assert read_camera_info(file, 64, 48) == plain


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("image_width: 64", "image_width: 1280", "frames of 1280x48, and this frame is 64x48"),
        ("image_height: 48\n", "", "it has no image_height"),
        ("camera_name: right", "image_width: 64", "line 3 gives image_width a second time"),
        ("plumb_bob", "omni", 'no distortion_model "omni"'),
        ("plumb_bob", "equidistant", "it has 5 distortion_coefficients. Give the 4 of equidistant"),
        ("0.21", ".nan", 'distortion_coefficients has ".nan" at line 12'),
        ("[51.2,", "[0,", "fx and fy above 0"),
        ("[51.2,", "[51,2,", "its camera_matrix has 10 numbers. Give 9"),
        ("[42.24,", "[0,", "has no inverse"),
        ("  data: [51", "  date: [51", "its camera_matrix has no data list"),
        ("  rows: 1", "\trows: 1", "not valid YAML at line 10"),
        ("right", "[" * 5000, "too many lists"),
        ("right", "\0", "not YAML text"),
        ("right", "x" * 70_000, "too many for a camera_info file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file(file, old, new, error):
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(KilnError, match=rf"camera\.yaml: .*{error}"):
        read_camera_info(file, 64, 48)


def test_without_pyyaml_the_error_says_to_install_it(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(KilnError, match="pip install PyYAML"):
        read_camera_info(file, 64, 48)
