"""Whole builds with `preprocess=`."""

import ctypes
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Tensor

import modelkiln
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.worker.checks.model import check_model
from modelkiln.base.errors import CheckFailed
from modelkiln.core.receipt import read_receipt
from modelkiln.oracles.camera import picture_of
from modelkiln.toolchain.cpu import this_machine
from tests.arm_support import arm_python
from tests.cameras import support
from tests.onnx_models import assert_same, floats, oracle, save
from tests.support import Project

OWN_METADATA = """
from modelkiln import Capture
def build():
    run = Capture(lambda x: x + 1, {"x": ((4,), "float32")}, oracle=lambda x: x + 1)
    return {"run": run, "input_specs": run.input_specs, "metadata": {"preprocess": {"mean": 0.5}}}
"""
STEPS = "x=70x46 yuyv fit=letterbox pad=114 mean=120,110,100 std=60"
# Inputs that the model returns as they are: the frame, the type, the shape, and the settings.
PICTURES = {
    "a": ((70, 46, "uyvy", 150, "bt709"), "float32", (1, 3, 20, 27), {"fit": "letterbox", "pad": 9, "mean": 3}),
    "b": ((70, 46, "nv12"), "uint8", (1, 33, 30, 3), {"fit": "crop", "channels": "bgr", "model": "equidistant"}),
    "c": ((70, 46, "bgr8"), "float16", (1, 50, 80), {"interpolation": "nearest", "std": 255}),
}


def write_network(path, seed=0):
    """A convolution on the picture, and a running sum as state."""
    text = """(float[N,3,24,32] x, float[1,8] sum) => (float[1,8,12,16] y, float[1,8] total, float[1,8] mean) {
        c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)  r = Relu(c)  y = Conv(r, v)
        mean = ReduceMean<axes=[2,3], keepdims=0>(y)  total = Add(sum, mean) }"""
    return save(path, text, w=floats(16, 3, 3, 3, seed=seed) / 4, v=floats(8, 16, 1, 1) / 4)


def network(cli, *options, steps=STEPS, command=("model", "m.onnx", "m.pkl"), fails=False):
    return cli(*command, "--shape", "N=1", "--preprocess", steps, *options, fails=fails)


def build_pictures(run, folder, *options):
    """Returns frames, and the pictures that they must become."""
    frames, wanted, flags, ports = {}, {}, [], {"": [], "_out": []}
    for name, (frame, dtype, shape, steps) in PICTURES.items():
        camera = support.camera(folder, frame, shape, dtype, **steps)
        frames[name] = support.noise(camera.steps.frame)
        wanted[f"{name}_out"] = picture_of(camera, frames[name])
        settings = [f"{key}={value}" for key, value in camera.steps.settings().items()][3:]
        file = ["camera_info=camera.yaml"] * ("model" in steps)
        flags += ["--preprocess", " ".join([f"{name}=70x46 {frame[2]}", *settings, *file])]
        for suffix, listed in ports.items():
            listed.append(f"{dtype.removesuffix('32')}{list(shape)} {name}{suffix}")
    body = " ".join(f"{name}_out = Identity({name})" for name in PICTURES)
    save(folder / "m.onnx", f"({', '.join(ports[''])}) => ({', '.join(ports['_out'])}) {{ {body} }}")
    run("model", "m.onnx", "m.pkl", *flags, *options)
    return frames, wanted


