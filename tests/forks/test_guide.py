"""The SConscripts of docs/forks.md, built as they stand, and loaded as each generation of forks does."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import modelkiln
from tests.onnx_models import floats, model, oracle, pickled_slices, save
from tests.support import INSTALLED_TREE
from tools.forks import guide

FRAMES_LOADER = """
import pickle
def load_oob(f):
    def block():
        return bytearray(f.read(int.from_bytes(f.read(8), "little")))
    return pickle.loads(block(), buffers=iter(block, None))
"""
ARENA_LOADER = """
import io, pickle
from tinygrad import Tensor
def load_oob(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    arena = Tensor(data[end:]).realize().uop.buffer
    reader = pickle.Unpickler(io.BytesIO(data[8:end]))
    reader.persistent_load = lambda identity: arena.view(*identity)
    return reader.load()
"""
FUSED_SCRIPT = """
import argparse, pickle
from tinygrad import Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner
parser = argparse.ArgumentParser()
for flag in "--onnx", "--output":
    parser.add_argument(flag)
parser.add_argument("--camera-resolutions", nargs="+")
args = parser.parse_args()
runner = OnnxRunner(args.onnx)
policy = TinyJit(lambda x: runner({"x": x})["y"].realize())
for _ in range(2):
    policy(Tensor([1.0, 2.0]).realize())
frames = []
opcodes = pickle.dumps({"run_policy": policy, "metadata": args.camera_resolutions}, 5, buffer_callback=frames.append)
with open(args.output, "wb") as f:
    for block in (opcodes, *map(bytes, frames)):
        f.write(len(block).to_bytes(8, "little") + block)
"""
FUSED_CHECK = """
from tinygrad import Tensor
from helpers import load_oob
def check(path):
    loaded = load_oob(open(path, "rb"))
    assert loaded["metadata"] == ["64x48"]
    assert loaded["run_policy"](Tensor([3.0, 4.0]).realize()).tolist() == [6.0, 12.0]
"""
BARE_CALLER = """
import pickle, numpy as np
from tinygrad import Tensor
def load(name):
    return pickle.load(open(f"modeld/models/{name}.pkl", "rb"))
frame = Tensor(np.full(FRAME_SIZE, 9, np.uint8)).realize()
image = load("dm_warp_64x48_tinygrad")(frame, Tensor(np.eye(3, dtype=np.float32), device="NPY"))
result = load("dmonitoring_model_tinygrad")(input_img=image, calib=Tensor(np.ones((1, 3), np.float32), device="NPY"))
np.save("result.npy", result.numpy())
print(load("dmonitoring_model_metadata"))
"""


def fork(project, generation):
    project.write("modeld/SConscript", guide.example(generation))
    project.write("modeld/geometry.py", "CAMERAS, DM_INPUT_SIZE, MODEL_INPUT_SIZE = [(64, 48)], (8, 4), (8, 4)")
    project.sconstruct("SConscript('modeld/SConscript', exports='env')")
    (project / "tinygrad_repo").mkdir()
    (project / "tinygrad_repo/tinygrad").symlink_to(INSTALLED_TREE / "tinygrad")
    (project / "modeld/models").mkdir()
    return save(
        project / "modeld/models/dmonitoring_model.onnx",
        """(uint8[1,32] input_img, float16[1,3] calib) => (float16[1,3] outputs, float16[1,3] other) {
            wide = Cast<to=10>(input_img)
            mixed = MatMul(wide, w)
            outputs = Add(mixed, calib)
            other = Neg(calib)
        }""",
        w=floats(32, 3, dtype=np.float16) / 64,
        properties={**pickled_slices({"all": slice(0, None)}), "model_checkpoint": "abc"},
    )


@pytest.mark.slow
def test_bare(project):
    source = fork(project, "Bare")
    assert len(project.scons().compiled) == 2
    caller = BARE_CALLER.replace("FRAME_SIZE", str(modelkiln.Nv12.for_camera(64, 48).size))
    printed = project.python("-c", caller, env={"PYTHONPATH": None}).out
    assert eval(printed) == {
        "model_checkpoint": "abc",
        "output_slices": {"all": slice(0, None)},
        "input_shapes": {"input_img": (1, 32), "calib": (1, 3)},
        "output_shapes": {"outputs": (1, 3), "other": (1, 3)},
    }
    inputs = {"input_img": np.full((1, 32), 9, np.uint8), "calib": np.ones((1, 3), np.float16)}
    result, expected = np.load(project / "result.npy"), oracle(source, inputs)["outputs"]
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, atol=0.01)
    ours = modelkiln.run(project / "modeld/models/dmonitoring_model_tinygrad.pkl", **inputs)
    np.testing.assert_array_equal(ours["outputs"], result.astype(np.float16))

    # With a second tree beside it, the release check finds the one that built the files.
    project.write("other_repo/tinygrad/tensor.py", "")
    project.modelkiln("release", "check", ".")


@pytest.mark.slow
def test_fused(project):
    fork(project, "Fused")
    policy = model("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([2, 3]))
    del policy.opset_import[1:]  # tinygrad's runner refuses a domain that it does not know
    save(project / "modeld/models/driving.onnx", policy)
    for name, text in {"compile_modeld": FUSED_SCRIPT, "check_modeld": FUSED_CHECK, "helpers": FRAMES_LOADER}.items():
        project.write(f"modeld/{name}.py", text)
    assert ", verified" in project.scons().out
    project.write("modeld/compile_modeld.py", f"# a comment{FUSED_SCRIPT}")
    assert "driving_tinygrad.pkl: " not in project.scons().out


@pytest.mark.slow
def test_dict(project):
    fork(project, "Dict")
    project.write("modeld/helpers.py", ARENA_LOADER)
    assert len(project.scons().compiled) == 3
    before = (artifact := project / "modeld/models/dmonitoring_model_tinygrad.pkl").read_bytes()
    project.write("modeld/helpers.py", FRAMES_LOADER)
    assert "helpers.py:load_oob cannot load it" in project.scons(fails=True).err
    assert artifact.read_bytes() == before


def test_february_to_april_declares_the_stock_builds_files(project):
    """Only a real checkout has its scripts, so this is a dry run."""
    fork(project, guide.HEADINGS["bare"])
    shutil.copytree(Path(__file__).with_name("mini_checkout"), project.folder, dirs_exist_ok=True)
    stems = ("driving_vision", "driving_policy", "dmonitoring_model")
    for name in ("get_model_metadata.py", "compile_warp.py", *(f"models/{stem}.onnx" for stem in stems)):
        (project / "modeld" / name).touch()
    planned = project.scons("-n", "modeld").out
    files = [f"{stem}_{kind}.pkl" for stem in stems for kind in ("metadata", "tinygrad")]
    assert all(name in planned for name in (*files, "warp_96x64_tinygrad.pkl", "tg_compiled_flags.json"))
