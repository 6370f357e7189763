"""examples/camera_node, built by each of its three build files and run on a photograph."""

import re
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from matplotlib import cbook

from tests.frontends.bazel.workspace import Workspace
from tests.onnx_models import floats, oracle, save
from tests.support import ROOT, Project, need
from tools import fetch

pytestmark = pytest.mark.slow

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
SMALL_MODEL = """(float[1,3,4,4] image) => (float[1,1000] logits) { flat = Flatten(image)  logits = MatMul(flat, w) }"""


@pytest.fixture
def bazel(tmp_path):
    """A copy of the example in a copy of the checkout, with the pinned downloads."""
    need(shutil.which("g++") and shutil.which("cmake"), "g++ or cmake is missing: run .ci/setup.d/c-compilers.sh")
    workspace = Workspace("7.7.1", tmp_path / "checkout", "camera_node")
    for name in ("tools/fetch.py", "tools/resnet18_onnx.py", "third_party/lock.json"):
        (workspace.folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, workspace.folder / name)
    try:
        for name in ("resnet18", "class_names"):
            (workspace.folder / "third_party" / name).symlink_to(fetch.fetch(name))
    except Exception as error:
        need(False, f"the pinned downloads are out of reach: {error}")
    yield workspace
    workspace.shut_down()


def test_three_builds_of_one_compile_name_the_photograph(bazel, new_cache):
    project = Project(bazel.path, cache := new_cache())
    project.python("get_model.py")
    photograph = cv2.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    frame = cv2.cvtColor(cv2.resize(photograph, (640, 480)), cv2.COLOR_BGR2YUV_YUYV)

    assert project.scons().compiled == ["build/libresnet18.a"]
    project.run("cmake", "-B", "build/cmake", env={"CMAKE_PROGRAM_PATH": f"{sys.prefix}/bin"})
    assert project.run("cmake", "--build", "build/cmake").cached == ["libresnet18.a"]
    assert "libresnet18.a: from the cache" in bazel.build("//:classify", f"--repo_env=MODELKILN_CACHE={cache}").output

    answer = classify(project, "build/classify", frame.tobytes()).stdout
    name, percent = re.fullmatch(r"(.*) \((\d+)%\)\n", answer.decode()).groups()
    assert name == "military uniform" and abs(int(percent) - reference_percent(project, frame)) <= 2
    for program in ("build/cmake/classify", "bazel-bin/classify"):
        assert classify(project, program, frame.tobytes() * 2).stdout == answer * 2
    torn = classify(project, "build/classify", bytes(460800))
    assert torn.returncode == 1 and b"a frame has 614400 bytes, not 460800" in torn.stderr
    cmake_links_only_after_a_change(project, frame, answer)


def classify(project, program, frames):
    return subprocess.run([project / program, project / "classes.txt"], input=frames, capture_output=True)


def reference_percent(project, frame):
    """The best class's probability, by OpenCV and onnxruntime."""
    square = cv2.resize(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_YUYV), (299, 224))[:, 37:261]
    image = ((square - np.float32(MEAN)) / np.float32(STD)).transpose(2, 0, 1)[None]
    logits = oracle(project / "resnet18.onnx", {"image": image})["logits"]
    return 100 / np.exp(logits - logits.max()).sum()


def cmake_links_only_after_a_change(project, frame, answer):
    def links():
        return "Linking" in project.run("cmake", "--build", "build/cmake").out

    assert not links()
    original = (project / "resnet18.onnx").rename(project / "original.onnx")
    save(project / "resnet18.onnx", SMALL_MODEL, w=floats(48, 1000))
    assert links()
    other = classify(project, "build/cmake/classify", frame.tobytes())
    assert other.returncode == 0 and other.stdout not in (b"", answer)

    # The first model is older than the program, and its library comes from the cache.
    original.replace(project / "resnet18.onnx")
    assert links() and classify(project, "build/cmake/classify", frame.tobytes()).stdout == answer