def test_a_session_takes_frames_in_any_buffer_and_one_kernel_feeds_the_convolution(cli, tmp_path):
    write_network(tmp_path / "m.onnx")
    file = support.write_camera_info(tmp_path / "camera.yaml", 70, 46)
    options, steps = (
        ("--state", "sum=total", "--output-name", "y", "--output-name", "total"),
        f"{STEPS} camera_info={file.name}",
    )
    assert ", verified" in network(cli, *options, steps=steps).out
    receipt = read_receipt(tmp_path / "m.pkl")
    for_x = [kernel["name"] for kernel in receipt.details["kernels"] if re.search(r"\b[xc] \(", str(kernel["nodes"]))]
    assert for_x == ["preprocess_yuyv_70x46_26_34_3", "conv_12_16_16_k3x3x3"]
    described = modelkiln.load("m.pkl")["metadata"]["preprocess"]["x"]
    assert described == receipt.details["preprocess"]["x"] and str(tmp_path) not in json.dumps(receipt.key.facts)
    assert (described["size"], described["scale"], described["offset"]) == (6440, [32 / 70, 21 / 46], [0, 1])
    assert "x: 70x46 yuyv, stride 140, 6440 bytes" in cli("inspect", "m.pkl").out

    settings = {"fit": "letterbox", "pad": 114, "mean": (120, 110, 100), "std": 60, "model": "plumb_bob"}
    camera = support.camera(tmp_path, (70, 46, "yuyv"), (1, 3, 24, 32), **settings)
    frame, session = support.noise(camera.steps.frame), modelkiln.Session("m.pkl")
    wanted = oracle("m.onnx", {"x": picture_of(camera, frame), "sum": np.zeros((1, 8), np.float32)})
    for count, given in enumerate([frame.tobytes(), bytearray(frame), frame.data, frame.reshape(46, 70, 2)], 1):
        assert_same(session.run(x=given), {"y": wanted["y"], "total": count * wanted["total"]})
    for given, cause in ((bytes(4830), "has 4,830 bytes"), (floats(1, 3, 24, 32), r"is float32 \(1, 3, 24, 32\)")):
        with pytest.raises(modelkiln.KilnError, match=f'"x" {cause}. It takes the 6,440 bytes of a 70x46 yuyv frame'):
            session.run(x=given)

    # The calibration is a source, and a bad one leaves the artifact as it was.
    before = (tmp_path / "m.pkl").read_bytes()
    file.write_text(file.read_text().replace("70", "1280", 1))
    assert "camera.yaml changed" in cli("why", "m.pkl").out
    assert "camera.yaml: it calibrates frames of 1280x46" in network(cli, *options, steps=steps, fails=True).err
    assert (tmp_path / "m.pkl").read_bytes() == before


# With NATIVE=0 the CPU runs the code that every GPU gets.
@pytest.mark.parametrize("flags", ["NATIVE=1", "NATIVE=0"])
def test_each_layout_and_type_gets_the_oracles_pixels(cli, tmp_path, flags):
    frames, wanted = build_pictures(cli, tmp_path, "--flags", flags)
    assert_same(modelkiln.run("m.pkl", **frames), wanted, tolerance=0)


@pytest.mark.slow
@pytest.mark.skipif(this_machine() != "x86_64", reason="on Arm, the other tests run this kernel")
def test_a_cross_build_gets_them_on_arm(cli, tmp_path):
    frames, wanted = build_pictures(cli, tmp_path, "--cpu", "cortex-a53")
    np.savez("in.npz", **frames)
    script = "import modelkiln, numpy; numpy.savez('out.npz', **modelkiln.run('m.pkl', **numpy.load('in.npz')))"
    settings = {"DEV": "CPU:CLANG:arm64,generic", "CACHELEVEL": 0}
    Project(tmp_path, "off").run(arm_python(tmp_path / "arm", "cortex-a53"), "-c", script, env=settings)
    assert_same(dict(np.load("out.npz")), wanted, tolerance=0)


def test_the_check_refuses_a_model_with_other_steps(cli, tmp_path):
    write_network(tmp_path / "m.onnx")
    network(cli, steps="x=70x46 yuyv std=60")
    loaded, frame = modelkiln.load("m.pkl"), modelkiln.Frame(70, 46, "yuyv")

    def check(frame, **steps):
        preprocess = {"x": modelkiln.Preprocess(frame, std=60, **steps)}
        return check_model(loaded, ModelSpec(tmp_path / "m.onnx", "m.onnx", {"N": 1}, {}, preprocess=preprocess), "y")

    assert check(frame).status == "passed"
    for other, steps in ((replace(frame, matrix="bt709"), {}), (frame, {"interpolation": "nearest"})):
        with pytest.raises(CheckFailed, match="differs from onnxruntime"):
            check(other, **steps)


@pytest.mark.slow
def test_expected_outputs_belong_to_one_preprocess(cli, tmp_path):
    write_network(tmp_path / "m.onnx")
    network(cli, command=("expect", "m.onnx", "e.npz"))
    assert ", verified" in network(cli, "--expected", "e.npz").out
    refused = network(cli, "--expected", "e.npz", steps=f"{STEPS} matrix=bt709", fails=True)
    assert 'recorded with another matrix in the preprocess of input "x"' in refused.err
    refused = cli("model", "m.onnx", "m.pkl", "--shape", "N=1", "--expected", "e.npz", fails=True)
    assert 'recorded with preprocess for input "x"' in refused.err


