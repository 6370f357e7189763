"""The examples of the README and the manual, built as they stand."""

import importlib.util
import re
import shutil

import pytest

from tests.onnx_models import assert_right, floats, linear, save
from tests.support import INSTALLED_TREE, ROOT, need

pytestmark = pytest.mark.slow


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_readmes_sconstruct_needs_only_tinygrad(project):
    sconstruct, _, _ = examples("README.md")
    assert "TensorRT" not in sconstruct
    project.write("SConstruct", sconstruct)
    (project / "models").mkdir()
    source = save(project / "models/dm.onnx", linear())
    built = project.scons()
    assert built.compiled == ["models/dm_tinygrad.pkl", "models/dm_warp.pkl"]
    assert built.out.count(", verified") == 2
    assert_right(project / "models/dm_tinygrad.pkl", source, {"x": floats(1, 16)})


def test_the_readmes_plan(project):
    need(importlib.util.find_spec("tensorrt_rtx"), "tensorrt-rtx is not installed")
    _, _, plan = examples("README.md")
    project.sconstruct(plan)
    (project / "models").mkdir()
    graph = "(float[batch,16] x) => (float[batch,16] y) { y = MatMul(x, w) }"
    save(project / "models/encoder.onnx", graph, w=floats(16, 16))
    assert project.scons().compiled == ["models/encoder.plan"]


def test_libraries(project):
    (project / "models").mkdir()
    save(project / "models/detector.onnx", "(float[1,3,8,8] images) => (float[1,3,8,8] y) { y = Relu(images) }")
    save(project / "net.onnx", "(float[batch,4] x) => (float[batch,4] y) { y = Sigmoid(x) }")
    plugin = 'env.SharedLibrary("plugin", ["main.c", library], CPPPATH=["out"])'
    project.write("main.c", *examples("docs/libraries.md", "c"))
    project.write(
        "SConstruct", "".join(["import modelkiln\n", *examples("docs/libraries.md"), examples("README.md")[1], plugin])
    )
    assert project.scons().compiled == ["out/libdetector.a", "out/libnet.a"]
    assert project.run("./node").out == "0.5\n"


def test_releases(project):
    required, signed = examples("docs/releases.md")
    save(project / "net.onnx", linear())
    project.sconstruct(required)
    assert "release.tar: 2 artifacts, not signed" in project.scons().out

    # The second example bundles the first one's `net` and `warp`.
    project.modelkiln("keygen", "ci-key")
    project.sconstruct(required.partition("env.ReleaseBundle")[0] + signed)
    assert "release.tar: 2 artifacts, signed" in project.scons().out
    project.modelkiln(
        "release", "check", "release.tar", "--trusted-keys", "ci-key.pub", "--compiler-tree", INSTALLED_TREE
    )


def test_getting_started(project):
    program, sconstruct = examples("docs/getting-started.md")
    command = re.search(r"^    \$ modelkiln (model .*)", (ROOT / "docs/getting-started.md").read_text(), re.MULTILINE)
    shutil.copy(ROOT / "examples/bazel/net.onnx", project.folder)
    assert project.modelkiln(*command[1].split()).compiled == ["net.pkl"]
    assert int(project.python("-c", program).out) in range(8)
    project.write("SConstruct", sconstruct)
    assert project.scons().cached == ["build/net.pkl"]
