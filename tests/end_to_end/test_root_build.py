"""This repository's own SConstruct, with the real ResNet-18."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.onnx_models import assert_right, floats, linear, oracle, save
from tests.support import ROOT, need
from tools import fetch

WARPS = [f"{use}_warp_{camera}_tinygrad.pkl" for use in ("dm", "driving") for camera in ("1344x760", "1928x1208")]
OFFLINE = {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": None, "PIP_CONFIG_FILE": os.devnull}


def copy_checkout(project):
    shutil.copy(ROOT / "SConstruct", project.folder)
    shutil.copytree(ROOT / "modeld", project / "modeld", ignore=shutil.ignore_patterns("*.pkl*", "*.onnx"))
    shutil.copytree(ROOT / "tools", project / "tools", ignore=shutil.ignore_patterns("benchmarks", "bazel"))
    (project / "site_scons").symlink_to(ROOT / "site_scons")
    project.write("third_party/lock.json", (ROOT / "third_party/lock.json").read_text())


def names(targets):
    return [target.removeprefix("modeld/models/") for target in targets]


@pytest.mark.slow
def test_offline_then_online(project, tmp_path):
    copy_checkout(project)
    models = project / "modeld/models"
    dropped = save(models / "My $model.ONNX", linear())
    ran = project.scons("-j8", env={**OFFLINE, "HF_HUB_CACHE": tmp_path / "empty"})
    assert names(ran.compiled) == ["My $model_tinygrad.pkl", *WARPS]
    assert "leaving out ResNet-18" in ran.out and "using the installed tinygrad" in ran.out
    assert_right(models / "My $model_tinygrad.pkl", dropped, {"x": floats(1, 16)})
    assert all((models / name).stat().st_size < 200_000 for name in WARPS)

    try:
        for name in ("tinygrad", "resnet18", "class_names"):
            (project / "third_party" / name).symlink_to(fetch.fetch(name))
    except Exception as error:
        need(False, f"the pinned downloads are out of reach: {error}")
    assert names(project.scons("-j8").compiled) == ["resnet18_tinygrad.pkl"]
    source = models / "resnet18.onnx"
    # Winograd's weights take more room, which adds 7 MB here.
    assert (models / "resnet18_tinygrad.pkl").stat().st_size < 1.2 * source.stat().st_size

    # The model is sure that a spiral is a coil, so the class survives the camera and the warp.
    y, x = np.mgrid[-112:112, -112:112][..., None]
    spiral = np.where((np.hypot(x, y) / 10 + np.arctan2(y, x) / np.pi) // 1 % 2, [200, 30, 30], [240, 240, 240])
    Image.fromarray(spiral.astype(np.uint8)).save(project / "spiral.png")
    image = ((spiral / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)[None]
    best = oracle(source, {"image": image.astype(np.float32)})["logits"].argmax()
    assert project.python("modeld/classify.py", "spiral.png").out.startswith(f"class {best}: ")
    assert "is not a picture" in project.python("modeld/classify.py", "SConstruct", fails=True).err


@pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU")
def test_cuda(project):
    copy_checkout(project)
    save(project / "modeld/models/linear.onnx", linear())
    ran = project.scons("-j8", env={"MODELKILN_TARGET": "cuda"})
    assert set(names(ran.compiled)) >= {"linear_tinygrad.pkl", *WARPS}
    assert ran.out.count(", verified") == len(ran.compiled)