@pytest.mark.slow
def test_int8_is_calibrated_on_frames_and_checked_layer_by_layer(cli, tmp_path):
    write_network(tmp_path / "m.onnx")
    options, zeros = ("--precision", "int8", "--sample", "s.npz"), np.zeros((1, 8), np.float32)
    np.savez("s.npz", x=floats(1, 3, 24, 32), sum=zeros)
    assert "Give the 6,440 bytes of a 70x46 yuyv frame" in network(cli, *options, fails=True).err
    np.savez("s.npz", x=support.noise(modelkiln.Frame(70, 46, "yuyv")).reshape(46, 70, 2), sum=zeros)
    network(cli, *options)
    outputs, accuracy = read_receipt(tmp_path / "m.pkl").checks
    assert "layer by layer" in outputs.note and (outputs.status, accuracy.status) == ("passed", "passed")


@pytest.mark.parametrize(
    ("steps", "options", "error"),
    [
        (
            "image=70x46 yuyv",
            ("--shape", "N=1"),
            'preprocess names "image", which is not an input. The inputs are: "x", "sum"',
        ),
        (STEPS, (), 'input "x" has no size for dimension 0'),
        ("sum=70x46 yuyv", ("--shape", "N=1"), 'input "sum" has the shape (1, 8), which preprocess cannot make'),
        (STEPS, ("--state", "x=y"), 'input "x" is both state and a camera\'s frame'),
        (STEPS, ("--frontend", "tinygrad"), "OnnxRunner takes no preprocess"),
        (STEPS, ("--driver", "scripts"), "compile_onnx.py takes no preprocess"),
        (f"{STEPS} camera_info=absent.yaml", ("--shape", "N=1"), "absent.yaml"),
    ],
)
def test_what_cannot_work_is_refused(cli, tmp_path, steps, options, error):
    write_network(tmp_path / "m.onnx")
    assert error in cli("model", "m.onnx", "m.pkl", "--preprocess", steps, *options, fails=True).err


def test_a_captures_own_metadata_may_have_the_same_name(cli, tmp_path):
    (tmp_path / "own.py").write_text(OWN_METADATA)
    cli("capture", "own.py", "own.pkl")
    assert modelkiln.load("own.pkl")["metadata"] == {"preprocess": {"mean": 0.5}}


def test_a_comma_warp_says_what_to_use_for_a_plain_frame(cli):
    inputs = {"input_frame": bytes(460_800), "M_inv": np.eye(3)}
    cli("warp", "--frame", "640x480", "--warp-to", "32x16", "--output", "w.pkl")
    with pytest.raises(
        modelkiln.KilnError, match=r"460,800 bytes.* comma camera's padded buffer.*preprocess="
    ) as error:
        modelkiln.run("w.pkl", **inputs)
    with pytest.raises(modelkiln.KilnError, match="comma camera's padded buffer"):
        modelkiln.load("w.pkl")["run"](input_frame=Tensor(inputs["input_frame"]), M_inv=Tensor.eye(3))
    np.savez("sample.npz", input_frame=np.zeros(460_800, np.uint8))
    assert "comma camera's padded buffer" in cli("bench", "w.pkl", "--sample", "sample.npz", fails=True).err
    inputs["input_frame"] = ctypes.create_string_buffer(460_800)
    advised = error.value.fix.partition("--frame ")[2].split()[0]
    cli("warp", "--frame", advised, "--warp-to", "32x16", "--layout", "yuv420", "--output", "w.pkl")
    assert modelkiln.run("w.pkl", **inputs)["output"].shape == (6, 8, 16)


@pytest.mark.slow
def test_scons_builds_a_generated_calibration_first_and_follows_it(project):
    write_network(project / "m.onnx")
    file = support.write_camera_info(project / "measured.yaml", 70, 46)
    project.sconstruct("""
        info = env.Command("camera.yaml", "measured.yaml", Copy("$TARGET", "$SOURCE"))
        steps = modelkiln.Preprocess(modelkiln.Frame(70, 46, "nv12"), std=255, camera_info=info)
        env.TinygradModel("m.pkl", "m.onnx", shapes={"N": 1}, preprocess={"x": steps})
    """)
    assert project.scons("m.pkl").compiled == ["m.pkl"]
    assert project.scons("m.pkl").compiled == []
    file.write_text(file.read_text().replace("0.21", "0.25"))
    assert project.scons("m.pkl").compiled == ["m.pkl"]
    described = read_receipt(project / "m.pkl").details["preprocess"]["x"]
    assert described["camera"]["distortion_coefficients"][0] == 0.25
